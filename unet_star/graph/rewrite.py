"""Exact rewrites that make a graph cheaper for generators."""

import math
from dataclasses import dataclass, replace

import numpy as np

from onnx_ops.arithmetic import Arithmetic
from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Add, Concat, Conv, ConvTranspose, Shape
from onnx_ops.sharing import SharedLayers


@dataclass(frozen=True, eq=False, kw_only=True)
class UpThenConv(ConvTranspose):
    """A transposed convolution `up` and the convolution `conv` behind it, fused into one layer for generators.

    The anchor goes through the two in turn, since padding makes their joint bias vary from voxel to voxel.
    """

    up: ConvTranspose
    middle: Shape
    conv: Conv
    up_arithmetic: Arithmetic  # how the runtime computes the upsampling; the node's own arithmetic is that of `conv`


def simplified(graph: Graph) -> Graph:
    """An equivalent graph in which generators cost less.

    A convolution of a Concat becomes a sum of convolutions, so that a skip branch keeps its small windows. An
    upsampling is fused with the convolution behind it, where that saves work.
    """
    nodes: list[Node] = []
    moved = {INPUT: INPUT}
    shared = SharedLayers()

    def shape_of(tensor: int) -> Shape:
        return graph.input_shape if tensor == INPUT else nodes[tensor].shape

    def emit(node: Node) -> int:
        layer = node.layer
        source = nodes[node.inputs[0]] if node.inputs[0] != INPUT else None
        if source and isinstance(layer, Conv) and layer.groups == 1:
            if isinstance(source.layer, Concat) and source.layer.axis == 0:
                edges = np.cumsum([shape_of(part)[0] for part in source.inputs])[:-1]
                total = None
                node = replace(node, folded=node.arithmetic)
                for part, weight in zip(source.inputs, np.split(layer.weight, edges, 1), strict=True):
                    bias = layer.bias if total is None else 0 * layer.bias  # only the first term adds it
                    conv = shared.share(replace(layer, weight=weight, bias=bias))
                    term = emit(replace(node, layer=conv, inputs=(part,)))
                    total = term if total is None else emit(Node(node.name, Add(), (total, term), node.shape))
                return len(nodes) - 1
            if type(source.layer) is ConvTranspose and _fuses(
                source.layer, shape_of(source.inputs[0]), source.shape, layer
            ):
                fused = _fused(source.layer, source.shape, layer, source.arithmetic)
                node = replace(node, layer=shared.share(fused), inputs=source.inputs, folded=node.arithmetic)
        nodes.append(node)
        return len(nodes) - 1

    for index, node in enumerate(graph.nodes):
        moved[index] = emit(replace(node, inputs=tuple(moved[tensor] for tensor in node.inputs)))
    return _without_dead_nodes(Graph(graph.input_shape, tuple(nodes)))


def _fuses(up: ConvTranspose, source: Shape, middle: Shape, conv: Conv) -> bool:
    """Whether the upsampling `up` is uncropped, so that it can be fused with `conv`, and fusing saves work."""
    plain = up.groups == 1 and up.dilation == conv.dilation == conv.stride == (1, 1, 1) and up.pad == (0, 0, 0)
    uncropped = up.weight.shape[2:] == tuple(up.stride) and (np.multiply(source[1:], up.stride) == middle[1:]).all()
    taps = np.prod(np.add(up.stride, conv.weight.shape[2:]) - 1) / math.prod(up.stride)
    return bool(plain and uncropped and source[0] * taps < conv.weight[0].size)


def _fused(up: ConvTranspose, middle: Shape, conv: Conv, arithmetic: Arithmetic) -> UpThenConv:
    extent = np.array(conv.weight.shape[2:]) - 1
    weight = np.zeros((len(up.weight), len(conv.weight), *(extent + up.stride)))
    flipped = conv.weight[:, :, ::-1, ::-1, ::-1]
    for tap in np.ndindex(*up.stride):
        z, y, x = (slice(t, t + e + 1) for t, e in zip(tap, extent, strict=True))
        weight[..., z, y, x] += np.tensordot(up.weight[:, :, *tap], flipped, (1, 1))
    depth, height, width = (extent - conv.pad).tolist()
    bias = np.zeros(len(conv.weight))
    return UpThenConv(
        weight, bias, up.stride, pad=(depth, height, width), up=up, middle=middle, conv=conv, up_arithmetic=arithmetic
    )


def _without_dead_nodes(graph: Graph) -> Graph:
    live = {INPUT, graph.output}
    for index in reversed(range(len(graph.nodes))):
        if index in live:
            live.update(graph.nodes[index].inputs)
    place = {tensor: rank - 1 for rank, tensor in enumerate(sorted(live))}
    kept = (graph.nodes[tensor] for tensor in sorted(live - {INPUT}))
    return Graph(graph.input_shape, tuple(replace(n, inputs=tuple(place[t] for t in n.inputs)) for n in kept))
