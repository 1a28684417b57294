"""Sharing time between the complete methods, so that no hard goal starves an easy one."""

import itertools

import numpy as np
import torch

from unet_star import tuning
from unet_star.bounds.dual_ascent import minimise
from unet_star.bounds.relaxation import Relaxation
from unet_star.clock import Clock
from unet_star.properties.goals import Goals
from unet_star.search.branching.branch_and_bound import Branching
from unet_star.search.branching.corners import search_corners
from unet_star.search.branching.domain_slack import DomainSlack, has_domain_slack
from unet_star.search.falsify.restarts import restarts
from unet_star.search.findings import Findings


def close(found: Findings, net: Relaxation, goals: Goals, memory: float) -> Goals:
    """Give random restarts, corner search and branch and bound growing turns, until each goal is refuted or reached.

    Returns the goals that no further split can decide.
    """
    parameters = found.problem.input_set.parameters
    clock = found.clock
    bounds = minimise(net, net.root, goals.rows[None], tuning.FIRST_DUAL_STEPS, clock).value[0]
    goals = goals[(bounds / goals.rows.radius.amax(1)).argsort(descending=True)]
    is_exhausted = np.zeros(len(goals), bool)  # whether each goal's tree has been searched to its end
    fits = tuning.CONVEX_BOUND_COPIES * net.predicate.variables**2 * net.slope.element_size() < memory
    has_corners = fits and net.is_exact(parameters) and 0 < parameters <= tuning.MOST_CORNER_PARAMETERS
    corners = search_corners(found, net, goals) if has_corners else None

    slacks = DomainSlack(found) if has_domain_slack(found) else None
    trees: dict[int, Branching] = {}  # the trees of the goals that wait for their next turn
    random = torch.Generator().manual_seed(0)

    def pending() -> np.ndarray:
        return np.flatnonzero(found.is_wanted(goals) & ~is_exhausted & (not found.is_settled))

    for seconds in (tuning.FIRST_TURN_SECONDS * tuning.TURN_GROWTH**n for n in itertools.count()):
        if seconds > tuning.FIRST_TURN_SECONDS and parameters:
            with found.stage("witness"):
                turn = Clock(seconds * tuning.RESTART_SHARE)
                while turn.left > 0 and len(left := pending()):
                    found.falsify(restarts(found, net, goals[left], random))
        if corners:
            with found.stage("corners"):
                # The tree over corners doubles with each parameter, so it gets less time as they grow.
                doublings = (tuning.EVEN_CORNER_PARAMETERS - parameters) / tuning.PARAMETERS_PER_DOUBLING
                turn = Clock(seconds * len(pending()) * 2 ** min(doublings, tuning.MOST_CORNER_DOUBLINGS))
                while corners and turn.left > 0 and len(pending()):
                    corners = corners if next(corners, True) is None else None
        with found.stage("branching"):
            for goal in pending():
                if goal in (left := pending()):
                    trees = {other: trees[other] for other in left if other in trees}
                    tree = trees.pop(goal, None) or Branching(found, net, goals[np.array([goal])], slacks)
                    room = memory - sum(other.nbytes for other in trees.values())
                    is_exhausted[goal] = tree.run(Clock(seconds if corners or len(left) > 1 else np.inf), room)
                    # A tree that is not kept starts again, which repeats a third of its work at most.
                    if room - tree.nbytes > memory / 2:
                        trees[goal] = tree
            if not len(pending()):
                break
    return goals[is_exhausted & found.is_wanted(goals)]
