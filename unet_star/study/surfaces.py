"""How far apart two surfaces can lie: the Hausdorff distance and its 95th percentile, as MONAI defines them.

A mask's surface is its voxels that have a face neighbour outside it. Each has a distance to the other mask's surface,
and the figure is the larger of the two masks' maxima, or of their percentiles.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

PERCENTILE = 95
MOST_POINTS, MOST_QUERIES = 2**22, 2**19  # beyond these a distance would take seconds, so it is left unbounded
UNBOUNDED = math.inf, math.inf


@dataclass(frozen=True, eq=False)
class Bracket:
    """Every mask that holds the `sure` voxels and only `possible` ones. Both are as `Rim.around` gives them."""

    sure: np.ndarray
    possible: np.ndarray


class Rim:
    """The voxels on which a surface can lie: those in doubt, and those with a neighbour of another value."""

    def __init__(self, volumes: Sequence[np.ndarray], doubt: np.ndarray, spacing: Sequence[float] | None) -> None:
        """The volumes are `[z, y, x]`, and count as 0 beyond their border. An axis of one voxel has no faces."""
        self.axes = [axis for axis, length in enumerate(doubt.shape) if length > 1] or [0]
        self.spacing, self._queries = np.array(spacing or (1, 1, 1), float), 0
        marked = doubt.copy()
        for volume in (*volumes, doubt):
            for axis in self.axes:
                values, marks = volume.swapaxes(0, axis), marked.swapaxes(0, axis)
                differs = values[1:] != values[:-1]
                marks[1:] |= differs
                marks[:-1] |= differs
                marks[[0, -1]] |= values[[0, -1]] != 0
        self.is_too_large = np.count_nonzero(marked) > MOST_POINTS or np.count_nonzero(doubt) > MOST_QUERIES
        self.voxels = np.unravel_index(np.flatnonzero(marked[: 0 if self.is_too_large else None]), marked.shape)

    def around(self, volume: np.ndarray) -> np.ndarray:
        """`[1 + faces, voxels]`: the value of each voxel of the rim, then those of its neighbours."""
        rows = [volume[self.voxels]]
        for axis in self.axes:
            for step in -1, 1:
                at = list(self.voxels)
                at[axis] = (at[axis] + step).clip(0, volume.shape[axis] - 1)
                rows.append(volume[*at] * (at[axis] != self.voxels[axis]))
        return np.stack(rows)

    def distances(self, first: Bracket, second: Bracket) -> tuple[float, float]:
        """Upper bounds on both figures, for any mask of each bracket. Exact if each bracket is one mask.

        They are infinite if one mask can be empty while the other is not.
        """
        if self.is_too_large:
            return UNBOUNDED
        if not (first.possible[0].any() or second.possible[0].any()):
            return 0.0, 0.0
        if not (first.sure[0].any() and second.sure[0].any()):
            return UNBOUNDED
        largest, percentile = np.maximum(self._directed(first, second), self._directed(second, first)).round(9)
        return float(largest), float(percentile)

    def _directed(self, source: Bracket, target: Bracket) -> tuple[float, float]:
        """From each voxel that may lie on the source's surface to the target's surface.

        Take a voxel that is surely in the target, and one that is surely outside it or beside such a voxel. A path of
        face neighbours leads from one through our voxel to the other, and never strays further than the further of
        the two. It meets the target's surface.

        A real surface has no other voxels than these, and at least the sure ones. So its percentile lies no nearer
        to the top than that of the sure ones does, in a list whose values are no larger.
        """
        may_be = source.possible[0] & ~source.sure.all(0)
        inside, outside = target.sure[0], ~np.logical_and.reduce(target.possible)
        reach = np.maximum(self._nearest(may_be, inside), self._nearest(may_be, outside))
        rank = (1 - PERCENTILE / 100) * max(int(np.sum(source.sure[0] & ~source.possible.all(0))) - 1, 0)
        if np.isinf(reach).any():
            return UNBOUNDED
        return reach.max(), np.interp(rank, np.arange(len(reach)), np.sort(reach)[::-1])

    def _nearest(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Seen from outside a set, its nearest voxel lies at its edge, and so on the rim."""
        found, apart = np.zeros(len(sources)), sources & ~targets
        self._queries += int(np.count_nonzero(apart))
        if self._queries > MOST_QUERIES:
            found[apart] = math.inf
        elif apart.any():
            tree = scipy.spatial.cKDTree(self._places(targets), balanced_tree=False)
            found[apart] = tree.query(self._places(apart))[0]
        return found[sources]

    def _places(self, chosen: np.ndarray) -> np.ndarray:
        return np.column_stack([at[chosen] for at in self.voxels]) * self.spacing


def stated(distances: Sequence[float], spacing: Sequence[float] | None) -> dict[str, str | float | None]:
    """As a report has them."""
    largest, percentile = (float(one) if one < math.inf else None for one in distances)
    return {"unit": "mm" if spacing else "voxels", "hausdorff": largest, "hausdorff95": percentile}
