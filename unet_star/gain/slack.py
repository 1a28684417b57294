"""The runtime's rounding error over a piece, by the star's rules for the drift, on a tube's certified ranges."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Normalise
from specs.input_set import Enclosure
from unet_star.gain.branches import after_leaves
from unet_star.gain.sectors.base import BoxSector, centre_and_radius
from unet_star.gain.sectors.normalise import CASCADE, NormaliseSector
from unet_star.gain.sectors.pool import PoolSector
from unet_star.gain.tube import Tube
from unet_star.graph.traverse import fold
from unet_star.options import Algorithm
from unet_star.star.drift import Drift
from unet_star.star.layers.linear import forget_kernels
from unet_star.star.layers.normalise import normalise_drift
from unet_star.star.long_sums import long_sum_variance, with_variance
from unet_star.star.passes import node_value
from unet_star.star.predicate import Predicate
from unet_star.star.propagation import step_through
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk


def box_star(
    centre: Tensor, radius: Tensor, precision: type[np.floating], tolerance: np.ndarray | float = 0
) -> TensorStar:
    """A star that is a plain box around `centre`, with the rounding error of an input."""
    drift = Drift.of_input(centre, radius, precision, tolerance)
    return TensorStar(centre, {}, Predicate(), centre.dtype, remainder=radius, drift=drift)


def with_box(star: TensorStar, lower: Tensor, upper: Tensor) -> TensorStar:
    """The star with its drift, but with its set replaced by the box from `lower` to `upper`, which must hold it too."""
    assert star.drift
    centre, radius = (part.contiguous() for part in centre_and_radius(lower, upper))
    return replace(
        star, anchor=centre, remainder=radius, drift=replace(star.drift, anchor=centre, radius=lambda: radius)
    )


def drifted(tube: Tube, end: int, enclosure: Enclosure, precision: type[np.floating]) -> TensorStar:
    """A star that is a box around the values of tensor `end` over the input `enclosure`, with their rounding error.

    Boxes would grow without bound, so each nonlinear layer starts again from the ranges that `tube` has certified for
    its input.
    """
    network = tube.network
    graph = Graph(network.graph.input_shape, network.graph.nodes[: end + 1])
    centre, radius = (torch.tensor(part).to(network.like) for part in (enclosure.anchor, enclosure.radius))
    start = replace(box_star(centre, radius, precision, enclosure.tolerance), clock=network.clock)
    walk = Walk(graph, centre, Algorithm(), 0, is_preview=True)

    def step(index: int, node: Node, stars: list[TensorStar]) -> TensorStar:
        sector = network.sectors.get(index)
        if index not in network.nodes:  # a node inside a pool passes the pool's input on to its last node
            return stars[0]
        if isinstance(sector, PoolSector):
            return _pooled(stars[0], sector)
        if isinstance(sector, NormaliseSector):
            return _normalised(stars[0], sector)
        if isinstance(sector, BoxSector):
            parts = zip(stars, sector.ranges, tube.hidden_rows[sector], strict=True)
            stars = [
                with_box(star, lower.sub(row, alpha=tube.radius)[0], upper.add(row, alpha=tube.radius)[0])
                for star, (lower, upper), row in parts
            ]
        star = step_through(walk, index, node, stars)
        forget_kernels()  # each kernel is used once, and the tube has taken most of the memory
        return star

    star = with_variance(fold(graph, start, step), long_sum_variance(graph, start))
    forget_kernels()
    return star


def _pooled(star: TensorStar, sector: PoolSector) -> TensorStar:
    """A box star and its drift after a MaxPool. The maximum rises with each entry, and has the error of one of them.

    The runtime's pool rounds nothing. One that the model spells out rounds a difference and a sum for each pair.
    """
    assert star.drift
    drift = star.drift.within(star.radius)

    def largest(tensor: Tensor) -> Tensor:
        return sector.largest(tensor[None])[0].contiguous()

    variance = largest(drift.variance).add_(largest(drift.extent()).square_(), alpha=5 / 3 * sector.rounds)
    pooled = replace(drift, variance=variance, bound=None if drift.bound is None else largest(drift.bound))
    return with_box(replace(star, drift=pooled), *map(largest, star.ranges()))


def _normalised(star: TensorStar, sector: NormaliseSector) -> TensorStar:
    """A box star and its drift after a normalisation: the centred box times the scale that the sector has certified.

    The box itself is too loose to bound that scale.
    """
    layer = sector.node.layer
    assert star.drift and isinstance(layer, Normalise)
    least, largest = ((sector.scale * factor).view(-1, 1) for factor in (sector.least, sector.largest))
    centre, radius = (part.reshape(layer.groups, -1) for part in (star.anchor, star.radius))
    centre = centre - centre.mean(1, keepdim=True)
    radius = (radius + radius.mean(1, keepdim=True)).mul_(largest).addcmul_(centre.abs(), (largest - least) / 2)
    anchor = centre.mul_((largest + least) / 2).view(star.shape)
    drift = normalise_drift(star.drift.within(star.radius), layer, anchor, radius, largest, CASCADE)
    return replace(star, anchor=anchor, remainder=radius.view(star.shape), drift=drift)


def blended(graph: Graph, leaves: dict[int, TensorStar]) -> tuple[TensorStar, Tensor]:
    """Carry the branches' box stars through the layers that blend them.

    Returns the output's box with its drift, and the constant output for `leaves` that are all zero.
    """
    stars = dict(leaves)
    zeros = {leaf: torch.zeros_like(star.anchor) for leaf, star in leaves.items()}
    walk = Walk(graph, next(iter(zeros.values())), Algorithm(), 0, is_preview=True)
    tail = after_leaves(graph, list(leaves))
    last_reader = {tensor: index for index in tail for tensor in graph.nodes[index].inputs}
    for index in tail:
        node = graph.nodes[index]
        stars[index] = step_through(walk, index, node, [stars[tensor] for tensor in node.inputs])
        zeros[index] = node_value(node, [zeros[tensor] for tensor in node.inputs])
        for tensor in {tensor for tensor in node.inputs if last_reader[tensor] == index} - {INPUT}:
            del stars[tensor], zeros[tensor]
    return stars[graph.output], zeros[graph.output]
