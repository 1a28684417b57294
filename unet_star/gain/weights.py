"""The weights that put all ports into one vector `w`, and all taps into one vector `u`.

A port's value is a sum of parts `p`, and each part has a weight `λ > 0`. The port's scale is `√Σλ`, and its entry of
`w` is its value over that scale. By Cauchy and Schwarz, `|w|² <= Σ p² / λ`. For a slope with `|p| <= r |e|` and
`λ = r θ`, that term is at most `(r / θ) e²`, so a tap's scale is `√Σ(r / θ)`. Hence `|w|² <= |u|² + |d|²`, where `|d|²`
sums the terms of the defects. Any weights are sound; the pilot chooses them.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unet_star.gain.network import Knot
from unet_star.gain.sectors.base import Sector, rounded_up

NO_PORT = 1e25  # the factor on a defect without a weight, so that a step with any such defect is rejected


@dataclass(frozen=True, eq=False)
class Scales:
    """The scale of each port and each tap of one sector."""

    ports: list[Tensor]
    taps: list[Tensor]


class PortScales:
    """The scales of all ports and taps, from `factors`: for each sector, a `θ` for each slope and then each defect."""

    def __init__(self, factors: dict[Sector, np.ndarray]) -> None:
        self.factors = factors
        self.scales = {sector: _scales(sector, own.tolist()) for sector, own in factors.items()}
        self._divisors: dict[Sector, list[Tensor]] = {}

    def defect(self, before: Knot, after: Knot) -> float:
        """A bound on `|d|`, the weighted norm of all sectors' defects, anywhere between two real passes."""
        total = 0.0
        for sector in self.factors:
            defects = sector.defects(before.samples[sector], after.samples[sector])
            for defect, factor in zip(defects, self._of_defects(sector), strict=True):
                total += float(rounded_up((defect * factor).square_().sum()))
        return math.sqrt(total)

    def _of_defects(self, sector: Sector) -> list[Tensor]:
        if sector not in self._divisors:
            own = self.factors[sector][len(sector.slopes) :].tolist()
            weights = (_kept(factor * one.size, one.size) for factor, one in zip(own, sector.expected, strict=True))
            self._divisors[sector] = [torch.where(weight == 0, NO_PORT, weight.rsqrt()) for weight in weights]
        return self._divisors[sector]


def _kept(term: Tensor, size: Tensor) -> Tensor:
    """`term`, a multiple of `size`, raised so that it cannot underflow to zero. A larger scale is always sound."""
    return torch.add(term, size.sign(), alpha=torch.finfo(term.dtype).tiny)


def _scales(sector: Sector, factors: list[float]) -> Scales:
    ports: dict[int, Tensor] = {}
    taps: dict[int, Tensor] = {}

    def add(sums: dict[int, Tensor], place: int, term: Tensor) -> None:
        sums[place] = sums[place] + term if place in sums else term

    for slope, factor in zip(sector.slopes, factors, strict=False):
        theta = factor * slope.balance
        add(ports, slope.port, _kept(slope.radius * theta, slope.radius))
        add(taps, slope.tap, _kept(slope.radius / theta, slope.radius))
    for defect, factor in zip(sector.expected, factors[len(sector.slopes) :], strict=True):
        add(ports, defect.port, _kept(factor * defect.size, defect.size))
    return Scales(*([rounded_up(sums[place].sqrt_()) for place in sorted(sums)] for sums in (ports, taps)))
