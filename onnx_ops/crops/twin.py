"""A model with open axes that stands in for one of a fixed size, on crops and in the check against onnxruntime."""

from collections.abc import Collection
from contextlib import suppress
from math import prod

import numpy as np

from onnx_ops import layers
from onnx_ops.building.variable import four
from onnx_ops.crops.reach import is_same_rule, reach
from onnx_ops.crops.unbaking import unbaked
from onnx_ops.errors import ModelError, SizeError
from onnx_ops.graph import INPUT, Node
from onnx_ops.lowering.walker import LoweredGraph
from onnx_ops.network import Network, NetworkSource

LARGEST_PROBED = 2**24  # values in a tensor; past it a run would take the memory that tiles are to save
PROBE_SHARE = 1e-4  # of the largest score: onnxruntime may fuse other nodes when it knows the size


def twin_of(network: Network) -> NetworkSource:
    """At the network's size it lowers to the very same graph. Each axis that can be is open; a `ModelError` if none."""
    graph, model = network.graph, network.model
    if node := next(filter(_holds_positions, graph.nodes), None):
        raise SizeError(f"node {node.name!r} has a value for each position")
    walk = LoweredGraph(model.proto, network.inputs, network.exposed[:1])
    axes = [axis for axis in (1, 2, 3) if graph.input_shape[axis] > 1]
    try:
        twin = _opened(network, walk, axes)
    except ModelError:
        axes = [axis for axis in axes if _opens(network, walk, axis)]
        if set(axes) <= set(model.free_axes(graph.input_shape)):
            raise
        twin = _opened(network, walk, axes)
    _probe(network, twin)
    return twin.model


def is_large(network: Network) -> bool:
    """Whether a run that only serves a check costs too much."""
    graph = network.graph
    return max(prod(graph.shape(tensor)) for tensor in range(INPUT, len(graph.nodes))) > LARGEST_PROBED


def has_same_layers(network: Network, other: Network) -> bool:
    """Whatever their sizes and weights."""
    first, second = ([(type(node.layer), node.inputs) for node in one.graph.nodes] for one in (network, other))
    return first == second


def _holds_positions(node: Node) -> bool:
    if isinstance(node.layer, layers.Affine | layers.Relu):
        return any(array is not None and array.shape[1:] != (1, 1, 1) for array in vars(node.layer).values())
    return isinstance(node.layer, layers.Dense)


def _opens(network: Network, walk: LoweredGraph, axis: int) -> bool:
    with suppress(ModelError):
        return bool(_opened(network, walk, [axis]))
    return False


def _opened(network: Network, walk: LoweredGraph, axes: Collection[int]) -> Network:
    graph, output = network.graph, network.exposed[0]
    model = network.model.with_proto(unbaked(walk, output, axes), output)
    if not (free := model.free_axes(graph.input_shape)):
        raise SizeError("its input has no axis of the image")
    twin = model.lowered(graph.input_shape, network.threads)
    _require_same(network, twin)
    if not (found := reach(graph)).obstacles:
        growth = np.isin((1, 2, 3), free) * found.alignment
        if not is_same_rule(graph, model.lowered(four(np.add(graph.input_shape, (0, *growth)))).graph):
            raise SizeError("what it computes depends on that size")
    return twin


def _require_same(network: Network, twin: Network) -> None:
    for node, other in zip(network.graph.nodes, twin.graph.nodes, strict=False):
        is_alike = (node.shape, node.inputs, type(node.layer)) == (other.shape, other.inputs, type(other.layer))
        if not (is_alike and all(map(np.array_equal, vars(node.layer).values(), vars(other.layer).values()))):
            raise SizeError(f"node {node.name!r} changes when the axes are left open")
    ends = ((len(one.graph.nodes), one.inputs.parts, one.taps, one.labels) for one in (network, twin))
    if next(ends) != next(ends):
        raise SizeError("its input or output is read otherwise when the axes are left open")


def _probe(network: Network, twin: Network) -> None:
    """Compares the two in onnxruntime, unless they differ in nothing but their declared shapes."""
    own = {node.SerializeToString() for node in network.model.proto.graph.node}
    if is_large(network) or all(node.SerializeToString() in own for node in twin.model.proto.graph.node):
        return
    noise = np.random.default_rng(0).standard_normal(network.graph.input_shape, np.float32)
    expected, seen = network.run(noise), twin.run(noise)
    if not np.abs(seen - expected).max() <= PROBE_SHARE * np.abs(expected).max():
        raise SizeError("onnxruntime gives other scores when the axes are left open")
