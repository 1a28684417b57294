"""Linear functions of the outputs along a piece, from the tubes of all its branches."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from unet_star.gain.tube import Step


@dataclass(frozen=True, eq=False)
class Strand:
    """One branch's steps, and the row of each watched output."""

    steps: list[Step]
    rows: np.ndarray

    @cached_property
    def table(self) -> tuple[np.ndarray, ...]:
        """The steps' starts, stops and radii, and `[watched, steps]` values at both ends."""
        places = np.array([(step.start, step.stop, step.radius) for step in self.steps]).T
        return (
            *places,
            np.stack([step.first for step in self.steps], 1),
            np.stack([step.last for step in self.steps], 1),
        )


@dataclass(frozen=True, eq=False)
class Course:
    """The outputs are the sum of the strands. Between neighbouring `knots`, each strand is within one step."""

    strands: list[Strand]
    knots: np.ndarray  # ascending from 0 to 1, with every strand's among them

    @staticmethod
    def of(strands: list[Strand], more: np.ndarray | None = None) -> "Course":
        own = [ends for strand in strands for ends in strand.table[:2]]
        return Course(strands, np.unique(np.concatenate(own if more is None else [*own, more])))

    def along(self, matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`[rows, cells]`: each row's interpolation at the start and at the stop of each cell, and its error there."""
        first, last, error = np.zeros((3, matrix.shape[0], len(self.knots) - 1))
        used = np.unique(matrix.indices)
        matrix = matrix[:, used]
        for strand in self.strands:
            starts, stops, radii, *ends = strand.table
            step = np.searchsorted(starts, self.knots[:-1], "right") - 1
            before, after = ((matrix @ values[used].astype(np.float64))[:, step] for values in ends)
            for total, places in (first, self.knots[:-1]), (last, self.knots[1:]):
                total += before + (after - before) * ((places - starts[step]) / (stops - starts)[step])
            error += np.outer(abs(matrix) @ strand.rows[used].astype(np.float64), radii[step])
        return first, last, error
