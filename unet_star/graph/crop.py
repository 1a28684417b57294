"""A graph cut down to what one window of its output depends on, so that a halo costs little in the late layers."""

from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Conv, ConvTranspose, Layer, Resample
from onnx_ops.lowering.variable import four, replaced
from specs.steps import Window
from unet_star.graph.rewrite import UpThenConv


def trimmed(graph: Graph, window: Window) -> Graph:
    """The same input gives that window of the output. The graph must be one that can be tiled.

    It is exact: each tensor keeps every voxel that a kept output depends on, so only values that nothing reads differ.
    """
    for axis, span in enumerate(window, 1):
        if span.stop - span.start < graph.shape(graph.output)[axis]:
            graph = _along(graph, axis, range(span.start, span.stop))
    return graph


def _along(graph: Graph, axis: int, wanted: range) -> Graph:
    needed = {INPUT: range(graph.input_shape[axis]), graph.output: wanted}
    alike = DisjointSet(range(INPUT, len(graph.nodes)))  # tensors that are read voxel by voxel must be cut alike
    for index, node in reversed(list(enumerate(graph.nodes))):
        for source in node.inputs:
            read = _read(node.layer, axis, needed.setdefault(index, range(1)), graph.shape(source)[axis])
            needed[source] = _hull([read, needed.get(source, read)])
            if not _moves(node.layer, axis):
                alike.merge(index, source)
    kept = {tensor: _hull([needed[other] for other in alike.subset(tensor)]) for tensor in needed}
    nodes = [_cut(node, axis, kept[node.inputs[0]], kept[index]) for index, node in enumerate(graph.nodes)]
    if kept[graph.output] != wanted:
        shape = graph.shape(graph.output)
        same = Resample(axis, np.arange(shape[axis])[:, None], np.ones((shape[axis], 1)))
        last = replace(graph.nodes[-1], layer=same, inputs=(graph.output,))
        nodes.append(_cut(last, axis, kept[graph.output], wanted))
    return Graph(graph.input_shape, tuple(nodes))


def _moves(layer: Layer, axis: int) -> bool:
    return isinstance(layer, Conv | ConvTranspose) or (isinstance(layer, Resample) and layer.axis == axis)


def _hull(spans: list[range]) -> range:
    return range(min(span.start for span in spans), max(span.stop for span in spans))


def _read(layer: Layer, axis: int, outputs: range, length: int) -> range:
    """The voxels of an input of `length` that some outputs read, and at least one."""
    first, last = outputs[0], outputs[-1]
    if isinstance(layer, Conv | ConvTranspose):
        stride, pad = layer.stride[axis - 1], layer.pad[axis - 1]
        extent = (layer.weight.shape[axis + 1] - 1) * layer.dilation[axis - 1]
        if isinstance(layer, Conv):
            first, last = first * stride - pad, last * stride - pad + extent
        else:
            first, last = -((extent - pad - first) // stride), (last + pad) // stride
    elif isinstance(layer, Resample) and layer.axis == axis:
        taps = layer.index[outputs][layer.weight[outputs] != 0]
        first, last = (int(taps.min()), int(taps.max())) if len(taps) else (0, 0)
    first = min(max(first, 0), length - 1)
    return range(first, max(min(last, length - 1), first) + 1)


def _cut(node: Node, axis: int, source: range, target: range) -> Node:
    layer = _shifted(node.layer, axis, source, target) if _moves(node.layer, axis) else node.layer
    return replace(node, layer=layer, shape=four(replaced(node.shape, axis, len(target))))


def _shifted(layer: Layer, axis: int, source: range, target: range) -> Layer:
    """The layer from the `source` part of its input to the `target` part of its output."""
    if isinstance(layer, Resample):
        index = layer.index[target] - source.start
        inside = index.clip(0, len(source) - 1)
        return replace(layer, index=inside, weight=layer.weight[target] * (index == inside))
    assert isinstance(layer, Conv | ConvTranspose)
    stride = layer.stride[axis - 1]
    shift = source.start - target.start * stride if isinstance(layer, Conv) else target.start - source.start * stride
    z, y, x = replaced(layer.pad, axis - 1, layer.pad[axis - 1] + shift)
    if not isinstance(layer, UpThenConv):
        return replace(layer, pad=(z, y, x))
    middle = range(source.start * stride, source.stop * stride)
    conv = _shifted(layer.conv, axis, middle, target)
    assert isinstance(conv, Conv)
    return replace(layer, pad=(z, y, x), middle=four(replaced(layer.middle, axis, len(middle))), conv=conv)
