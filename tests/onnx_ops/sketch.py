"""Small ONNX models for tests, and their comparison with onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from onnx_ops import load_model
from onnx_ops.evaluate import evaluate


class Sketch:
    """A model grown node by node: `s.Conv("x", weights, pads=...)` adds a node and returns its output's name."""

    def __init__(self, *shape, opset=17, dtype=np.float32, seed=0, **more_inputs):
        self.inputs, self.opset, self.dtype = {"x": shape, **more_inputs}, opset, dtype
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], []

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
            made = [f"t{len(self.nodes)}" + f"_{i}" * (i > 0) for i in range(outputs)]
            self.nodes.append(helper.make_node(kind, names, made, f"n{len(self.nodes)}", **attributes))
            return made if outputs > 1 else made[0]

        return add

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    def conv(self, x, inputs, outputs, kernel=3, rank=3, **attributes):
        attributes = {"pads": [kernel // 2] * 2 * rank} | attributes
        return self.Conv(x, self.weights(outputs, inputs, *[kernel] * rank), self.weights(outputs), **attributes)

    def proto(self, *outputs):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = [helper.make_tensor_value_info(name, kind, shape) for name, shape in self.inputs.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in outputs or self.nodes[-1].output]
        domains = {node.domain for node in self.nodes if node.domain}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        graph = helper.make_graph(self.nodes, "sketch", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def model(self, *outputs):
        return load_model(self.proto(*outputs))


def run(proto, *arrays):
    """Plain onnxruntime, without its optimiser."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {port.name: array for port, array in zip(session.get_inputs(), arrays, strict=True)})


def lowered(graph, image):
    return evaluate(graph, torch.tensor(image, dtype=torch.float64)[None])[0].numpy()


def agree(sketch, *outputs, tolerance=2e-5):
    """Asserts that the lowered function is onnxruntime's, element by element, and returns its graph."""
    proto = sketch.proto(*outputs)
    arrays = [np.asarray(2 * sketch.rng.standard_normal(shape), sketch.dtype) for shape in sketch.inputs.values()]
    expected = np.concatenate([output.ravel() for output in run(proto, *arrays)])
    network = load_model(proto).function(peel=False)
    image = np.empty(network.graph.input_shape)
    image.flat[network.input_order] = np.concatenate([array.ravel() for array in arrays])
    limit = tolerance * max(1, np.abs(expected).max())
    for output in (lowered(network.graph, image), network.run(image)):
        assert output.shape == network.graph.shape(network.graph.output)
        np.testing.assert_allclose(output.ravel()[network.output_order], expected, rtol=0, atol=limit)
    return network.graph


def kinds(graph):
    return [type(node.layer).__name__ for node in graph.nodes]


def unet(sketch, x="x", channels=1, classes=2):
    """Two levels, with a strided convolution down and a transposed one up."""
    skip = sketch.Relu(sketch.conv(x, channels, 3))
    low = sketch.Relu(sketch.conv(skip, 3, 4, strides=[2, 2, 2]))
    up = sketch.ConvTranspose(low, sketch.weights(4, 3, 2, 2, 2), strides=[2, 2, 2])
    return sketch.conv(sketch.Relu(sketch.conv(sketch.Concat(skip, up, axis=1), 6, 3)), 3, classes, kernel=1)
