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
    return rules.value(node.layer, inputs, node.shape)


def value(graph: Graph, image: Tensor) -> Tensor:
    """The output for one image, by the arithmetic that anchors go through."""
    return fold(graph, image, lambda _, node, inputs: node_value(node, inputs))


def kinks(graph: Graph, first: Tensor, second: Tensor) -> tuple[dict[int, int], float]:
    """By node: how many of its neurons are active for only one of two images. Also the seconds of one pass.

    Each node counts with its faster time, since the first also prepares its kernel.
    """
    counts, seconds = {}, np.zeros((len(graph.nodes), 2))

    def timed(index: int, side: int, inputs: list[Tensor]) -> Tensor:
        clock, out = Clock(), node_value(graph.nodes[index], inputs)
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
    """Which outputs depend at all on the `touched` inputs."""
    return fold(graph, touched, lambda _, node, inputs: rules.reached(node.layer, inputs, node.shape))


def box_gains(graph: Graph, image: Tensor) -> np.ndarray:
    """About how much a box around each tensor grows, as a share of the output's size. It only guides effort.

    The first row is for a box that stays one, and the second for a box that the next bottleneck turns into variables.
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
    """A sum so small that each entry's remainder can get a variable, as between the blocks of a small transformer."""
    return isinstance(node.layer, Add) and math.prod(node.shape) <= tuning.ERROR_VARIABLES
