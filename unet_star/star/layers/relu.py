"""ReLU, leaky or not."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Relu, Shape
from unet_star import rounding
from unet_star.errors import TooWide
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.predicate import Crossings
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import TOO_WIDE, Walk, scaled, transform


@transform.register
def _transform(layer: Relu, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Map a star through a ReLU: exactly where a neuron keeps its sign, and with a new variable where it crosses zero.

    On `[l, u]`, `relu(x) - slope * x` lies in `[0, -slope * l]` for `slope = u / (u - l)`, so one new variable covers
    it. The triangle's lower sides go into the predicate; leaving them out only enlarges the set. A leaky ReLU is
    `leak * x + (1 - leak) * relu(x)`. In a preview the remainder takes the new variable's place.
    """
    (star,) = stars
    if walk.on_relu:
        walk.on_relu(walk.tensor, star)
    may_cross = walk.may_cross(walk.tensor, star)
    slope = (star.anchor > 0).to(star.dtype)
    anchor = star.anchor.clamp(min=0)
    neurons = may_cross.flatten().nonzero()[:, 0]
    if not len(neurons):
        return _leaking(star, layer, slope, anchor, neurons, *_cheap_ranges(star, neurons))
    first = star.predicate.variables
    if walk.is_preview:
        lower, upper = _cheap_ranges(star, neurons)
    else:  # neighbours get neighbouring variables
        lower, upper, neurons = _ranges(star, neurons[(neurons % may_cross[0].numel()).argsort(stable=True)], walk)
    crossing = (lower < 0) & (upper > 0)
    chord = torch.where(crossing, upper / (upper - lower), (upper > 0).to(upper))
    half_gap = torch.where(crossing, -chord * lower / 2, 0)
    slope.view(-1)[neurons] = chord.to(slope)
    anchor.view(-1)[neurons] = (chord * star.anchor.view(-1)[neurons] + half_gap).to(anchor)
    born = neurons[crossing].numpy(force=True)
    heights = half_gap[crossing]
    if layer.leak is not None:
        heights = heights * torch.tensor(1 - np.broadcast_to(layer.leak, star.shape).flat[born]).to(heights)
    out = _leaking(star, layer, slope, anchor, neurons, lower, upper)
    if walk.is_preview:
        assert out.remainder is not None
        out.remainder.view(-1)[neurons[crossing]] += heights.abs().to(anchor)
        return out
    variables = np.arange(first, star.predicate.variables)
    return replace(out, chunks=out.chunks | walk.born_on(variables, born, heights.to(slope), star.shape))


def _cheap_ranges(star: TensorStar, neurons: Tensor) -> tuple[Tensor, Tensor]:
    centre, radius = star.anchor.view(-1)[neurons].double(), star.radius.view(-1)[neurons].double()
    return centre - radius, centre + radius


def _ranges(star: TensorStar, neurons: Tensor, walk: Walk) -> tuple[Tensor, Tensor, Tensor]:
    """The lower and upper bounds of the `neurons` whose sign is open, and those neurons in the order of the bounds.

    Each that still crosses zero gets a variable in the star's predicate, in that order.
    """
    if (
        star.predicate.variables + len(neurons) / (4 if star.predicate.crossings else 1) > walk.most_variables
        and not walk.algorithm.is_published
    ):
        raise TooWide(TOO_WIDE)
    needs_rows = walk.tighten or walk.algorithm.relu == "triangle"
    count = min(walk.rows_that_fit(star), len(neurons)) if needs_rows else 0
    if 0 < count < len(neurons):  # those with the widest gaps get the rows; the others keep the parallelogram
        lower, upper = _cheap_ranges(star, neurons)
        neurons = neurons[(lower * upper / (upper - lower)).argsort()]
    lower, upper = _cheap_ranges(star, neurons)
    rows = star.rows(neurons[:count])
    if walk.tighten and count:
        least, most = walk.tighten(star.predicate, rows)
        lower[:count], upper[:count] = lower[:count].fmax(least), upper[:count].fmin(most)
    crossing = (lower < 0) & (upper > 0)
    first = star.predicate.variables
    if walk.algorithm.relu == "triangle":
        kept = crossing[:count]
        ranges = lower[:count][kept], upper[:count][kept]
        star.predicate.add_crossings(Crossings(rows[kept], *ranges, walk.tensor, neurons[:count][kept]))
    star.predicate.add_free(first + int(crossing.sum()) - star.predicate.variables)
    return lower, upper, neurons


def _leaking(star: TensorStar, layer: Relu, slope: Tensor, anchor: Tensor, *ranges: Tensor) -> TensorStar:
    if layer.leak is not None:
        leak = torch.tensor(layer.leak).to(anchor)
        slope = torch.lerp(slope, slope.new_ones(()), leak.to(slope))
        anchor = anchor.lerp_(star.anchor, leak)
    drift = star.drift and relu_drift(star.drift.within(star.radius), layer, anchor, *ranges)
    return replace(scaled(star, slope, anchor), drift=drift)


def relu_drift(drift: Drift, layer: Relu, anchor: Tensor, neurons: Tensor, lower: Tensor, upper: Tensor) -> Drift:
    """The rounding error after a ReLU: it passes where the neuron may be active, and elsewhere only by the leak.

    "May be active" covers both real numbers and the runtime's. `drift` is that of the input, whose flat `neurons` have
    the tighter ranges from `lower` to `upper`.
    """
    top = drift.anchor.to(drift.variance, copy=True).add_(drift.radius())
    top.view(-1)[neurons] = upper.to(top)
    gain = top.add_(drift.slack()).gt_(0)
    leak = torch.zeros(()).to(upper)
    if layer.leak is not None:
        leaks = torch.tensor(layer.leak).to(upper)
        drift.check(drift.extent(), float(leaks.abs().max()))
        leak = leaks.expand_as(anchor).take(neurons)
        gain = gain.maximum(leaks.abs().to(gain))
    radius = drift.radius() * gain
    ends = torch.stack([lower, upper, torch.zeros_like(lower).clamp(lower, upper)])
    radius.view(-1)[neurons] = (ends.relu().lerp(ends, leak) - anchor.flatten()[neurons]).abs().amax(0).to(radius)
    if layer.leak is None:
        return Drift(gain.mul_(drift.variance), anchor, lambda: radius, drift.precision)
    variance = gain.square_().mul_(drift.variance).add_(rounding.UNDERFLOW**2)
    return Drift(variance, anchor, lambda: radius, drift.precision, is_rounding_pending=True)


@rules.value.register
def _value(layer: Relu, inputs: list[Tensor], shape: Shape) -> Tensor:
    return (
        inputs[0].relu()
        if layer.leak is None
        else inputs[0].relu().lerp_(inputs[0], torch.tensor(layer.leak).to(inputs[0]))
    )


@rules.reached.register
def _reached(layer: Relu, touched: list[Tensor], shape: Shape) -> Tensor:
    return touched[0]


@rules.gains.register
def _gains(layer: Relu, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [float((_value(layer, inputs, shape) / inputs[0]).nan_to_num(1, 1, 1).abs().clamp(max=1).mean())]
