"""Passes through a graph that carry plain tensors."""

import math
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Add, Concat, Curve, Normalise, Product, Relu
from unet_star.star.layers.linear import apply, spread

Value = TypeVar("Value")


def fold(graph: Graph, start: Value, rule: Callable[[int, Node, list[Value]], Value]) -> Value:
    """Apply a rule to each node in turn, holding each tensor's value only until its last reader."""
    values = {INPUT: start}
    del start
    return fold_from(graph, 0, values, rule)


def fold_from(
    graph: Graph, first: int, values: dict[int, Value], rule: Callable[[int, Node, list[Value]], Value]
) -> Value:
    """The same from node `first` on. `values` holds, at every step, the tensors that are still to be read."""
    readers = Counter(tensor for node in graph.nodes[first:] for tensor in node.inputs)
    for index, node in enumerate(graph.nodes[first:], first):
        values[index] = rule(index, node, [values[tensor] for tensor in node.inputs])
        readers.subtract(node.inputs)
        for tensor in set(node.inputs):
            if not readers[tensor]:
                del values[tensor]
    return values[graph.output]


def value(graph: Graph, image: Tensor) -> Tensor:
    """The output for one image, by the arithmetic that anchors go through."""
    return fold(graph, image, lambda _, node, inputs: node_value(node, inputs))


def switches(graph: Graph, first: Tensor, second: Tensor) -> int:
    """How many ReLUs are active for only one of two images."""
    count = 0

    def step(_: int, node: Node, pairs: list[list[Tensor]]) -> list[Tensor]:
        nonlocal count
        if isinstance(node.layer, Relu):
            count += int(((pairs[0][0] > 0) != (pairs[0][1] > 0)).count_nonzero())
        return [node_value(node, [pair[side] for pair in pairs]) for side in (0, 1)]

    fold(graph, [first, second], step)
    return count


def cone(graph: Graph, touched: Tensor) -> Tensor:
    """Which outputs depend at all on the `touched` inputs."""

    def step(_: int, node: Node, inputs: list[Tensor]) -> Tensor:
        match layer := node.layer:
            case Add() | Product():
                return inputs[0] | inputs[1]
            case Concat():
                return torch.cat(inputs, layer.axis)
            case Relu() | Curve():
                return inputs[0]
            case Normalise():
                return inputs[0].any().expand(node.shape)
            case _:
                return spread(inputs[0].double(), layer, node.shape) != 0

    return fold(graph, touched, step)


def box_gains(graph: Graph, image: Tensor) -> dict[int, float]:
    """About how much a box around each tensor grows by the output, as a share of its size. It only guides effort."""
    factors: list[list[float]] = []

    def step(_: int, node: Node, inputs: list[Tensor]) -> Tensor:
        x = inputs[0]
        match layer := node.layer:
            case Add():
                factors.append([1, 1])
            case Concat():
                factors.append([part.numel() / math.prod(node.shape) for part in inputs])
            case Product():
                factors.append([float(other.abs().mean()) for other in reversed(inputs)])
            case Relu() | Curve():
                factors.append([float((node_value(node, inputs) / x).nan_to_num(1, 1, 1).abs().clamp(max=1).mean())])
            case Normalise():
                factors.append([float(standardised(x, layer)[1].mean())])
            case _:
                factors.append([float(spread(torch.ones_like(x), layer, node.shape).mean())])
        return node_value(node, inputs)

    gains = dict.fromkeys(range(INPUT, len(graph.nodes)), 0.0)
    gains[graph.output] = float(1 / fold(graph, image, step).abs().mean())
    for index, node in reversed(list(enumerate(graph.nodes))):
        for tensor, factor in zip(node.inputs, factors[index], strict=True):
            gains[tensor] += factor * gains[index]
    return gains


def standardised(x: Tensor, layer: Normalise) -> tuple[Tensor, Tensor]:
    """The normalised groups, `[groups, entries]`, and the scale of each."""
    groups = x.reshape(layer.groups, -1)
    centred = groups - groups.mean(1, keepdim=True)
    scale = (centred.square().mean(1, keepdim=True) + layer.epsilon).rsqrt()
    return centred * scale, scale


def curve_value(x: Tensor, layer: Curve) -> Tensor:
    match layer.name:
        case "elu":
            return functional.elu(x, layer.alpha)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case name:
            return getattr(functional, name)(x)


def node_value(node: Node, inputs: list[Tensor]) -> Tensor:
    x = inputs[0]
    match layer := node.layer:
        case Add():
            return x + inputs[1]
        case Concat():
            return torch.cat(inputs, layer.axis)
        case Product():
            return x * inputs[1]
        case Relu():
            return x.relu() if layer.leak is None else x.relu().lerp_(x, torch.tensor(layer.leak).to(x))
        case Curve():
            return curve_value(x, layer)
        case Normalise():
            return standardised(x, layer)[0].view(node.shape)
        case _:
            return apply(x, layer, node.shape)
