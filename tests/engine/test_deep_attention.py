"""Twelve blocks of attention, as in a UNETR: neither the remainder nor the slack may grow from block to block."""

import numpy as np
import pytest
import torch

from tests.engine.test_transformers import reached
from tests.onnx_ops.sketch import Sketch
from unet_star import tuning
from unet_star.star import TensorStar, reach
from unet_star.star.drift import Drift
from unet_star.star.layers import matmul

TOKENS, WIDTH = 4, 8


def transformer(blocks):
    s = Sketch(1, WIDTH, 1, 1, TOKENS, opset=20)
    x = s.Transpose(s.Reshape("x", [1, WIDTH, TOKENS]), perm=[0, 2, 1])

    def dense(y):
        return s.MatMul(y, s.rng.uniform(-1, 1, (WIDTH, WIDTH)) / WIDTH**0.5)

    for _ in range(blocks):
        y = s.LayerNormalization(x, np.ones(WIDTH), np.zeros(WIDTH))
        scores = s.Mul(s.MatMul(dense(y), s.Transpose(dense(y), perm=[0, 2, 1])), WIDTH**-0.5)
        x = s.Add(x, dense(s.MatMul(s.Softmax(scores), dense(y))))
    s.LayerNormalization(x, np.ones(WIDTH), np.zeros(WIDTH))
    return s


def test_errors_stay_far_below_what_the_parameters_do():
    _, values, play = reached(transformer(12), 1e-3)
    assert play.mean() < 0.3 * np.ptp(values, axis=0).mean()


def test_faint_generators_join_the_remainder(monkeypatch):
    assert reached(transformer(0), 0.01)[0].generator_count
    monkeypatch.setattr(tuning, "REMAINDER_SHARE", 1.0)
    assert not reached(transformer(0), 0.01)[0].generator_count


@pytest.mark.parametrize("are_tokens_equal", [False, True])
def test_the_slack_is_small_and_covers_onnxruntime(are_tokens_equal):
    s = transformer(12)
    network = s.model().function(peel=False)
    image = s.rng.standard_normal((WIDTH, 1, 1, 1 if are_tokens_equal else TOKENS), np.float32)
    star = TensorStar.of(image := np.broadcast_to(image, (WIDTH, 1, 1, TOKENS)), np.zeros((1, 1)))
    drift = Drift.of_input(star.anchor, star.radius, np.float32)
    out = reach(network.graph, TensorStar(star.anchor, {}, star.predicate, star.dtype, drift=drift))
    slack = out.slack().numpy()
    assert (8 * np.abs(network.run(image) - out.anchor.numpy()) < slack).all() and slack.max() < 0.01


@pytest.mark.parametrize(
    "entries, deviation",
    [([-1.0, 1, 2, 3], 2), ([-1.0, -1, -1, -1], 4), ([0.1, 0.2, 0.3, 0.4], 4), ([-1.0, -1, 1, 1], 8**0.5)],
)
@pytest.mark.parametrize("axis", [2, 3])
def test_a_products_terms_share_their_errors_if_they_may_be_equal_or_are_probabilities(entries, deviation, axis):
    anchor = torch.tensor(entries).view(1, 1, 1, 4).movedim(3, axis)
    drift = Drift(torch.ones_like(anchor), anchor, lambda: torch.zeros_like(anchor), np.float32)
    assert float(matmul._passed(drift, axis, torch.ones_like(anchor).mT)) == pytest.approx(deviation)


def test_the_slack_covers_products_of_multiples_of_one_rounded_number():
    s = Sketch(1, 32, 1, 4, opset=20)
    x = s.MatMul(s.LayerNormalization("x", np.ones(4), np.zeros(4)), np.array([[0.1], [0.03], [0.02], [0.01]]))
    x = s.Sub(s.Relu(s.Add(x, 513.0)), 512.0)
    for _ in range(3):
        y = s.MatMul(x, np.linspace(-1, 1, 64)[None] * (3 / 64) ** 0.5)
        x = s.Relu(s.MatMul(y, s.Transpose(y, perm=[0, 1, 3, 2])))
    network = s.model().function(peel=False)
    star = TensorStar.of(image := s.rng.standard_normal(network.graph.input_shape, np.float32), np.zeros((1, 1)))
    drift = Drift.of_input(star.anchor, star.radius, np.float32)
    out = reach(network.graph, TensorStar(star.anchor, {}, star.predicate, star.dtype, drift=drift))
    assert (8 * np.abs(network.run(image) - out.anchor.numpy()) < out.slack().numpy()).all()
