"""Estimates of what generators cost to propagate. They only guide effort."""

import math
from collections.abc import Mapping

from onnx_ops.graph import Graph, Node
from onnx_ops.layers import Conv, ConvTranspose
from unet_star import tuning
from unet_star.star.walk import windows_from


def generator_cost(node: Node) -> float:
    """The cost, in multiplications, of taking one dense generator through a node."""
    match layer := node.layer:
        case Conv():
            taps = float(layer.weight[0].size)
        case ConvTranspose():
            taps = layer.weight[:, 0].size / math.prod(layer.stride)
        case _:
            taps = 0
    return math.prod(node.shape) * (taps + tuning.ENTRY_COST)


def cone_passes(graph: Graph, born: Mapping[int, int]) -> float:
    """The cost, in plain passes through the graph, of carrying new generators to the output.

    `born` gives their number for each tensor. Each starts on one entry, and grows with the receptive field.
    """
    costs = [generator_cost(node) for node in graph.nodes]
    total = sum(
        count * costs[at] * math.prod(size) / math.prod(graph.shape(at)[1:])
        for tensor, count in born.items()
        if count
        for at, size in windows_from(graph, tensor, (1, 1, 1)).items()
        if at > tensor
    )
    return total / max(sum(costs), 1)
