"""The state of a whole search: the units that wait, and what the finished ones showed."""

import heapq
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from unet_star.clock import Clock
from unet_star.search.cascade import examine
from unet_star.search.findings import Findings
from unet_star.search.problem import Problem, Witness
from unet_star.search.unit import Outcome, Unit

Observe = Callable[[np.ndarray, np.ndarray, str], None]  # masks of the reached and the open questions, and the stage

SECONDS_BETWEEN_REPORTS = 0.25


class Frontier:
    """A question is refuted once no unit that waits, runs or was abandoned holds it. That is true at every moment."""

    def __init__(self, problem: Problem, root: Unit) -> None:
        self.allowed = problem.allowed
        self.waiting: list[tuple[float, int, Unit]] = []
        self.holders = np.zeros(problem.questions, np.int32)
        self.reached = np.zeros(problem.questions, bool)
        self.witnesses: list[Witness] = []
        self.stages: dict[str, dict[str, float]] = {}
        self.generators = (0, 0)
        self.advice: list[str] = []
        self.most_abandoned = 0  # questions, on one box
        self._tickets = 0
        self._push(root)

    @property
    def open(self) -> np.ndarray:
        return (self.holders > 0) & ~self.reached

    @property
    def violation(self) -> Witness | None:
        return next((w for w in self.witnesses if self.allowed is not None and len(w.reached) > self.allowed), None)

    def take(self) -> Unit | None:
        """The next unit with work in it. It holds its questions until its outcome is absorbed."""
        while self.waiting:
            unit = heapq.heappop(self.waiting)[2]
            if self.allowed is None:
                is_reached = self.reached[unit.questions]
                self.holders[unit.questions[is_reached]] -= 1
                unit = replace(unit, questions=unit.questions[~is_reached])
            if len(unit.questions):
                return unit
        return None

    def absorb(self, unit: Unit, outcome: Outcome) -> None:
        # In this order, Ctrl-C at any line leaves no question refuted that is not.
        self.witnesses += outcome.witnesses
        for witness in outcome.witnesses:
            self.reached[witness.reached] = True
        for child in outcome.children:
            self._push(child)
        self.holders[outcome.abandoned] += 1
        self.most_abandoned = max(self.most_abandoned, len(outcome.abandoned))
        self.holders[unit.questions] -= 1
        self.generators = max(self.generators[0], outcome.generators[0]), max(self.generators[1], outcome.generators[1])
        if outcome.advice and outcome.advice not in self.advice:
            self.advice.append(outcome.advice)
        for name, figures in outcome.stages.items():
            total = self.stages.setdefault(name, dict.fromkeys(figures, 0))
            total.update({key: total[key] + figure for key, figure in figures.items()})

    def _push(self, unit: Unit) -> None:
        self.holders[unit.questions] += 1
        self._tickets += 1
        heapq.heappush(self.waiting, (unit.bound, self._tickets, unit))


def search(problem: Problem, frontier: Frontier, clock: Clock, observe: Observe | None = None) -> bool:
    """Work until no unit is left or one input violates the property; false if time ran out or Ctrl-C came first."""
    reported = -np.inf

    def report(found: Findings, stage: str) -> None:
        nonlocal reported
        if observe and clock.elapsed > reported + SECONDS_BETWEEN_REPORTS:
            reported, holders, reached = clock.elapsed, frontier.holders.copy(), frontier.reached | found.reached
            holders[found.unit.questions] -= 1
            holders[found.unrefuted] += 1
            observe(reached, (holders > 0) & ~reached, stage)

    try:
        while not frontier.violation and (unit := frontier.take()):
            outcome = examine(problem, unit, clock, report)
            frontier.absorb(unit, outcome)
            if outcome.interrupted:
                return False
    except KeyboardInterrupt:
        return False
    return True
