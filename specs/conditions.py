"""What it means for an output to break a property."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse


@dataclass(frozen=True, eq=False)
class AnyOf:
    """A condition on the output `y` that holds if any one of several conjunctions of linear inequalities does.

    Conjunction `d` is `matrix[r] @ y <= limit[r]` for `starts[d] <= r < starts[d + 1]`.
    """

    matrix: sparse.csr_array  # [rows, outputs], over the graph's output in C order
    limit: np.ndarray  # [rows]
    starts: np.ndarray  # [conjunctions + 1]; a conjunction without rows always holds


@dataclass(frozen=True, eq=False)
class LabelsChanged:
    """The condition that one input makes more than `allowed` voxels lose their label. A classifier has one voxel."""

    labels: np.ndarray  # [z, y, x]
    allowed: int
    clean: np.ndarray | None = None  # the image that gives these labels, if any; a large one can then be tiled


Condition = AnyOf | LabelsChanged
