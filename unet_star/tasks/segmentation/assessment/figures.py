"""Dice and volume of one segmentation, for the whole foreground and for each class or region."""

from dataclasses import dataclass

import numpy as np

DICE, LEAST_VOXELS, MOST_VOXELS, LEAST_MASK_DICE, MOST_MASK_DICE = range(5)
BADNESS = np.array([-1, -1, 1, -1, 1])  # the sign with which each figure grows worse


@dataclass(frozen=True)
class Groups:
    """Group 0 is the foreground. Then come the labels from 1, or the regions from 0."""

    parts: int  # classes other than background, or regions
    regions: bool

    @property
    def scores(self) -> int:
        """The envelope's, the foreground's and the classes'. Apart, a small and erratic class widens no other."""
        return 2 + (self.parts > 1)

    def figures(
        self, labels: np.ndarray, expected: np.ndarray, unsure: np.ndarray, mask: np.ndarray | None
    ) -> np.ndarray:
        """`[groups, figures]`, in which each `unsure` voxel has whichever label is worst."""
        doubts = np.count_nonzero(unsure)
        labels = labels * ~unsure if doubts else labels
        sure = self._sizes(labels)
        found = np.ones((1 + self.parts, len(BADNESS)))
        found[:, DICE] = _dice(self._shared(labels, expected), sure + doubts + self._sizes(expected))
        found[:, LEAST_VOXELS], found[:, MOST_VOXELS] = sure, sure + doubts
        if mask is not None:
            shared, total = self._shared(labels, mask), sure + doubts + self._sizes(mask)
            found[:, LEAST_MASK_DICE] = _dice(shared, total)
            found[:, MOST_MASK_DICE] = _dice(shared + doubts, total).clip(max=1)
            if self.regions:  # a ground truth's labels do not say which regions they stand for
                found[1:, LEAST_MASK_DICE:] = 1
        return found

    def _sizes(self, labels: np.ndarray) -> np.ndarray:
        inside = labels[labels > 0]
        if self.regions:
            return np.array([len(inside), *(np.count_nonzero(inside >> bit & 1) for bit in range(self.parts))])
        return np.array([len(inside), *np.bincount(inside, minlength=1 + self.parts)[1 : 1 + self.parts]])

    def _shared(self, labels: np.ndarray, truth: np.ndarray) -> np.ndarray:
        both = (labels > 0) & (truth > 0)
        labels, truth = labels[both], truth[both]
        return np.array([len(labels), *self._sizes(labels & truth if self.regions else labels[labels == truth])[1:]])


def _dice(shared: np.ndarray, total: np.ndarray) -> np.ndarray:
    return np.where(total > 0, 2 * shared / np.maximum(total, 1), 1.0)
