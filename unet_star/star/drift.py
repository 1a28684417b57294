"""The drift: how far the runtime's floating-point value of a tensor may be from the real one, anywhere in a set."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from unet_star import rounding
from unet_star.errors import NoEnclosure

OVERFLOW = "the model's numbers may overflow: narrow the perturbation, or check the image's units"


@dataclass(frozen=True, eq=False)
class Drift:
    """The modelled rounding error of one tensor in the runtime, over a whole set of inputs.

    Each layer kind has a rule for it; `rounding.py` has the model. Tensors have the type of the generators.
    """

    variance: Tensor  # in units of the squared roundoff
    anchor: Tensor
    radius: Callable[[], Tensor]  # bounds `|value - anchor|` over the set; lazy, since a ReLU has a tighter bound
    precision: type[np.floating]  # of the model
    is_rounding_pending: bool = False  # the values' own rounding is not yet in `variance`: see `settled`
    allowance: float = 1.0  # the factor on the cancellation threshold: see `rounding.allowance_after`
    is_batch: bool = False  # each place along x is a set of its own
    bound: Tensor | None = None  # a worst case, in plain units, for the further error of a pipeline's float16 sums

    @staticmethod
    def of_input(
        anchor: Tensor, radius: Tensor, precision: type[np.floating], tolerance: np.ndarray | float = 0.0
    ) -> "Drift":
        """The drift of an input within `radius` of `anchor`, which its enclosure may miss by up to `tolerance`."""
        deviation = radius.new_tensor(rounding.UNDERFLOW + 2 * tolerance / float(np.finfo(precision).eps))
        variance = deviation.square().expand_as(radius).contiguous()
        return Drift(variance, anchor, lambda: radius, precision, is_rounding_pending=True)

    def within(self, radius: Tensor) -> "Drift":
        """The same drift, given that the values are within `radius` of the anchor, with any pending rounding added."""
        radius = radius.to(self.variance)
        return replace(self, radius=lambda: radius).settled()

    def settled(self) -> "Drift":
        """The drift with the pending rounding of the values themselves added to its variance."""
        if not self.is_rounding_pending:
            return self
        extent = self.extent()
        self.check(extent)
        return replace(self, variance=self.variance.addcmul(extent, extent, value=1 / 3), is_rounding_pending=False)

    def extent(self) -> Tensor:
        """A bound on each entry's magnitude over the set."""
        return self.anchor.abs().to(self.variance).add_(self.radius())

    def shared(self, extent: Tensor) -> Tensor | None:
        """The standard deviation of the error that a cancellation has left in each entry, or None if there is none.

        `extent` bounds the entries' magnitudes. See `rounding.SHARED_FROM`.
        """
        if self.is_batch:
            return (self.variance - self.shared_from(extent.amax((0, 1, 2)))).clamp_(min=0).sqrt_()
        largest = self.variance.amax(0)
        sizes = extent.amax(0)
        sizes = (rounding.FAR_VALUES * _largest_nearby(sizes)).clamp_(max=sizes.amax())
        limit = self.shared_from(sizes)
        return None if (largest <= limit).all() else (self.variance - limit).clamp_(min=0).sqrt_()

    def shared_from(self, size: Tensor) -> Tensor:
        """The variance above which an error beside values of this `size` counts as left by a cancellation."""
        return size.square().add_(rounding.UNDERFLOW**2).mul_(rounding.SHARED_FROM * self.allowance)

    @property
    def roundoff(self) -> float:
        """The unit of a deviation. The anchor goes through the same sums as the runtime's values, so it counts too."""
        return math.hypot(np.finfo(self.precision).eps, torch.finfo(self.anchor.dtype).eps) / 2

    def slack(self) -> Tensor:
        """Each entry's rounding allowance: `rounding.DEVIATIONS` standard deviations, plus any float16 worst case."""
        slack = self.settled().variance.sqrt().mul_(rounding.DEVIATIONS * self.roundoff)
        return slack if self.bound is None else slack.add_(self.bound)

    def check(self, extent: Tensor, stretch: float = 1.0) -> None:
        """Raise `NoEnclosure` if a layer that magnifies the magnitudes `extent` by `stretch` may overflow."""
        if not max(float(extent.amax()), 1.0) * stretch < rounding.CEILING * float(np.finfo(self.precision).max):
            raise NoEnclosure(OVERFLOW)


def _largest_nearby(values: Tensor) -> Tensor:
    """The largest value among each voxel and its neighbours. Torch's own max pool is several times slower."""
    for axis, length in enumerate(values.shape):
        before = values
        values = values.clone()
        for start in (0, 1):
            values.narrow(axis, start, length - 1).clamp_(min=before.narrow(axis, 1 - start, length - 1))
    return values
