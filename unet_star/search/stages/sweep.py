"""Goals on a set with one parameter."""

import numpy as np
import torch

from unet_star.bounds.line_sweep import Sweep, where_all_hold
from unet_star.bounds.relaxation import Relaxation
from unet_star.properties.goals import Goals
from unet_star.search.findings import Findings


def decide_on_line(found: Findings, net: Relaxation, goals: Goals) -> np.ndarray:
    """Exact: a goal can be met only on a piece where all its rows, less their noise, reach zero together.

    Returns the questions that are neither refuted nor reached, which are ties.
    """
    sweep = Sweep(goals.rows.weights)
    sweep.follow(net.predicate)
    line, values = sweep.variables[:, 0].double(), sweep.values(goals.rows)
    eased = values - goals.rows.noise
    if cuts := net.predicate.halfspaces:
        slope, limit = (torch.tensor(array).to(line) for array in (cuts.matrix.toarray()[:, 0], cuts.limit))
        outside = line[:, None] * slope - limit
        eased = torch.cat([eased, outside[:, None].expand(-1, len(goals), -1)], 2)
    start, stop = where_all_hold(eased.nan_to_num(-torch.inf))
    possible = ~(start > stop)
    is_open = possible.any(0)
    goals, values = goals[is_open], values[:, is_open]
    if len(goals):
        # Kinks hold each row's extremes, but a conjunction may hold only between them.
        piece = torch.where(possible, (stop - start) * line.diff()[:, None], -1).argmax(0)[is_open]
        share = ((start + stop) / 2)[:, is_open][piece, torch.arange(len(goals))].nan_to_num()
        found.cover(goals, line[None], values.amax(2).T)
        for goal, point in enumerate(line[piece].lerp(line[piece + 1], share).tolist()):
            if not found.reached[goals.questions[goal]] and not found.is_settled:
                found.replay(np.array([point]))
    return found.wanted(goals).questions
