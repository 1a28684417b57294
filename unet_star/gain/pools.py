"""Recognising each MaxPool in the ReLUs and sums that it was lowered to."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from onnx_ops.graph import INPUT, Graph
from onnx_ops.layers import Add, Relu, Resample
from unet_star import tuning


@dataclass(frozen=True, eq=False)
class PoolTaps:
    """A MaxPool: each output is the largest input of its channel at `taps[0] × taps[1] × taps[2]`."""

    source: int
    taps: tuple[np.ndarray, ...]  # for z, y and x: [outputs, taps]
    inner: frozenset[int]  # the nodes that the pool was lowered to, except the last

    def voxels(self, size: tuple[int, ...]) -> np.ndarray:
        """The flat positions that each output voxel reads in an input of this `size`, as `[output voxels, taps]`."""
        z, y, x = self.taps
        places = (z[:, None, None, :, None, None] * size[1] + y[:, None, None, :, None]) * size[2]
        return (places + x[:, None, None, :]).reshape(len(z) * len(y) * len(x), -1)


def pools_of(graph: Graph) -> dict[int, PoolTaps]:
    """The MaxPools in a lowered graph, keyed by their last nodes.

    Consecutive rounds of `max(p, q) = p + relu(q - p)` make one pool.
    """
    readers = Counter(tensor for node in graph.nodes for tensor in node.inputs)
    pools: dict[int, PoolTaps] = {}
    for index in range(len(graph.nodes)):
        if not (one := _round(graph, index, readers)):
            continue
        pools[index] = one
        if (earlier := pools.get(one.source)) and readers[one.source] == 2:
            pairs = zip(earlier.taps, one.taps, strict=True)
            taps = tuple(np.unique(before[after].reshape(len(after), -1), axis=1) for before, after in pairs)
            if math.prod(table.shape[1] for table in taps) <= tuning.MOST_POOL_TAPS:
                pools[index] = PoolTaps(earlier.source, taps, earlier.inner | one.inner | {one.source})
                del pools[one.source]
    return pools


def _round(graph: Graph, index: int, readers: Counter[int]) -> PoolTaps | None:
    """The pairwise maximum `p + relu(q - p)` that ends at the node `index`, or None if none ends there."""
    node = graph.nodes[index]
    if not isinstance(node.layer, Add) or node.inputs[1] == INPUT:
        return None
    first = node.inputs[0]
    gain = graph.nodes[node.inputs[1]]
    if not (isinstance(gain.layer, Relu) and gain.layer.leak is None) or INPUT in gain.inputs:
        return None
    difference = graph.nodes[gain.inputs[0]]
    pairs = difference.layer
    source = difference.inputs[0]
    if not (isinstance(pairs, Resample) and pairs.axis and pairs.index.shape[1] == 2):
        return None
    inner = frozenset([*node.inputs, *gain.inputs]) - {source}
    is_round = (pairs.weight == [-1, 1]).all() and _picks(graph, first, source, pairs)
    if not (is_round and all(readers[tensor] == 1 for tensor in inner)):
        return None
    taps = tuple(pairs.index if axis == pairs.axis else np.arange(node.shape[axis])[:, None] for axis in (1, 2, 3))
    return PoolTaps(source, taps, inner)


def _picks(graph: Graph, tensor: int, source: int, pairs: Resample) -> bool:
    """Whether `tensor` is the first entry of each of the `pairs` that are taken from `source`."""
    if tensor == source:
        return np.array_equal(pairs.index[:, 0], np.arange(graph.shape(source)[pairs.axis]))
    if tensor == INPUT or graph.nodes[tensor].inputs != (source,):
        return False
    pick = graph.nodes[tensor].layer
    if not (isinstance(pick, Resample) and pick.axis == pairs.axis):
        return False
    return np.array_equal(pick.index, pairs.index[:, :1]) and bool((pick.weight == 1).all())
