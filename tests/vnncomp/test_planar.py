"""A network that is written with 2D convolutions computes what the 3D one does in onnxruntime."""

import numpy as np
import pytest
from onnx import helper

from onnx_ops import load_model
from tests.onnx_ops.sketch import Sketch, lowered, run, unet
from unet_star import InputError
from unet_star.tasks.competition.planar import LAYOUTS, OPSET, leading_scaling

SHAPE = (2, 4, 6, 8)
MODELS = {
    "U-Net": lambda s, x: unet(s, x, channels=2),
    "windows": lambda s, x: s.conv(x, 2, 3, strides=[2, 1, 3], dilations=[1, 2, 1], pads=[0, 2, 1, 1, 0, 3]),
    "groups": lambda s, x: s.Conv(x, s.weights(6, 1, 2, 3, 1), group=2),
    "transposed": lambda s, x: s.ConvTranspose(
        x,
        s.weights(2, 3, 3, 3, 2),
        s.weights(6),
        group=2,
        strides=[2, 2, 3],
        pads=[1, 1, 0] * 2,
        output_padding=[1, 1, 2],
    ),
    "pools": lambda s, x: s.AveragePool(s.MaxPool(x, kernel_shape=[2] * 3, strides=[2] * 3), kernel_shape=[2] * 3),
    "resize": lambda s, x: s.Resize(x, "", [1.0, 1, 2, 2, 1.5], mode="linear"),
    "activations": lambda s, x: s.Mul(s.Tanh(x), s.Elu(s.LeakyRelu(s.PRelu(x, s.weights(2, 1, 1, 1))))),
    "normalisation": lambda s, x: s.Relu(s.InstanceNormalization(s.conv(x, 2, 3), *s.weights(2, 3))),
}


def written(graph, layout):
    """The model, and the scaling that it leaves to whoever makes its input."""
    writer = LAYOUTS[layout](np.float32)
    scale, shift, first = leading_scaling(graph)
    output = helper.make_tensor_value_info(writer.add_graph(graph, "x", first), writer.element, None)
    port = helper.make_tensor_value_info("x", writer.element, writer.laid_out(scale).shape)
    whole = helper.make_graph(writer.nodes, "planar", [port], [output], writer.constants)
    return writer, helper.make_model(whole, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=7), scale, shift


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
def test_the_function_is_the_same(name, layout):
    s = Sketch(1, *SHAPE)
    MODELS[name](s, s.Div(s.Sub("x", 0.3), 2.0))
    image = s.rng.standard_normal(SHAPE).astype(np.float32)
    writer, proto, scale, shift = written(s.model().segmenter(SHAPE).graph, layout)
    fed = np.float32(writer.laid_out(scale * image + shift))
    expected = writer.laid_out(run(s.proto(), image[None])[0][0])
    np.testing.assert_allclose(run(proto, fed)[0], expected, atol=2e-5)
    assert all(len(weight.dims) <= 4 for weight in proto.graph.initializer)

    network = load_model(proto).function()  # we read it back too
    again = np.empty(network.graph.input_shape)
    again.flat[network.input_order] = fed.ravel()
    np.testing.assert_allclose(lowered(network.graph, again).ravel()[network.output_order], expected.ravel(), atol=2e-5)


def test_a_layer_without_a_planar_form_is_named():
    (s := Sketch(1, *SHAPE)).Sin("x")
    with pytest.raises(InputError, match="no 2D form for node 'n0'"):
        written(s.model().segmenter(SHAPE).graph, "channels")
