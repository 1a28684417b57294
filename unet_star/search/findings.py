"""What is known of one unit: which goals evidence has refuted on its box, and which questions inputs have reached."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from specs.input_set import Enclosure
from unet_star import tuning
from unet_star.clock import Clock
from unet_star.properties.evidence import Evidence
from unet_star.properties.goals import Goals, Shortlist
from unet_star.properties.problem import Problem, Witness
from unet_star.search.certificate import Hints
from unet_star.search.ledger import contradiction
from unet_star.search.unit import Unit, UnitOutcome
from unet_star.star.tensor_star import TensorStar

if TYPE_CHECKING:
    from unet_star.search.near_goals import NearGoals

Observe = Callable[["Findings", str], None]


class Findings:
    """The proofs and witnesses that the stages have found on one unit, and the questions that are still open.

    Only evidence and replayed inputs change it. A goal that a stage drops is never refuted, so its question stays open.
    """

    def __init__(self, problem: Problem, unit: Unit, clock: Clock, observe: Observe | None = None) -> None:
        self.problem = problem
        self.unit = unit
        self.clock = clock
        self.observe = observe
        self.reached = np.zeros(problem.questions, bool)
        self.is_violated = False  # one input reached more questions than are allowed
        self._is_proved = np.zeros(len(unit.questions), bool)
        self.outcome = UnitOutcome(self._is_proved)
        self._place = np.full(problem.questions, -1, np.int32)
        self._place[unit.questions] = np.arange(len(unit.questions))
        self._open: np.ndarray | None = unit.questions
        self._stage = ""

    @cached_property
    def enclosure(self) -> Enclosure:
        return self.problem.input_set.enclose(self.unit.low, self.unit.high)

    @cached_property
    def _is_unrefuted(self) -> np.ndarray:
        """A mask `[slots, the unit's questions]` of the goals that are not yet refuted."""
        return np.arange(self.problem.goals_each)[:, None] < self.problem.goal_counts(self.unit.questions)

    @property
    def open(self) -> np.ndarray:
        """The questions that still need work: those not proved and, if each is decided by itself, not reached.

        Towards a count, a question that one input reached still matters for every other input.
        """
        if self._open is None:
            unproved = self.unit.questions[~self._is_proved]
            self._open = unproved[~self.reached[unproved]] if self.problem.aim.is_each else unproved
        return self._open

    @property
    def is_settled(self) -> bool:
        return self.is_violated or len(self.open) <= self.problem.aim.allowed

    def prove(self, *evidence: Evidence | None) -> None:
        """Mark goals as refuted, and questions with no goal left as proved.

        Raises if an input has reached one of those.
        """
        for one in filter(None, evidence):
            if ((places := self._place[one.questions]) < 0).any():
                raise ValueError("this evidence is about another unit's questions")
            slots, at = (index[one.holds] for index in np.broadcast_arrays(one.slots, places))
            self._is_unrefuted[slots, at] = False
            done = places[~self._is_unrefuted[:, places].any(0) & np.atleast_2d(one.holds).any(0)]
            if len(broken := (questions := self.unit.questions[done])[self.reached[questions]]):
                raise contradiction(broken)
            self._is_proved[done] = True
            self._open = None
        if self.observe:
            self.observe(self, self._stage)

    def screen(self, star: TensorStar) -> Shortlist:
        """Prove what the star's intervals show, and return the goals that they leave open."""
        shortlist = Shortlist(self.problem.goals(star, self.unit.low, self.unit.high, self.open), star)
        if self.problem.algorithm.certificate:
            self.outcome.hints = Hints.of(self.problem, self.unit.low, self.unit.high, star.predicate)
        self.outcome.slack = shortlist.closest_slack or self.outcome.slack  # a preview may have left no goal
        self.prove(*shortlist.evidence, self.problem.unmoved(star, shortlist.questions))
        return shortlist

    def is_wanted(self, goals: "Goals | Shortlist | NearGoals") -> np.ndarray:
        """A mask of the goals that are not refuted, and whose question no input has reached."""
        return self._is_unrefuted[goals.slots, self._place[goals.questions]] & ~self.reached[goals.questions]

    def wanted(self, goals: Goals) -> Goals:
        return goals[self.is_wanted(goals)]

    def falsify(self, points: Iterable[np.ndarray]) -> None:
        """Replay candidate witnesses in onnxruntime until the unit is settled.

        Points are in `[-1, 1]` over the unit's box.
        """
        for scaled in points if not self.is_settled else ():
            if (point := self._member(scaled)) is not None and _digest(point) not in self.outcome.replays:
                self.witness(self.problem.replay(point))
            if self.is_settled:
                return
            self.clock.check()

    def witness(self, witness: Witness) -> None:
        places = self._place[witness.reached]
        aim = self.problem.aim
        if len(broken := witness.reached[places >= 0][self._is_proved[places[places >= 0]]]):
            raise contradiction(broken)
        if witness.foreground:
            self.outcome.replays[_digest(witness.point)] = witness.foreground
        self.is_violated |= not aim.is_each and len(witness.reached) > aim.allowed
        if self.is_violated or not self.reached[witness.reached].all() or aim.allowed:
            self.outcome.witnesses.append(witness)  # first, so that Ctrl-C cannot leave a voxel closed without it
            self.reached[witness.reached] = True
            self._open = None
            if self.observe:
                self.observe(self, self._stage)

    def _member(self, scaled: np.ndarray) -> np.ndarray | None:
        """The set's parameters for a point in `[-1, 1]` over the unit's box, or None if it breaks a constraint."""
        scaled = np.clip(np.nan_to_num(scaled), -1, 1)
        low, high = self.unit.low, self.unit.high
        cuts = self.enclosure if self.problem.input_set.affine and not self.problem.input_set.is_local else None
        if cuts and cuts.matrix is not None and cuts.limit is not None:
            scaled = _nudged(scaled, cuts.matrix, cuts.limit)
            if not (cuts.matrix @ scaled <= cuts.limit).all():
                return None
        return np.clip(low + (scaled + 1) / 2 * (high - low), low, high)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._stage = name
        before = len(self.open)
        started = time.perf_counter()
        try:
            yield
        finally:
            record = self.outcome.stages.setdefault(name, {"decided": 0, "seconds": 0.0})
            record["decided"] += before - len(self.open)
            record["seconds"] += time.perf_counter() - started


def _digest(point: np.ndarray) -> str:
    return hashlib.sha256(point.tobytes()).hexdigest()[:16]


def _nudged(point: np.ndarray, matrix: sparse.csr_array, limit: np.ndarray) -> np.ndarray:
    """The point moved just inside `matrix @ point <= limit` if it is barely outside, as a solver's point often is."""
    excess = matrix @ point - limit
    margin = tuning.NUDGE * abs(matrix).sum(1)
    if (excess <= 0).all() or (excess > 100 * margin).any():
        return point
    tight = excess > -margin
    free = np.abs(point) < 1
    step = sparse.linalg.lsqr(matrix[tight].multiply(free).tocsr(), (excess + margin)[tight])[0]
    return np.clip(point - step, -1, 1)
