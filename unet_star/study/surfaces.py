"""How far apart two surfaces can lie. But for the added path length, the figures are as MONAI defines them.

A mask's surface is its voxels that have a face neighbour outside it, and each has a distance to the other mask's
surface. The Hausdorff distance is the larger of the two masks' maxima, or of their 95th percentiles. The mean distance
and the surface Dice take the voxels of both surfaces together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

PERCENTILE = 95
# Beyond these a distance would take seconds, so it is left unbounded.
MOST_POINTS = 2**22
MOST_QUERIES = 2**19
SLICES_APART = 1e9  # mm, so that a contour finds no neighbour in another slice


@dataclass(frozen=True, eq=False)
class Bracket:
    """Every mask that holds the `sure` voxels and only `possible` ones."""

    sure: np.ndarray
    possible: np.ndarray


class SurfaceDistances(NamedTuple):
    """The voxels that may lie on a mask's surface, with their distances to another mask's surface."""

    distances: np.ndarray  # the most that each can lie from the other surface
    is_sure: np.ndarray  # whether it lies on the surface of every mask in the bracket


class Gaps(NamedTuple):
    """Surface distances in both directions, as bounds for any mask of each of two brackets; exact if each is one
    mask."""

    first: SurfaceDistances
    second: SurfaceDistances

    def hausdorff(self) -> tuple[float, float]:
        """Upper bounds on the Hausdorff distance and on its 95th percentile.

        A real surface has no other voxels than these, and at least the sure ones. So its percentile lies no nearer
        to the top than that of the sure ones does, in a list whose values are no larger.
        """
        found = [(0.0, 0.0)]
        for distances, is_sure in self:
            if np.isinf(distances).any():
                return math.inf, math.inf
            if len(distances):
                rank = (1 - PERCENTILE / 100) * max(int(is_sure.sum()) - 1, 0)
                found.append((distances.max(), np.interp(rank, np.arange(len(distances)), np.sort(distances)[::-1])))
        largest, percentile = np.max(found, 0).round(9)
        return float(largest), float(percentile)

    def mean_distance(self) -> float:
        """An upper bound on the mean surface distance. For any number of uncertain voxels, the furthest give the
        largest mean."""
        distances, is_sure = map(np.concatenate, zip(*self, strict=True))
        sums = distances[is_sure].sum() + np.append(0, np.sort(distances[~is_sure])[::-1]).cumsum()
        counts = np.count_nonzero(is_sure) + np.arange(len(sums))
        return round(float((sums / np.maximum(counts, 1)).max()), 9)

    def surface_dice(self, tolerance: float) -> float:
        """A lower bound on the surface Dice: it counts only the sure voxels within the tolerance, and all those beyond
        it."""
        distances, is_sure = map(np.concatenate, zip(*self, strict=True))
        is_far = distances.round(9) > tolerance
        near, far = np.count_nonzero(is_sure & ~is_far), np.count_nonzero(is_far)
        return float(near / (near + far)) if far else 1.0


class Rim:
    """The voxels on which a surface can lie: the uncertain ones, and those with a neighbour of another value.

    Its methods take brackets of values as `around` gives them.
    """

    def __init__(self, volumes: Sequence[np.ndarray], uncertain: np.ndarray, spacing: Sequence[float] | None) -> None:
        """Find the rim of some `[z, y, x]` volumes, which count as 0 beyond their border. An axis of one voxel has no
        faces."""
        self.axes = [axis for axis, length in enumerate(uncertain.shape) if length > 1] or [0]
        self.spacing = np.array(spacing or (1, 1, 1), float)
        self._queries = 0
        marked = uncertain.copy()
        for volume in (*volumes, uncertain):
            for axis in self.axes:
                values = volume.swapaxes(0, axis)
                marks = marked.swapaxes(0, axis)
                differs = values[1:] != values[:-1]
                marks[1:] |= differs
                marks[:-1] |= differs
                marks[[0, -1]] |= values[[0, -1]] != 0
        self.is_too_large = np.count_nonzero(marked) > MOST_POINTS or np.count_nonzero(uncertain) > MOST_QUERIES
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

    def box(self, chosen: np.ndarray) -> tuple[slice, ...]:
        """The bounding box of the `chosen` rim voxels. That of a structure's rim holds the whole structure."""
        return tuple(slice(at[chosen].min(), at[chosen].max() + 1) for at in self.voxels)

    def gaps(self, first: Bracket, second: Bracket) -> Gaps | None:
        """Bound the distances between two brackets' surfaces; None if that would take too long.

        The distance to a mask that can be empty is infinite.
        """
        found = Gaps(self._distances(first, second, self.spacing), self._distances(second, first, self.spacing))
        return None if self._queries > MOST_QUERIES else found

    def added_path(self, drawn: Bracket, wanted: Bracket, tolerance: float, across: int) -> float:
        """An upper bound on the added path length: of the `wanted` contours, further than the tolerance from the
        `drawn` ones.

        A contour is the surface within one slice across that axis, and each voxel counts for the mean of its two
        sides. Every voxel that may lie on a wanted contour is counted, unless it is near in every case.
        """
        in_plane = [True, *(axis != across for axis in self.axes for _ in range(2))]
        source, target = (Bracket(one.sure[in_plane], one.possible[in_plane]) for one in (wanted, drawn))
        found = self._distances(source, target, np.where(np.arange(3) == across, SLICES_APART, self.spacing))
        if self._queries > MOST_QUERIES:
            return math.inf
        far = np.count_nonzero(found.distances.round(9) > min(tolerance, SLICES_APART / 2))
        return round(float(far * np.delete(self.spacing, across).mean()), 9)

    def _distances(self, source: Bracket, target: Bracket, spacing: np.ndarray) -> SurfaceDistances:
        """Bound the distance from each voxel that may lie on the source's surface to the target's surface.

        Take a voxel that is surely in the target, and one that is surely outside it or beside such a voxel. A path of
        face neighbours leads from one through our voxel to the other, and never goes further than the further of
        the two. It meets the target's surface.
        """
        may_be = source.possible[0] & ~source.sure.all(0)
        inside = target.sure[0]
        outside = ~np.logical_and.reduce(target.possible)
        distances = np.maximum(self._nearest(may_be, inside, spacing), self._nearest(may_be, outside, spacing))
        return SurfaceDistances(distances, (source.sure[0] & ~source.possible.all(0))[may_be])

    def _nearest(self, sources: np.ndarray, targets: np.ndarray, spacing: np.ndarray) -> np.ndarray:
        """The distance from each source voxel to the nearest target voxel.

        Searching the rim is enough: seen from outside a set, its nearest voxel lies at its edge.
        """
        if not targets.any():
            return np.full(np.count_nonzero(sources), math.inf)
        found = np.zeros(len(sources))
        apart = sources & ~targets
        self._queries += int(np.count_nonzero(apart))
        if apart.any() and self._queries <= MOST_QUERIES:
            tree = scipy.spatial.cKDTree(self._places(targets) * spacing, balanced_tree=False)
            found[apart] = tree.query(self._places(apart) * spacing)[0]
        return found[sources]

    def _places(self, chosen: np.ndarray) -> np.ndarray:
        return np.column_stack([at[chosen] for at in self.voxels])
