"""The voxels that the viewer lists, in the order in which they matter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from unet_star.results.pages.thinning import BlockGrid

MOST_LISTED = 50_000  # the most voxels of one kind in a list
_TIE = 1e-3  # random noise below this size breaks ties, and reorders no ranks that differ
Rank = Callable[[np.ndarray], np.ndarray]  # from `[voxels, 3]` to numbers, of which the least comes first


@dataclass(frozen=True, eq=False)
class Surroundings:
    """For each block of a grid, the nearest structure of the clean segmentation and the distance to its outline."""

    grid: BlockGrid
    reference: np.ndarray

    @cached_property
    def _nearest(self) -> tuple[np.ndarray, np.ndarray]:
        labels = self.grid.thinned(self.reference)
        outline = (labels > 0) & (scipy.ndimage.morphological_gradient(labels, 3) > 0)
        if not outline.any():
            outline[*np.array(labels.shape) // 2] = True
        distances, places = scipy.ndimage.distance_transform_edt(~outline, self.grid.spacing, return_indices=True)
        return distances, np.where(labels > 0, labels, labels[*places])

    @property
    def owners(self) -> np.ndarray:
        """Each block's own label, or for background that of the nearest structure."""
        return self._nearest[1]

    def distance(self, voxels: np.ndarray) -> np.ndarray:
        return self._nearest[0][*(voxels // self.grid.stride).T]


def in_place(voxels: np.ndarray) -> np.ndarray:
    """The rank that leaves voxels in C order."""
    return np.zeros(len(voxels))


def ranked_voxels(chosen: np.ndarray, rank: Rank, cursor: tuple[int, ...]) -> np.ndarray:
    """The `[voxels, 3]` indices of the `chosen` voxels, sorted by rank and then in C order.

    Of more than MOST_LISTED, it keeps the cursor's and the best ranked, with ties broken at random.
    """
    random = np.random.default_rng(0)
    voxels, keys = np.zeros((0, 3), int), np.zeros(0)
    for z, plane in enumerate(chosen):  # slice by slice, since all places of a large scan take gigabytes
        if not plane.any():
            continue
        more = np.argwhere(plane[None]) + (z, 0, 0)
        voxels = np.concatenate([voxels, more])
        keys = np.concatenate([keys, rank(more) + _TIE * random.random(len(more))])
        if z == cursor[0]:
            keys[(voxels == cursor).all(1)] = -np.inf
        if len(keys) > MOST_LISTED:
            kept = np.argpartition(keys, MOST_LISTED)[:MOST_LISTED]
            voxels, keys = voxels[kept], keys[kept]
    voxels = np.unique(voxels, axis=0)
    return voxels[np.argsort(rank(voxels), kind="stable")] if len(voxels) else voxels
