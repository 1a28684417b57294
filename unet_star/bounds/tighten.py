"""Ranges of neurons from the predicate, without a solver."""

import torch
from torch import Tensor

from unet_star.bounds.ascent import minimise
from unet_star.bounds.relaxation import Relaxation
from unet_star.clock import Clock
from unet_star.star.predicate import Predicate, Rows

ENTRIES_AT_ONCE = 2**19  # of each working tensor, so that a step stays in the cache


def dual_ranges(predicate: Predicate, rows: Rows, steps: int, clock: Clock) -> tuple[Tensor, Tensor]:
    """First the end nearer to zero, which may show the neuron stable; then the other end of those that still cross."""
    net = Relaxation(predicate, rows.weights)
    sign = torch.where(rows.anchor > 0, 1, -1)
    near = lower_bounds(net, rows, sign, steps, clock)
    far = -sign * rows.anchor - rows.radius
    crossing = near < 0
    far[crossing] = lower_bounds(net, rows[crossing], -sign[crossing], steps, clock)
    return torch.where(sign > 0, near, far), -torch.where(sign > 0, far, near)


def lower_bounds(net: Relaxation, rows: Rows, sign: Tensor, steps: int, clock: Clock) -> Tensor:
    """Of each `sign * row`, on the whole predicate."""
    bounds = torch.empty_like(rows.anchor)
    batch = max(ENTRIES_AT_ONCE // max(rows.weights.shape[1], 1), 64)
    for start in range(0, len(rows), batch):
        part, by = rows[start : start + batch], sign[start : start + batch]
        goals = Rows(
            (by * part.anchor)[None, :, None], (by[:, None] * part.weights)[None, :, None], part.noise[None, :, None]
        )
        bounds[start : start + batch] = minimise(net, net.root, goals, steps, clock, rate=0.6).value[0]
    return bounds
