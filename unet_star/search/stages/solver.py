"""The star's own LPs, for the methods that do not branch."""

import numpy as np

from unet_star import tuning
from unet_star.bounds.dual_ascent import minimise
from unet_star.bounds.relaxation import Relaxation
from unet_star.lp import Polytope
from unet_star.properties.goals import Goals
from unet_star.search.findings import Findings


def solve(found: Findings, net: Relaxation, goals: Goals, steps: int) -> float:
    """Bound the goals by more dual ascent, and by an LP solver where that falls just short.

    Returns how far the worst bound of the ascent is below zero, as a share of its goal's radius.
    """
    problem = found.problem
    clock = found.clock
    is_paper = found.problem.algorithm.is_published
    bounds = minimise(net, net.root, goals.rows[None], steps, clock).value[0]
    found.prove(goals.margins(bounds))
    is_open = found.is_wanted(goals)
    shortfalls = (-bounds / goals.rows.radius.amax(1)).numpy(force=True)
    # A solver's point can be a witness, but not if the halfspaces only describe an enclosure.
    is_worthwhile = (
        (shortfalls < tuning.SOLVER_NEAR) | is_paper | (bool(net.predicate.halfspaces) and problem.input_set.affine)
    )
    fits = is_paper or sum(weights.numel() for _, weights in net.layers) < tuning.SOLVER_ENTRIES
    is_lost = problem.aim.needs_all and not (is_worthwhile | ~is_open).all()
    if len(chosen := np.flatnonzero(is_open & is_worthwhile)) and fits and not is_lost:
        inequalities = net.predicate.inequalities()
        for goal in chosen:
            clock.check()
            rows = goals.rows[int(goal)]
            polytope = Polytope(problem.algorithm.solver, *inequalities, seconds=clock.left)
            limit = (rows.noise - rows.anchor).numpy(force=True)
            bound, point = polytope.least_excess(rows.weights.numpy(force=True), limit)
            found.prove(goals[np.array([goal])].margins(np.array([bound])))
            if not bound > 0 and point is not None:
                found.falsify([point[: problem.input_set.parameters]])
                if problem.aim.needs_all:
                    break
    return float(shortfalls.max())
