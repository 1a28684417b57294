"""Smooth activations."""

import torch
from torch import Tensor

from onnx_ops.layers import Curve
from unet_star.star.passes import curve_value
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, scaled

# Bounds on each curve's second derivative, away from zero.
CURVATURE = {"sigmoid": 0.0963, "tanh": 0.77, "elu": 1.0, "gelu": 0.8, "gelu_tanh": 0.8, "silu": 0.5}
KNOTS = 16
STRAIGHT_BEYOND = 30.0  # past this, every curve is within `TAIL` of a line
TAIL = 1e-11


def curve(star: TensorStar, layer: Curve, walk: Walk) -> TensorStar:
    """The chord of each neuron's range, with an error that covers the curve on both sides of it."""
    walk.magnitudes(star)
    moving = star.radius.flatten().nonzero()[:, 0]
    centre, radius = star.anchor.view(-1)[moving], star.radius.view(-1)[moving]
    chord, least, most = _band(layer, centre - radius, centre + radius)
    anchor = curve_value(star.anchor, layer)
    slope, error = torch.zeros_like(anchor), torch.zeros_like(anchor)
    slope.view(-1)[moving] = chord
    anchor.view(-1)[moving] = chord * centre + (least + most) / 2
    error.view(-1)[moving] = (most - least) / 2
    return walk.with_errors(scaled(star, slope, anchor), error)


def _band(layer: Curve, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A slope, and bounds on `f(x) - slope * x` over `[lower, upper]`.

    Between knots `h` apart, a function whose second derivative is at most `M` stays within `M h² / 8` of the line
    through them. Zero is a knot, because ELU may have a kink there.
    """
    at_lower, at_upper = curve_value(lower, layer), curve_value(upper, layer)
    slope = torch.where(upper > lower, (at_upper - at_lower) / (upper - lower), 0)
    start, stop = (end.clamp(-STRAIGHT_BEYOND, STRAIGHT_BEYOND).clamp(lower, upper) for end in (lower, upper))
    least = torch.minimum(at_lower - slope * lower, at_upper - slope * upper)
    most = torch.maximum(at_lower - slope * lower, at_upper - slope * upper)
    for k in range(-1, KNOTS + 1):
        knot = torch.zeros_like(lower).clamp(lower, upper) if k < 0 else start.lerp(stop, k / KNOTS)
        residual = curve_value(knot, layer) - slope * knot
        least, most = least.minimum(residual), most.maximum(residual)
    height = abs(layer.alpha) * (lower < 0).to(lower) if layer.name == "elu" else 1.0
    between = CURVATURE[layer.name] * ((stop - start) / KNOTS).square() / 8
    stray = height * (between + 2 * TAIL * ((start > lower) | (stop < upper)))
    return slope, least - stray, most + stray
