"""A graph cut down to what one window of its output depends on, so that a halo costs little in the late layers."""

from dataclasses import replace

import numpy as np

from onnx_ops.building.variable import four, replaced
from onnx_ops.footprint import IN_PLACE, footprint
from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Conv, ConvTranspose, Layer, Resample, Shape
from specs.windows import Window
from unet_star.graph.rewrite import UpThenConv


def cropped(graph: Graph, window: Window) -> Graph:
    """A graph that takes the same input and computes only `window` of the output.

    `graph` must be one that can be tiled.

    It is exact: each tensor keeps every voxel that a kept output depends on, so only values that nothing reads differ.
    """
    for axis, span in enumerate(window, 1):
        if span.stop - span.start < graph.shape(graph.output)[axis]:
            graph = _along(graph, axis, range(span.start, span.stop))
    return graph


def _along(graph: Graph, axis: int, wanted: range) -> Graph:
    """The graph cropped along one axis to the `wanted` outputs."""
    needed = {INPUT: range(graph.input_shape[axis]), graph.output: wanted}
    # Tensors that are read voxel by voxel must be cut alike.
    alike = {tensor: {tensor} for tensor in range(INPUT, len(graph.nodes))}
    for index, node in reversed(list(enumerate(graph.nodes))):
        for source in node.inputs:
            read = _read(node, axis, needed.setdefault(index, range(1)), graph.shape(source))
            needed[source] = _hull([read, needed.get(source, read)])
            if not _moves(node, axis, graph.shape(source)):
                alike |= dict.fromkeys(joint := alike[index] | alike[source], joint)
    kept = {tensor: _hull([needed[other] for other in alike[tensor]]) for tensor in needed}
    nodes = [
        _cut(node, axis, graph.shape(node.inputs[0]), kept[node.inputs[0]], kept[index])
        for index, node in enumerate(graph.nodes)
    ]
    if kept[graph.output] != wanted:
        shape = graph.shape(graph.output)
        same = Resample(axis, np.arange(shape[axis])[:, None], np.ones((shape[axis], 1)))
        last = Node(graph.nodes[-1].name, same, (graph.output,), shape)
        nodes.append(_cut(last, axis, shape, kept[graph.output], wanted))
    return Graph(graph.input_shape, tuple(nodes))


def _moves(node: Node, axis: int, source: Shape) -> bool:
    return footprint(node.layer, axis, source, node.shape) is not IN_PLACE


def _hull(spans: list[range]) -> range:
    return range(min(span.start for span in spans), max(span.stop for span in spans))


def _read(node: Node, axis: int, outputs: range, source: Shape) -> range:
    """The range of input voxels along `axis` that a node reads for these `outputs`. It is never empty."""
    along = footprint(node.layer, axis, source, node.shape)
    assert along, "only a graph that can be tiled can be cropped"
    inputs = along.reads(np.array(outputs)).clip(0, source[axis] - 1)
    return range(int(inputs.min()), int(inputs.max()) + 1) if len(inputs) else range(1)


def _cut(node: Node, axis: int, shape: Shape, source: range, target: range) -> Node:
    layer = _shifted(node.layer, axis, source, target) if _moves(node, axis, shape) else node.layer
    z, y, x = replaced(node.origin, axis - 1, node.origin[axis - 1] + target.start)
    return replace(node, layer=layer, shape=four(replaced(node.shape, axis, len(target))), origin=(z, y, x))


def _shifted(layer: Layer, axis: int, source: range, target: range) -> Layer:
    """The same layer for cropped tensors: it reads range `source` of its input, and writes `target` of its output."""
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
