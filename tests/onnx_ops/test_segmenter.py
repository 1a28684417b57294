"""From an image to class scores and labels, however the model ends."""

import pickle
import tracemalloc

import numpy as np
import pytest

from onnx_ops import ModelError, UnsupportedError
from onnx_ops.building.registry import OPERATORS, Operator
from onnx_ops.layers import Relu
from tests.onnx_ops.sketch import Sketch, kinds, lowered, run, unet

SHAPE = (1, 4, 6, 8)
IMAGE = 3 * np.random.default_rng(0).standard_normal(SHAPE).astype(np.float32)
LAST, FIRST = [0, 2, 3, 4, 1], [0, 4, 1, 2, 3]
HEADS = {
    "none": lambda s, y: y,
    "softmax": lambda s, y: s.Softmax(y, axis=1),
    "log softmax": lambda s, y: s.LogSoftmax(y, axis=-4),
    "sigmoid": lambda s, y: s.Sigmoid(y),
    "transposed softmax": lambda s, y: s.Transpose(s.Softmax(s.Transpose(y, perm=LAST)), perm=FIRST),
    "flat softmax": lambda s, y: s.Softmax(s.Reshape(s.Transpose(y, perm=LAST), [1, 192, -1])),
    "argmax": lambda s, y: s.ArgMax(y, axis=1),
    "softmax and argmax": lambda s, y: s.Cast(s.ArgMax(s.Softmax(y, axis=1), axis=1, keepdims=0), to=2),
    "no batch": lambda s, y: s.ArgMax(s.Squeeze(y, [0]), axis=0, keepdims=0),
}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("head", HEADS)
def test_a_head_is_peeled_off(head, classes):
    s = Sketch("batch", *SHAPE)
    logits = s.conv("x", 1, classes)
    network = s.model(HEADS[head](s, logits)).read_as(None, "largest").segmenter(SHAPE)
    expected = run(s.proto(logits), IMAGE[None])[0][0]
    labels, scores = network.segment(IMAGE)
    assert kinds(network.graph)[-1] == "Conv"
    assert labels.dtype == np.uint8 and (labels == expected.argmax(0)).all() and len(np.unique(labels)) > 1
    for found in (scores, network.run(IMAGE), lowered(network.graph, IMAGE)):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "head",
    [
        lambda s, y: y,
        lambda s, y: s.Sigmoid(y),
        lambda s, y: s.Squeeze(s.Sigmoid(y), [1]),
        lambda s, y: s.FusedConv(y, np.ones((1,) * 5), activation="Sigmoid", domain="com.microsoft"),
    ],
)
def test_one_channel_is_compared_with_zero(head):
    s = Sketch(1, *SHAPE)
    logit = s.conv("x", 1, 1)
    network = s.model(head(s, logit)).segmenter(SHAPE)
    expected = run(s.proto(logit), IMAGE[None])[0][0, 0]
    labels, scores = network.segment(IMAGE)
    assert kinds(network.graph)[-1] == "Conv" and (labels == (expected > 0)).all()
    for found in (scores, lowered(network.graph, IMAGE)):
        np.testing.assert_allclose(found, [0 * expected, expected], atol=1e-5)


@pytest.mark.parametrize(
    "opset, head",
    [
        (17, lambda s, y: s.Softmax(y)),
        (17, lambda s, y: s.Softmax(y, axis=2)),
        (11, lambda s, y: s.Softmax(y, axis=1)),
        (17, lambda s, y: s.Reshape(s.Softmax(s.Reshape(y, [1, -1, 4])), [1, 4, 4, 6, 8])),
        (17, lambda s, y: s.ArgMax(y, axis=2)),
    ],
)
def test_a_head_over_other_axes_is_refused(opset, head):
    s = Sketch(1, *SHAPE, opset=opset)
    head(s, s.conv("x", 1, 4))
    with pytest.raises(UnsupportedError, match="not over the classes"):
        s.model().segmenter(SHAPE)


def test_a_softmax_at_the_end_of_a_function_names_its_groups():
    s = Sketch(1, 2, 3)
    network = s.model(s.Transpose(s.Softmax("x", axis=1), perm=[0, 2, 1]), s.Relu("x")).function()
    image = np.arange(6.0).reshape(network.graph.input_shape)
    assert network.head.groups.tolist() == [0, 0, 1, 1, 2, 2] + [-1] * 6
    assert network.run(image).ravel()[network.output_order][:6].tolist() == [0, 3, 1, 4, 2, 5]
    np.testing.assert_allclose(network.outputs(image)[:6].reshape(3, 2).sum(1), 1, rtol=1e-6)


@pytest.mark.parametrize("channels, by_slices", [(1, False), (2, False), (1, True)])
def test_a_keras_graph_costs_no_transposes(channels, by_slices):
    s = Sketch("batch", 4, 6, 8, channels)

    def conv(x, inputs, outputs):
        x = s.Reshape(x, [-1, 1, 4, 6, 8]) if inputs == 1 else s.Transpose(x, perm=FIRST)
        return s.Add(s.Transpose(s.conv(x, inputs, outputs), perm=LAST), s.weights(outputs))

    skip = s.Relu(conv(s.Div("x", 2.0), channels, 3))
    low = s.Transpose(s.MaxPool(s.Transpose(skip, perm=FIRST), kernel_shape=[2] * 3, strides=[2] * 3), perm=LAST)
    for axis in (1, 2, 3):  # UpSampling3D
        shape = [1, *np.where(np.arange(1, 4) <= axis, [4, 6, 8], [2, 3, 4]), 3]
        if by_slices:
            low = s.Concat(*np.repeat(s.Split(low, axis=axis, outputs=axis + 1), 2).tolist(), axis=axis)
        else:
            low = s.Reshape(s.Tile(s.Unsqueeze(low, [axis + 1]), np.where(np.arange(6) == axis + 1, 2, 1)), shape)
    s.Softmax(s.MatMul(s.Relu(conv(s.Concat(low, skip, axis=-1), 6, 4)), s.weights(4, 3)))
    image = np.concatenate([IMAGE, -IMAGE])[:channels]
    network = s.model().segmenter(image.shape)
    assert "Reindex" not in kinds(network.graph) and kinds(network.graph).count("Concat") == 1
    expected = run(s.proto(), image.transpose(1, 2, 3, 0)[None].copy())[0][0].argmax(-1)
    assert (network.segment(image)[0] == expected).all() and (lowered(network.graph, image).argmax(0) == expected).all()


def test_inputs_are_channels_and_the_finest_output_is_chosen():
    s = Sketch(1, *SHAPE, pet=(1, 2, *SHAPE[1:]))
    fine = unet(s, s.Concat("pet", "x", axis=1), channels=3)
    coarse = s.Softplus(s.conv(fine, 2, 5, strides=[2, 2, 2]))
    model, image = s.model(coarse, fine), np.concatenate([IMAGE, -IMAGE, IMAGE**2])
    expected = run(s.proto(fine), image[None, :1], image[None, 1:])[0][0]
    np.testing.assert_allclose(lowered(model.segmenter(image.shape).graph, image), expected, atol=1e-4)
    with pytest.raises(UnsupportedError, match="Softplus"):
        model.segmenter(image.shape, output=coarse)
    with pytest.raises(ModelError, match="no output 'mask'"):
        model.segmenter(image.shape, output="mask")


@pytest.mark.parametrize("shape", [(1, 1, 6, 8), (1, 48), (1, 48, 1)])
def test_a_classifier_has_one_voxel(shape):
    s = Sketch(*shape)
    s.Softmax(s.MatMul(s.Flatten("x"), s.weights(48, 5)))
    labels, scores = s.model().segmenter((1, 1, 6, 8)).segment(IMAGE[:, :1])
    assert scores.shape == (5, 1, 1, 1) and labels.item() == run(s.proto(), IMAGE[0, 0].reshape(shape))[0].argmax()


def test_a_size_that_does_not_fit_names_the_nearest():
    s = Sketch(1, 1, "z", "y", "x")
    skip = s.conv("x", 1, 2)
    s.Add(skip, s.ConvTranspose(s.conv(skip, 2, 2, strides=[8] * 3), s.weights(2, 2, 8, 8, 8), strides=[8] * 3))
    with pytest.raises(ModelError, match="cannot take 17 x 16 x 30 voxels; the nearest size .* is 16 x 16 x 32"):
        s.model().segmenter((1, 17, 16, 30))
    with pytest.raises(ModelError, match=r"takes the shape \[1, 1, any, any, any\], but the image is \[2, 8, 8, 8\]"):
        s.model().segmenter((2, 8, 8, 8))


def test_lowering_allocates_nothing_of_the_size_of_the_volume():
    s = Sketch(1, 1, "z", "y", "x")
    s.Sigmoid(s.PRelu(s.MaxPool(unet(s, s.Sub("x", 3.0), classes=1), kernel_shape=[2] * 3), [0.1]))
    model = s.model()
    model.segmenter(SHAPE)
    tracemalloc.start()
    network = model.segmenter((1, 512, 512, 512))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22 and network.graph.shape(network.graph.output) == (2, 511, 511, 511)


def test_a_network_survives_pickling():
    s = Sketch(1, *SHAPE)
    unet(s)
    network = s.model().segmenter(SHAPE)
    assert (pickle.loads(pickle.dumps(network)).run(IMAGE) == network.run(IMAGE)).all()


def test_a_wrong_lowering_is_refused_where_noise_gives_only_nan(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Sqrt", OPERATORS["Log"])
    s = Sketch(1, 1, 8, 8, 8)
    s.conv(s.Sqrt("x"), 1, 2)
    with pytest.raises(ModelError, match="differ from onnxruntime"):
        s.model().segmenter((1, 8, 8, 8))


def test_a_wrong_lowering_is_refused(monkeypatch):
    leaky = Operator(lambda b, x: b.apply(Relu(np.full((1, 1, 1, 1), 0.01)), x), (), ())
    monkeypatch.setitem(OPERATORS, "Relu", leaky)
    s = Sketch(1, 1, "z", "y", "x")
    unet(s)
    with pytest.raises(ModelError, match="differ from onnxruntime"):
        s.model().segmenter((1, 64, 64, 64))
