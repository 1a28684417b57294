"""How hard each star of a unit works on the ranges of its neurons."""

import math
from dataclasses import dataclass

from specs.input_set import Enclosure
from unet_star.properties.problem import Problem


@dataclass(frozen=True)
class Effort:
    steps: int  # of ascent
    most_work: float = 6e10  # rows times predicate entries for one layer; past it, only the goals get such work
    within: float = math.inf  # of a goal's radius: this star is made only if the last one fell short by less


def efforts(problem: Problem, enclosure: Enclosure) -> tuple[Effort, ...]:
    """The stars to try in turn."""
    options, has_rows = problem.options, enclosure.matrix is not None
    if problem.input_set.affine or options.is_published:
        return (Effort(20 if has_rows else 2),)
    light = Effort(3 if has_rows else 2, 5e8)
    if options.branches:  # halving the box gains more than tightening
        return (light,)
    # Ascent settles slowly on thousands of halfspaces, yet most cells of a grid need few steps.
    return (light, Effort(20, within=0.55), Effort(100, within=0.12)) if has_rows else (light, Effort(4, within=0.2))
