"""Ranges of neurons from the predicate, without a solver."""

import torch
from torch import Tensor

from unet_star import tuning
from unet_star.bounds.dual_ascent import lower_bounds
from unet_star.bounds.relaxation import Relaxation
from unet_star.clock import Clock
from unet_star.star.predicate import Predicate, Rows


def dual_ranges(predicate: Predicate, rows: Rows, steps: int | None, clock: Clock) -> tuple[Tensor, Tensor]:
    """Lower and upper bounds on neurons' `rows` under the predicate, by dual ascent.

    The end nearer to zero goes first. The other end is tightened only for the neurons that still cross zero.
    """
    net = Relaxation(predicate, rows.weights)
    sign = torch.where(rows.anchor > 0, 1, -1)
    near = _signed_bounds(net, rows, sign, steps, clock)
    far = -sign * rows.anchor - rows.radius
    crossing = near < 0
    far[crossing] = _signed_bounds(net, rows[crossing], -sign[crossing], steps, clock)
    return torch.where(sign > 0, near, far), -torch.where(sign > 0, far, near)


def _signed_bounds(net: Relaxation, rows: Rows, sign: Tensor, steps: int | None, clock: Clock) -> Tensor:
    """A lower bound on each `sign * row` under the whole predicate, in batches."""
    bounds = torch.empty_like(rows.anchor)
    batch = max(tuning.DUAL_ENTRIES // max(rows.weights.shape[1], 1), 64)
    for start in range(0, len(rows), batch):
        part = rows[start : start + batch]
        by = sign[start : start + batch]
        goals = Rows(
            (by * part.anchor)[None, :, None], (by[:, None] * part.weights)[None, :, None], part.noise[None, :, None]
        )
        bounds[start : start + batch] = lower_bounds(net, net.root, goals, steps, clock)[0]
    return bounds
