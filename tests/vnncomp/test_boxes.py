"""Bounds on many boxes at once hold every output of onnxruntime, and rule out only what cannot be reached."""

import numpy as np
import pytest
import torch

from tests.onnx_ops.sketch import Sketch, lowered, run
from unet_star import Options, verify
from unet_star.bounds import affine_arithmetic
from unet_star.bounds.affine_arithmetic import TinyNetwork
from unet_star.search.stages import boxes


def dynamics(seed):
    """A controller, a step of some dynamics, and two quadratic forms."""
    s = Sketch("n", 3, seed=seed)
    force = s.Gemm(s.LeakyRelu(s.Gemm("x", s.weights(3, 6), s.weights(6)), alpha=-0.3), s.weights(6, 3), s.weights(3))
    step = s.Add(s.Mul(s.Sin("x"), s.Relu(force)), s.Div("x", s.Add(s.Cos(s.Mul("x", 2.0)), 3.0)))
    s.MatMul(s.Mul(step, s.MatMul(s.Add(step, "x"), s.weights(3, 3))), s.weights(3, 2))
    return s


def escapes(seed):
    """How far outside its form some output is, at worst."""
    graph = dynamics(seed).model().function(shapes=[(1, 3)]).graph
    units = torch.eye(3, dtype=torch.float64).view(3, *graph.input_shape)
    net, random = TinyNetwork(graph, 0 * units[0] + 0.2, units), np.random.default_rng(seed)
    centre, radius = random.uniform(-1, 1, (3, 150)), 10 ** random.uniform(-3, 0, (3, 150))
    forms = net.forms(torch.tensor(centre - radius), torch.tensor(centre + radius)).mixed(net.output)
    places = random.uniform(-2, 2, (3, 150)).clip(-1, 1)
    outputs = np.array(
        [lowered(graph, x.reshape(graph.input_shape)).ravel() for x in (0.2 + centre + places * radius).T]
    )
    planes = forms.centre + (forms.slopes * torch.tensor(places)).sum(1)
    return float(((torch.tensor(outputs.T) - planes).abs() - forms.error).max())


@pytest.mark.parametrize("seed", range(3))
def test_every_output_lies_within_its_form(seed):
    assert escapes(seed) < 1e-12


def test_a_product_without_its_error_is_seen(monkeypatch):
    right = affine_arithmetic._product
    monkeypatch.setattr(affine_arithmetic, "_product", lambda x, y: (made := right(x, y), made.error.mul_(0.5))[0])
    assert escapes(0) > 1e-6


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("room", "is_refuted"), [(0.0, False), (0.2, True)])
def test_a_conjunction_is_refuted_only_if_nothing_meets_it(property_file, monkeypatch, seed, room, is_refuted):
    s, outcomes = dynamics(seed), []
    (y,) = run(s.proto(), s.rng.uniform(-1.2, 1.2, (50_000, 3)).clip(-1, 1).astype(np.float32))
    limit = np.quantile(y[:, 1], 0.2)
    most = y[y[:, 1] <= limit, 0].max() + room
    spec = property_file(*(f"(<= -1 X_{i} 1)" for i in range(3)), f"(<= Y_1 {limit})", f"(>= Y_0 {most})", inputs=3)

    def once(found, refute=boxes.refute_on_boxes):
        refute(found)
        outcomes.append(not len(found.open))
        raise KeyboardInterrupt

    monkeypatch.setattr("unet_star.tasks.competition.queries.rounds._observe", lambda *_: None)
    monkeypatch.setattr("unet_star.search.findings.Findings.falsify", lambda *_: None)
    monkeypatch.setattr(boxes, "refute_on_boxes", once)
    verify(s.proto(), spec, options=Options(timeout=60, workers=1))
    assert outcomes == [is_refuted]
