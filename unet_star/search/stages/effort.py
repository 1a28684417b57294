"""How hard each star of a unit works on the ranges of its neurons."""

import math
from dataclasses import dataclass

from specs.input_set import Enclosure
from unet_star import tuning
from unet_star.properties.problem import Problem


@dataclass(frozen=True)
class Effort:
    """How much dual ascent one star spends on its neurons' ranges."""

    steps: int  # the steps of dual ascent on each layer's ranges
    # The most rows times predicate entries for one layer. Past it, only the goals get dual ascent.
    most_work: float = tuning.MOST_RANGE_WORK
    # This star is made only if the last one fell short by less than this share of a goal's radius.
    within: float = math.inf


def efforts(problem: Problem, enclosure: Enclosure) -> tuple[Effort, ...]:
    """The efforts for a unit's stars, cheapest first, each to be tried if the one before leaves goals open."""
    algorithm = problem.algorithm
    has_rows = enclosure.matrix is not None
    if problem.input_set.affine or algorithm.is_published:
        return (Effort(tuning.CONSTRAINED_RANGE_STEPS if has_rows else tuning.RANGE_STEPS),)
    light = Effort(tuning.LIGHT_CONSTRAINED_STEPS if has_rows else tuning.RANGE_STEPS, tuning.LIGHT_RANGE_WORK)
    if algorithm.branches:  # halving the box gains more than tightening
        return (light,)
    # Ascent settles slowly on thousands of halfspaces, yet most cells of a grid need few steps.
    tighter = tuning.CONSTRAINED_RETRIES if has_rows else tuning.RETRIES
    return light, *(Effort(steps, within=within) for steps, within in tighter)
