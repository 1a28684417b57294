"""Sharing time between the complete methods, so that no hard goal starves an easy one."""

import itertools

import numpy as np
import torch

from unet_star.bounds.dual_ascent import minimise
from unet_star.bounds.relaxation import Relaxation
from unet_star.clock import Clock, OutOfTime
from unet_star.properties.goals import Goals
from unet_star.search.branching.branch_and_bound import branch_and_bound
from unet_star.search.branching.corners import search_corners
from unet_star.search.falsify.restarts import scatter
from unet_star.search.findings import Findings

FIRST_SECONDS = 0.1  # for each goal; each round gives four times as long
SCATTER_SHARE = 0.25  # of one goal's turn, for random starts
MOST_CORNER_PARAMETERS = 64
ENVELOPE_COPIES = 3  # matrices of variables² entries


def close(
    found: Findings, net: Relaxation, goals: Goals, others: np.ndarray, memory: float, clock: Clock
) -> np.ndarray:
    """Work until every goal is refuted or reached. Returns the questions that no further split can decide."""
    parameters = found.problem.input_set.parameters
    bounds = minimise(net, net.root, goals.rows[None], 3, clock).value[0]
    goals = goals[(bounds / goals.rows.radius.amax(1)).argsort(descending=True)]
    is_open, is_stuck = np.ones(len(goals), bool), np.zeros(len(goals), bool)
    fits = ENVELOPE_COPIES * net.predicate.variables**2 * net.slope.element_size() < memory
    has_corners = fits and net.is_exact(parameters) and 0 < parameters <= MOST_CORNER_PARAMETERS
    corners = search_corners(found, net, goals, is_open, clock) if has_corners else None

    random = torch.Generator().manual_seed(0)

    def pending() -> np.ndarray:
        is_open[found.reached[goals.questions]] = False
        found.keep_only(others, goals.questions[is_open | is_stuck])
        return np.flatnonzero(is_open & (not found.is_settled))

    for seconds in (FIRST_SECONDS * 4.0**n for n in itertools.count()):
        if seconds > FIRST_SECONDS and parameters:
            with found.stage("witness"):
                turn = Clock(seconds * SCATTER_SHARE)
                while turn.left > 0 and len(left := pending()):
                    scatter(found, net, goals[left], random, clock)
        if corners:
            with found.stage("corners"):
                # The tree over corners doubles with each parameter, so it gets less time as they grow.
                turn = Clock(seconds * len(pending()) * 2 ** min((36 - parameters) / 3, 4))
                while corners and turn.left > 0 and len(pending()):
                    corners = corners if next(corners, True) is None else None
                pending()
        with found.stage("branching"):
            for goal in pending():
                if goal in (left := pending()):
                    # A restart repeats a third of the work at most, and keeps one tree in memory at a time.
                    turn = Clock(min(clock.left, seconds if corners or len(left) > 1 else np.inf))
                    try:
                        is_stuck[goal] = not branch_and_bound(found, net, goals[np.array([goal])], memory, turn)
                        is_open[goal] = False
                    except OutOfTime:
                        clock.check()
            if not len(pending()):
                break
    return goals.questions[is_stuck]
