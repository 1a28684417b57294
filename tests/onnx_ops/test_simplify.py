"""Constant scalings go into neighbouring weights exactly where that changes nothing."""

import pytest

from tests.onnx_ops.sketch import Sketch, agree, kinds


def scaled(s, x, channels, shift=True):
    x = s.Mul(x, s.weights(channels, 1, 1))
    return s.Add(x, s.weights(channels, 1, 1)) if shift else x


@pytest.mark.parametrize(
    "kind, pads, shift, folded",
    [
        ("Conv", [0, 0, 0, 0], True, True),
        ("Conv", [1, 1, 1, 1], False, True),
        ("Conv", [1, 0, 0, 0], True, False),
        ("Conv", [0, 0, 0, 1], True, False),
        ("ConvTranspose", [0, 0, 0, 0], False, True),
        ("ConvTranspose", [0, 0, 0, 0], True, False),
    ],
)
def test_around_a_grouped_convolution(kind, pads, shift, folded):
    s = Sketch(1, 4, 5, 5)
    weights = s.weights(6, 2, 3, 3) if kind == "Conv" else s.weights(4, 3, 3, 3)
    scaled(s, getattr(s, kind)(scaled(s, "x", 4, shift), weights, s.weights(6), group=2, pads=pads), 6)
    assert kinds(agree(s)) == ([kind] if folded else ["Affine", kind])


def test_a_tensor_with_two_readers_keeps_its_value():
    s = Sketch(1, 2, 4, 4)
    y = s.conv("x", 2, 2, rank=2)
    s.Add(s.Relu(scaled(s, y, 2)), y)
    assert kinds(agree(s)) == ["Conv", "Affine", "Relu", "Add"]


def test_a_scale_goes_into_all_of_its_readers():
    s = Sketch(1, 2, 4, 4)
    x = s.Div("x", 1000.0)
    s.Add(s.conv(x, 2, 3, rank=2), s.conv(x, 2, 3, rank=2))
    assert kinds(agree(s)) == ["Conv", "Conv", "Add"]


def test_dense_layers_take_in_reshapes_and_transposes():
    s = Sketch(1, 3, 4, 5)
    flat = s.Flatten(s.Transpose(scaled(s, s.Relu(s.conv("x", 3, 2, rank=2)), 2), perm=[0, 2, 3, 1]))
    image = s.Transpose(s.Reshape(s.MatMul(flat, s.weights(40, 24)), [1, 3, 4, 2]), perm=[0, 3, 1, 2])
    s.conv(scaled(s, image, 2), 2, 1, rank=2)
    assert kinds(agree(s)) == ["Conv", "Relu", "Dense", "Conv"]
