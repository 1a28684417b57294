"""Smooth functions of one entry: activations, waves, the exponential, the logarithm and powers."""

import torch
from torch import Tensor

from onnx_ops.evaluate import apply_layer
from onnx_ops.layers import Curve, Elementary, Wave
from unet_star import tuning
from unet_star.gain.sectors.base import BoxSector, Defect, Slope, balance_for, centre_and_radius, evened, rounded_up
from unet_star.gain.sectors.relu import chord_gap

# Bounds on the magnitude of each curve's third derivative. ELU has rules of its own.
THIRD_DERIVATIVE = {"sigmoid": 0.125, "tanh": 2.0, "gelu": 0.8, "gelu_tanh": 0.8, "silu": 0.31, "sin": 1.0, "cos": 1.0}


class CurveSector(BoxSector):
    """The sector of a smooth function: its error is the input's times a slope within the box, plus the defect.

    Between values `h` apart, a function whose second derivative is at most `M` stays within `M h² / 8` of its chord.
    An ELU whose two sides differ in slope is such a function plus a multiple of a ReLU.
    """

    def freeze(self, pads: list[Tensor] | None, spare: float) -> None:
        layer = self.node.layer
        assert isinstance(layer, Curve | Wave | Elementary)
        self.choose_boxes(pads, spare)
        least, most, curvature = derivative_ranges(layer, *self.boxes[0])
        self.slope, radius = centre_and_radius(least, most)
        self.bend = rounded_up(curvature / 8)
        self.kink = abs(1 - layer.alpha) if isinstance(layer, Curve) and layer.name == "elu" else 0.0
        self.ports = [radius]
        self.slopes = [Slope(0, 0, radius, balance_for(pads[0] if pads else None))]
        width = evened(self.widths()[0], tuning.EVEN_SHARE)
        self.expected = [Defect(0, self.bend * width.square(), 2)]
        if self.kink:
            lower, upper = self.boxes[0]
            self.expected.append(Defect(0, self.kink / 5 * width * ((lower < 0) & (upper > 0)), 1.5))

    def defects(self, before: list[Tensor], after: list[Tensor]) -> list[Tensor]:
        smooth = (after[0] - before[0]).square_().mul_(self.bend)
        return [smooth, self.kink * chord_gap(before[0], after[0])] if self.kink else [smooth]

    def write(self, errors: list[Tensor], ports: list[Tensor]) -> Tensor:
        return errors[0].mul_(self.slope).add_(ports[0])

    def read_back(self, gradient: Tensor) -> list[Tensor]:
        return [gradient]

    def write_back(self, gradient: Tensor, taps: list[Tensor]) -> list[Tensor]:
        return [self.write([gradient], taps)]


def derivative_ranges(layer: Curve | Wave | Elementary, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The least and the largest slope on each interval, and the largest magnitude of the second derivative.

    An interval that leaves the function's domain gets NaN, which proves nothing.
    """
    if isinstance(layer, Curve) and layer.name == "elu":
        left = [torch.where(lower < 0, layer.alpha * end.clamp(max=0).exp(), 1) for end in (lower, upper)]
        right = torch.where(upper > 0, 1, left[0])
        curvature = left[1].abs() * (lower < 0)
        return right.minimum(left[0]).minimum(left[1]), right.maximum(left[0]).maximum(left[1]), curvature
    (first, first_bend), (last, last_bend) = (_derivatives(layer, end) for end in (lower, upper))
    least, most = first.minimum(last), first.maximum(last)
    curvature = first_bend.abs().maximum(last_bend.abs())
    if isinstance(layer, Curve | Wave):
        width = upper - lower
        third = THIRD_DERIVATIVE[layer.name]
        overshoot = third / 8 * width.square()
        return least - overshoot, most + overshoot, curvature + third / 2 * width
    # Both derivatives of an elementary function are monotone on either side of zero.
    is_inside = (lower > 0) | (upper < 0) & (layer.exponent == -1) | (layer.name == "exp")
    # On huge inputs they underflow, while the function itself and its defect do not.
    tiny = 8 * torch.finfo(lower.dtype).tiny
    return torch.where(is_inside, least - tiny, torch.nan), most + tiny, curvature + tiny


def _derivatives(layer: Curve | Wave | Elementary, x: Tensor) -> tuple[Tensor, Tensor]:
    """The function's first and second derivatives at `x`, computed in float64."""
    with torch.enable_grad():
        point = x.double().detach().requires_grad_()
        (first,) = torch.autograd.grad(apply_layer(layer, [point], (1, 1, 1, 1)).sum(), point, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), point)
    return first.detach().to(x), second.to(x)
