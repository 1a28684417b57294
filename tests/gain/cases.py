"""Tiny graphs around each layer kind, and lines of inputs."""

import numpy as np
import torch

from onnx_ops import layers, load_model
from onnx_ops.graph import INPUT, Graph
from tests.onnx_ops.sketch import Sketch
from unet_star.clock import Clock
from unet_star.gain.network import Line, LinearisedNetwork

KINDS = {
    "relu": layers.Relu(),
    "leaky": layers.Relu(np.full((1, 1, 1, 1), 0.1)),
    "prelu": layers.Relu(np.array([-1.0, 2.5]).reshape(2, 1, 1, 1)),
    "elu": layers.Curve("elu"),
    "kinked elu": layers.Curve("elu", 3.0),
    **{name: layers.Curve(name) for name in ("sigmoid", "tanh", "gelu", "gelu_tanh", "silu")},
    "sin": layers.Wave("sin"),
    "exp": layers.Elementary("exp"),
    "log": layers.Elementary("log"),
    "root": layers.Elementary("power", 0.5),
    "reciprocal": layers.Elementary("power", -1),
    "instance norm": layers.Normalise(2, 1e-5),
    "group norm": layers.Normalise(1, 0.3),
    "softmax": layers.Softmax(2, 2),
    "product": layers.Product(),
    "matmul": layers.MatMul(),
    "max pool": None,
}
SHAPE = (2, 1, 2, 2)


def needs_positive(kind):
    return kind in ("log", "root", "reciprocal")


def pooled(graph):
    """The graph and then a MaxPool that keeps the shape, as the lowering makes it."""
    sketch = Sketch(1, *SHAPE)
    sketch.MaxPool("x", kernel_shape=[1, 2, 2], pads=[0, 0, 0, 0, 1, 1])
    pool = load_model(sketch.proto()).lowered(SHAPE).graph
    start = graph.output + 1
    for node in pool.nodes:
        graph = graph.then(node.name, node.layer, node.shape, tuple(start + tensor for tensor in node.inputs))
    return graph


def with_layer(graph, kind, other=INPUT):
    if kind == "max pool":
        return pooled(graph)
    inputs = (graph.output, other) if kind in ("product", "matmul") else None
    return graph.then(kind, KINDS[kind], SHAPE, inputs)


def sandwich(kind, seed):
    """A ReLU, the layer, and the layer again, with dense layers between them."""
    random, graph = np.random.default_rng(seed), Graph(SHAPE, ())

    def dense(graph, shift=0.0):
        return graph.then("dense", layers.Dense(random.normal(0, 0.4, (8, 8)), random.normal(shift, 0.3, 8)), SHAPE)

    graph = with_layer(dense(graph), "relu")
    for _ in range(2):
        graph = with_layer(dense(graph, 9 * needs_positive(kind)), kind, graph.output)
    return dense(graph)


def straight(seed, width, shape=SHAPE, dtype=torch.float64):
    start, step = torch.tensor(np.random.default_rng(seed).standard_normal((2, 1, *shape)), dtype=dtype)
    return Line(lambda at: start + width * at * step)


def linearised(graph, line):
    return LinearisedNetwork(graph, line, Clock())


def dot(first, second):
    return sum(float((one * other).sum()) for one, other in zip(first, second, strict=True))
