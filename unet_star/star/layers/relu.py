"""ReLU, leaky or not."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from onnx_ops.layers import Relu
from unet_star.errors import NoEnclosure
from unet_star.star.generators.block import Block
from unet_star.star.predicate import Crossings
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import TOO_WIDE, Walk, scaled


def relu(star: TensorStar, layer: Relu, walk: Walk) -> TensorStar:
    """Exact for every neuron that does not cross zero.

    On `[l, u]`, `relu(x) - slope * x` lies in `[0, -slope * l]` for `slope = u / (u - l)`, so one new variable covers
    it. The triangle's lower sides go into the predicate; leaving them out only enlarges the set. A leaky ReLU is
    `leak * x + (1 - leak) * relu(x)`. In a preview the remainder takes the new variable's place.
    """
    magnitudes = walk.magnitudes(star)
    in_doubt = star.radius > (0 if walk.options.method == "paper" else magnitudes)
    del magnitudes
    if focus := walk.focus.get(walk.tensor):
        in_doubt &= focus.mask(in_doubt.device)
    slope, anchor = (star.anchor > 0).to(star.dtype), star.anchor.clamp(min=0)
    neurons = in_doubt.flatten().nonzero()[:, 0]
    if not len(neurons):
        return _leaking(star, layer, slope, anchor)
    first = star.predicate.variables
    if walk.is_preview:
        lower, upper = _cheap_ranges(star, neurons)
    else:  # neighbours get neighbouring variables
        lower, upper, neurons = _ranges(star, neurons[(neurons % in_doubt[0].numel()).argsort(stable=True)], walk)
    crossing = (lower < 0) & (upper > 0)
    chord = torch.where(crossing, upper / (upper - lower), (upper > 0).to(upper))
    half_gap = torch.where(crossing, -chord * lower / 2, 0)
    slope.view(-1)[neurons] = chord.to(slope)
    anchor.view(-1)[neurons] = chord * star.anchor.view(-1)[neurons] + half_gap
    born, heights = neurons[crossing].numpy(force=True), half_gap[crossing]
    if layer.leak is not None:
        heights = heights * torch.tensor(1 - np.broadcast_to(layer.leak, star.shape).flat[born]).to(heights)
    out = _leaking(star, layer, slope, anchor)
    if walk.is_preview:
        assert out.remainder is not None
        out.remainder.view(-1)[neurons[crossing]] += heights.abs()
        return out
    block = Block.points(np.arange(first, star.predicate.variables), born, heights.to(slope), star.shape)
    return replace(out, chunks=out.chunks | walk.born(block))


def _cheap_ranges(star: TensorStar, neurons: Tensor) -> tuple[Tensor, Tensor]:
    centre, radius = star.anchor.view(-1)[neurons], star.radius.view(-1)[neurons]
    return centre - radius, centre + radius


def _ranges(star: TensorStar, neurons: Tensor, walk: Walk) -> tuple[Tensor, Tensor, Tensor]:
    """Ranges of the neurons in doubt, and the neurons in that order. Those that cross join the predicate in turn."""
    if (
        star.predicate.variables + len(neurons) / (4 if star.predicate.crossings else 1) > walk.most_variables
        and walk.options.method != "paper"
    ):
        raise NoEnclosure(TOO_WIDE)
    needs_rows = walk.tighten or walk.options.relu == "triangle"
    count = min(walk.rows_that_fit(star), len(neurons)) if needs_rows else 0
    if 0 < count < len(neurons):  # those with the widest gaps get the rows; the others keep the parallelogram
        lower, upper = _cheap_ranges(star, neurons)
        neurons = neurons[(lower * upper / (upper - lower)).argsort()]
    (lower, upper), rows = _cheap_ranges(star, neurons), star.rows(neurons[:count])
    if walk.tighten and count:
        least, most = walk.tighten(star.predicate, rows)
        lower[:count], upper[:count] = lower[:count].fmax(least), upper[:count].fmin(most)
    crossing = (lower < 0) & (upper > 0)
    first = star.predicate.variables
    if walk.options.relu == "triangle":
        kept = crossing[:count]
        star.predicate.add_crossings(Crossings(rows[kept], lower[:count][kept], upper[:count][kept]))
    star.predicate.add_free(first + int(crossing.sum()) - star.predicate.variables)
    return lower, upper, neurons


def _leaking(star: TensorStar, layer: Relu, slope: Tensor, anchor: Tensor) -> TensorStar:
    if layer.leak is not None:
        leak = torch.tensor(layer.leak).to(anchor)
        slope, anchor = torch.lerp(slope, slope.new_ones(()), leak.to(slope)), anchor.lerp_(star.anchor, leak)
    return scaled(star, slope, anchor)
