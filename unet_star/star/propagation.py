"""The walk through a graph: one rule for each layer kind."""

from collections import Counter
from dataclasses import replace

from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Add, Concat, Curve, Normalise, Product, Relu
from unet_star.options import Options
from unet_star.star import joins
from unet_star.star.curves import curve
from unet_star.star.linear import linear
from unet_star.star.normalise import normalise
from unet_star.star.passes import fold
from unet_star.star.relu import relu
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk


def reach(graph: Graph, star: TensorStar, options: Options | None = None) -> TensorStar:
    """A star that holds the graph's output for every member of `star`."""
    options = options or Options()
    return walk_graph(star, Walk(graph, star.anchor, options, options.memory * 1e9 / 2))


def walk_graph(star: TensorStar, walk: Walk) -> TensorStar:
    readers = Counter(tensor for node in walk.graph.nodes for tensor in node.inputs)
    variables_at = {INPUT: star.predicate.variables}

    def step(index: int, node: Node, stars: list[TensorStar]) -> TensorStar:
        star.clock.check()
        walk.tensor = index
        if isinstance(node.layer, Concat) and walk.options.concat == "rename":
            main = max(node.inputs)
            stars = [
                s if t == main else joins.renamed(s, variables_at[t]) for t, s in zip(node.inputs, stars, strict=True)
            ]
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
            if walk.on_relu:
                walk.on_relu(walk.tensor, stars[0])
            return relu(stars[0], layer, walk)
        case Curve():
            return curve(stars[0], layer, walk)
        case Normalise():
            return normalise(stars[0], layer, walk)
        case _:
            return linear(stars[0], layer, node.shape)
