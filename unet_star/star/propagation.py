"""Propagating a star through a graph, with one rule for each layer kind."""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Concat, Relu, Rounded
from unet_star.errors import NoEnclosure
from unet_star.graph.traverse import fold_from
from unet_star.options import Algorithm, Resources
from unet_star.star.drift import Drift
from unet_star.star.focus import focus_of_each
from unet_star.star.layers.concat import renamed
from unet_star.star.layers.rounded import carried
from unet_star.star.long_sums import long_sum_variance, with_variance
from unet_star.star.predicate import Predicate
from unet_star.star.preview import PreviewSchedule, boxed, is_mostly_box
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, transform


def reach(
    graph: Graph, star: TensorStar, algorithm: Algorithm | None = None, memory: float = Resources.memory
) -> TensorStar:
    """A star that holds the graph's output for every member of `star`. It is made within `memory` GB."""
    return walk_graph(star, Walk(graph, star.anchor, algorithm or Algorithm(), memory * 1e9 / 2))


class _Decided(Exception):
    """Raised to end a walk once a preview has left nothing to decide."""

    def __init__(self, preview: TensorStar) -> None:
        self.preview = preview


def walk_graph(star: TensorStar, walk: Walk) -> TensorStar:
    """Propagate the input's `star` through the walk's graph, and return the output's star.

    With a focus or previews, the result holds only at the outputs that were last wanted.
    """
    variables_at = {INPUT: star.predicate.variables}
    schedule = PreviewSchedule(walk, star.predicate.variables)
    of_long_sums = cache(partial(long_sum_variance, walk.graph, star))  # a walk that fails never needs it

    def step(index: int, node: Node, stars: list[TensorStar]) -> TensorStar:
        if walk.on_preview and isinstance(node.layer, Relu) and schedule.is_due(index, stars[0]):
            with suppress(NoEnclosure):  # boxes may overflow where the star does not
                _refocus(walk, with_variance(_preview(live, index, schedule.kept, walk), of_long_sums()))
        if isinstance(node.layer, Concat) and walk.algorithm.concat == "rename":
            main = max(node.inputs)
            stars = [s if t == main else renamed(s, variables_at[t]) for t, s in zip(node.inputs, stars, strict=True)]
        out = step_through(walk, index, node, stars)
        variables_at[index] = out.predicate.variables
        return out

    chunks = {key: part for chunk in star.chunks.values() for key, part in walk.recut(chunk).items()}
    drops_zeros = walk.algorithm.drop_zero_generators
    live = {INPUT: replace(star, chunks=chunks, predicate=star.predicate.copy(), drops_zeros=drops_zeros)}
    try:
        out = fold_from(walk.graph, 0, live, step)
    except _Decided as early:
        return early.preview
    walk.magnitudes(out)
    return with_variance(out, of_long_sums())


def _preview(live: dict[int, TensorStar], first: int, kept: int, walk: Walk) -> TensorStar:
    """A loose star of the output, from the `live` stars at node `first`, with all but `kept` variables made a box."""
    predicate = Predicate(kept)
    stars = {tensor: replace(boxed(star, kept, walk), predicate=predicate) for tensor, star in live.items()}
    loose = copy.copy(walk)
    loose.is_preview = True

    def step(index: int, node: Node, inputs: list[TensorStar]) -> TensorStar:
        if isinstance(node.layer, Relu) and is_mostly_box(inputs[0]):
            inputs = [boxed(inputs[0], 0, loose)]
        return step_through(loose, index, node, inputs)

    out = fold_from(walk.graph, first, stars, step)
    loose.magnitudes(out)
    return out


def _refocus(walk: Walk, preview: TensorStar) -> None:
    assert walk.on_preview
    if not (wanted := walk.on_preview(preview)):
        raise _Decided(preview)
    walk.focus = focus_of_each(walk.graph, wanted)


def step_through(walk: Walk, index: int, node: Node, stars: list[TensorStar]) -> TensorStar:
    """Apply one node's rule to its inputs' stars, and pass their drift's allowance and float16 bound on."""
    stars[0].clock.check()
    walk.tensor = index
    out = transform(node.layer, stars, node, walk)
    assert not out.drift or out.drift.anchor is out.anchor, "each rule makes its own drift"
    if out.drift and (allowance := max(star.drift.allowance for star in stars if star.drift)) > out.drift.allowance:
        out = replace(out, drift=replace(out.drift, allowance=allowance))
    if out.drift and any(star.drift and star.drift.bound is not None for star in stars):
        out = replace(out, drift=replace(out.drift, bound=_worst_case(node, stars, out.drift)))
    if walk.readers[index] > 1:
        for chunk in out.chunks.values():
            chunk.reread = True
    return out


def _worst_case(node: Node, stars: list[TensorStar], made: Drift) -> Tensor:
    """A bound on the float16 error of a node's output: its inputs' errors carried on, plus its own if it rounds."""
    drifts = [star.drift for star in stars if star.drift]
    passed = carried(node, [torch.zeros_like(one.variance) if one.bound is None else one.bound for one in drifts])
    return passed + made.bound if isinstance(node.layer, Rounded) and made.bound is not None else passed
