"""Formulas that exporters spell out become one layer, and formulas that only look like them do not."""

import numpy as np
import pytest

from onnx_ops import UnsupportedError
from tests.onnx_ops.sketch import Sketch, agree, kinds

SPACE = [2, 3, 4]


def gelu(s, x, one=1.0):
    return s.Mul(s.Mul(x, s.Add(s.Erf(s.Div(x, np.sqrt(2))), one)), 0.5)


def tanh_gelu(s, x, cubic=0.044715):
    inner = s.Mul(np.sqrt(2 / np.pi), s.Add(x, s.Mul(cubic, s.Pow(x, 3.0))))
    return s.Mul(s.Mul(0.5, x), s.Add(1.0, s.Tanh(inner)))


def centred_norm(s, x, axes=SPACE, variance_axes=None):
    centred = s.Sub(x, s.ReduceMean(x, axes=axes))
    return s.Div(centred, s.Sqrt(s.Add(s.ReduceMean(s.Pow(centred, 2.0), axes=variance_axes or axes), 1e-3)))


def keras_norm(s, x, axes, scale, shift):
    mean = s.ReduceMean(x, axes=axes)
    centred = s.Sub(x, mean)
    gain = s.Mul(s.Reciprocal(s.Sqrt(s.Add(s.ReduceMean(s.Mul(centred, centred), axes=axes), 1e-3))), scale)
    return s.Add(s.Mul(x, gain), s.Sub(shift, s.Mul(mean, gain)))


def moments_norm(s, x):
    mean = s.GlobalAveragePool(x)
    unbiased = s.Mul(s.Sub(s.GlobalAveragePool(s.Mul(x, x)), s.Mul(mean, mean)), 24 / 23)
    return s.Mul(s.Pow(s.Add(unbiased, 1e-2), -0.5), s.Sub(x, mean))


def keras_group_norm(s, x):
    grouped = s.Reshape(s.Transpose(x, perm=[0, 2, 3, 4, 1]), [1, 2, 3, 4, 2, 2])
    return s.Reshape(keras_norm(s, grouped, [1, 2, 3, 5], s.weights(2, 2), s.weights(2, 2)), [1, 2, 3, 4, 4])


def torch_group_norm(s, x):
    return s.Reshape(s.InstanceNormalization(s.Reshape(x, [0, 2, -1]), np.ones(2), np.zeros(2)), s.Shape(x))


@pytest.mark.parametrize(
    "formula, layer",
    [
        (gelu, "gelu"),
        (tanh_gelu, "gelu_tanh"),
        (lambda s, x: s.Mul(x, s.Sigmoid(x)), "silu"),
        (lambda s, x: s.Mul(s.Sigmoid(s.Mul(x, 1.702)), x), "silu"),
        (centred_norm, 4),
        (lambda s, x: centred_norm(s, x, [1, 2, 3, 4]), 1),
        (lambda s, x: s.Reshape(centred_norm(s, s.Reshape(x, [1, 2, -1]), [-1]), s.Shape(x)), 2),
        (lambda s, x: keras_norm(s, x, SPACE, s.weights(4, 1, 1, 1), s.weights(4, 1, 1, 1)), 4),
        (moments_norm, 4),
        (keras_group_norm, 2),
        (torch_group_norm, 2),
    ],
)
def test_a_formula_becomes_one_layer(formula, layer):
    s = Sketch(1, 1, 2, 3, 4)
    formula(s, s.Add(s.conv("x", 1, 4), 0.3))
    conv, found, *rest = agree(s).nodes
    assert (found.layer.name if isinstance(layer, str) else found.layer.groups) == layer
    assert [type(node.layer).__name__ for node in rest] in ([], ["Affine"])


@pytest.mark.parametrize(
    "formula",
    [
        lambda s: centred_norm(s, "x", variance_axes=[3, 4]),
        lambda s: s.Div("x", s.Sqrt(s.Add(s.ReduceMean(s.Mul("x", "x"), axes=SPACE), 1e-3))),
    ],
)
def test_a_near_miss_is_no_normalisation(formula):
    s = Sketch(1, 2, 2, 3, 4)
    formula(s)
    assert "Normalise" not in kinds(agree(s))


def test_a_near_miss_of_a_gelu_is_refused():
    gelu(s := Sketch(1, 2, 2, 3, 4), "x", one=1.001)
    with pytest.raises(UnsupportedError, match="only as part of"):
        s.model().function()


def test_another_cubic_is_not_a_gelu():
    s = Sketch(1, 2, 3)
    tanh_gelu(s, "x", cubic=0.0447)
    assert "Product" in kinds(agree(s))


def test_a_gelu_whose_constants_cancel_is_refused():
    s = Sketch(1, 4)
    s.Mul(s.Mul("x", s.Sub(s.Add(s.Erf(s.Div("x", np.sqrt(2))), 4097.0), 4096.0)), 0.5)
    with pytest.raises(UnsupportedError, match="cancel"):
        s.model().function()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda s, x: s.Sub(s.Add(x, 4096.0), 4096.0),
        lambda s, x: s.Sub(s.Mul(x, 4097.0), s.Mul(x, 4096.0)),
        lambda s, x: s.Mul(s.Mul(x, 2.0**-100), 2.0**100),
    ],
)
@pytest.mark.parametrize("place", ["gate", "mean", "variance"])
def test_a_formula_that_hides_a_rounding_stays_spelt_out(spoil, place):
    s = Sketch(1, 2, 2, 3, 4)

    def at(name, x):
        return spoil(s, x) if name == place else x

    if place == "gate":
        s.Mul("x", at("gate", s.Sigmoid("x")))
    else:
        centred = s.Sub("x", at("mean", s.ReduceMean("x", axes=SPACE)))
        s.Div(centred, s.Sqrt(s.Add(at("variance", s.ReduceMean(s.Mul(centred, centred), axes=SPACE)), 1e-3)))
    assert "Product" in kinds(agree(s, tolerance=1e-2))
