"""The product of two tensors, entry by entry."""

from dataclasses import replace

import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Product, Shape
from unet_star import rounding
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.layers.add import add
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, scaled, transform


@transform.register
def _transform(layer: Product, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Enclose the product of two stars by its linearisation at the anchors, plus a bound on the rest.

    `(a + dx)(b + dy) = ab + b dx + a dy + dx dy`, and the last term is at most the product of the radii.
    """
    first, second = stars
    walk.magnitudes(first)
    walk.magnitudes(second)
    anchor = first.anchor * second.anchor
    tangent = add(scaled(first, second.anchor, anchor), scaled(second, first.anchor, torch.zeros_like(anchor)))
    out = walk.with_errors(tangent, first.radius * second.radius)
    if not (first.drift and second.drift):
        return out
    return replace(out, drift=_drift(first.drift.within(first.radius), second.drift.within(second.radius), out.anchor))


def _drift(first: Drift, second: Drift, anchor: Tensor) -> Drift:
    """The rounding error of a product: each factor's error times the other's largest magnitude.

    The two add up in full, since a square has the same error in both factors.
    """
    one, other = (factor.extent() + factor.slack() for factor in (first, second))
    first.check(one * other)
    deviation = first.variance.sqrt() * other + second.variance.sqrt() * one + rounding.UNDERFLOW
    radius = first.radius() * other + second.radius() * one
    return Drift(deviation.square_(), anchor, lambda: radius, first.precision, is_rounding_pending=True)


@rules.value.register
def _value(layer: Product, inputs: list[Tensor], shape: Shape) -> Tensor:
    return inputs[0] * inputs[1]


@rules.reached.register
def _reached(layer: Product, touched: list[Tensor], shape: Shape) -> Tensor:
    return touched[0] | touched[1]


@rules.gains.register
def _gains(layer: Product, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [float(other.abs().mean()) for other in reversed(inputs)]
