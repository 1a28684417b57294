"""Each allowance for the runtime's rounding prevents a wrong proof."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.cases import Span
from tests.onnx_ops.sketch import Sketch
from tests.rounding.cases import is_sound, labels_proved, limits_proved, needs, segment

pytestmark = pytest.mark.usefixtures("proofs_only")


def test_a_plain_product_needs_a_slack(monkeypatch):
    s = Sketch(1, 8)
    s.MatMul("x", s.weights(8, 4))
    needs(monkeypatch, "DEVIATIONS", lambda: is_sound(s, 0.3))


def test_a_mean_of_equal_values_needs_room(monkeypatch):
    s = Sketch(1, 1, 64, 64, 64)
    s.AveragePool("x", kernel_shape=[64] * 3)
    needs(monkeypatch, "EQUAL_TERMS", lambda: is_sound(s, 0.1, count=0))


def test_weights_sorted_by_sign_need_room(monkeypatch):
    s = Sketch(1, 1, 256, 256)
    halves = s.rng.uniform(1, 4, (16, 2, 2**15))
    s.Conv("x", (halves / halves.sum(2, keepdims=True) * [[1], [-1]]).reshape(16, 1, 256, 256))
    needs(monkeypatch, "SORTED_TERMS", lambda: is_sound(s, 1.0, count=0))


def test_constants_that_cancel_need_room(monkeypatch):
    s = Sketch(1, 1)
    s.Sub(s.Add("x", 4096.0), 4096.0)
    needs(monkeypatch, "FOLDED_CONSTANTS", lambda: is_sound(s, 1e-4, 2e-4))


@pytest.mark.parametrize(("curve", "at"), [("Sigmoid", -17.0), ("Elu", -1e-6)])
def test_a_small_value_of_a_curve_needs_room(monkeypatch, curve, at):
    s = Sketch(1, 4)
    s.Mul(getattr(s, curve)("x"), 2.0)
    needs(monkeypatch, "CURVE_ERROR", lambda: is_sound(s, at * np.array([1, 1.1, 1.2, 1.3])))


def test_the_small_weights_of_a_cubic_resize_need_room(monkeypatch):
    s = Sketch(1, 1, 1, 40)
    s.Resize("x", "", [1.0, 1, 1, 1.7], mode="cubic", coordinate_transformation_mode="align_corners")
    needs(monkeypatch, "CUBIC_WEIGHTS", lambda: is_sound(s, np.arange(40) % 4 == 0, count=0))


def test_a_product_that_underflows_needs_room(monkeypatch):
    s = Sketch(1, 1)
    s.Mul("x", 1e-18)
    needs(monkeypatch, "UNDERFLOW", lambda: is_sound(s, 1e-30, 2e-30))


def test_an_overflow_on_the_way_needs_a_ceiling(monkeypatch):
    s, x = Sketch(1, 1), "x"
    for factor in (1e10, 1e-20, 1e-20):
        x = s.Relu(s.Mul(x, factor))
    s.Min(x, 6.0)
    needs(monkeypatch, "CEILING", lambda: is_sound(s, 1e30, 2e30), math.inf)


class Uncertain(Span):
    def realise(self, point):
        return super().realise(point) + 1e-3

    def enclose(self, low, high):
        return replace(super().enclose(low, high), anchor=self.image, tolerance=1e-3)


def test_the_tolerance_of_an_enclosure_joins_the_slack():
    s = Sketch(1, 1)
    s.Mul("x", 2.0)
    assert not limits_proved(s.model().function(), Uncertain(np.ones((1, 1, 1, 1)), np.zeros((1, 1, 1, 1, 1)))).any()


def is_flip_left_open(head, biases, low, high, labels="largest", label=1):
    """The last score is `x` above its bias, and the others are their biases."""
    s = Sketch(1, 1, 1, 1, 1)
    head(s, s.Conv("x", np.eye(len(biases))[-1].reshape(-1, 1, 1, 1, 1), np.array(biases, float)))
    network = s.model().read_as(None, labels).segmenter((1, 1, 1, 1))
    is_proved, is_flipped = labels_proved(network, segment(network, low, high), np.full((1, 1, 1), label, np.uint8))
    assert is_flipped.all()
    return not is_proved.any()


@pytest.mark.parametrize("kind", ["Softmax", "LogSoftmax"])
def test_scores_that_a_softmax_ties_need_room(monkeypatch, kind):
    def head(s, x):
        return getattr(s, kind)(x, axis=1)

    needs(monkeypatch, "HEAD_TIE", lambda: is_flip_left_open(head, [0, -1, 0], 1e-9, 2e-9, label=2))


def test_scores_without_a_head_need_no_room_for_ties():
    s = Sketch(1, 1, 1, 1, 1)
    s.Mul("x", 2.0)
    network = s.model().read_as(None, "largest").segmenter((1, 1, 1, 1))
    is_proved, is_flipped = labels_proved(network, segment(network, 1e-9, 2e-9), np.ones((1, 1, 1), np.uint8))
    assert is_proved.all() and not is_flipped.any()


def test_a_logit_that_a_sigmoid_takes_for_zero_needs_room(monkeypatch):
    def is_right():
        return is_flip_left_open(lambda s, x: s.Sigmoid(x), [-1, 0], 1e-9, 2e-9, "regions", label=2)

    needs(monkeypatch, "HEAD_TIE", is_right)


def test_scores_that_a_sigmoid_ties_need_room(monkeypatch):
    needs(monkeypatch, "SIGMOID_TIE", lambda: is_flip_left_open(lambda s, x: s.Sigmoid(x), [20, 20], 1.0, 2.0))


def test_smoothing_does_not_shrink_what_a_cancellation_left():
    s = Sketch(1, 1, 11, 11, 11)
    x = s.Sub("x", 1000.0)
    for _ in range(5):
        x = s.Conv(s.Relu(x), s.rng.uniform(0.9, 1.1, (1, 1, 3, 3, 3)) / 27)
    assert is_sound(s, 1000.3 + 1.7e-5, count=0)


def test_residual_blocks_add_up_what_a_cancellation_left(monkeypatch):
    s = Sketch(1, 1)
    x = s.Relu(s.Sub("x", 1000.0))
    for _ in range(24):
        x = s.Add(x, s.Relu(x))
    needs(monkeypatch, "SHARED_FROM", lambda: is_sound(s, 1000.3 + 1.7e-5, count=0), without=math.inf)
