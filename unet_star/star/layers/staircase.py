"""Floor, ceiling, rounding and sign: functions that are constant between jumps, and never fall."""

from dataclasses import replace

import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Shape, Staircase
from unet_star import rounding
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, scaled, transform


@transform.register
def _transform(layer: Staircase, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Enclose a staircase function by the box between its values at the ends of each input's range: it never falls.

    The least rounding may take the runtime over a jump. So the range includes the slack, and the star then holds the
    runtime's output too, which leaves no drift to pass on.
    """
    (star,) = stars
    walk.magnitudes(star)
    reach = star.radius.double()
    if star.drift:
        reach = reach + star.drift.within(star.radius).slack()
    least, most = (_value(layer, [star.anchor.double() + sign * reach], node.shape) for sign in (-1, 1))
    anchor = ((least + most) / 2).to(star.anchor)
    error = ((most - least) / 2).to(star.anchor)
    out = walk.with_errors(scaled(star, torch.zeros_like(anchor), anchor), error)
    if not star.drift:
        return out
    variance = torch.full_like(star.drift.variance, rounding.UNDERFLOW**2)
    return replace(
        out, drift=Drift(variance, anchor, lambda: error.to(variance), star.drift.precision, is_rounding_pending=True)
    )


@rules.value.register
def _value(layer: Staircase, inputs: list[Tensor], shape: Shape) -> Tensor:
    return getattr(inputs[0], layer.name)()


@rules.reached.register
def _reached(layer: Staircase, touched: list[Tensor], shape: Shape) -> Tensor:
    return touched[0]


@rules.gains.register
def _gains(layer: Staircase, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [1.0]
