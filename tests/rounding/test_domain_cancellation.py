"""A domain's slack covers what a cancellation left, whichever domains share its batch."""

import numpy as np
import torch
from scipy import sparse

from specs.conditions import AnyOf
from tests.engine.cases import Span, settings
from tests.onnx_ops.sketch import Sketch
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.clock import Clock
from unet_star.properties.outputs import OutputProblem
from unet_star.search.branching.domain_slack import DomainSlack
from unet_star.search.findings import Findings
from unet_star.search.unit import Unit
from unet_star.star.predicate import Predicate


def test_a_wide_domain_does_not_hide_the_cancellation_of_a_narrow_one():
    s = Sketch(1, 1)
    x = s.Relu(s.Sub("x", 1000.0))
    for _ in range(24):
        x = s.Add(x, s.Relu(x))
    network, centre = s.model().function(), 1000.3 + 1.7e-5
    members = Span(np.full((1, 1, 1, 1), centre), np.full((1, 1, 1, 1, 1), 500.0))
    condition = AnyOf(sparse.csr_array([[1.0]]), np.zeros(1), np.arange(2))
    problem = OutputProblem(network, members, *settings(), condition)
    ends = torch.tensor([[0.0, 1.0]], dtype=torch.float64)
    slacks = DomainSlack(Findings(problem, Unit.whole(1, 1), Clock()))
    slack = slacks(Relaxation(Predicate(1), ends), Domains(0 * ends, ends), 1e5)
    assert abs(network.run(problem.image(problem.centre)).item() - (centre - 1000) * 2**24) < slack[0]
