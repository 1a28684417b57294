"""The ranges that backward bounds start from."""

import numpy as np
import pytest
import torch

from onnx_ops.layers import Relu
from tests.engine.cases import Case, Span, settings
from unet_star.clock import Clock
from unet_star.graph.traverse import fold
from unet_star.properties.labels import LabelProblem
from unet_star.properties.problem import EACH
from unet_star.search.findings import Findings
from unet_star.search.stages.star import parallelogram_ranges
from unet_star.search.unit import Unit
from unet_star.star.passes import node_value


@pytest.mark.parametrize("leak", [None, 0.1])
def test_they_hold_every_relus_input(leak):
    case, rng = Case(0, 3, 0.3, leak=leak), np.random.default_rng(0)
    members = Span(case.image, rng.normal(0, 0.2, (3, *case.image.shape)))
    problem = LabelProblem(case.network, members, *settings(), case.network.segment(case.image)[0], EACH)
    unit = Unit(np.zeros(3), np.ones(3), np.arange(problem.questions))
    ranges = parallelogram_ranges(Findings(problem, unit, Clock()))
    assert len(ranges) == 3

    def check(index, node, inputs):
        if isinstance(node.layer, Relu):
            lower, upper = ranges[index]
            assert (lower - 1e-9 <= inputs[0]).all() and (inputs[0] <= upper + 1e-9).all()
        return node_value(node, inputs)

    for point in [*np.ndindex(2, 2, 2), *rng.random((20, 3))]:
        fold(problem.graph, torch.tensor(members.realise(np.array(point, float))), check)
