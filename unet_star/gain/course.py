"""Linear functions of the outputs along a piece of the parameter's range, from the tubes of all branches."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from unet_star.gain.tube import TubeSegment


@dataclass(frozen=True, eq=False)
class Strand:
    """One branch's part of the watched outputs: its tube's steps, and in `rows` each output's error at radius 1."""

    steps: list[TubeSegment]
    rows: np.ndarray

    @cached_property
    def table(self) -> tuple[np.ndarray, ...]:
        """The steps as arrays: starts, stops and radii, and the `[watched, steps]` outputs at starts and at stops."""
        places = np.array([(step.start, step.stop, step.radius) for step in self.steps]).T
        return (
            *places,
            np.stack([step.first for step in self.steps], 1),
            np.stack([step.last for step in self.steps], 1),
        )


@dataclass(frozen=True, eq=False)
class Course:
    """The watched outputs along the parameter's range, as the sum of all branches' strands.

    The range is cut into cells at `knots`, so that each cell lies within one step of every strand.
    """

    strands: list[Strand]
    knots: np.ndarray  # positions ascending from 0 to 1, which include every strand's knots

    @staticmethod
    def of(strands: list[Strand], more: np.ndarray | None = None) -> "Course":
        """The course of these strands, cut at all their knots and at any `more` positions."""
        own = [ends for strand in strands for ends in strand.table[:2]]
        return Course(strands, np.unique(np.concatenate(own if more is None else [*own, more])))

    def along(self, matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of `matrix` over the watched outputs, interpolated at each cell's start and stop, and their error.

        All three arrays are `[rows, cells]`. The error bounds how far a row is from its interpolation in the cell.
        """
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
