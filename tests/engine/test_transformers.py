"""Each layer kind's rule against onnxruntime."""

import itertools
import math

import numpy as np
import pytest
import torch

from specs.input_set import Enclosure, Fields, Voxels
from tests.engine.cases import corners_and_samples
from tests.onnx_ops.sketch import Sketch, lowered, unet
from unet_star import tuning
from unet_star.errors import NoEnclosure
from unet_star.graph.rewrite import UpThenConv, simplified
from unet_star.star import TensorStar, reach


def windows(rng, shape, radius):
    """A star with generators on every corner voxel, on a few others, in a small box, and everywhere."""
    corners = [(rng.integers(shape[0]), *at) for at in itertools.product(*({0, n - 1} for n in shape[1:]))]
    index = np.append(np.ravel_multi_index(np.transpose(corners), shape), rng.integers(math.prod(shape), size=4))
    size = np.minimum(shape[1:], 2)
    terms = (
        Voxels(index, radius * rng.uniform(-1, 1, len(index))),
        Fields(radius * rng.uniform(-1, 1, (2, shape[0], *size)), tuple(rng.integers(shape[1:] - size + 1))),
        Fields(radius * rng.uniform(-1, 1, (1, *shape))),
    )
    return Enclosure(rng.standard_normal(shape), terms)


def reached(sketch, radius, rewrite=lambda graph: graph, dtype=torch.float64):
    """Asserts that the output star holds onnxruntime's values, each with its own input's variables.

    Gives the star, the values, and how far the other variables and the remainder can move each entry.
    """
    network = sketch.model().function(peel=False)
    enclosure = windows(sketch.rng, network.graph.input_shape, radius)
    star = TensorStar.enclosing(enclosure, dtype)
    out, count = reach(rewrite(network.graph), star), enclosure.variables
    points = corners_and_samples(sketch.rng, count, 16)
    images = enclosure.anchor + np.tensordot(points, star.generators.numpy(), 1)
    values, generators = np.array([network.run(image) for image in images]), out.generators.double().numpy()
    play = np.abs(generators[count:]).sum(0) + (0 if out.remainder is None else out.remainder.numpy())
    rounding = 1e-5 * max(np.abs(values).max(), 1)
    missed = np.abs(values - out.anchor.numpy() - np.tensordot(points, generators[:count], 1))
    assert (missed - play).max() <= rounding
    np.testing.assert_allclose(out.radius, play + np.abs(generators[:count]).sum(0), atol=rounding)
    return out, values, play


def assert_linear(sketch, **choices):
    _, values, play = reached(sketch, 1.0, **choices)
    assert not play.any() and np.ptp(values, axis=0).any()


def random_geometry(seed):
    rng = np.random.default_rng(seed)
    rank, group = 2 + (seed % 4 > 0), int(rng.choice([1, 1, 2, 4]))
    kernel, strides = rng.integers(1, 5, rank), rng.integers(1, 4, rank)
    attributes = {
        "group": group,
        "strides": strides.tolist(),
        "dilations": rng.integers(1, 3, rank).tolist(),
        "pads": rng.integers(np.tile(kernel, 2)).tolist(),
    }
    s = Sketch(1, 4, *rng.integers(7, 10, rank).tolist(), seed=seed)
    # A first layer with a stride leaves windows whose origins differ modulo the next one's.
    x = s.conv("x", 4, 4, rank=rank, pads=[4] * 2 * rank, strides=[2] * rank) if seed % 2 else "x"
    return s, x, kernel, attributes


@pytest.mark.parametrize("seed", range(12))
def test_conv_is_exact(seed):
    s, x, kernel, attributes = random_geometry(seed)
    s.Conv(x, s.weights(8, 4 // attributes["group"], *kernel), s.weights(8), **attributes)
    assert_linear(s)


@pytest.mark.parametrize("seed", range(12))
def test_conv_transpose_is_exact(seed):
    s, x, kernel, attributes = random_geometry(seed)
    extra = s.rng.integers(attributes["strides"]).tolist()
    s.ConvTranspose(x, s.weights(4, 1, *kernel), s.weights(attributes["group"]), output_padding=extra, **attributes)
    assert_linear(s)


def resize(mode, coordinates, *scales):
    return lambda s, x: s.Resize(x, "", [1.0, 1.0, *scales], mode=mode, coordinate_transformation_mode=coordinates)


LINEAR = {
    "affine": lambda s, x: s.Add(s.Mul(x, s.weights(1, 4, 3, 5, 6)), s.weights(1, 4, 1, 1, 6)),
    "add": lambda s, x: s.Add(x, s.conv(x, 4, 4)),
    "add itself": lambda s, x: s.conv(s.Add(y := s.conv(x, 4, 4), s.Add(y, y)), 4, 2),
    "add twice": lambda s, x: s.Concat(s.Add(y := s.conv(x, 4, 4), x), s.Add(y, s.conv(x, 4, 4)), axis=1),
    "concat channels": lambda s, x: s.conv(s.Concat(x, s.conv(x, 4, 3), x, axis=1), 11, 2),
    "concat rows": lambda s, x: s.conv(s.Concat(x, s.conv(x, 4, 4), axis=3), 4, 2),
    "nearest": resize("nearest", "asymmetric", 2.0, 1.5, 0.5),
    "trilinear": resize("linear", "half_pixel", 2.0, 2.0, 2.0),
    "aligned": resize("linear", "align_corners", 1.0, 0.6, 2.5),
    "average": lambda s, x: s.AveragePool(x, kernel_shape=[2, 3, 2], strides=[1, 2, 2], pads=[0, 1, 1] * 2),
    "reflect": lambda s, x: s.Pad(x, [0, 0, 1, 2, 0, 0, 0, 0, 3, 2], mode="reflect"),
    "slice": lambda s, x: s.Slice(x, [1, 4, 1], [3, 0, 6], [1, 3, 4], [1, -1, 2]),
    "transpose": lambda s, x: s.conv(s.Transpose(x, perm=[0, 3, 4, 1, 2]), 5, 2),
    "dense": lambda s, x: s.Gemm(s.Flatten(x), s.weights(5, 360), s.weights(5), transB=1),
}


def sketched(build, seed=0):
    s = Sketch(1, 2, 3, 5, 6, opset=20, seed=seed)
    build(s, s.conv("x", 2, 4))
    return s


@pytest.mark.parametrize("name", LINEAR)
def test_other_linear_layers_are_exact(name):
    assert_linear(sketched(LINEAR[name]))


@pytest.mark.parametrize("pads", [[1] * 6, [0] * 6, [2, 0, 1, 0, 2, 1]])
def test_fusing_an_upsampling_with_the_next_convolution_is_exact(pads):
    s = Sketch(1, 2, 4, 6, 6)
    low = s.conv("x", 2, 3, strides=[2, 2, 2])
    up = s.ConvTranspose(low, s.weights(3, 4, 2, 2, 2), s.weights(4), strides=[2, 2, 2])
    s.conv(s.Concat("x", up, axis=1), 6, 2, pads=pads)
    assert any(isinstance(node.layer, UpThenConv) for node in simplified(s.model().function().graph).nodes)
    assert_linear(s, rewrite=simplified)


def group_norm(s, x):
    groups = s.InstanceNormalization(s.Reshape(x, [1, 2, -1]), np.ones(2), np.zeros(2))
    return s.Reshape(groups, [1, 4, 3, 5, 6])


CURVES = {
    "sigmoid": lambda s, x: s.Sigmoid(x),
    "tanh": lambda s, x: s.Tanh(x),
    "elu": lambda s, x: s.Elu(x),
    "steep elu": lambda s, x: s.Elu(x, alpha=2.5),
    "gelu": lambda s, x: s.Gelu(x),
    "gelu by tanh": lambda s, x: s.Gelu(x, approximate="tanh"),
    "silu": lambda s, x: s.Mul(x, s.Sigmoid(x)),
}


def attention(s, x):
    scores = s.MatMul(s.conv(x, 4, 4), s.Transpose(x, perm=[0, 1, 2, 4, 3]))
    return s.MatMul(s.Softmax(scores), x)


SMOOTH = CURVES | {
    "softmax": lambda s, x: s.Neg(s.Softmax(x, axis=1)),
    "masked softmax": lambda s, x: s.Neg(s.Softmax(s.Add(x, [0, -100.0, 0, 0, -1e4, 0]))),
    "matrix product": lambda s, x: s.MatMul(x, s.Transpose(s.conv(x, 4, 4), perm=[0, 1, 2, 4, 3])),
    "attention": attention,
    "product": lambda s, x: s.Mul(x, s.conv(x, 4, 4)),
    "gate": lambda s, x: s.Mul(x, s.Sigmoid(s.conv(x, 4, 1))),
    "instance norm": lambda s, x: s.InstanceNormalization(x, s.weights(4), s.weights(4)),
    "group norm": group_norm,
}
KINKED = {
    "relu": lambda s, x: s.Relu(x),
    "leaky": lambda s, x: s.LeakyRelu(x, alpha=0.2),
    "prelu": lambda s, x: s.PRelu(x, np.reshape([-0.7, 0.0, 1.0, 2.5], (4, 1, 1, 1))),
    "clip": lambda s, x: s.Clip(x, -0.5, 1.0),
    "max pool": lambda s, x: s.MaxPool(x, kernel_shape=[2, 3, 2], strides=[2, 2, 2], pads=[1, 1, 0] * 2),
}
NONLINEAR = SMOOTH | KINKED


@pytest.mark.parametrize("radius", [0.05, 1.0, 40.0])
@pytest.mark.parametrize("name", NONLINEAR)
def test_a_nonlinear_layer_is_enclosed(name, radius):
    assert reached(sketched(NONLINEAR[name]), radius)[2].any()


@pytest.mark.parametrize("name", NONLINEAR)
def test_a_narrow_set_stays_narrow(name):
    _, values, play = reached(sketched(NONLINEAR[name]), 0.01)
    assert play.mean() < 0.05 * np.ptp(values, axis=0).mean()


@pytest.mark.parametrize("variables", [1, 1024])
@pytest.mark.parametrize("name", [*NONLINEAR, "add", "concat rows", "affine", "trilinear", "dense"])
def test_errors_of_an_earlier_layer_are_carried(name, variables, monkeypatch):
    monkeypatch.setattr(tuning, "ERROR_VARIABLES", variables)  # with one, nearly all errors stay in the remainder
    s = sketched(lambda s, x: (NONLINEAR | LINEAR)[name](s, s.Tanh(x)), seed=1)
    out = reached(s, 0.7, dtype=torch.float32)[0]
    assert variables > 1 or out.remainder.any()


@pytest.mark.parametrize("name", CURVES)
def test_a_curves_band_holds_and_touches_it_on_any_range(name):
    s = Sketch(1, 1, 1, 1, 400, opset=20)
    CURVES[name](s, "x")
    network = s.model().function(peel=False)
    centre, radius = s.rng.normal(0, 2, (1, 1, 1, 400)), 10 ** s.rng.uniform(-2, 2, (1, 1, 1, 400))
    out = reach(network.graph, TensorStar.of(centre, radius[None]))
    anchor, slope = out.anchor.numpy(), out.generators[0].numpy()
    missed = np.max([abs(network.run(centre + v * radius) - anchor - v * slope) for v in np.linspace(-1, 1, 301)], 0)
    play = out.radius.numpy() - abs(slope)
    assert (missed <= play + 2e-6 * (1 + radius)).all()
    assert (play <= missed + 0.02 * radius**2 + 1e-6)[radius < 3].all()


ELEMENTARY = {
    "exp": lambda s: s.Exp("x"),
    "log": lambda s: s.Log("x"),
    "root": lambda s: s.Sqrt("x"),
    "reciprocal": lambda s: s.Div(1.0, "x"),
    "negative reciprocal": lambda s: s.Reciprocal(s.Neg("x")),
    "convex power": lambda s: s.Pow("x", 1.3),
    "negative power": lambda s: s.Pow("x", -0.7),
}


@pytest.mark.parametrize("name", ELEMENTARY)
def test_an_elementary_functions_band_holds_and_touches_it(name):
    ELEMENTARY[name](s := Sketch(1, 1, 1, 1, 400))
    network, centre = s.model().function(), 10 ** s.rng.uniform(-2, 0.5, (1, 1, 1, 400))
    radius = centre * s.rng.uniform(0, 0.9, centre.shape) * (s.rng.random(centre.shape) > 0.1)
    out = reach(network.graph, TensorStar.of(centre, radius[None]))
    anchor, slope = out.anchor.numpy(), out.generators[0].numpy()
    missed = np.max([abs(network.run(centre + v * radius) - anchor - v * slope) for v in np.linspace(-1, 1, 301)], 0)
    play, rounded = out.radius.numpy() - abs(slope), 2e-6 * (1 + abs(anchor) + abs(slope))
    assert (missed <= play + rounded).all() and (play <= 1.01 * missed + rounded).all()


@pytest.mark.parametrize("name", [*ELEMENTARY][1:])
def test_a_set_that_leaves_the_domain_gets_no_star(name):
    ELEMENTARY[name](s := Sketch(1, 2))
    with pytest.raises(NoEnclosure, match="may reach zero"):
        reach(s.model().function().graph, TensorStar.of(np.ones((2, 1, 1, 1)), np.full((1, 2, 1, 1, 1), 1.1)))


@pytest.mark.parametrize("variables", [0, 1024])
def test_a_matrix_products_error_holds_at_every_corner_and_beats_the_boxes(variables, monkeypatch):
    monkeypatch.setattr(tuning, "ERROR_VARIABLES", variables)
    s = Sketch(40, 1, 4, y=(40, 4, 1))
    s.MatMul("x", "y")
    graph = s.model().function().graph
    generators = s.rng.standard_normal((8, *graph.input_shape))
    star = TensorStar.of(np.zeros(graph.input_shape), generators)
    corners = np.tensordot(list(itertools.product([-1, 1], repeat=8)), generators, 1)
    largest = np.max([abs(lowered(graph, corner)) for corner in corners], 0)
    radius = reach(graph, star).radius.numpy()
    assert (largest <= radius).all() and radius.sum() < 0.6 * lowered(graph, star.radius.numpy()).sum()


@pytest.mark.parametrize("kind", ["product", "instance norm", "softmax"])
@pytest.mark.parametrize("radius", [0.02, 0.3, 3.0])
def test_second_order_terms_are_enclosed_where_they_are_largest(kind, radius):
    """On few voxels with one generator, nothing averages out, so the bounds are nearly attained."""
    s = Sketch(1, 64, 1, 1, 3)
    if kind == "product":
        s.Mul("x", s.conv("x", 64, 64, kernel=1))
    elif kind == "softmax":
        s.Neg(s.Softmax("x"))
    else:
        s.InstanceNormalization("x", np.ones(64), np.zeros(64))
    network, (centre, generator) = s.model().function(), s.rng.standard_normal((2, 64, 1, 1, 3))
    out = reach(network.graph, TensorStar.of(centre, radius * generator[None]))
    anchor, slope = out.anchor.numpy(), out.generators[0].numpy()
    for v in np.linspace(-1, 1, 41):
        missed = abs(network.run(centre + v * radius * generator) - anchor - v * slope)
        assert (missed <= out.radius.numpy() - abs(slope) + 1e-4).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_whole_unet_is_enclosed(dtype):
    s = Sketch(1, 1, 4, 6, 10)
    unet(s)
    assert len(reached(s, 0.3, simplified, dtype)[0].predicate.crossings) == 3
