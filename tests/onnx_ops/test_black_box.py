"""A model that is only run gives the labels of one that is read, and takes those that cannot be."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from onnx_ops import ModelError, load_model
from onnx_ops.inference.black_box import BlackBox
from onnx_ops.inference.peak_memory import peak_memory
from onnx_ops.inference.sliding import Windows, sliding_window
from onnx_ops.loading import load_proto
from onnx_ops.lowering.ports import ModelInputs
from tests.onnx_ops.sketch import Sketch, run, unet
from tests.onnx_ops.test_segmenter import FIRST, HEADS, IMAGE, LAST, SHAPE
from unet_star.study.segmenter.blending import Blender
from unet_star.study.segmenter.window_networks import BoxNetwork

MORE_HEADS = {
    "channels last": lambda s, y: s.Transpose(y, perm=LAST),
    "smaller": lambda s, y: s.Softmax(s.conv(y, 4, 4, pads=[0] * 6), axis=1),
    "smaller argmax": lambda s, y: s.ArgMax(s.conv(y, 4, 4, pads=[0] * 6), axis=1, keepdims=0),
    "one channel": lambda s, y: s.conv(y, 4, 1),
    "one sigmoid": lambda s, y: s.Squeeze(s.Sigmoid(s.conv(y, 4, 1)), [1]),
    "fused sigmoid": lambda s, y: s.FusedConv(
        y, s.weights(1, 4, 1, 1, 1), activation="Sigmoid", domain="com.microsoft"
    ),
    "classifier": lambda s, y: s.Flatten(s.GlobalAveragePool(y)),
}


def same_labels(proto, image=IMAGE, **settings):
    output = BlackBox(load_proto(proto), **settings).run(image)
    labels = output.labels()
    assert np.array_equal(labels, load_model(proto, **settings).segmenter(image.shape).segment(image)[0])
    assert (output.margins(labels) >= 0).all() and (output.margins(labels ^ 1) <= 0).all()
    return output


@pytest.mark.parametrize("head", HEADS | MORE_HEADS)
def test_each_head_is_read_as_analyze_reads_it(head):
    s = Sketch("batch", *SHAPE)  # with as many classes as slices, so that the shape alone is in doubt
    output = same_labels(s.proto((HEADS | MORE_HEADS)[head](s, s.conv("x", 1, 4))), labels="largest")
    assert output.channels in (1, 4)


@pytest.mark.parametrize("head", ["none", "sigmoid"])
def test_regions_are_bits(head):
    s = Sketch(1, *SHAPE)
    assert same_labels(s.proto(HEADS[head](s, s.conv("x", 1, 3))), labels="regions").labels().max() > 3
    with pytest.raises(ModelError, match="picks one class"):
        BlackBox(s.proto(s.Softmax(s.conv("x", 1, 3), axis=1)), labels="regions").run(IMAGE)


def test_layouts_of_inputs_and_outputs():
    two = np.concatenate([IMAGE, -IMAGE])
    s = Sketch(1, 4, 4, 4, 2)
    s.Softmax(s.Transpose(s.conv(s.Transpose("x", perm=FIRST), 2, 4), perm=LAST))
    assert same_labels(s.proto(), two[:, :, :4, :4]).channels == 4
    s = Sketch(1, 1, "y", "x")
    assert same_labels(s.proto(s.conv("x", 1, 3, rank=2)), IMAGE[:, :1]).values.shape == (3, 1, 6, 8)
    s = Sketch(1, *SHAPE, pet=(1, *SHAPE))
    fine = unet(s, s.Concat("pet", "x", axis=1), channels=2)
    coarse = s.conv(fine, 2, 5, strides=[2, 2, 2])
    assert same_labels(s.proto(coarse, fine), two).channels == 2
    assert same_labels(s.proto(coarse, fine), two, output=coarse).channels == 5


def attention(s, x):
    tokens = s.Transpose(s.Reshape(s.conv(x, 1, 3), [1, 3, -1]), perm=[0, 2, 1])
    weights = s.Softmax(s.MatMul(tokens, s.Transpose(tokens, perm=[0, 2, 1])))
    return s.Reshape(s.Transpose(s.Erf(s.MatMul(weights, tokens)), perm=[0, 2, 1]), [1, 3, *SHAPE[1:]])


def quantised(s, x):
    scale, zero = np.float32(0.5), np.uint8(128)
    weights = s.rng.integers(0, 255, (3, 1, 3, 3, 3)).astype(np.uint8)
    return s.QLinearConv(x, scale, np.uint8(3), weights, np.float32(0.01), zero, scale, zero, pads=[1] * 6)


@pytest.mark.parametrize(("dtype", "body"), [(np.float32, attention), (np.float16, attention), (np.uint8, quantised)])
def test_any_operator_and_number_type_runs(dtype, body):
    s = Sketch(1, *SHAPE, dtype=dtype)
    proto = s.proto(body(s, "x"))
    fed = np.rint(IMAGE).clip(0, 255) if dtype is np.uint8 else IMAGE
    expected = run(proto, fed[None].astype(dtype))[0][0].argmax(0)
    assert (BlackBox(proto).run(IMAGE).labels() == expected).mean() > 0.99 and len(np.unique(expected)) == 3


def test_a_mask_and_a_quantised_probability_are_cut_where_they_mean_to_be():
    s = Sketch(1, *SHAPE)
    mask = s.Cast(s.Greater("x", 0.0), to=TensorProto.UINT8)
    levels = s.QuantizeLinear(s.Sigmoid("x"), np.float32(1 / 255), np.uint8(0))
    for output in mask, levels:
        assert np.array_equal(BlackBox(s.proto(output)).run(IMAGE).labels(), IMAGE[0] > 0)


def test_a_nan_behind_an_argmax_is_seen():
    s = Sketch(1, *SHAPE)
    s.ArgMax(s.Concat("x", s.Sqrt("x"), axis=1), axis=1)
    assert np.array_equal(BlackBox(s.proto()).run(IMAGE).broken(), IMAGE[0] < 0)


@pytest.mark.parametrize(("blending", "mirror"), [("constant", ()), ("gaussian", (1,)), ("nnunet", (0, 2))])
def test_windows_blend_as_in_the_graph(blending, mirror):
    s = Sketch(1, 1, 6, 4, 4)
    model, settings = s.model(unet(s)), ((6, 4, 4), None, blending, mirror)
    windows = Windows(SHAPE[1:], *settings)
    scores = Blender([BoxNetwork(BlackBox(model.proto))]).blend(IMAGE, windows, range(len(windows.places)), map)
    blended = np.stack([channel[windows.inside] for channel in scores])
    np.testing.assert_allclose(blended, sliding_window(model, SHAPE, *settings).segmenter(SHAPE).run(IMAGE), atol=1e-5)


def test_peak_memory_follows_the_size_of_the_image():
    s = Sketch(1, 1, *"zyx")
    box = BlackBox(s.proto(unet(s)))
    found = peak_memory(box.proto, ModelInputs.of_image(box.ports, (1, 100, 100, 100)))
    assert found.output == 2 * 4e6 and 13 * 4e6 <= found.peak <= 30 * 4e6  # the input, and both sides of the Concat


def test_cuda_is_asked_for_where_onnxruntime_has_it(monkeypatch):
    asked, preloads, real = [], [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloads.append(len(asked)))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda *a, providers, **_: asked.append(providers) or real(*a, providers[-1:])
    )
    s = Sketch(1, *SHAPE)
    assert BlackBox(s.proto(s.Relu("x")), cuda=True).session.device == "cpu" == BlackBox(s.proto()).session.device
    assert preloads == [0]  # pip's libraries, before the one session that needs them
    assert asked[0][0][0] == "CUDAExecutionProvider" and asked[1] == ["CPUExecutionProvider"]
    assert asked[0][0][1] == {"use_tf32": "0", "cudnn_conv_algo_search": "DEFAULT", "gpu_mem_limit": "4000000000"}
