"""What is known of a whole set. Every question starts unknown, and only evidence changes that."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import numpy as np

from unet_star.errors import Contradiction
from unet_star.properties.problem import Aim, Witness
from unet_star.search.unit import Unit


class Ledger:
    """The record of which questions are proved, reached by a witness, or still open, over a whole set of inputs.

    Each pending unit has questions to answer on its box. They are answered by proofs or witnesses, or handed on to
    boxes that cover it. What is left when a unit closes is `abandoned`. Each method adds before it removes, so the
    ledger is true at every moment, and a timeout, Ctrl-C or a checkpoint is always sound.
    """

    def __init__(self, questions: int, aim: Aim, units: Iterable[Unit]) -> None:
        self.aim = aim
        self.reached = np.zeros(questions, bool)
        self.abandoned = np.zeros(0, np.int64)
        self.gaps: list[tuple[float, float]] = []  # with one parameter: the ranges where more than ties were abandoned
        self.ties = np.zeros(0, np.int64)
        self.witnesses: dict[Witness, None] = {}  # an ordered set
        self.violation: Witness | None = None
        # Each pending unit, with a mask of its proved questions once it has any.
        self._pending: dict[Unit, np.ndarray | None] = dict.fromkeys(units)
        self._most_left = 0  # the most questions that were left open on one closed box

    @property
    def units(self) -> list[Unit]:
        """The pending units, each with only the questions that are not yet proved on it."""
        return [
            unit if is_proved is None else replace(unit, questions=self._unproved(unit))
            for unit, is_proved in self._pending.items()
        ]

    @property
    def is_open(self) -> np.ndarray:
        """A mask of the questions that are neither proved on the whole set nor reached."""
        is_pending = np.zeros_like(self.reached)
        for questions in {id(unit.questions): unit.questions for unit in self.units}.values():
            is_pending[questions] = True
        is_pending[self.abandoned] = True
        return is_pending & ~self.reached

    @property
    def most_reachable(self) -> int:
        """An upper bound on how many questions one input can reach, if the aim is a count."""
        return max([self._most_left, *(len(unit.questions) for unit in self.units)])

    def without_reached(self, unit: Unit) -> Unit:
        """Replace a pending unit by one without the questions that witnesses have reached since, and return that."""
        if not (self.aim.is_each and self.reached[unit.questions].any()):
            return unit
        rest = replace(unit, questions=unit.questions[~self.reached[unit.questions]])
        self._pending[rest] = None
        del self._pending[unit]
        return rest

    def prove(self, unit: Unit, is_proved: np.ndarray) -> None:
        """Record which of a pending unit's questions are proved.

        The mask is its `Findings`' own, which only evidence sets.
        """
        if unit not in self._pending or is_proved.shape != unit.questions.shape:
            raise ValueError("these proofs are of another unit")
        self._pending[unit] = is_proved

    def witness(self, witness: Witness, unit: Unit | None = None) -> None:
        """Record a witness and the questions that it reaches.

        If the `unit` that found it is given, a witness that contradicts an earlier proof raises `Contradiction`.
        """
        if unit and witness not in self.witnesses:
            self._check(witness, unit)
        self.witnesses[witness] = None
        self.reached[witness.reached] = True
        if not self.aim.is_each and len(witness.reached) > self.aim.allowed:
            self.violation = self.violation or witness

    def close(self, unit: Unit, splits: list[list[Unit]], ties: np.ndarray | None = None) -> list[Unit]:
        """Finish a unit, and return the smaller units that take over its open questions.

        A list of parts in `splits` is accepted only if it covers the unit's box. Questions that none takes are
        abandoned.
        """
        pending = self._unproved(unit)
        splits = [parts for parts in splits if covers(parts, unit.low, unit.high)]
        is_left = np.zeros_like(self.reached)
        is_left[pending] = ~self.reached[pending] if self.aim.is_each else True
        for parts in splits:
            is_left[reduce(np.intersect1d, {id(part.questions): part.questions for part in parts}.values())] = False
            self._pending |= dict.fromkeys(parts)
        if len(left := np.flatnonzero(is_left)):
            if len(unit.low) == 1 and not unit.precise and not np.isin(left, [] if ties is None else ties).all():
                self.gaps.append((float(unit.low[0]), float(unit.high[0])))
            elif len(unit.low) == 1:
                self.ties = np.union1d(self.ties, left)
            self.abandoned = np.union1d(self.abandoned, left)
        # Questions that are bounded apart may still be reached together.
        is_divided = self.aim.allowed and len(splits) + bool(len(left)) > 1
        self._most_left = max(self._most_left, len(pending if is_divided else left))
        del self._pending[unit]
        return [part for parts in splits for part in parts]

    def _unproved(self, unit: Unit) -> np.ndarray:
        is_proved = self._pending[unit]
        return unit.questions if is_proved is None else unit.questions[~is_proved]

    def _check(self, witness: Witness, unit: Unit) -> None:
        """Raise `Contradiction` if the witness reaches a question that was proved on a box that holds its point."""
        suspects = witness.reached[~self.reached[witness.reached]] if self.aim.is_each else witness.reached
        for other in (unit, *self._pending):
            if not len(suspects):
                return
            if ((other.low <= witness.point) & (witness.point <= other.high)).all():
                suspects = suspects[~np.isin(suspects, other.questions, kind="table")]
        if len(broken := np.setdiff1d(suspects, self.abandoned)):
            raise contradiction(broken)


def contradiction(questions: np.ndarray) -> Contradiction:
    return Contradiction(
        f"an input run in onnxruntime breaks {len(questions)} of the proofs, first of question {questions[0]}"
    )


def covers(parts: list[Unit], low: np.ndarray, high: np.ndarray) -> bool:
    """Whether every point of a box is in some part. It cuts the box at the parts' faces until one holds each piece."""
    lows, highs = (
        np.reshape(ends, (len(parts), len(low))) for ends in ([p.low for p in parts], [p.high for p in parts])
    )
    pieces = [(low, high, np.arange(len(parts)))]
    while pieces:
        low, high, near = pieces.pop()
        if ((lows[near] <= low) & (high <= highs[near])).all(1).any():
            continue
        faces = np.concatenate([lows[near], highs[near]])
        is_inside = (low < faces) & (faces < high)
        if not is_inside.any():
            return False
        axis = int(is_inside.sum(0).argmax())
        inside = np.sort(faces[is_inside[:, axis], axis])
        at = inside[len(inside) // 2]
        is_axis = np.arange(len(low)) == axis
        pieces.append((low, np.where(is_axis, at, high), near[lows[near, axis] < at]))
        pieces.append((np.where(is_axis, at, low), high, near[highs[near, axis] > at]))
    return True
