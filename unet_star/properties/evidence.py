"""What can refute a goal. A goal is named by its question and its `slot` among that question's goals."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Evidence:
    """Made only by the functions below. `slots` and `holds` broadcast against `questions`."""

    questions: np.ndarray
    slots: np.ndarray
    holds: np.ndarray  # bool


def margins(questions: np.ndarray, slots: np.ndarray, least: np.ndarray | Tensor) -> Evidence:
    """Lower bounds on how far each goal stays out of reach, beyond its slack. NaN and overflow show nothing."""
    values = least.numpy(force=True) if isinstance(least, Tensor) else np.asarray(least)
    return _checked(questions, slots, np.isfinite(values) & (values > 0))


def tubes(questions: np.ndarray, slots: np.ndarray, least: np.ndarray, knots: np.ndarray) -> Evidence:
    """Lower bounds `[goals, cells]` beyond the slack, between `knots` that must run through the whole of a line.

    They hold unless the random probes that certified the gain misled: see `Outcome.error_probability`.
    """
    is_whole = knots[0] == 0 and knots[-1] == 1 and least.shape[1] == len(knots) - 1
    return _checked(questions, slots, (np.isfinite(least) & (least > 0)).all(1) & is_whole)


def trees(questions: np.ndarray, slots: np.ndarray, splits: np.ndarray, refuted: np.ndarray) -> Evidence:
    """Branch and bound: a tree with so many `splits` in two has one more leaf, and each must have been `refuted`."""
    return _checked(questions, slots, np.asarray(refuted == splits + 1))


def outside_cone(questions: np.ndarray, goals_each: int, is_touched: np.ndarray) -> Evidence:
    """Nothing can happen to an output none of whose inputs ever changes, however near a tie it is."""
    return _checked(questions, np.arange(goals_each)[:, None], np.tile(~is_touched, (goals_each, 1)))


def _checked(questions: np.ndarray, slots: np.ndarray, holds: np.ndarray) -> Evidence:
    """One value must not stand for several goals."""
    if holds.shape != np.broadcast_shapes(questions.shape, slots.shape):
        raise ValueError(f"evidence of the shape {holds.shape} is not for {len(questions)} questions")
    return Evidence(questions, slots, holds)
