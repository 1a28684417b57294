"""The state of a search: the units that wait or run, and what the finished ones showed."""

import heapq
import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from unet_star.properties.problem import Witness
from unet_star.search.part import Opening, Part
from unet_star.search.unit import Outcome, Unit


class Frontier:
    """A question is refuted once no unit that waits, runs or was abandoned holds it. That is true at every moment."""

    def __init__(self, questions: int, allowed: int | None, units: Iterable[Unit], part: Part | None = None) -> None:
        self.allowed, self.part = allowed, part
        self.waiting: list[tuple[float, int, int, Unit]] = []  # bound, ticket, stars made for its ancestors
        self.running: dict[Unit, tuple[int, np.ndarray]] = {}  # those stars, and the questions that it still holds
        self.reached = np.zeros(questions, bool)
        self.abandoned = np.zeros(0, np.int64)
        self.most_abandoned = 0  # questions, on one box
        self.witnesses: dict[Witness, None] = {}  # an ordered set
        self.violation: Witness | None = None
        self.stages: dict[str, dict[str, float]] = {}
        self.generators = (0, 0)
        self.advice: list[str] = []
        self.stars = 0
        self._tickets = itertools.count()
        for unit in units:
            self._push(unit, 0)

    @property
    def units(self) -> list[Unit]:
        """All work that is left."""
        running = [replace(unit, questions=questions) for unit, (_, questions) in self.running.items()]
        return running + [entry[-1] for entry in self.waiting]

    @property
    def is_opened(self) -> bool:
        return not self.part or self.part.baseline is not None

    @property
    def open(self) -> np.ndarray:
        is_held = np.full(len(self.reached), not self.is_opened)
        for questions in {id(unit.questions): unit.questions for unit in self.units}.values():
            is_held[questions] = True
        is_held[self.abandoned] = True
        return is_held & ~self.reached

    @property
    def lost(self) -> np.ndarray:
        """The voxels that the set's centre flips."""
        return self.part.baseline.lost if self.part and self.part.baseline else np.zeros(0, np.int64)

    @property
    def round(self) -> int:
        """How many stars have failed to settle the next unit's questions."""
        return self.waiting[0][2]

    def take(self) -> Unit | None:
        """The next unit, unless witnesses have left it no work. It holds its questions until it is absorbed."""
        _, _, stars, unit = self.waiting[0]
        if self.allowed is None:
            unit = replace(unit, questions=unit.questions[~self.reached[unit.questions]])
        if has_work := len(unit.questions) or not self.is_opened:
            self.running[unit] = stars, unit.questions
        heapq.heappop(self.waiting)
        return unit if has_work else None

    def narrow(self, unit: Unit, witnesses: list[Witness], questions: np.ndarray) -> None:
        """Take note of what a unit has found while it runs."""
        self.note(witness for witness in witnesses if witness not in self.witnesses)
        self.running[unit] = self.running[unit][0], questions

    def note(self, witnesses: Iterable[Witness]) -> None:
        for witness in witnesses:
            self.witnesses[witness] = None
            self.reached[witness.reached] = True
            if self.allowed is not None and len(witness.reached) > self.allowed:
                self.violation = self.violation or witness

    def absorb(self, unit: Unit, outcome: Outcome) -> None:
        # In this order, Ctrl-C at any line leaves no question refuted that is not.
        for child in outcome.children:
            self._push(child, self.running[unit][0] + bool(outcome.stages))
        if self.part and isinstance(outcome, Opening):
            self.part = replace(self.part, baseline=outcome.baseline)
        self.note(outcome.witnesses)
        if len(outcome.abandoned):
            self.abandoned = np.union1d(self.abandoned, outcome.abandoned)
        self.most_abandoned = max(self.most_abandoned, len(outcome.abandoned))
        del self.running[unit]
        self.generators = max(self.generators[0], outcome.generators[0]), max(self.generators[1], outcome.generators[1])
        if outcome.advice and outcome.advice not in self.advice:
            self.advice.append(outcome.advice)
        self.stars += bool(outcome.stages)
        add_stages(self.stages, outcome.stages)

    def _push(self, unit: Unit, stars: int) -> None:
        heapq.heappush(self.waiting, (unit.bound, next(self._tickets), stars, unit))


def add_stages(totals: dict[str, dict[str, float]], stages: dict[str, dict[str, float]]) -> None:
    for name, figures in stages.items():
        total = totals.setdefault(name, dict.fromkeys(figures, 0))
        total.update({key: total[key] + figure for key, figure in figures.items()})
