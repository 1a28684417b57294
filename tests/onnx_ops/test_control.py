"""An If on shapes, sequences, and pools that pad by `SAME_*`."""

import itertools

import numpy as np
import onnx.parser
import pytest

from onnx_ops import ModelError, load_model
from onnx_ops.labelling.endings import Ending
from tests.onnx_ops.sketch import Sketch, agree, run


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> net {text}')


SQUEEZE = """(float[1,c,h,w] x) => (y) {
    p = Sigmoid(x)
    one = Constant<value = int64[1] {1}>()
    channels = Shape<start = 1, end = 2>(x)
    is_one = Equal(channels, one)
    y = If(is_one) <
        then_branch = yes () => (t) {axis = Constant<value = int64[1] {1}>() t = Squeeze(p, axis)},
        else_branch = no () => (t) {t = Identity(p)}>}"""


@pytest.mark.parametrize("channels", [1, 3])
def test_an_if_on_a_shape_takes_its_branch(channels):
    proto, image = parsed(SQUEEZE), np.random.default_rng(0).standard_normal((channels, 1, 4, 5), np.float32)
    network, (expected,) = load_model(proto).segmenter(image.shape), run(proto, image.reshape(1, -1, 4, 5))
    labels, scores = network.segment(image)
    assert (labels == (expected > 0.5 if channels == 1 else expected.argmax(1))).all()
    assert (scores[-channels:] == image).all()
    assert Ending.of(proto.graph, "y", network.model.ports[0]).is_sigmoid


def test_an_if_on_values_is_refused():
    text = """(float[1] x) => (float[1] y) {c = Cast<to = 9>(x)
        y = If(c) <then_branch = yes () => (t) {t = Relu(x)}, else_branch = no () => (t) {t = Neg(x)}>}"""
    with pytest.raises(ModelError, match="control flow is supported only"):
        load_model(parsed(text)).function()


SEQUENCES = {
    "hstack": lambda s: s.ConcatFromSequence(s.SequenceConstruct("x", s.Relu("x"), s.weights(2, 1)), axis=1),
    "stack": lambda s: s.ConcatFromSequence(s.SequenceConstruct("x", s.Relu("x")), axis=-1, new_axis=1),
    "unbind": lambda s: s.SequenceAt(s.SplitToSequence("x", axis=1, keepdims=0), -2),
    "chunks": lambda s: s.ConcatFromSequence(s.SequenceErase(s.SplitToSequence("x", 2, axis=1), -2), axis=1),
    "sizes": lambda s: s.SequenceAt(s.SplitToSequence("x", [1, 4], axis=-1), 1),
    "insert": lambda s: s.ConcatFromSequence(
        s.SequenceInsert(s.SequenceInsert(s.SequenceEmpty(), "x"), s.Neg("x"), -1), axis=0
    ),
    "length": lambda s: s.Mul("x", s.Cast(s.SequenceLength(s.SplitToSequence("x", axis=1)), to=1)),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences(name):
    SEQUENCES[name](s := Sketch(2, 5))
    agree(s)


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER"])
def test_a_pool_pads_as_onnxruntime_does(kind, padding):
    for length, kernel, stride, dilation in itertools.product([5, 8], [2, 3], [1, 2, 4], [1, 2]):
        if kind == "AveragePool" or dilation > 1 or stride <= kernel:  # onnxruntime cannot run the others
            s = Sketch(1, 2, length, opset=19)
            getattr(s, kind)("x", kernel_shape=[kernel], strides=[stride], dilations=[dilation], auto_pad=padding)
            agree(s)


@pytest.mark.parametrize(
    ("left", "right"), [((2, 3, 4), (2, 4, 5)), ((2, 1, 3, 4), (3, 4, 2)), ((4,), (2, 4, 3)), ((3, 4), (4,))]
)
def test_a_product_of_two_tensors(left, right):
    s = Sketch(*left, y=right)
    s.MatMul("x", "y")
    agree(s)


@pytest.mark.parametrize("equation", ["blxd,blyd->blxy", "bhxy,bhyd->bhxd", "ab,cad->dcb", "abc, cb -> a"])
def test_einsum(equation):
    shapes = [[ord(a) % 3 + 2 for a in names.strip()] for names in equation.split("->")[0].split(",")]
    s = Sketch(*shapes[0], y=shapes[1])
    s.Einsum("x", "y", equation=equation)
    agree(s)


@pytest.mark.parametrize(("opset", "axis"), [(11, 1), (11, 2), (17, 0), (17, 1), (17, -1)])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_a_softmax_inside(opset, axis, order):
    s = Sketch(3, 4, 5, opset=opset)
    s.Neg(s.Softmax(s.Transpose("x", perm=order), axis=axis))
    agree(s)


@pytest.mark.parametrize("exponent", [-3.0, -1.0, -0.5, 1.3, 2.0, 7.0])
def test_powers(exponent):
    s = Sketch(2, 5)
    s.Add(s.Pow(s.Add(s.Sigmoid("x"), 0.5), exponent), s.Pow(1.7, "x"))
    agree(s)
