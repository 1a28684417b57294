"""ReLU, leaky or not. Only the few neurons near zero have a port."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Relu
from unet_star import tuning
from unet_star.gain.kernels import channels_last, flat
from unet_star.gain.sectors.base import BoxSector, Defect, Slope, balance_for, evened, flicker, rounded_up


class ReluSector(BoxSector):
    """The sector of a ReLU: its error is the input's times the slope of a secant, plus the defect.

    Take a neuron whose interpolated value stays at least `m` above zero, and whose error is at most `m / (1 - r)`. Its
    secants have slopes from `1 - r` to 1. Below zero they run from 0 to `r`. With `r = 1` this holds for any neuron.
    """

    copies = 3.5

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        assert isinstance(node.layer, Relu)
        leak = np.zeros(1) if node.layer.leak is None else node.layer.leak
        self.leak = leak.ravel()[:1].reshape(1, 1, 1, 1) if leak.min() == leak.max() else leak
        self.near = torch.zeros(0, dtype=torch.int64)  # the neurons with a port, by their place in memory

    def visit(self, inputs: list[Tensor]) -> tuple[Tensor, Any]:
        (x,) = inputs
        self.widen(inputs)
        sample = flat(x)[:, self.near]
        if self.leak.size == 1:
            return torch.nn.functional.leaky_relu_(x, self.leak.item()), sample
        return torch.where(x > 0, x, self._leak(x) * x), sample

    def freeze(self, pads: list[Tensor] | None, spare: float) -> None:
        ((lower, upper),) = self.ranges
        width = upper - lower
        distance = torch.maximum(lower, -upper).sub_(width, alpha=spare).addcmul_(width.sign(), -flicker(lower, upper))
        self.is_active = lower + upper > 0
        self._was_near = self.near
        self.near = flat(distance < (pads[0] if pads else 0))[0].nonzero()[:, 0]
        pad = self._near(pads[0]) if pads else None
        distance = self._near(distance)
        self.share = torch.ones_like(distance) if pad is None else torch.where(distance > 0, 1 - distance / pad, 1)
        leak = self._near(channels_last(self._leak(lower).expand_as(lower)))
        self.bend = (1 - leak).abs()
        middle = torch.where(self._near(self.is_active), 1 - self.share / 2, self.share / 2)
        self.near_slope = middle + leak * (1 - middle)
        self.ports = [self.share]
        self.slopes = [Slope(0, 0, rounded_up(self.share * self.bend / 2), balance_for(pad))]
        # A kink at a uniform place in a step has a defect whose mean square is 1/30 of the step's.
        crosses = (self._near(lower) < 0) & (self._near(upper) > 0)
        width = self._near(width) * self.bend / math.sqrt(30)
        size = evened(torch.where(crosses, width, tuning.EVEN_SHARE * width), tuning.EVEN_SHARE)
        self.expected = [Defect(0, size * (self.share == 1), 1.5)]

    def carried(self, ports: list[Tensor]) -> list[Tensor]:
        whole = torch.zeros_like(self.ranges[0][0])
        flat(whole)[:, self._was_near] = ports[0]
        return [self._near(whole)]

    def room(self) -> list[Tensor]:
        ((lower, upper),) = self.ranges
        room = channels_last(torch.where(self.is_active, lower, -upper))
        near = self._near(room)
        flat(room)[:, self.near] = torch.where(self.share < 1, near / (1 - self.share), near.abs() + math.inf)
        return [room]

    def defects(self, before: Tensor, after: Tensor) -> list[Tensor]:
        return [chord_gap(before, after) * self.bend]

    def read(self, errors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return errors, [self._near(errors[0])]

    def write(self, errors: list[Tensor], ports: list[Tensor]) -> Tensor:
        """The output's error: the input's times each neuron's frozen slope, plus the ports of the neurons near zero.

        A neuron without a port keeps the sign of its least value, so no tensor of slopes is stored.
        """
        (error,) = errors
        lower = self.ranges[0][0]
        near = self._near(error).mul_(self.near_slope).add_(ports[0])
        if self.leak.size == 1:
            torch.ops.aten.leaky_relu_backward(error, lower, self.leak.item(), False, grad_input=error)
        else:
            error.mul_(torch.where(self.is_active, 1, self._leak(error)))
        flat(error).index_copy_(1, self.near, near)
        return error

    def read_back(self, gradient: Tensor) -> list[Tensor]:
        return [self._near(gradient)]

    def write_back(self, gradient: Tensor, taps: list[Tensor]) -> list[Tensor]:
        return [self.write([gradient], taps)]

    def _near(self, tensor: Tensor) -> Tensor:
        return flat(tensor).index_select(1, self.near)

    def _leak(self, like: Tensor) -> Tensor:
        return torch.tensor(self.leak).to(like)[None]


def chord_gap(before: Tensor, after: Tensor) -> Tensor:
    """The most that the chord between two inputs lies above the ReLU: its height at zero if their signs differ."""
    above = torch.maximum(before, after).clamp_(min=0)
    below = torch.minimum(before, after).clamp_(max=0).neg_()
    return torch.where(above > 0, below * (above / (above + below)), 0)
