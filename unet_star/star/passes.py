"""Passes through a graph that carry plain tensors."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Add, Concat, Curve, Normalise, Product, Relu
from unet_star.star.curves import curve_value
from unet_star.star.linear import apply, spread
from unet_star.star.normalise import normalise_value

Value = TypeVar("Value")


def fold(graph: Graph, start: Value, rule: Callable[[int, Node, list[Value]], Value]) -> Value:
    """Apply a rule to each node in turn, holding each tensor's value only until its last reader."""
    readers = Counter(tensor for node in graph.nodes for tensor in node.inputs)
    values = {INPUT: start}
    del start
    for index, node in enumerate(graph.nodes):
        values[index] = rule(index, node, [values[tensor] for tensor in node.inputs])
        readers.subtract(node.inputs)
        for tensor in set(node.inputs):
            if not readers[tensor]:
                del values[tensor]
    return values[graph.output]


def value(graph: Graph, image: Tensor) -> Tensor:
    """The output for one image, by the arithmetic that anchors go through."""
    return fold(graph, image, lambda _, node, inputs: _value(node, inputs))


def switches(graph: Graph, first: Tensor, second: Tensor) -> int:
    """How many ReLUs are active for only one of two images."""
    count = 0

    def step(_: int, node: Node, pairs: list[list[Tensor]]) -> list[Tensor]:
        nonlocal count
        if isinstance(node.layer, Relu):
            count += int(((pairs[0][0] > 0) != (pairs[0][1] > 0)).count_nonzero())
        return [_value(node, [pair[side] for pair in pairs]) for side in (0, 1)]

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


def _value(node: Node, inputs: list[Tensor]) -> Tensor:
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
            return normalise_value(x, layer)
        case _:
            return apply(x, layer, node.shape)
