"""The sine and the cosine."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Shape, Wave
from unet_star import rounding
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, scaled, transform


@transform.register
def _transform(layer: Wave, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    (star,) = stars
    walk.magnitudes(star)
    slope, anchor, error = (part.to(star.anchor) for part in band(layer, star.anchor.double(), star.radius.double()))
    out = walk.with_errors(scaled(star, slope, anchor), error)
    if not star.drift:
        return out
    return replace(out, drift=_drift(star.drift.within(star.radius), anchor, slope.abs() * star.radius + error))


def band(layer: Wave, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A slope, a height and an error: `f(centre + d)` is within the error of `height + slope d` for `|d| <= radius`.

    `f(c + d) = f(c) cos d + f'(c) sin d`. For `r <= π`, `cos d` lies between `cos r` and 1. The chord of `sin d` meets
    it at `-r`, 0 and `r`, so by the error of interpolation it is within `|d (d² - r²)| / 6 <= r³ / (9 √3)` of it.
    Where that is no better than `|f| <= 1`, the band is flat.
    """
    value, derivative = (centre.sin(), centre.cos()) if layer.name == "sin" else (centre.cos(), -centre.sin())
    dip = (radius / 2).sin().square()  # `(1 - cos r) / 2`, without its cancellation
    error = value.abs() * dip + derivative.abs() * radius**3 / (9 * math.sqrt(3))
    is_narrow = (radius <= math.pi) & (error < 1)
    slope = derivative * (radius / math.pi).sinc()
    return torch.where(is_narrow, slope, 0), torch.where(is_narrow, value * (1 - dip), 0), error.where(is_narrow, 1)


def _drift(drift: Drift, anchor: Tensor, radius: Tensor) -> Drift:
    """The rounding error after a sine or cosine: no slope exceeds 1, and the runtime adds an absolute error."""
    radius = radius.to(drift.variance)
    return Drift(
        drift.variance + rounding.CURVE_ERROR**2, anchor, lambda: radius, drift.precision, is_rounding_pending=True
    )


@rules.value.register
def _value(layer: Wave, inputs: list[Tensor], shape: Shape) -> Tensor:
    return getattr(inputs[0], layer.name)()


@rules.reached.register
def _reached(layer: Wave, touched: list[Tensor], shape: Shape) -> Tensor:
    return touched[0]


@rules.gains.register
def _gains(layer: Wave, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [2 / math.pi]
