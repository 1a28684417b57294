"""Looking for witnesses from many random starts, for violations too small for any bound to point at."""

from collections.abc import Iterator

import numpy as np
import torch

from unet_star import tuning
from unet_star.bounds.relaxation import Relaxation
from unet_star.properties.goals import Goals
from unet_star.search.falsify.cover import covering
from unet_star.search.falsify.descent import descend
from unet_star.search.findings import Findings


def restarts(found: Findings, net: Relaxation, goals: Goals, random: torch.Generator) -> Iterator[np.ndarray]:
    """Yield candidate witnesses from one batch of random points, of which the best are improved by descent.

    Extremes tend to lie on the box's faces, so a third of all coordinates are put there.
    """
    count = min(max(tuning.RESTART_ENTRIES // net.predicate.variables, tuning.FEWEST_RESTARTS), tuning.MOST_RESTARTS)
    points = torch.rand((found.problem.input_set.parameters, count), generator=random).to(net.slope)
    points = (3 * points - 1.5).clamp_(-1, 1)
    values = goals.values(net.evaluate(points)[0])
    least, starts = values.topk(max(int(count * tuning.DESCENDING_SHARE / len(goals)), 1), 1, largest=False)
    which = least.flatten().argsort()[: int(count * tuning.DESCENDING_SHARE)]
    chosen = goals[which // starts.shape[1]]
    one = points.new_ones(())
    stride = 2 * count ** (-1 / len(points))  # about the distance between points
    start = points[:, starts.flatten()[which]]
    low, high = (start - stride).maximum(-one), (start + stride).minimum(one)
    guarded = found.problem.input_set.affine
    points, least = descend(
        net, chosen.rows, start, low, high, steps=tuning.DESCENT_STEPS, clock=found.clock, guarded=guarded
    )
    if (promising := least <= chosen.slack).any():
        yield from covering(found, goals, points[:, promising], goals.values(net.evaluate(points[:, promising])[0]))
