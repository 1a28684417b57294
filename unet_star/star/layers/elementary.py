"""The exponential, the logarithm and powers, each of which is convex or concave wherever it is defined."""

from dataclasses import replace

import torch
from torch import Tensor

from onnx_ops.evaluate import apply_layer
from onnx_ops.graph import Node
from onnx_ops.layers import Elementary, Shape
from unet_star import rounding
from unet_star.errors import NoEnclosure
from unet_star.star import rules
from unet_star.star.drift import OVERFLOW, Drift
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, scaled, transform


@transform.register
def _transform(layer: Elementary, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Enclose the function by a band over each entry's range. Raises `NoEnclosure` if a range may leave its domain."""
    (star,) = stars
    walk.magnitudes(star)
    centre, radius = star.anchor.double(), star.radius.double()
    drift = star.drift and star.drift.within(star.radius)
    reach = radius + drift.slack() if drift else radius  # the radius of the runtime's values
    ends = torch.stack([centre - reach, centre + reach])
    _check_domain(layer, node, *ends)
    slope, anchor, error = (part.to(star.anchor) for part in band(layer, centre, radius))
    if not (anchor + slope + error).isfinite().all():
        raise NoEnclosure(OVERFLOW)
    drift = drift and _drift(drift, layer, ends, anchor, slope.abs() * star.radius + error)
    return replace(walk.with_errors(scaled(star, slope, anchor), error), drift=drift)


def _check_domain(layer: Elementary, node: Node, lower: Tensor, upper: Tensor) -> None:
    inside = lower >= 0 if layer.name == "power" and layer.exponent > 0 else lower > 0
    if layer.name != "exp" and not (inside | (upper < 0) & (layer.exponent == -1)).all():
        raise NoEnclosure(f"the input of node {node.name!r} may reach zero, where it has no finite slope or value")


def band(layer: Elementary, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A slope, a height and an error: `f(centre + d)` is within the error of `height + slope d` for `|d| <= radius`.

    The function lies between its chord and any tangent, and both are lines, so their values at the ends bound it.
    """
    ends = torch.stack([-radius, radius])
    values = _of(layer, centre + ends)
    slope = torch.where(radius > 0, (values[1] - values[0]) / (2 * radius), 0)
    at = (_where_slope_is(layer, slope) * (centre.sign() if layer.exponent == -1 else 1)).nan_to_num_()
    at = at.clamp(centre - 0.9 * radius, centre + 0.9 * radius)  # a root has no tangent at zero
    rise = torch.where(radius > 0, _slope(layer, at) * (centre + ends - at), 0)
    heights = torch.cat([values, _of(layer, at) + rise]) - slope * ends.repeat(2, *[1] * centre.dim())
    least, most = heights.amin(0), heights.amax(0)
    return slope, (least + most) / 2, (most - least) / 2


def _drift(drift: Drift, layer: Elementary, ends: Tensor, anchor: Tensor, radius: Tensor) -> Drift:
    """The rounding error after the function, whose slope and magnitude are largest at one of the input range's `ends`.

    The runtime's own error is relative, except for a logarithm near 1.
    """
    size = _of(layer, ends).abs().amax(0) + (layer.name == "log")
    radius = radius.to(drift.variance)
    drift.check(size)
    passed = torch.where(drift.variance > 0, _slope(layer, ends).square().amax(0) * drift.variance, 0)
    variance = passed + (rounding.CURVE_ERROR * size).square() + rounding.UNDERFLOW**2
    return Drift(variance.to(drift.variance), anchor, lambda: radius, drift.precision, is_rounding_pending=True)


def _of(layer: Elementary, x: Tensor) -> Tensor:
    return apply_layer(layer, [x], (1, 1, 1, 1))


def _slope(layer: Elementary, x: Tensor) -> Tensor:
    if layer.name == "power":
        return layer.exponent * x.pow(layer.exponent - 1)
    return x.exp() if layer.name == "exp" else 1 / x


def _where_slope_is(layer: Elementary, slope: Tensor) -> Tensor:
    if layer.name == "power":
        return (slope / layer.exponent).pow(1 / (layer.exponent - 1))
    return slope.log() if layer.name == "exp" else 1 / slope


@rules.value.register
def _value(layer: Elementary, inputs: list[Tensor], shape: Shape) -> Tensor:
    return _of(layer, inputs[0])


@rules.reached.register
def _reached(layer: Elementary, touched: list[Tensor], shape: Shape) -> Tensor:
    return touched[0]


@rules.gains.register
def _gains(layer: Elementary, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [float(_slope(layer, inputs[0]).nan_to_num(1, 1, 1).abs().mean())]
