"""What is known so far about one unit."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr
from torch import Tensor

from specs.input_set import Enclosure
from unet_star.properties.goals import Goals, Shortlist
from unet_star.properties.problem import Problem
from unet_star.search.unit import Outcome, Unit
from unet_star.star.tensor_star import TensorStar

NUDGE = 1e-7  # of a constraint's range


class Findings:
    def __init__(self, problem: Problem, unit: Unit, observe: Callable[["Findings", str], None] | None) -> None:
        self.problem, self.unit, self.observe = problem, unit, observe
        self.outcome = Outcome()
        self.enclosure: Enclosure | None = None
        self.unrefuted = unit.questions
        self.reached = np.zeros(problem.questions, bool)
        self.is_violated = False  # one input reached more questions than are allowed
        self._stage = ""

    @property
    def open(self) -> np.ndarray:
        """Towards a count, a question that one input reached still matters for every other input."""
        return self.unrefuted if self.problem.allowed is not None else self.unrefuted[~self.reached[self.unrefuted]]

    @property
    def is_settled(self) -> bool:
        return self.is_violated or len(self.open) <= (self.problem.allowed or 0)

    def shortlist(self, star: TensorStar) -> Shortlist:
        """The goals of the open questions that the star's ranges do not refute."""
        return Shortlist(self.problem.goals(star, self.unit.low, self.unit.high, self.open), star)

    def wanted(self, goals: Goals) -> Goals:
        return goals[~self.reached[goals.questions]]

    def keep_only(self, *questions: np.ndarray) -> None:
        """Every question that is neither among these nor reached has been refuted."""
        kept = self.reached.copy()
        kept[np.concatenate(questions)] = True
        self.unrefuted = self.unrefuted[kept[self.unrefuted]]
        if self.observe:
            self.observe(self, self._stage)

    def replay(self, scaled: np.ndarray) -> None:
        """Try parameters that are scaled to `[-1, 1]` on the unit's box."""
        scaled, low, high = np.clip(np.nan_to_num(scaled), -1, 1), self.unit.low, self.unit.high
        cuts = self.enclosure if self.problem.input_set.affine else None
        if cuts and cuts.matrix is not None and cuts.limit is not None:
            scaled = _nudged(scaled, cuts.matrix, cuts.limit)
            if not (cuts.matrix @ scaled <= cuts.limit).all():
                return
        witness = self.problem.replay(np.clip(low + (scaled + 1) / 2 * (high - low), low, high))
        self.is_violated |= self.problem.allowed is not None and len(witness.reached) > self.problem.allowed
        if self.is_violated or not self.reached[witness.reached].all() or self.problem.allowed:
            self.outcome.witnesses.append(witness)  # first, so that Ctrl-C cannot leave a voxel closed without it
            self.reached[witness.reached] = True

    def cover(self, goals: Goals, points: Tensor, values: Tensor) -> None:
        """Replay few of `[parameters, points]` that together seem to meet all goals, given `[goals, points]` values."""
        depth = (-values / goals.slack[:, None].clamp(min=1e-300)).numpy(force=True)  # in slacks
        for needed in (1, -1):  # clear hits first; then ties, which only onnxruntime can call
            hits = (depth >= needed) & ~self.reached[goals.questions, None]
            while hits.any() and not self.is_settled:
                best = np.lexsort([np.where(hits, depth, 0).sum(0), hits.sum(0)])[-1]
                self.replay(points[:, best].double().numpy(force=True))
                hits[hits[:, best] | self.reached[goals.questions]] = False

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._stage, before, started = name, len(self.open), time.perf_counter()
        try:
            yield
        finally:
            record = self.outcome.stages.setdefault(name, {"decided": 0, "seconds": 0.0})
            record["decided"] += before - len(self.open)
            record["seconds"] += time.perf_counter() - started


def _nudged(point: np.ndarray, matrix: sparse.csr_array, limit: np.ndarray) -> np.ndarray:
    """A solver's point lies on the constraints, and so by rounding often just outside them."""
    excess, margin = matrix @ point - limit, NUDGE * abs(matrix).sum(1)
    if (excess <= 0).all() or (excess > 10 * margin).any():
        return point
    tight, free = excess > -margin, np.abs(point) < 1
    step = lsqr(matrix[tight].multiply(free).tocsr(), (excess + margin)[tight])[0]
    return np.clip(point - step, -1, 1)
