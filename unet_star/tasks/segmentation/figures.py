"""Dice, volume and surface distance of one segmentation, for the whole foreground and for each class or region."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unet_star.results.wording import Report
from unet_star.study import surfaces
from unet_star.study.surfaces import Bracket, Rim

DICE, LEAST_VOXELS, MOST_VOXELS, LEAST_MASK_DICE, MOST_MASK_DICE, HAUSDORFF, HAUSDORFF95 = range(7)
BADNESS = np.array([-1, -1, 1, -1, 1, 1, 1])  # the sign with which each figure grows worse
FAR = 1e9  # for the distance to a class that has vanished, so that statistics of it stay finite


@dataclass(frozen=True)
class Groups:
    """Group 0 is the foreground. Then come the labels from 1, or the regions from 0."""

    parts: int  # classes other than background, or regions
    regions: bool
    spacing: Sequence[float] | None = None  # mm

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
                found[1:, [LEAST_MASK_DICE, MOST_MASK_DICE]] = 1
        is_same = not doubts and np.array_equal(labels, expected)
        found[:, HAUSDORFF:] = 0 if is_same else self._distances(labels, expected, unsure)
        return found

    def stated(self, figures: np.ndarray, has_mask: bool, dice: str | None) -> Report:
        """Each figure as a pair of ends; or, without a name for the Dice, as the clean image's one value."""

        def of(group: int) -> Report:
            own = figures[group]
            ends: Report = {"voxels": [int(own[end]) for end in (LEAST_VOXELS, MOST_VOXELS)]}
            if self.spacing:
                ends["ml"] = [voxels * math.prod(self.spacing) / 1000 for voxels in ends["voxels"]]
            if has_mask and not (self.regions and group):
                ends["dice_with_mask"] = own[[LEAST_MASK_DICE, MOST_MASK_DICE]].tolist()
            if not dice:
                return {name: both[0] for name, both in ends.items()}
            if len(distances := own[HAUSDORFF:]):
                ends["distance"] = surfaces.stated(np.where(distances < FAR, distances, np.inf).tolist(), self.spacing)
            return {dice: float(own[DICE])} | ends

        parts = range(1, len(figures))
        if self.regions:
            return of(0) | {"classes": [], "regions": [{"region": group - 1} | of(group) for group in parts]}
        return of(0) | {"classes": [{"label": group} | of(group) for group in parts]}

    def _distances(self, labels: np.ndarray, expected: np.ndarray, unsure: np.ndarray) -> np.ndarray:
        rim = Rim([labels, expected], unsure, self.spacing)
        seen, wanted, doubt = rim.around(labels), rim.around(expected), rim.around(unsure)
        found = []
        for group in range(1 + self.parts * (self.parts > 1)):  # a lone class is the foreground
            ours, theirs = self._members(seen, group), self._members(wanted, group)
            found.append(rim.distances(Bracket(ours, ours | doubt), Bracket(theirs, theirs)))
        return np.minimum(found, FAR)

    def _members(self, labels: np.ndarray, group: int) -> np.ndarray:
        if not group:
            return labels > 0
        return labels >> group - 1 & 1 == 1 if self.regions else labels == group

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
