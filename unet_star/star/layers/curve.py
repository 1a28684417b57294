"""Smooth activations."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnx_ops.graph import Node
from onnx_ops.layers import Curve, Shape
from unet_star import rounding, tuning
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, scaled, transform

# Bounds on each curve's second derivative, away from zero.
CURVATURE = {"sigmoid": 0.0963, "tanh": 0.77, "elu": 1.0, "gelu": 0.8, "gelu_tanh": 0.8, "silu": 0.5}
STEEPEST = {"sigmoid": 0.25, "tanh": 1.0, "gelu": 1.13, "gelu_tanh": 1.13, "silu": 1.1}
STRAIGHT_BEYOND = 30.0  # see `rounding.CURVE_TAIL`


@transform.register
def _transform(layer: Curve, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Enclose a smooth activation by each neuron's chord, plus an error that covers the curve on both sides of it."""
    (star,) = stars
    walk.magnitudes(star)
    moving = star.radius.flatten().nonzero()[:, 0]
    centre, radius = star.anchor.view(-1)[moving].double(), star.radius.view(-1)[moving].double()
    chord, least, most = _band(layer, centre - radius, centre + radius)
    anchor = curve_value(star.anchor, layer)
    slope, error = torch.zeros_like(anchor), torch.zeros_like(anchor)
    slope.view(-1)[moving] = chord.to(anchor)
    anchor.view(-1)[moving] = (chord * centre + (least + most) / 2).to(anchor)
    error.view(-1)[moving] = ((most - least) / 2).to(anchor)
    drift = star.drift and _drift(star.drift.within(star.radius), layer, anchor, slope.abs() * star.radius + error)
    return replace(walk.with_errors(scaled(star, slope, anchor), error), drift=drift)


def _drift(drift: Drift, layer: Curve, anchor: Tensor, radius: Tensor) -> Drift:
    """The rounding error after the activation.

    An input's error is multiplied by the steepest slope within its reach, and the runtime's approximation adds its own.
    """
    centre = drift.anchor.to(drift.variance)
    reach = drift.radius() + drift.slack()
    radius = radius.to(drift.variance)
    if layer.name == "elu":
        top = centre + reach
        size = torch.tensor(layer.alpha**2)
        slope = (abs(layer.alpha) * top.clamp(max=0).exp()).maximum((top > 0).to(top))
    else:
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(curve_value(x := centre.detach().requires_grad_(), layer).sum(), x)
        slope = (slope.abs() + CURVATURE[layer.name] * reach).clamp(max=STEEPEST[layer.name])
        size = torch.tensor(1.0) if layer.name in ("sigmoid", "tanh") else drift.extent().square()  # `x` times a gate
        if layer.name == "gelu_tanh":  # its constants have the digits of float32 in any model
            size = size * float(np.finfo(np.float32).eps / np.finfo(drift.precision).eps) ** 2
    variance = slope.square_().mul_(drift.variance).add_(size.to(slope), alpha=rounding.CURVE_ERROR**2)
    return Drift(
        variance.add_(rounding.UNDERFLOW**2), anchor, lambda: radius, drift.precision, is_rounding_pending=True
    )


def _band(layer: Curve, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The chord's slope of the activation `f` over `[lower, upper]`, and bounds on `f(x) - slope * x` there.

    Between knots `h` apart, a function whose second derivative is at most `M` stays within `M h² / 8` of the line
    through them. Zero is a knot, because ELU may have a kink there.
    """
    at_lower, at_upper = curve_value(lower, layer), curve_value(upper, layer)
    slope = torch.where(upper > lower, (at_upper - at_lower) / (upper - lower), 0)
    start, stop = (end.clamp(-STRAIGHT_BEYOND, STRAIGHT_BEYOND).clamp(lower, upper) for end in (lower, upper))
    least = torch.minimum(at_lower - slope * lower, at_upper - slope * upper)
    most = torch.maximum(at_lower - slope * lower, at_upper - slope * upper)
    for k in range(-1, tuning.CURVE_KNOTS + 1):
        knot = torch.zeros_like(lower).clamp(lower, upper) if k < 0 else start.lerp(stop, k / tuning.CURVE_KNOTS)
        residual = curve_value(knot, layer) - slope * knot
        least, most = least.minimum(residual), most.maximum(residual)
    height = abs(layer.alpha) * (lower < 0).to(lower) if layer.name == "elu" else 1.0
    between = CURVATURE[layer.name] * ((stop - start) / tuning.CURVE_KNOTS).square() / 8
    between_knots = height * (between + 2 * rounding.CURVE_TAIL * ((start > lower) | (stop < upper)))
    return slope, least - between_knots, most + between_knots


def curve_value(x: Tensor, layer: Curve) -> Tensor:
    match layer.name:
        case "elu":
            return functional.elu(x, layer.alpha)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case name:
            return getattr(functional, name)(x)


@rules.value.register
def _value(layer: Curve, inputs: list[Tensor], shape: Shape) -> Tensor:
    return curve_value(inputs[0], layer)


@rules.reached.register
def _reached(layer: Curve, touched: list[Tensor], shape: Shape) -> Tensor:
    return touched[0]


@rules.gains.register
def _gains(layer: Curve, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [float((curve_value(inputs[0] + 0.5, layer) - curve_value(inputs[0] - 0.5, layer)).abs().mean())]
