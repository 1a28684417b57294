"""InstanceNorm, GroupNorm and LayerNorm."""

import math
from typing import Any

import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Normalise
from unet_star import rounding, tuning
from unet_star.gain.sectors.base import Defect, Sector, Slope, balance_for, evened, rounded_up

CASCADE = (128,) * 4  # torch sums up to 2²⁸ entries in four levels, each of at most 128 terms
WHOLE, ALONG = 0, 1  # the two ports and the two taps: a whole tensor, and one number for each group


class NormaliseSector(Sector):
    """The sector of a normalisation: its error is the input's times a mean of Jacobians, all near the first pass's.

    In a group of `n` entries, let `y` be the first pass's output over `√n`, and `s` its scale. Write a centred input as
    `√n (y + h) / s`. Its own scale is `k s`, with `1 / k² = 1 + 2 y·h + |h|²`. With `e` the centred error times `s`
    and `m = y·e`, the Jacobian there gives `k e - k³ (y + h)(m + h·e)`. That is `e - y m`, plus

    - a tensor of length at most `(|k - 1| + k³ |h|²) |e| + k³ |h| |m|`, the port `WHOLE`, and
    - `y` times a number of at most `k³ |h| |e| + |k³ - 1| |m|`, the port `ALONG`.

    So only `|h|` and `|y·h|` need bounds. Both are convex, and so largest at a pass; their errors are the watched ones.
    """

    copies = 3

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        assert isinstance(node.layer, Normalise)
        self.groups = node.layer.groups
        self.epsilon = node.layer.epsilon
        self.root = math.sqrt(math.prod(node.shape) / self.groups)
        self.reach: list[Tensor] = []  # the largest `|h|` and `|y·h|` of all passes

    def visit(self, inputs: list[Tensor]) -> tuple[Tensor, Any]:
        centred = self._centred(inputs[0])
        scale = (self._sum(centred.square()) / self.root**2 + self.epsilon).rsqrt()
        if not self.reach:
            self.scale = scale
            self.direction = centred * (scale / self.root)
            self.reach = [torch.zeros_like(scale)] * 2
        moved = torch.addcmul(self.direction, centred, self.scale / -self.root)  # `-h`
        along = self._sum(moved * self.direction)
        sizes = self._sum(moved.square()).sqrt(), along.abs()
        self.reach = [most.maximum(size) for most, size in zip(self.reach, sizes, strict=True)]
        return centred.mul_(scale).flatten(1, 2), (moved, along)

    def freeze(self, pads: list[Tensor] | None, spare: float) -> None:
        self.limits = [(1 + spare) * most + tuning.FLICKER_ULPS * torch.finfo(most.dtype).eps for most in self.reach]
        if pads:
            self.limits = [limit + tuning.NORMALISE_PAD * pad for limit, pad in zip(self.limits, pads, strict=True)]
        # The stored `y` and `s` agree with each other only to within rounding.
        self.length, along = (limit + self._rounding for limit in self.limits)
        self.largest = (1 - 2 * along.double()).rsqrt().to(along)  # the largest `k`; NaN if it has no bound
        self.least = (1 + 2 * along.double() + self.length.square()).rsqrt().to(along)
        change = torch.maximum(self.largest - 1, 1 - self.least) + self._rounding
        cube = self.largest**3
        balance = [balance_for(pad) for pad in pads] if pads else [1.0, 1.0]
        self.ports = [self.direction, self.scale]
        self.slopes = [
            Slope(WHOLE, WHOLE, rounded_up(change + cube * self.length.square()), balance[WHOLE]),
            Slope(WHOLE, ALONG, rounded_up(cube * self.length)),
            Slope(ALONG, WHOLE, rounded_up(cube * self.length)),
            Slope(ALONG, ALONG, rounded_up((1 + change) ** 3 - 1 + self._rounding), balance[ALONG]),
        ]
        sizes = self._defects(*(evened(2 * most + self._rounding, tuning.EVEN_SHARE) for most in self.reach))
        self.expected = [Defect(WHOLE, sizes[WHOLE], 2), Defect(ALONG, sizes[ALONG], 2)]

    def room(self) -> list[Tensor]:
        return [limit - most for limit, most in zip(self.limits, self.reach, strict=True)]

    def defects(self, before: tuple[Tensor, Tensor], after: tuple[Tensor, Tensor]) -> list[Tensor]:
        length = self._sum((after[0] - before[0]).square_()).sqrt()
        return self._defects(rounded_up(length), (after[1] - before[1]).abs() + self._rounding * self.length)

    def _defects(self, length: Tensor, along: Tensor) -> list[Tensor]:
        """Bounds on both ports' defects on a step `g` with `|g| = length` and `|y·g| = along`.

        Each is its part of an eighth of the second derivative of `√n k (y + h)` along the step.

        That is `√n (2 k' g + k'' (y + h))`. With `a = (y + h)·g`, `k' = -k³ a` and `k'' = 3 k⁵ a² - k³ |g|²`.
        """
        rate = along + self.length * length
        first = self.largest**3 * rate
        second = torch.maximum(3 * self.largest**5 * rate.square(), self.largest**3 * length.square())
        return [self.root / 8 * (2 * first * length + second * self.length), self.root / 8 * second]

    def read(self, errors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        whole = self._centred(errors[0]).mul_(self.scale)
        signals = [whole, self._sum(whole * self.direction)]
        return signals, signals

    def squares(self, errors: list[Tensor]) -> list[Tensor]:
        return [self._sum(errors[WHOLE].square()) / self.root**2, errors[ALONG].square() / self.root**2]

    def write(self, errors: list[Tensor], ports: list[Tensor]) -> Tensor:
        return errors[WHOLE].addcmul_(self.direction, ports[ALONG] - errors[ALONG]).add_(ports[WHOLE]).flatten(1, 2)

    def read_back(self, gradient: Tensor) -> list[Tensor]:
        whole = gradient.unflatten(1, (self.groups, -1))
        return [whole, self._sum(whole * self.direction)]

    def write_back(self, gradient: Tensor, taps: list[Tensor]) -> list[Tensor]:
        return [self._centred(self.write(self.read_back(gradient), taps)).mul_(self.scale).flatten(1, 2)]

    @property
    def _rounding(self) -> float:
        return rounding.SUM_ULPS * torch.finfo(self.scale.dtype).eps

    def _centred(self, x: Tensor) -> Tensor:
        """`x` less each group's mean, in place, viewed as `[batch, group, channel, z, y, x]`."""
        grouped = x.unflatten(1, (self.groups, -1))
        return grouped.sub_(self._sum(grouped) / self.root**2)

    @staticmethod
    def _sum(grouped: Tensor) -> Tensor:
        """The sum over each group. Voxels go first, which is fast with the channels last; torch adds in a cascade."""
        return grouped.sum((3, 4, 5), keepdim=True).sum(2, keepdim=True)
