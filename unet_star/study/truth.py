"""A ground truth as the model's voxels meet it. Dice is counted on the scan's own grid, over the whole mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

OUTSIDE = -1  # the position of a voxel outside the model's grid, where nothing is segmented


@dataclass(frozen=True, eq=False)
class Truth:
    """A sparse ground truth. Each entry counts the scan's voxels that have one label in the mask and map to one model
    voxel."""

    voxels: np.ndarray  # flat positions on the model's grid, or OUTSIDE
    labels: np.ndarray
    counts: np.ndarray
    weights: np.ndarray | None  # [z, y, x]: the judged voxels of the scan for each of the model's; None for one each

    @classmethod
    def of(
        cls,
        mask: np.ndarray,
        size: tuple[int, ...],
        nearest: Sequence[np.ndarray] | None = None,
        ignore: int | None = None,
        asked: np.ndarray | None = None,
    ) -> "Truth":
        """Map a ground-truth mask onto the model's grid, whose shape is `size`.

        `nearest` has the model's index, or OUTSIDE, for each of the mask's along each axis; None if they share a grid.
        Voxels with the label `ignore` count on neither side, and nor do those that are not `asked` about.
        """
        if nearest is None:
            nearest = [np.arange(length) for length in size]
        marked = np.nonzero(mask)
        places = np.stack([index[at] for index, at in zip(nearest, marked, strict=True)])
        voxels = np.where((places >= 0).all(0), np.ravel_multi_index(tuple(places.clip(0)), size), OUTSIDE)
        labels = mask[marked]
        shares = [np.bincount(index[index >= 0], minlength=n) for index, n in zip(nearest, size, strict=True)]
        is_ignored = labels == (-1 if ignore is None else ignore)
        weights = None
        if is_ignored.any() or any((share != 1).any() for share in shares):
            weights = np.einsum("z,y,x->zyx", *(share.astype(np.int32) for share in shares))
            np.subtract.at(weights.reshape(-1), voxels[is_ignored & (voxels != OUTSIDE)], 1)
        is_kept = ~is_ignored if asked is None else ~is_ignored & (voxels != OUTSIDE) & asked.reshape(-1)[voxels]
        span = int(labels.max(initial=0)) + 1
        entries, counts = np.unique(voxels[is_kept] * span + labels[is_kept], return_counts=True)
        return cls(entries // span, entries % span, counts, weights)

    def with_outside_of(self, other: "Truth", voxels_each: float) -> "Truth":
        """A copy that adds the part of `other` that lies outside the model's grid, counted in the model's voxels."""
        outside = other.voxels == OUTSIDE
        return replace(
            self,
            voxels=np.append(self.voxels, other.voxels[outside]),
            labels=np.append(self.labels, other.labels[outside]),
            counts=np.append(self.counts, other.counts[outside] / voxels_each),
        )
