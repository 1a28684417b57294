"""When and where to cut a box of parameters, so that each part gets a star of its own."""

import math
from dataclasses import replace

import numpy as np
import torch

from unet_star.bounds.relaxation import Relaxation
from unet_star.search.problem import Problem
from unet_star.search.unit import Unit
from unet_star.star.passes import switches

FEW_PARAMETERS = 12  # up to this many, halving boxes narrows a set in reasonable time
NARROWEST = 2.0**-26


def may_help(problem: Problem, unit: Unit) -> bool:
    """Whether smaller boxes might get a star where this one got none."""
    return problem.input_set.parameters <= FEW_PARAMETERS and unit.depth < 12 * problem.input_set.parameters


def branches_inside(problem: Problem, net: Relaxation) -> bool:
    """Error variables shrink only with a new star, so with few parameters new stars beat branching on the old one."""
    parameters = problem.input_set.parameters
    return problem.input_set.affine and (net.is_exact(parameters) or parameters > FEW_PARAMETERS)


def pieces_of_a_line(problem: Problem, unit: Unit) -> list[Unit]:
    """A sweep costs the cube of its kinks and a star has a fixed cost, so a long line is cut where the two balance."""
    if problem.input_set.parameters != 1 or not problem.input_set.affine or unit.depth > 1:
        return []
    ends = (torch.tensor(problem.image(end), device=problem.options.device) for end in (unit.low, unit.high))
    count = math.ceil(switches(problem.graph, *ends) / max(12 * problem.neurons ** (1 / 3), 200))
    edges = np.linspace(unit.low, unit.high, count + 1)
    return [replace(unit, low=edges[i], high=edges[i + 1], depth=2) for i in range(count if count > 1 else 0)]


def halves(problem: Problem, unit: Unit, influence: np.ndarray | None) -> list[Unit]:
    width = unit.high - unit.low
    if not (width > NARROWEST).any():
        return []
    cut = problem.input_set.split(unit.low, unit.high)
    if cut is None:
        # Width counts too, so that no parameter is left whole for ever.
        weight = width if influence is None else width * (influence + 0.1 * influence.mean() + 1e-30)
        parameter = int(np.where(width > NARROWEST, weight, -1).argmax())
        cut = parameter, (unit.low[parameter] + unit.high[parameter]) / 2
    parameter, at = cut
    if not unit.low[parameter] < at < unit.high[parameter] or width[parameter] <= NARROWEST:
        return []
    middle = np.arange(len(width)) == parameter
    child = replace(unit, depth=unit.depth + 1)
    return [replace(child, high=np.where(middle, at, unit.high)), replace(child, low=np.where(middle, at, unit.low))]
