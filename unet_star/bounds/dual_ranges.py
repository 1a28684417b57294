"""Ranges of neurons from the predicate, without a solver."""

import torch
from torch import Tensor

from unet_star import tuning
from unet_star.bounds.dual_ascent import lower_bounds
from unet_star.bounds.relaxation import Relaxation
from unet_star.clock import Clock
from unet_star.star.predicate import Predicate, Rows


def dual_ranges(predicate: Predicate, rows: Rows, steps: int | None, clock: Clock) -> tuple[Tensor, Tensor]:
    """First the end nearer to zero, which may show the neuron stable; then the other end of those that still cross."""
    net = Relaxation(predicate, rows.weights)
    sign = torch.where(rows.anchor > 0, 1, -1)
    near = _signed_bounds(net, rows, sign, steps, clock)
    far = -sign * rows.anchor - rows.radius
    crossing = near < 0
    far[crossing] = _signed_bounds(net, rows[crossing], -sign[crossing], steps, clock)
    return torch.where(sign > 0, near, far), -torch.where(sign > 0, far, near)


def _signed_bounds(net: Relaxation, rows: Rows, sign: Tensor, steps: int | None, clock: Clock) -> Tensor:
    """Of each `sign * row`, on the whole predicate."""
    bounds = torch.empty_like(rows.anchor)
    batch = max(tuning.DUAL_ENTRIES // max(rows.weights.shape[1], 1), 64)
    for start in range(0, len(rows), batch):
        part, by = rows[start : start + batch], sign[start : start + batch]
        goals = Rows(
            (by * part.anchor)[None, :, None], (by[:, None] * part.weights)[None, :, None], part.noise[None, :, None]
        )
        bounds[start : start + batch] = lower_bounds(net, net.root, goals, steps, clock)[0]
    return bounds
