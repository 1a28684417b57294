"""The walk through a graph: one rule for each layer kind."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Add, Concat, Curve, Normalise, Product, Relu
from unet_star.options import Options
from unet_star.star import joins
from unet_star.star.curves import curve, curve_value
from unet_star.star.linear import apply, linear, spread
from unet_star.star.normalise import normalise, normalise_value
from unet_star.star.relu import relu
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk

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


def reach(graph: Graph, star: TensorStar, options: Options | None = None) -> TensorStar:
    """A star that holds the graph's output for every member of `star`."""
    options = options or Options()
    return walk_graph(star, Walk(graph, options, options.memory * 1e9 / 2))


def walk_graph(star: TensorStar, walk: Walk) -> TensorStar:
    readers = Counter(tensor for node in walk.graph.nodes for tensor in node.inputs)
    variables_at = {INPUT: star.predicate.variables}

    def step(index: int, node: Node, stars: list[TensorStar]) -> TensorStar:
        star.clock.check()
        walk.tensor = index
        if isinstance(node.layer, Concat) and walk.options.concat == "rename":
            main = max(node.inputs)
            stars = [s if t == main else joins.renamed(s, variables_at[t]) for t, s in zip(node.inputs, stars, strict=True)]
        out = _transform(node, stars, walk)
        variables_at[index] = out.predicate.variables
        if readers[index] > 1:
            for chunk in out.chunks.values():
                chunk.reread = True
        return out

    chunks = {key: part for chunk in star.chunks.values() for key, part in walk.born(chunk.get({})).items()}
    start = replace(star, chunks=chunks, predicate=star.predicate.copy(), drops_zeros=walk.options.drop_zero_generators)
    out = fold(walk.graph, start, step)
    walk.magnitudes(out)
    return out


def _transform(node: Node, stars: list[TensorStar], walk: Walk) -> TensorStar:
    match layer := node.layer:
        case Add():
            return joins.add(*stars)
        case Concat():
            return joins.concat(stars, layer.axis, node.shape)
        case Product():
            return joins.product(stars[0], stars[1], walk)
        case Relu():
            return relu(stars[0], layer, walk)
        case Curve():
            return curve(stars[0], layer, walk)
        case Normalise():
            return normalise(stars[0], layer, walk)
        case _:
            return linear(stars[0], layer, node.shape)


def value(graph: Graph, image: Tensor) -> Tensor:
    """The output for one image, by the arithmetic that anchors go through."""

    def step(_: int, node: Node, inputs: list[Tensor]) -> Tensor:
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

    return fold(graph, image, step)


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
