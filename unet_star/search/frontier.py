"""One problem's search: its ledger, the order in which its units are taken, and the record of the work."""

import heapq
import itertools
from dataclasses import replace

import numpy as np

from unet_star import tuning
from unet_star.search.certificate import Hints
from unet_star.search.ledger import Ledger
from unet_star.search.outcomes import ProofForecast
from unet_star.search.part import TilePart
from unet_star.search.unit import Unit, UnitOutcome


class Frontier:
    """The queue of one problem's waiting units, with its ledger and the totals of the work so far.

    The ledger alone gives verdicts: a unit that the queue loses is still unproved there.
    """

    def __init__(self, ledger: Ledger, part: TilePart | None = None) -> None:
        self.ledger = ledger
        self.part = part
        self.waiting: list[tuple[float, int, int, Unit]] = []  # rank, ticket, stars made for its ancestors
        self.replays: dict[str, tuple[int, int, int]] = {}
        self.hints: dict[Unit, Hints] = {}
        self.stages: dict[str, dict[str, float]] = {}
        self.generators = (0, 0)
        self.slack = 0.0
        self.forecast: ProofForecast | None = None
        self.advice: list[str] = []
        self.error_probability = 0.0  # summed over all certified gains so far, those that failed included
        self._noted: dict[Unit, float] = {}  # each running unit's part of that probability
        self.stars = 0
        self._running: dict[Unit, int] = {}
        self._tickets = itertools.count()
        for unit in ledger.units:
            self._push(unit, 0)

    @property
    def is_opened(self) -> bool:
        return not self.part or self.part.lost is not None

    @property
    def lost(self) -> np.ndarray:
        """The flat positions in the tile of the voxels that the baseline input flips."""
        return self.part.lost if self.part and self.part.lost is not None else np.zeros(0, np.int64)

    @property
    def round(self) -> tuple[int, float]:
        """The next unit's priority, least first: how many stars its ancestors took, then its rank.

        Opening a tile is first.
        """
        rank, _, stars, _ = self.waiting[0]
        return stars if self.is_opened else -1, rank

    @property
    def first_gains(self) -> int:
        """How many units wait for their first bound by the certified gain."""
        return sum(unit.is_for_gain and not unit.has_bound for *_, unit in self.waiting)

    def take(self) -> Unit | None:
        """Take the next unit off the queue. Returns None if witnesses have already answered all its questions."""
        _, _, stars, unit = heapq.heappop(self.waiting)
        unit = self.ledger.without_reached(unit)
        if not len(unit.questions) and self.is_opened:
            self.ledger.close(unit, [])
            return None
        self._running[unit] = stars
        return unit

    def note(self, unit: Unit, outcome: UnitOutcome) -> None:
        """Enter the proofs and witnesses that a running unit has found so far."""
        if self.part and outcome.lost is not None:  # first, since it says what the questions are
            self.part = replace(self.part, lost=outcome.lost)
        self.error_probability += max(outcome.error_probability - self._noted.get(unit, 0.0), 0.0)
        self._noted[unit] = outcome.error_probability
        for witness in outcome.witnesses:
            if witness not in self.ledger.witnesses:
                self.ledger.witness(witness, unit)
        if outcome.is_proved is not None:
            if outcome.hints and outcome.is_proved.any():
                self.hints[unit] = outcome.hints
            self.ledger.prove(unit, outcome.is_proved)
        self.forecast = outcome.forecast or self.forecast
        self.replays |= outcome.replays
        self.slack = max(self.slack, outcome.slack)

    def absorb(self, unit: Unit, outcome: UnitOutcome) -> None:
        """Enter a finished unit's outcome, close it in the ledger, and queue the smaller units that it hands on."""
        self.note(unit, outcome)
        del self._noted[unit]
        is_star = any(stage != "observed" for stage in outcome.stages)
        stars = self._running.pop(unit) + is_star
        for child in self.ledger.close(unit, outcome.splits, outcome.ties):
            self._push(child, stars)
        self.generators = max(self.generators[0], outcome.generators[0]), max(self.generators[1], outcome.generators[1])
        if outcome.stop and outcome.stop.advice not in self.advice:
            self.advice.append(outcome.stop.advice)
        self.stars += is_star
        add_stages(self.stages, outcome.stages)

    def _push(self, unit: Unit, stars: int) -> None:
        """Queue a unit, ranked by its parent's bound or, with one parameter, by its distance from the clean image.

        So a one-parameter range is finished outwards, and a timeout leaves a part of it proved. The few voxels
        that the certified gain has left on a piece wait until all pieces have a bound.
        """
        rank = unit.bound
        if self.part and len(unit.low) == 1:
            is_leftover = unit.is_for_gain and unit.has_bound
            distance = max(unit.low[0] - self.part.cleanest, self.part.cleanest - unit.high[0], 0)
            rank = float(distance) + 2 * (unit.precise + is_leftover + unit.depth // tuning.HALVINGS_IN_TURN)
        heapq.heappush(self.waiting, (rank, next(self._tickets), stars, unit))


def add_stages(totals: dict[str, dict[str, float]], stages: dict[str, dict[str, float]]) -> None:
    for name, figures in stages.items():
        total = totals.setdefault(name, dict.fromkeys(figures, 0))
        total.update({key: total[key] + figure for key, figure in figures.items()})
