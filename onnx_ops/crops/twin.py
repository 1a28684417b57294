"""The twin of a model of one fixed size: a copy with dynamic axes.

It stands in for the model on crops, and in the check against onnxruntime.
"""

from collections.abc import Collection
from contextlib import suppress
from math import prod

import numpy as np

from onnx_ops import layers
from onnx_ops.building.variable import four
from onnx_ops.crops.receptive_field import is_same_rule, receptive_field
from onnx_ops.crops.unbaking import unbaked
from onnx_ops.errors import ModelError, SizeError
from onnx_ops.graph import INPUT, Node
from onnx_ops.lowering.lowerer import Lowerer
from onnx_ops.network import Network, NetworkSource

LARGEST_PROBED = 2**24  # the most values in a tensor of a test run; more would take the memory that tiles are to save
# The difference allowed, as a share of the largest score: onnxruntime may fuse other nodes when it knows the size.
PROBE_SHARE = 1e-4


def twin_of(network: Network) -> NetworkSource:
    """A copy of the network's model in which every spatial axis that can be is dynamic; a `ModelError` if none can.

    At the network's size the copy lowers to the very same graph.
    """
    graph, model = network.graph, network.model
    if node := next(filter(_holds_positions, graph.nodes), None):
        raise SizeError(f"node {node.name!r} has a value for each position")
    lowerer = Lowerer(model.proto, network.inputs, network.exposed[:1])
    axes = [axis for axis in (1, 2, 3) if graph.input_shape[axis] > 1]
    try:
        twin = _opened(network, lowerer, axes)
    except ModelError:
        axes = [axis for axis in axes if _opens(network, lowerer, axis)]
        if set(axes) <= set(model.free_axes(graph.input_shape)):
            raise
        twin = _opened(network, lowerer, axes)
    _probe(network, twin)
    return twin.model


def is_large(network: Network) -> bool:
    """Whether the network has a tensor too large to run it merely for a check."""
    graph = network.graph
    return max(prod(graph.shape(tensor)) for tensor in range(INPUT, len(graph.nodes))) > LARGEST_PROBED


def has_same_layers(network: Network, other: Network) -> bool:
    """Whether two networks have the same kinds of layer, connected alike, whatever their sizes and weights."""
    first, second = ([(type(node.layer), node.inputs) for node in one.graph.nodes] for one in (network, other))
    return first == second


def _holds_positions(node: Node) -> bool:
    """Whether the node has a weight for each position, and so fits only one size."""
    if isinstance(node.layer, layers.Affine | layers.Relu):
        return any(array is not None and array.shape[1:] != (1, 1, 1) for array in vars(node.layer).values())
    return isinstance(node.layer, layers.Dense)


def _opens(network: Network, lowerer: Lowerer, axis: int) -> bool:
    with suppress(ModelError):
        return bool(_opened(network, lowerer, [axis]))
    return False


def _opened(network: Network, lowerer: Lowerer, axes: Collection[int]) -> Network:
    """The twin with these axes dynamic, lowered at the network's size. A `ModelError` if it is another function."""
    graph = network.graph
    output = network.exposed[0]
    model = network.model.with_proto(unbaked(lowerer, output, axes), output)
    if not (free := model.free_axes(graph.input_shape)):
        raise SizeError("its input has no axis of the image")
    twin = model.lowered(graph.input_shape, network.threads)
    _require_same(network, twin)
    if not (found := receptive_field(graph)).obstacles:
        growth = np.isin((1, 2, 3), free) * found.alignment
        if not is_same_rule(graph, model.lowered(four(np.add(graph.input_shape, (0, *growth)))).graph):
            raise SizeError("what it computes depends on that size")
    return twin


def _require_same(network: Network, twin: Network) -> None:
    """Raise a `SizeError` unless both networks have the same layers and weights, and are read alike."""
    for node, other in zip(network.graph.nodes, twin.graph.nodes, strict=False):
        is_alike = (node.shape, node.inputs, type(node.layer)) == (other.shape, other.inputs, type(other.layer))
        if not (is_alike and all(map(np.array_equal, vars(node.layer).values(), vars(other.layer).values()))):
            raise SizeError(f"node {node.name!r} changes when the axes are left open")
    ends = ((len(one.graph.nodes), one.inputs.parts, one.taps, one.labels) for one in (network, twin))
    if next(ends) != next(ends):
        raise SizeError("its input or output is read otherwise when the axes are left open")


def _probe(network: Network, twin: Network) -> None:
    """Raise a `SizeError` if onnxruntime gives the twin other scores than the network, on a random image.

    The run is skipped if the network is large, or if the two differ in nothing but their declared shapes.
    """
    own = {node.SerializeToString() for node in network.model.proto.graph.node}
    if is_large(network) or all(node.SerializeToString() in own for node in twin.model.proto.graph.node):
        return
    noise = np.random.default_rng(0).standard_normal(network.graph.input_shape, np.float32)
    expected, seen = network.run(noise), twin.run(noise)
    if not np.abs(seen - expected).max() <= PROBE_SHARE * np.abs(expected).max():
        raise SizeError("onnxruntime gives other scores when the axes are left open")
