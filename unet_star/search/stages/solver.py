"""The star's own LPs, for the methods that do not branch."""

import numpy as np

from unet_star.bounds.dual_ascent import minimise
from unet_star.bounds.relaxation import Relaxation
from unet_star.clock import Clock
from unet_star.lp import Polytope
from unet_star.properties.goals import Goals
from unet_star.search.findings import Findings

NEAR = 0.02  # of a goal's radius: a dual bound further below zero than this is not worth a solver
SOLVER_ENTRIES = 2e6  # of the predicate, past which a solver is too slow


def solve(found: Findings, net: Relaxation, goals: Goals, others: np.ndarray, steps: int, clock: Clock) -> float:
    """More ascent, and a solver for the goals that it leaves just short. Returns the largest shortfall, in radii."""
    problem, is_paper = found.problem, found.problem.options.method == "paper"
    bounds = minimise(net, net.root, goals.rows[None], steps, clock).value[0]
    is_open = ~(bounds > 0).numpy(force=True)
    shortfalls = (-bounds / goals.rows.radius.amax(1)).numpy(force=True)
    # A solver's point can be a witness, but not if the halfspaces only describe an enclosure.
    is_worthwhile = (shortfalls < NEAR) | is_paper | (bool(net.predicate.halfspaces) and problem.input_set.affine)
    fits = is_paper or sum(weights.numel() for _, weights in net.layers) < SOLVER_ENTRIES
    is_lost = problem.allowed == 0 and not (is_worthwhile | ~is_open).all()  # one open goal is as bad as many
    if len(chosen := np.flatnonzero(is_open & is_worthwhile)) and fits and not is_lost:
        inequalities = net.predicate.inequalities()
        for goal in chosen:
            clock.check()
            rows, polytope = goals.rows[int(goal)], Polytope(problem.options.solver, *inequalities, seconds=clock.left)
            limit = (rows.noise - rows.anchor).numpy(force=True)
            bound, point = polytope.least_excess(rows.weights.numpy(force=True), limit)
            is_open[goal] = not bound > 0
            if is_open[goal] and point is not None:
                found.replay(point[: problem.input_set.parameters])
                if problem.allowed == 0:
                    break
    found.keep_only(others, goals.questions[is_open])
    return float(shortfalls.max())
