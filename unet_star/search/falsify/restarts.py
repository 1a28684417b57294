"""Looking for witnesses from many random starts, for violations too small for any bound to point at."""

import torch

from unet_star.bounds.relaxation import Relaxation
from unet_star.clock import Clock
from unet_star.properties.goals import Goals
from unet_star.search.falsify.descent import descend
from unet_star.search.findings import Findings

ENTRIES_AT_ONCE = 2**19
KEPT_SHARE = 1 / 16  # of the points, which go on to a descent


def scatter(found: Findings, net: Relaxation, goals: Goals, random: torch.Generator, clock: Clock) -> None:
    """One batch. Extremes tend to lie on the box's faces, so a third of all coordinates are put there."""
    count = min(max(ENTRIES_AT_ONCE // net.predicate.variables, 16), 4096)
    points = torch.rand((found.problem.input_set.parameters, count), generator=random).to(net.slope)
    points = (3 * points - 1.5).clamp_(-1, 1)
    values = goals.values(net.evaluate(points)[0])
    least, starts = values.topk(max(int(count * KEPT_SHARE / len(goals)), 1), 1, largest=False)
    which = least.flatten().argsort()[: int(count * KEPT_SHARE)]
    chosen, one = goals[which // starts.shape[1]], points.new_ones(())
    stride = 2 * count ** (-1 / len(points))  # about the distance between points
    start = points[:, starts.flatten()[which]]
    low, high = (start - stride).maximum(-one), (start + stride).minimum(one)
    points, least = descend(net, chosen.rows, start, low, high, 12, clock, guarded=found.problem.input_set.affine)
    if (promising := least <= chosen.slack).any():
        found.cover(goals, points[:, promising], goals.values(net.evaluate(points[:, promising])[0]))
