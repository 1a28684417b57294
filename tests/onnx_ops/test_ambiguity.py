"""An output that could give labels in two ways is refused, both for proofs and for plain runs, until one is stated."""

import numpy as np
import pytest

from onnx_ops import ModelError, describe, load_model
from onnx_ops.inference.black_box import BlackBox
from onnx_ops.inference.sliding import sliding_window
from onnx_ops.labelling.ambiguity import with_threshold
from tests.onnx_ops.sketch import Sketch, run

IMAGE = np.random.default_rng(0).normal(0, 2, (1, 2, 4, 4)).astype(np.float32)


def for_proof(proto, output=None, labels=None, threshold=None, settled=False):
    return load_model(proto, output, labels, threshold, settled).segmenter(IMAGE.shape).segment(IMAGE)[0]


def for_runs(proto, output=None, labels=None, threshold=None, settled=False):
    return BlackBox(with_threshold(proto, output, threshold), output, labels, settled=settled).run(IMAGE).labels()


either_reader = pytest.mark.parametrize("read", [for_proof, for_runs])
PROBABILITIES = {
    "mean": lambda s, x: s.Div(s.Sum(s.Sigmoid(x), s.Sigmoid(s.Add(x, 1.0))), 2.0),
    "resized": lambda s, x: s.Resize(s.Sigmoid(x), "", np.float32([1, 1, 1, 2, 2]), mode="linear"),
    "complement": lambda s, x: s.Sub(1.0, s.Sigmoid(x)),
    "tanh": lambda s, x: s.Mul(s.Add(s.Tanh(x), 1.0), 0.5),
    "spelt out": lambda s, x: s.Reciprocal(s.Add(s.Exp(s.Mul(x, -0.01)), 1.0)),
    "clipped": lambda s, x: s.Clip(x, 0.0, 1.0),
    "pooled": lambda s, x: s.AveragePool(s.Sigmoid(x), kernel_shape=[1, 2, 2]),
}
ONE_SIDED = PROBABILITIES | {
    "rectified": lambda s, x: s.Relu(x),
    "smoothed": lambda s, x: s.Conv(s.Sigmoid(x), np.full((1, 1, 1, 2, 2), 0.25)),
    "one class": lambda s, x: s.Slice(s.Softmax(s.Concat(x, s.Neg(x), axis=1), axis=1), [1], [2], [1]),
    "negative": lambda s, x: s.Neg(s.Relu(x)),
}


def ending_in(head, channels):
    s = Sketch(1, *IMAGE.shape)
    head(s, s.conv("x", 1, channels))
    return s.proto()


@either_reader
@pytest.mark.parametrize("name", ONE_SIDED)
def test_one_channel_of_one_sign_needs_a_threshold(read, name):
    proto = ending_in(ONE_SIDED[name], 1)
    for labels in (None, "largest"):
        with pytest.raises(ModelError, match="--threshold"):
            read(proto, labels=labels)
    output = run(proto, IMAGE[None])[0][0, 0]
    for cut in (0.0, float(np.ptp(output) / 3 + output.min())):
        assert np.array_equal(read(proto, threshold=cut), output > cut)


@either_reader
@pytest.mark.parametrize("name", ["plain", *PROBABILITIES])
def test_several_probabilities_need_a_rule(read, name):
    proto = ending_in(PROBABILITIES.get(name, lambda s, x: s.Sigmoid(x)), 2)
    with pytest.raises(ModelError, match="--labels regions"):
        read(proto)
    with pytest.raises(ModelError, match="--labels regions"):
        read(proto, threshold=0.5)
    output = run(proto, IMAGE[None])[0][0]
    assert np.array_equal(read(proto, labels="largest"), output.argmax(0))
    assert np.array_equal(read(proto, labels="regions", threshold=0.5), np.tensordot([1, 2], output > 0.5, 1))
    if name != "plain":
        with pytest.raises(ModelError, match="--threshold"):
            read(proto, labels="regions")


@either_reader
@pytest.mark.parametrize(
    "head, channels",
    [
        (lambda s, x: s.Sigmoid(x), 1),
        (lambda s, x: s.Sub(s.Sigmoid(x), 0.5), 1),
        (lambda s, x: s.conv(s.Relu(x), 1, 1), 1),
        (lambda s, x: s.Relu(x), 3),
        (lambda s, x: s.Mul(s.Add(s.Softmax(x, axis=1), s.Softmax(s.Mul(x, 2.0), axis=1)), 0.5), 3),
        (lambda s, x: s.ArgMax(s.Sigmoid(s.Mul(x, 0.01)), axis=1), 3),
    ],
)
def test_a_plain_output_needs_nothing(read, head, channels):
    assert read(ending_in(head, channels)).any()


@either_reader
def test_two_outputs_of_one_size_need_a_name(read):
    s = Sketch(1, *IMAGE.shape)
    first, second = s.conv("x", 1, 1), s.conv("x", 1, 1)
    coarse = s.AveragePool(first, kernel_shape=[2, 2, 2])
    with pytest.raises(ModelError, match="'t0', 't1'; name one with --output"):
        read(s.proto(first, coarse, second))
    expected = run(s.proto(second), IMAGE[None])[0][0, 0] > 0
    assert np.array_equal(read(s.proto(first, second), output=second), expected)
    assert np.array_equal(read(s.proto(coarse, second)), expected)
    assert np.array_equal(read(s.proto(second, first), settled=True), expected)


def test_a_threshold_survives_windows_and_storage():
    proto = ending_in(ONE_SIDED["rectified"], 1)
    stored = sliding_window(load_model(proto, threshold=0.0), IMAGE.shape, IMAGE.shape[1:]).proto
    assert np.array_equal(for_proof(stored, threshold=0.0), run(proto, IMAGE[None])[0][0, 0] > 0)
    once = with_threshold(proto, None, 0.5)
    assert with_threshold(once, None, 0.5) == once
    with pytest.raises(ModelError, match="another threshold"):
        with_threshold(once, None, 0.25)


def test_an_ambiguous_model_can_be_described():
    assert describe(ending_in(PROBABILITIES["mean"], 1)).layers
