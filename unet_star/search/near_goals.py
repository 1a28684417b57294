"""The goals that a box around the output leaves open, as rows over the few outputs that a tube follows step by step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from unet_star import tuning
from unet_star.gain.course import Course
from unet_star.properties import evidence
from unet_star.properties.evidence import Evidence
from unet_star.properties.goals import Shortlist


@dataclass(frozen=True, eq=False)
class NearGoals:
    """Goals as rows `matrix @ outputs + offset`. A goal is refuted at an input where some row exceeds its slack."""

    matrix: sparse.csr_array  # [rows, outputs]
    offset: np.ndarray  # [rows]
    slack: np.ndarray  # [rows]
    members: np.ndarray  # [goals, conjuncts], of the rows
    questions: np.ndarray  # [goals]
    slots: np.ndarray  # [goals]

    @staticmethod
    def of(shortlist: Shortlist) -> "NearGoals":
        anchor = shortlist.star.anchor.numpy(force=True).ravel().astype(np.float64)
        offset = shortlist.centre - shortlist.matrix @ anchor
        names = shortlist.questions, shortlist.slots
        return NearGoals(shortlist.matrix, offset, shortlist.slack, shortlist.members, *names)

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, which: np.ndarray | slice) -> "NearGoals":
        return replace(self, members=self.members[which], questions=self.questions[which], slots=self.slots[which])

    @property
    def outputs(self) -> np.ndarray:
        return np.unique(self.matrix[np.unique(self.members)].indices)

    @property
    def is_empty(self) -> np.ndarray:
        """A mask of the goals without a real row, which only a smaller box can refute. They hold a dummy row."""
        return np.asarray((self.members == len(self.offset) - 1).all(1))

    def tied(self, values: np.ndarray) -> np.ndarray:
        """The questions of the goals whose least `values` are so near their slack that no bound would refute them."""
        return self.questions[(values <= tuning.TIED_SLACKS * self.slack[self.members].max(1)) & ~self.is_empty]

    def over(self, watched: np.ndarray) -> "NearGoals":
        """The goals as rows over the `watched` outputs. A goal that reads any other is left out, and stays open."""
        is_unwatched = np.ones(self.matrix.shape[1])
        is_unwatched[watched] = 0
        is_readable = (abs(self.matrix) @ is_unwatched == 0)[self.members].all(1)
        return replace(self[is_readable], matrix=self.matrix[:, watched])

    def batches(self, course: Course) -> Iterator["NearGoals"]:
        size = max(tuning.COURSE_ENTRIES // (len(course.knots) * self.members.shape[1]), 1)
        return (self[start : start + size] for start in range(0, len(self), size))

    def along(self, course: Course) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row at each cell's start and stop, and a bound on its error in the cell: `[goals, conjuncts, cells]`."""
        first, last, error = course.along(self.matrix[self.members.ravel()])
        offset = self.offset[self.members][..., None]
        shape = (*self.members.shape, -1)
        return first.reshape(shape) + offset, last.reshape(shape) + offset, error.reshape(shape)

    def clearance(self, course: Course) -> tuple[np.ndarray, np.ndarray]:
        """How far each row's interpolation stays above its slack, and its error, both `[goals, conjuncts, cells]`."""
        first, last, error = self.along(course)
        return np.minimum(first, last) - self.slack[self.members][..., None], error

    def evidence(self, course: Course) -> Iterator[Evidence]:
        """Yield evidence against the goals that in every cell have some row above its slack and its error.

        A linear interpolation is least at an end of its cell, so the two ends suffice.
        """
        for batch in self.batches(course):
            clearance, error = batch.clearance(course)
            yield evidence.tubes(batch.questions, batch.slots, (clearance - error).max(1), course.knots)

    def lowest(self, course: Course) -> tuple[np.ndarray, np.ndarray]:
        """For each goal, the knot at which it comes nearest to being met, and its largest row there."""
        places, least = [np.zeros(0)], [np.zeros(0)]
        for batch in self.batches(course):
            first, last, _ = batch.along(course)
            values = np.concatenate([first, last[..., -1:]], 2).max(1)
            places.append(course.knots[values.argmin(1)])
            least.append(values.min(1))
        return np.concatenate(places), np.concatenate(least)
