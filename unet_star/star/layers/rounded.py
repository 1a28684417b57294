"""A tensor that the deployed program rounds to float16. It is the identity, with a worst-case error in its drift."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Add, Concat, Curve, Linear, Relu, Rounded, Shape
from unet_star import rounding
from unet_star.errors import NoEnclosure
from unet_star.star import rules
from unet_star.star.layers.curve import STEEPEST
from unet_star.star.layers.linear import spread
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, transform


@transform.register
def _transform(layer: Rounded, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Leave the star as it is, and add to its drift the worst float16 rounding of the largest value it may hold."""
    (star,) = stars
    if not star.drift:
        return star
    walk.magnitudes(star)
    drift = star.drift.within(star.radius)
    error = own_error(layer, walk.focused(walk.tensor, drift.extent() + drift.slack()))
    return replace(star, drift=replace(drift, bound=error))


def own_error(layer: Rounded, extent: Tensor) -> Tensor:
    """A bound on the float16 rounding error of entries with magnitudes up to `extent`: see `rounding.half_error`."""
    share, least = rounding.half_error(layer.counts(), layer.underflows)
    error = extent * torch.from_numpy(share).to(extent) + least
    if not float((extent + error).amax()) * layer.stretch < float(np.finfo(np.float16).max):
        raise NoEnclosure("nnU-Net's float16 sums may overflow: narrow the perturbation")
    return error


def carried(node: Node, errors: list[Tensor]) -> Tensor:
    """A worst-case bound on the error of a node's output: its inputs' `errors` times its steepest slope."""
    match layer := node.layer:
        case Rounded():
            return errors[0]
        case Add():
            return errors[0] + errors[1]
        case Concat():
            return torch.cat(errors, layer.axis)
        case Relu():
            return errors[0] * (1.0 if layer.leak is None else max(1.0, float(np.abs(layer.leak).max())))
        case Curve() if layer.name in STEEPEST:
            return errors[0] * STEEPEST[layer.name]
    if not isinstance(layer, Linear):
        raise NoEnclosure(f"node {node.name!r} follows nnU-Net's float16 sums, and has no bound on their rounding")
    return spread(errors[0], layer, node.shape)


@rules.value.register
def _value(layer: Rounded, inputs: list[Tensor], shape: Shape) -> Tensor:
    return inputs[0]


@rules.reached.register
def _reached(layer: Rounded, touched: list[Tensor], shape: Shape) -> Tensor:
    return touched[0]


@rules.gains.register
def _gains(layer: Rounded, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [1]
