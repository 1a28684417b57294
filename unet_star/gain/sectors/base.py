"""What the small-gain argument needs to know of a nonlinear layer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onnx_ops.evaluate import apply_layer
from onnx_ops.graph import Node
from unet_star import rounding, tuning


@dataclass(frozen=True, eq=False)
class Slope:
    """A part of a port's value that is at most `radius` times a tap, entry by entry or in each group's 2-norm."""

    port: int
    tap: int
    radius: Tensor
    balance: Tensor | float = 1.0  # positive; how this part's weight varies over the entries


@dataclass(frozen=True, eq=False)
class Defect:
    """The part of a port's value that interpolating the layer causes, with a forecast that only guides the weights."""

    port: int
    size: Tensor  # about `size / steps**order` is expected on one of so many equal steps
    order: float


class Sector(ABC):
    """A nonlinear layer's error, as a fixed linear map of its inputs' errors and of some *ports*.

    A *tap* is a linear function of the inputs' errors. Each port's value is the sum of its `slopes`' parts and its
    defect, provided that each *watched* error stays within its `room`. Methods may overwrite their arguments.
    """

    copies: float = 16  # the peak memory of the sector and its probes, as a multiple of the layer's output
    slopes: list[Slope]
    expected: list[Defect]
    ports: list[Tensor]  # tensors that give each port's shape and layout

    def __init__(self, node: Node) -> None:
        self.node = node

    @abstractmethod
    def visit(self, inputs: list[Tensor]) -> tuple[Tensor, Any]:
        """Compute the layer in a real pass, and widen its ranges. Returns the output, and a sample for `defects`."""

    @abstractmethod
    def freeze(self, pads: list[Tensor] | None, spare: float) -> None:
        """Choose the linear map for watched errors of about `pads`, and for ranges that grow by the share `spare`."""

    def carried(self, ports: list[Tensor]) -> list[Tensor]:
        """Convert values of the ports from before the last `freeze` to the present ports."""
        return ports

    @abstractmethod
    def room(self) -> list[Tensor]:
        """How large each watched error may be for the frozen map to hold. Negative where a range grew too far."""

    def harmless_pads(self) -> list[float]:
        """For the leading watched errors, a mean pad that would add little to the gain. It only guides the pilot."""
        return []

    @abstractmethod
    def defects(self, before: Any, after: Any) -> list[Tensor]:
        """A bound on each defect of `expected`, anywhere between the passes with the samples `before` and `after`."""

    @abstractmethod
    def read(self, errors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """From the inputs' errors: those errors in the form that `squares` and `write` take, and the taps."""

    def squares(self, errors: list[Tensor]) -> list[Tensor]:
        """The squares of the watched errors, each a sum of squares of linear functions."""
        return [error.square() for error in errors]

    @abstractmethod
    def write(self, errors: list[Tensor], ports: list[Tensor]) -> Tensor:
        """The output's error under the frozen linear map, from what `read` returned and the ports' values."""

    @abstractmethod
    def read_back(self, gradient: Tensor) -> list[Tensor]:
        """Turn the output's `gradient`, which stays unchanged, into the ports' gradients: the transpose of `write`."""

    @abstractmethod
    def write_back(self, gradient: Tensor, taps: list[Tensor]) -> list[Tensor]:
        """Turn gradients of the output and of the `taps` into those of the inputs' errors."""


class BoxSector(Sector):
    """A sector that keeps the range of each entry of each input, and watches each entry's error."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.ranges: list[tuple[Tensor, Tensor]] = []  # each input's least and largest values over all passes
        self.boxes: list[tuple[Tensor, Tensor]] = []  # each input's interval on which the frozen map holds

    def visit(self, inputs: list[Tensor]) -> tuple[Tensor, Any]:
        self.widen(inputs)
        return apply_layer(self.node.layer, inputs, self.node.shape), inputs

    def widen(self, inputs: list[Tensor]) -> None:
        self.ranges = self.ranges or [(x.clone(), x.clone()) for x in inputs]
        for (lower, upper), x in zip(self.ranges, inputs, strict=True):
            torch.minimum(lower, x, out=lower)
            torch.maximum(upper, x, out=upper)

    def choose_boxes(self, pads: list[Tensor] | None, spare: float) -> None:
        """Set `boxes` to the ranges, widened by the share `spare`, by rounding, and by any `pads`."""
        self.boxes = []
        for number, (lower, upper) in enumerate(self.ranges):
            margin = (upper - lower).mul_(spare).add_(flicker(lower, upper))
            if pads:
                margin.add_(pads[number], alpha=tuning.SMOOTH_PAD)
            self.boxes.append((lower - margin, upper + margin))

    def room(self) -> list[Tensor]:
        pairs = zip(self.ranges, self.boxes, strict=True)
        return [torch.minimum(lower - least, most - upper) for (lower, upper), (least, most) in pairs]

    def widths(self) -> list[Tensor]:
        return [upper - lower for lower, upper in self.ranges]

    def harmless_pads(self) -> list[float]:
        sizes = (float(lower.abs().mean()) for lower, _ in self.ranges)
        pairs = zip(self.widths(), sizes, strict=True)
        return [tuning.PAD_OF_WIDTH * float(width.mean()) + tuning.PAD_OF_SIZE * size for width, size in pairs]

    def read(self, errors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return errors, errors


def flicker(lower: Tensor, upper: Tensor) -> Tensor:
    """About how far rounding alone can move each channel's values, from `lower` to `upper`, in a later pass."""
    size = torch.maximum(upper.amax((2, 3, 4), keepdim=True), -lower.amin((2, 3, 4), keepdim=True))
    return size * (tuning.FLICKER_ULPS * torch.finfo(size.dtype).eps)


def centre_and_radius(least: Tensor, most: Tensor) -> tuple[Tensor, Tensor]:
    """A centre and a radius that cover each interval from `least` to `most`, however the centre is rounded."""
    centre = torch.lerp(least, most, 0.5)
    return centre, rounded_up(torch.maximum(most - centre, centre - least))


def rounded_up(bound: Tensor) -> Tensor:
    """Raise in place a bound that is a sum or product of nonnegative numbers, to cover its own rounding."""
    return bound.mul_(1 + rounding.SUM_ULPS * torch.finfo(bound.dtype).eps)


def evened(sizes: Tensor, share: float) -> Tensor:
    """Sizes with a share of their mean added, so that no entry is taken for zero by chance."""
    return sizes + share * sizes.mean() if sizes.numel() else sizes


def balance_for(pad: Tensor | None) -> Tensor | float:
    """Relative weights for the entries of a slope, in proportion to their `pad`; 1 if there is none.

    A port's part is about as large as its tap's error, so such weights waste least.
    """
    if pad is None or not pad.any():
        return 1.0
    return evened(pad / pad.mean(), tuning.EVEN_SHARE)
