"""Planning the radius of a tube's steps at each position. The plan affects effort, never soundness.

A margin is nearly always least at an end of the range, so few places need fine steps.
"""

import numpy as np

from unet_star import tuning
from unet_star.gain.course import Course, Strand
from unet_star.gain.tube import Tube
from unet_star.search.near_goals import NearGoals

_ENDS = 0.5 ** np.arange(6.5, 15, 0.5)
GRID = np.concatenate([np.linspace(0, 1, 65), _ENDS, 1 - _ENDS])


class RadiusPlan:
    """The radius wanted at each place of a tube, to prove as many goals as are worth `price` passes each."""

    def __init__(self, tube: Tube, strand: Strand, goals: NearGoals, price: float, widest: float, most: float) -> None:
        """Choose radii up to `widest`, easiest goals first, that take no more than `most` passes in all.

        `strand` gives the margins, and their errors at its present radii.
        """
        course = Course.of([strand], GRID)
        starts, _, radii, *_ = strand.table
        present = radii[np.searchsorted(starts, course.knots[:-1], "right") - 1]
        needs = [np.zeros((0, len(present)), np.float32)]
        for batch in goals.batches(course):
            clearance, error = batch.clearance(course)
            need = (clearance / error.clip(min=1e-300)).max(1).clip(max=1e6) * present / tuning.NEED_ROOM
            needs.append(need[(need > 0).all(1) & (need < present).any(1)].astype(np.float32))
        need = np.concatenate(needs)

        def passes(radii: np.ndarray) -> np.ndarray:
            steps = tube.steps_for(widest) * (widest / radii.clip(min=1e-30)) ** (2 / 3)
            return (steps * (radii < present)) @ np.diff(course.knots)

        joint = np.minimum.accumulate(need[passes(need).argsort()])
        costs = passes(joint)
        worth = np.where(costs <= most, price * np.arange(1, len(costs) + 1) - costs, 0)
        self.goals = int(np.argmax([0, *worth]))
        self.knots = course.knots
        self.radii = joint[self.goals - 1].clip(max=widest) if self.goals else np.full(len(present), widest)

    def wanted(self, start: float, stop: float) -> float:
        """The least planned radius between the positions `start` and `stop`."""
        first = min(int(np.searchsorted(self.knots, start, "right")), len(self.radii)) - 1
        return float(self.radii[first : max(int(np.searchsorted(self.knots, stop)), first + 1)].min())
