"""One error that many paths share: no sum shrinks it, wherever it comes from and whatever lies beside it."""

import numpy as np
import pytest

from tests.onnx_ops.sketch import Sketch, lowered
from tests.rounding.cases import MIXED, behind_a_long_sum, needs, slack_at

BOX = np.full((3, 3, 3), 1 / 27)
BELL = np.einsum("z,y,x->zyx", *[[0.25, 0.5, 0.25]] * 3)
SIZE = (11, 11, 13)


def is_covered(sketch, images):
    network = sketch.model().function()
    for image in images:
        image = np.float32(image).reshape(network.graph.input_shape)
        if not (np.abs(network.run(image) - lowered(network.graph, image)) <= slack_at(network, image)).all():
            return False
    return True


def air():
    """Flat, but for one bright voxel."""
    for level in (-999.9, -999.77, -999.63):
        image = np.full(SIZE, level)
        image[0, 0, 0] = 40
        yield image


def smoothed(s, x, channels, kernel, kind="Conv"):
    for _ in range(5):
        x = getattr(s, kind)(s.Relu(x), np.tile(kernel, (channels, 1, 1, 1, 1)), group=channels, pads=[1] * 6)
    return x


def windows(s, *biases):
    return s.Conv("x", np.full((len(biases), 1, 1, 1, 1), 1.001), np.array(biases))


@pytest.mark.parametrize(("kernel", "kind"), [(BOX, "Conv"), (BELL, "Conv"), (BOX, "ConvTranspose")])
@pytest.mark.parametrize("name", ["AVERAGING_POWER", "LEAST_AVERAGING"])
def test_air_that_is_smoothed_beside_a_large_channel(monkeypatch, name, kernel, kind):
    def is_right():
        s = Sketch(1, 1, *SIZE)
        dented = np.where(np.arange(27).reshape(3, 3, 3), kernel, -1e-3)
        smoothed(s, windows(s, 1001.0, 2000.0), 2, dented, kind)
        return is_covered(s, air())

    needs(monkeypatch, name, is_right, without=1e20)


@pytest.mark.parametrize("name", ["SHARED_FROM", "FAR_VALUES"])
def test_air_under_a_kernel_of_mixed_signs_beside_a_bright_voxel(monkeypatch, name):
    s = Sketch(1, 1, *SIZE)
    smoothed(s, windows(s, 1001.0), 1, MIXED)
    needs(monkeypatch, name, lambda: is_covered(s, air()), without=1e20)


@pytest.mark.parametrize("kernel", [BOX, MIXED])
def test_a_cancellation_after_a_normalisation(kernel):
    s = Sketch(1, 1, *SIZE)
    x = s.InstanceNormalization("x", np.ones(1), np.array([40000.0]))
    smoothed(s, s.Sub(s.Relu(x), 39999.5), 1, kernel)
    assert is_covered(s, air())


def test_the_error_of_a_normalisation_s_mean_is_smoothed():
    s = Sketch(1, 1, 32, 32, 32)
    smoothed(s, s.InstanceNormalization("x", np.ones(1), np.array([0.1])), 1, BOX)
    image = np.full((32, 32, 32), -999.77)
    image[0, 0] += 30
    assert is_covered(s, [image])


def test_copies_of_a_channel_are_averaged_beside_a_large_one():
    s = Sketch(1, 1, 1, 1, 1)
    x = windows(s, *[1001.0] * 31, 2000.0)
    mixing = np.pad(s.rng.uniform(0.9, 1.1, (31, 31)) / 31, (0, 1))
    mixing[-1, -1] = 1
    for _ in range(4):
        x = s.Conv(s.Relu(x), mixing.reshape(32, 32, 1, 1, 1))
    assert is_covered(s, [-999.9, -999.77, -999.63])


def test_a_cancellation_after_a_normalisation_goes_through_products():
    s = Sketch(1, 4)
    x = s.Slice(s.LayerNormalization("x", np.ones(4), np.zeros(4)), [3], [4], [1])
    x = s.Sub(s.Relu(s.Add(x, 512.0)), 512.0)
    for _ in range(4):
        spread = s.rng.permutation(np.linspace(-1, 1, 256))[None] / 9
        shift = s.rng.permutation(np.linspace(-3, 3, 256))[None]
        shift -= spread * (shift * spread).sum() / np.square(spread).sum()
        row = s.Add(s.MatMul(x, spread), shift / 30)
        x = s.MatMul(row, s.Reshape(s.Add(s.Mul(x, 1e-6), spread), [256, 1]))
    assert is_covered(s, np.random.default_rng(0).normal(0, 1, (6, 4)))


def test_a_mean_that_is_taken_axis_by_axis_needs_room(monkeypatch):
    s = Sketch(1, 1, 1, 20000, 3)

    def mean(x):
        return s.ReduceMean(s.ReduceMean(x, axes=[3]), axes=[4])

    centred = s.Sub("x", mean("x"))
    s.Div(centred, s.Sqrt(s.Add(mean(s.Mul(centred, centred)), 1e-2)))
    needs(monkeypatch, "SHARED_MEAN", lambda: is_covered(s, [np.full(60000, 1.1)]))


def test_the_one_error_of_a_long_sum_is_followed_through_the_network(monkeypatch):
    sketch, image = behind_a_long_sum()
    needs(monkeypatch, "LONG_SUM", lambda: is_covered(sketch, [image]), without=np.inf)
