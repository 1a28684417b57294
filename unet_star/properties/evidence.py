"""Evidence that goals cannot be met. A goal is named by its question and its `slot` among that question's goals."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Evidence:
    """Which goals are refuted.

    Only this module's functions make one. `slots` and `holds` broadcast against `questions`.
    """

    questions: np.ndarray
    slots: np.ndarray
    holds: np.ndarray  # bool: the goal is refuted


def margins(questions: np.ndarray, slots: np.ndarray, least: np.ndarray | Tensor) -> Evidence:
    """Evidence from `least`, lower bounds on the goals' margins less their slack: a finite, positive bound refutes."""
    values = least.numpy(force=True) if isinstance(least, Tensor) else np.asarray(least)
    return _checked(questions, slots, np.isfinite(values) & (values > 0))


def tubes(questions: np.ndarray, slots: np.ndarray, least: np.ndarray, knots: np.ndarray) -> Evidence:
    """Evidence from the certified gain: a goal is refuted if its bound is positive on every step of the range.

    `least` is `[goals, steps]`, less the slack. The steps lie between `knots`, which must run from 0 to 1. The bounds
    hold unless the random probes misled: see `UnitOutcome.error_probability`.
    """
    is_whole = knots[0] == 0 and knots[-1] == 1 and least.shape[1] == len(knots) - 1
    return _checked(questions, slots, (np.isfinite(least) & (least > 0)).all(1) & is_whole)


def trees(questions: np.ndarray, slots: np.ndarray, splits: np.ndarray, refuted: np.ndarray) -> Evidence:
    """Evidence from branch and bound: a goal is refuted if all `splits + 1` leaves of its tree were `refuted`."""
    return _checked(questions, slots, np.asarray(refuted == splits + 1))


def outside_cone(questions: np.ndarray, goals_each: int, is_touched: np.ndarray) -> Evidence:
    """Evidence that refutes all goals of the outputs that the perturbation does not touch.

    An output whose inputs never change cannot change, however near a tie it is.
    """
    return _checked(questions, np.arange(goals_each)[:, None], np.tile(~is_touched, (goals_each, 1)))


def _checked(questions: np.ndarray, slots: np.ndarray, holds: np.ndarray) -> Evidence:
    """Build the evidence, or raise `ValueError` if `holds` lacks an entry of its own for each goal."""
    if holds.shape != np.broadcast_shapes(questions.shape, slots.shape):
        raise ValueError(f"evidence of the shape {holds.shape} is not for {len(questions)} questions")
    return Evidence(questions, slots, holds)
