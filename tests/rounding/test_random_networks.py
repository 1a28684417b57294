"""On random networks of every family, nothing that onnxruntime does is proved impossible."""

import numpy as np
import pytest

from tests.engine.cases import Span
from tests.onnx_ops.sketch import Sketch
from tests.rounding.cases import labels_proved, limits_proved, some_members
from unet_star import rounding
from unet_star.errors import NoEnclosure
from unet_star.search import cascade
from unet_star.star.layers import relu

pytestmark = pytest.mark.usefixtures("proofs_only")

SHAPE, NARROW, WIDE = (2, 2, 4, 4), 1e-6, 0.3


def pick(s, *choices):
    return choices[s.rng.integers(len(choices))]


def dense(s, x):
    hidden = s.Relu(s.Gemm(s.Flatten(x), s.weights(24, 64), s.weights(24), transB=1))
    return s.Reshape(s.MatMul(hidden, s.weights(64, 24).T), [1, *SHAPE])


def convolution(s, x):
    low = s.LeakyRelu(s.conv(x, 2, 3, strides=[2, 2, 2]), alpha=pick(s, 0.1, -0.5, 1.5))
    up = s.ConvTranspose(low, s.weights(3, 2, 2, 2, 2), s.weights(2), strides=[2, 2, 2])
    return s.conv(s.Concat(x, up, axis=1), 4, 2)


def batch_norm(s, x):
    mean = pick(s, 1, 100) * s.weights(2)
    return s.Relu(s.BatchNormalization(s.conv(x, 2, 2), np.ones(2), mean + s.weights(2), mean, np.ones(2)))


def pool(s, x):
    window = {"kernel_shape": [1, 2, 2], "pads": [0, 0, 0, 0, 1, 1]}
    return s.Add(s.AveragePool(s.MaxPool(x, **window), **window), s.GlobalAveragePool(x))


def resize(s, x):
    mode = pick(s, "nearest", "linear", "cubic")
    larger = s.Resize(s.Reshape(x, [1, 4, 4, 4]), "", "", [1, 4, 7, 9], mode=mode)
    return s.Reshape(s.Resize(s.Relu(larger), "", "", [1, 4, 4, 4], mode=mode), [1, *SHAPE])


def smooth(s, x):
    return pick(s, s.Sigmoid, s.Tanh, s.Elu, s.Selu, s.Gelu, s.HardSwish)(s.Mul(x, pick(s, 1.0, 8.0)))


def product(s, x):
    return s.Mul(x, pick(s, s.Sigmoid, s.Relu, s.Identity)(s.conv(x, 2, 2)))


def normalisation(s, x):
    x = s.Add(x, pick(s, 0.0, 20.0))
    if pick(s, True, False):
        return s.InstanceNormalization(x, 1 + s.weights(2), s.weights(2))
    return s.LayerNormalization(x, np.ones(4), s.weights(4))


def scalings(s, x):
    factor, shift = pick(s, 1e-6, 3.0, 1e6), pick(s, 0.1, 3000.0)
    return s.Relu(s.Sub(s.Div(s.Mul(s.Add(x, shift), factor), factor), shift))


def elementary(s, x):
    positive = s.Add(s.Exp(s.Mul(s.conv(x, 2, 2), 0.3)), 0.5)
    return s.Add(s.Div(x, positive), pick(s, s.Log, s.Sqrt, lambda y: s.Pow(y, 1.3))(positive))


def attention(s, x):
    scores = s.MatMul(x, s.Transpose(s.conv(x, 2, 2), perm=[0, 1, 2, 4, 3]))
    return s.MatMul(s.Softmax(s.Add(scores, pick(s, 0.0, 30.0))), x)


LINEAR_OR_RELU = [dense, convolution, batch_norm, pool, resize, scalings]
PLAIN = [*LINEAR_OR_RELU, smooth, product, normalisation]
FAMILIES = [*PLAIN, elementary, attention]


def grown(family, seed, others=PLAIN):
    """One block of the family and one of any, and then two scores for each of eight voxels."""
    s = Sketch(1, *SHAPE, opset=20, seed=seed)
    return s, s.conv(pick(s, *others)(s, family(s, "x")), 2, 2, kernel=1, strides=[2, 2, 1])


def random_set(s, radius):
    parameters = pick(s, 1, 3)
    return Span(s.rng.standard_normal(SHAPE), radius * s.rng.standard_normal((parameters, *SHAPE)) / parameters)


def limits(family, radius, room=0.0, others=PLAIN):
    s, _ = grown(family, FAMILIES.index(family) + 10 * (radius == WIDE), others)
    method = "star" if radius == WIDE else "exact"
    return limits_proved(s.model().function(), random_set(s, radius), room, method=method)


@pytest.fixture
def by_crown(monkeypatch):
    """Counts the runs of CROWN, which takes over where there is no star."""

    def no_star(*_):
        raise NoEnclosure("planted")

    runs, refute = [], cascade.refute_by_crown
    monkeypatch.setattr(cascade, "output_star", no_star)
    monkeypatch.setattr(cascade.input_splitting, "may_help", lambda *_: False)
    monkeypatch.setattr(cascade, "refute_by_crown", lambda found: runs.append(found) or refute(found))
    return runs


@pytest.mark.usefixtures("either_generators")
@pytest.mark.parametrize("radius", [NARROW, WIDE])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_value_that_was_reached_is_never_ruled_out(family, radius):
    assert not limits(family, radius).any()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_value_a_little_further_is_ruled_out(family):
    assert limits(family, NARROW, room=0.1).mean() > 0.9


@pytest.mark.usefixtures("either_generators")
@pytest.mark.parametrize("radius", [NARROW, WIDE])
@pytest.mark.parametrize("family", LINEAR_OR_RELU)
def test_crown_rules_out_no_value_that_was_reached(by_crown, family, radius):
    assert not limits(family, radius, others=LINEAR_OR_RELU).any() and by_crown


@pytest.mark.parametrize("family", [dense, batch_norm, product, normalisation, elementary, attention])
def test_a_slack_that_is_too_small_is_seen(monkeypatch, family):
    monkeypatch.setattr(rounding, "DEVIATIONS", 0.01)
    assert limits(family, NARROW).any()


def test_a_slack_that_is_too_small_is_seen_in_crown(by_crown, monkeypatch):
    monkeypatch.setattr(rounding, "DEVIATIONS", 0.01)
    assert limits(convolution, NARROW, others=LINEAR_OR_RELU).any() and by_crown


def test_a_range_that_is_too_narrow_is_seen(monkeypatch):
    cheap = relu._cheap_ranges
    monkeypatch.setattr(relu, "_cheap_ranges", lambda *where: tuple(end / 2 for end in cheap(*where)))
    assert limits(convolution, WIDE).any()


def wrong_labels(family, radius, rule):
    """A constant for each score puts half of the voxels at a tie where their margin is least, and the others apart."""
    s, scores = grown(family, 20 + FAMILIES.index(family))
    members, plain = random_set(s, radius), s.model().function()
    seen = np.array([plain.run(members.realise(point)) for point in some_members(members.parameters)])
    apart = np.arange(8).reshape(seen.shape[2:]) % 2 * (10 + 10 * abs(seen).max())
    if rule == "regions":
        s.Sigmoid(s.Add(scores, (apart - seen.min(0))[None]))
    else:
        shifted = s.Add(scores, np.stack([0 * apart, apart - (seen[:, 1] - seen[:, 0]).min(0)])[None])
        pick(s, s.Identity, lambda x: s.Softmax(x, axis=1), lambda x: s.LogSoftmax(x, axis=1))(shifted)
    network = s.model().read_as(None, rule).segmenter(SHAPE)
    labels = np.full(seen.shape[2:], 3 if rule == "regions" else 1, np.uint8)
    is_proved, is_flipped = labels_proved(network, members, labels, method="star" if radius == WIDE else "exact")
    assert is_flipped.any() and (radius == WIDE or is_proved.any())
    return is_proved & is_flipped


@pytest.mark.parametrize("rule", ["largest", "regions"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_voxel_that_flipped_is_never_robust(monkeypatch, family, rule):
    assert not wrong_labels(family, WIDE, rule).any()
    monkeypatch.setattr("unet_star.tuning.SMALL_NETWORK", -1)
    assert not wrong_labels(family, NARROW, rule).any()


@pytest.mark.parametrize("rule", ["largest", "regions"])
def test_a_slack_that_is_too_small_is_seen_in_labels(monkeypatch, rule):
    monkeypatch.setattr(rounding, "DEVIATIONS", 0.01)
    monkeypatch.setattr(rounding, "HEAD_TIE", 0)
    assert any(wrong_labels(family, NARROW, rule).any() for family in FAMILIES)
