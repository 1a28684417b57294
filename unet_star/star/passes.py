"""Passes through a graph that carry plain tensors."""

import math

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Graph, Node
from onnx_ops.layers import Add, Relu
from unet_star import tuning
from unet_star.clock import Clock
from unet_star.graph.traverse import fold
from unet_star.star import rules


def node_value(node: Node, inputs: list[Tensor]) -> Tensor:
    """One node's output for plain input tensors."""
    return rules.value(node.layer, inputs, node.shape)


def value(graph: Graph, image: Tensor) -> Tensor:
    """The graph's output for one image, by the same arithmetic that a star's anchor goes through."""
    return fold(graph, image, lambda _, node, inputs: node_value(node, inputs))


def kinks(graph: Graph, first: Tensor, second: Tensor) -> tuple[dict[int, int], float]:
    """Count the ReLUs that are active for only one of two images, and time a pass.

    Returns the count for each ReLU node by its index, and the seconds of one pass. Each node counts with the faster of
    its two times, since the first also prepares its kernel.
    """
    counts = {}
    seconds = np.zeros((len(graph.nodes), 2))

    def timed(index: int, side: int, inputs: list[Tensor]) -> Tensor:
        clock = Clock()
        out = node_value(graph.nodes[index], inputs)
        if out.is_cuda:
            torch.cuda.synchronize()
        seconds[index, side] = clock.elapsed
        return out

    def step(index: int, node: Node, pairs: list[list[Tensor]]) -> list[Tensor]:
        if isinstance(node.layer, Relu):
            counts[index] = int(np.count_nonzero(np.not_equal(*(side.numpy(force=True) > 0 for side in pairs[0]))))
        return [timed(index, side, [pair[side] for pair in pairs]) for side in (0, 1)]

    fold(graph, [first, second], step)
    return counts, float(seconds.min(1).sum())


def cone(graph: Graph, touched: Tensor) -> Tensor:
    """A mask of the graph's outputs that depend at all on the inputs in the mask `touched`."""
    return fold(graph, touched, lambda _, node, inputs: rules.reached(node.layer, inputs, node.shape))


def box_gains(graph: Graph, image: Tensor) -> np.ndarray:
    """Estimate, for each tensor, how much an error box around it grows by the output, relative to the output's size.

    The result is `[2, tensors]`, with the input last, and only guides effort. Row 0 is for an error that stays a box.
    Row 1 is for one that the next bottleneck turns into variables.
    """
    factors: list[list[float]] = []

    def step(_: int, node: Node, inputs: list[Tensor]) -> Tensor:
        factors.append(rules.gains(node.layer, inputs, node.shape))
        return node_value(node, inputs)

    whole = [0.0] * (len(graph.nodes) + 1)  # the last is the input's
    whole[graph.output] = last = float(1 / fold(graph, image, step).abs().mean())
    own = whole.copy()  # only as far as the next bottleneck
    for index, node in reversed(list(enumerate(graph.nodes))):
        onward = min(own[index], last) if is_bottleneck(node) else own[index]
        for tensor, factor in zip(node.inputs, factors[index], strict=True):
            whole[tensor] += factor * whole[index]
            own[tensor] += factor * onward
        own[index] = whole[index] if is_bottleneck(node) else own[index]
    return np.array([whole, own])


def is_bottleneck(node: Node) -> bool:
    """Whether the node is an Add so small that each entry's error can get a variable of its own.

    The residual sums between the blocks of a small transformer are such.
    """
    return isinstance(node.layer, Add) and math.prod(node.shape) <= tuning.ERROR_VARIABLES
