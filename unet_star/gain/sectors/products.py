"""Products of two tensors, entry by entry or as matrices."""

import torch
from torch import Tensor

from unet_star import tuning
from unet_star.gain.sectors.base import BoxSector, Defect, Slope, centre_and_radius, evened, rounded_up


class ProductSector(BoxSector):
    """The sector of an entrywise product of two tensors.

    With `x = x̄ + e` and `y = ȳ + f`, `x y - x̄ ȳ = e y + x̄ f`, and both `y` and `x̄` lie in their boxes. At the share
    `τ` of a step, the product of two lines differs from its chord by `τ (1 - τ) Δx Δy`.
    """

    def freeze(self, pads: list[Tensor] | None, spare: float) -> None:
        self.choose_boxes(pads, spare)
        (self.left, left_radius), (self.right, right_radius) = (centre_and_radius(*box) for box in self.boxes)
        self.slopes = [Slope(0, 0, self._gain(right_radius)), Slope(0, 1, self._gain(left_radius))]
        product = self._times(*(evened(width, tuning.EVEN_SHARE) for width in self.widths()))
        self.ports = [product]
        self.expected = [Defect(0, self._size(product) / 4, 2)]

    def defects(self, before: list[Tensor], after: list[Tensor]) -> list[Tensor]:
        return [self._size(self._times((after[0] - before[0]).abs_(), (after[1] - before[1]).abs_())) / 4]

    def write(self, errors: list[Tensor], ports: list[Tensor]) -> Tensor:
        return self._times(errors[0], self.right).add_(self._times(self.left, errors[1])).add_(ports[0])

    def read_back(self, gradient: Tensor) -> list[Tensor]:
        return [gradient]

    def write_back(self, gradient: Tensor, taps: list[Tensor]) -> list[Tensor]:
        return [taps[0].addcmul(gradient, self.right), taps[1].addcmul(gradient, self.left)]

    def _times(self, left: Tensor, right: Tensor) -> Tensor:
        return left * right

    def _gain(self, radius: Tensor) -> Tensor:
        """The most by which a factor within `radius` of zero can multiply an error."""
        return radius

    def _size(self, entries: Tensor) -> Tensor:
        """The magnitude of each group of nonnegative `entries`. Here each entry is its own group."""
        return entries


class MatMulSector(ProductSector):
    """The sector of a matrix product. Each matrix is one group, since `|E Y| <= |E| |Y|` in the Frobenius norm."""

    def write_back(self, gradient: Tensor, taps: list[Tensor]) -> list[Tensor]:
        return [taps[0] + gradient @ self.right.mT, taps[1] + self.left.mT @ gradient]

    def _times(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def _gain(self, radius: Tensor) -> Tensor:
        return self._size(radius)

    def _size(self, entries: Tensor) -> Tensor:
        return rounded_up(torch.linalg.matrix_norm(entries.double(), keepdim=True).to(entries))
