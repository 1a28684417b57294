"""The work on one unit: real inputs first, and then the cheaper bounding method."""

import gc
from dataclasses import replace

import numpy as np
import torch

from unet_star.clock import Clock, OutOfTime
from unet_star.errors import is_out_of_memory
from unet_star.properties.problem import Problem
from unet_star.search.findings import Findings, Observe
from unet_star.search.methods import choose
from unet_star.search.observation import is_quick, observe
from unet_star.search.outcomes import ProofForecast
from unet_star.search.part import TileProblem
from unet_star.search.stops import Cause, Stop
from unet_star.search.unit import Unit, UnitOutcome
from unet_star.tiling import planning


def examine(problem: Problem, unit: Unit, clock: Clock, watch: Observe | None = None) -> UnitOutcome:
    """Work on one unit: try real inputs if it is new, then run the cheaper bounding method.

    What was proved before a timeout, Ctrl-C or a lack of memory is kept, and the rest comes back as a new unit.
    """
    found = Findings(problem, unit, clock, watch)
    try:
        with torch.no_grad():
            clock.check()
            if unit.is_new:
                observe(found)
            if not found.is_settled:
                choose(problem, found.unit).run(found)
        return found.outcome
    except (Exception, KeyboardInterrupt) as error:
        _note_stop(found.outcome, error)
    if "gain" in found.outcome.stages:
        gc.collect()  # a stopped proof leaves its tube in a reference cycle, and the next unit needs that memory
    found.outcome.splits = [] if found.is_settled else [[replace(unit, questions=found.open, is_new=False)]]
    return found.outcome


def _note_stop(outcome: UnitOutcome, error: BaseException) -> None:
    outcome.interrupted = isinstance(error, OutOfTime | KeyboardInterrupt)
    outcome.is_out_of_memory = is_out_of_memory(error)
    if not (outcome.interrupted or outcome.is_out_of_memory):
        raise error


def open_part(problem: TileProblem, unit: Unit, clock: Clock, watch: Observe | None = None) -> UnitOutcome:
    """Do a tile's first unit, which only runs real inputs and forecasts the proof's cost.

    The baseline input is always run, and others while there is time. The open questions come back as a new unit.
    """
    found = Findings(problem, unit, clock, watch)
    misfit = planning.misfit(problem.scan)
    baseline = problem.open()
    found.outcome.lost = np.flatnonzero(problem.lost)
    found.witness(baseline)
    try:
        with torch.no_grad():
            clock.check()
            observe(found, has_star=not misfit)
            if not (misfit or is_quick(problem)):
                flips = np.flatnonzero(found.reached | problem.lost)
                kinks = problem.kinks(unit.low, unit.high)
                passes = choose(problem, unit).cost(problem, unit, flips)
                found.outcome.forecast = ProofForecast(kinks.count, float(clock.elapsed + passes * kinks.pass_seconds))
    except (Exception, KeyboardInterrupt) as error:
        _note_stop(found.outcome, error)
    found.outcome.stop = Stop(Cause.MEMORY, misfit) if misfit else None
    if not (misfit or found.is_settled):
        found.outcome.splits = [[replace(unit, questions=found.open, is_new=False)]]
    return found.outcome
