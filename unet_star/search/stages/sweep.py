"""Deciding the goals of a set with one parameter, exactly, from the values at its kinks."""

import numpy as np
import torch

from unet_star.bounds.line_sweep import LineSweep, where_all_hold
from unet_star.bounds.relaxation import Relaxation
from unet_star.properties.goals import Goals
from unet_star.search.falsify.cover import covering
from unet_star.search.findings import Findings


def decide_on_line(found: Findings, net: Relaxation, goals: Goals) -> None:
    """Decide goals over one parameter exactly, by following every kink, and replay the points that seem to meet them.

    A goal can be met only on a linear piece where all its rows, less their noise, reach zero together.
    """
    sweep = LineSweep(goals.rows.weights)
    sweep.follow(net.predicate)
    line = sweep.variables[:, 0].double()
    values = sweep.values(goals.rows)
    eased = values - goals.rows.noise - sweep.error(goals.rows.weights)
    if cuts := net.predicate.halfspaces:
        slope, limit = (torch.tensor(array).to(line) for array in (cuts.matrix.toarray()[:, 0], cuts.limit))
        outside = line[:, None] * slope - limit
        eased = torch.cat([eased, outside[:, None].expand(-1, len(goals), -1)], 2)
    start, stop = where_all_hold(eased.nan_to_num(-torch.inf, -torch.inf))
    possible = ~(start > stop)
    found.prove(goals.margins((start - stop).amin(0)))
    is_open = found.is_wanted(goals)
    goals, values = goals[is_open], values[:, is_open]
    if len(goals):
        # Kinks hold each row's extremes, but a conjunction may hold only between them.
        piece = torch.where(possible, (stop - start) * line.diff()[:, None], -1).argmax(0)[is_open]
        share = ((start + stop) / 2)[:, is_open][piece, torch.arange(len(goals))].nan_to_num()
        found.falsify(covering(found, goals, line[None], values.amax(2).T))
        inner = zip(goals.questions, line[piece].lerp(line[piece + 1], share).tolist(), strict=True)
        found.falsify(np.array([point]) for question, point in inner if not found.reached[question])
