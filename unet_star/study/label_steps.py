"""Post-processing of labels: keeping the largest components, and filling holes.

Labels are `[z, y, x]` as the scan's file stores them. With regions, bit `c` of a label is the mask of channel `c`, and
a step's numbers are channels. `apply` runs a step on one segmentation. `carry` runs it on a whole set, which is written
as `(labels, uncertain)`: every segmentation that equals `labels` outside the boolean `uncertain`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy

from unet_star.errors import InputError

Box = tuple[slice, ...]


@dataclass(frozen=True)
class LargestComponent:
    """Erases all but the `count` largest connected components of each group of labels. The groups share no label."""

    groups: Sequence[Sequence[int]]
    regions: bool
    ties: Literal["all", "monai"] = "all"  # nnU-Net keeps all components of the largest size, and MONAI picks some
    connectivity: int = 3  # along how many axes a neighbour may differ
    count: int = 1
    exhaustive: bool = False  # whether the groups hold every label, or channel, that the model can give

    def apply(self, labels: np.ndarray) -> np.ndarray:
        labels = labels.copy()
        for group in self.groups:
            mask = _members(labels, group, self.regions)
            if not mask.any():
                continue
            box = _box(mask)
            erased = mask[box] & ~self._kept(mask[box])
            if self.regions:
                labels[box][erased] &= ~_bits(group, labels)
            else:
                labels[box][erased] = 0
        return labels

    def carry(self, labels: np.ndarray, uncertain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply the step to a set of segmentations, and return the new labels and the new mask of uncertain voxels.

        Sound, since a certain voxel changes only by being erased, and becomes uncertain unless it is always kept or
        always erased. An uncertain voxel becomes certain only if it is erased whichever label it has.
        """
        added = np.zeros_like(uncertain)
        always_erased = uncertain & self.exhaustive
        for group in self.groups:
            mask = _members(labels, group, self.regions)
            box = _box(mask | uncertain)
            sure = mask[box] & ~uncertain[box]
            stays, goes = self._fates(sure, sure | uncertain[box])
            added[box] |= sure & ~stays & ~goes
            always_erased[box] &= goes
        return self.apply(labels), (uncertain & ~always_erased) | added

    def _kept(self, mask: np.ndarray) -> np.ndarray:
        numbers, sizes = _components(mask, self.connectivity)
        kept = sizes >= np.sort(sizes[1:])[-self.count :][0]
        if self.ties == "all" or kept.sum() <= self.count:
            return kept[numbers]
        # MONAI numbers the components with x as the slowest axis, and leaves a tie to this very sort.
        numbers, sizes = _components(mask.T, self.connectivity)
        return np.isin(numbers, np.argsort(sizes)[::-1][: self.count]).T

    def _fates(self, sure: np.ndarray, possible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The voxels that are kept, and those that are erased, in every mask between `sure` and `possible`.

        Call the `count` largest components of `sure` the leaders. At most `count` real components hold a leader, and
        any other lies in one component of `possible` without the leaders and their neighbours. So a leader that is
        larger than all of those stays. A component of `possible` goes if `count` others each hold a component of
        `sure` that is larger than it.
        """
        if not sure.any():
            return sure, sure
        numbers, sizes = _components(sure, self.connectivity)
        is_leader = np.zeros(len(sizes), bool)
        is_leader[1 + np.argsort(sizes[1:])[-self.count :]] = True
        beside = scipy.ndimage.binary_dilation(is_leader[numbers], _neighbours(self.connectivity), mask=possible)
        rival = _components(possible & ~beside, self.connectivity)[1].max()
        stays = (is_leader & (sizes >= rival if self.ties == "all" else sizes > rival))[numbers]
        parts = numbers[sure]
        numbers, possible_sizes = _components(possible, self.connectivity)
        held = np.zeros_like(possible_sizes)  # the largest sure component in each possible one
        np.maximum.at(held, numbers[sure], sizes[parts])
        needed = np.sort(held)[-self.count :][0]
        return stays, (possible_sizes < needed)[numbers] & possible


@dataclass(frozen=True)
class FilledHoles:
    """Gives each of `labels`, in turn, to all voxels that it cuts off from the outside of the volume."""

    labels: Sequence[int]
    regions: bool
    connectivity: int = 3  # of the paths to the outside

    def apply(self, labels: np.ndarray) -> np.ndarray:
        labels = labels.copy()
        for label in self.labels:
            self._fill(labels, label)
        return labels

    def carry(self, labels: np.ndarray, uncertain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fill the holes of a set of segmentations, and return the new labels and the new mask of uncertain voxels.

        Sound, since filling is monotone: a filled mask lies between the filled sure and possible masks.
        """
        labels = labels.copy()
        for label in self.labels:
            mask = _members(labels, [label], self.regions)
            always = self._filled(mask & ~uncertain)
            uncertain = uncertain | (self._filled(mask | uncertain) & ~mask & ~always)
            if not self.regions:  # with regions, the other masks of such a voxel are still open
                uncertain &= ~always
            self._fill(labels, label)
        return labels, uncertain

    def _fill(self, labels: np.ndarray, label: int) -> None:
        filled = self._filled(_members(labels, [label], self.regions))
        if self.regions:
            labels[filled] |= _bits([label], labels)
        else:
            labels[filled] = label

    def _filled(self, mask: np.ndarray) -> np.ndarray:
        filled = np.zeros_like(mask)
        if mask.any():
            box = _box(mask)
            numbers, _ = scipy.ndimage.label(~np.pad(mask[box], 1), _neighbours(self.connectivity))
            filled[box] = numbers[1:-1, 1:-1, 1:-1] != numbers[0, 0, 0]
        return filled


_STEPS = {"largest_component": LargestComponent, "filled_holes": FilledHoles}


@dataclass(frozen=True)
class LabelSteps:
    """A pipeline's post-processing, in order. It is false if there is none."""

    steps: tuple[LargestComponent | FilledHoles, ...] = ()

    @classmethod
    def of(cls, described: Iterable[Mapping[str, Any]], regions: bool) -> "LabelSteps":
        """Build the steps from `Pipeline.label_steps`, where each entry has its kind under `step`, and that class's
        fields."""
        steps = []
        for one in described:
            settings = dict(one)
            try:
                steps.append(_STEPS[settings.pop("step")](**settings, regions=regions))
            except (KeyError, TypeError):
                raise InputError(f"the post-processing step {one} is not understood") from None
        return cls(tuple(steps))

    def __bool__(self) -> bool:
        return bool(self.steps)

    def apply(self, labels: np.ndarray) -> np.ndarray:
        for step in self.steps:
            labels = step.apply(labels)
        return labels

    def carry(self, labels: np.ndarray, uncertain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`apply(labels)`, and the voxels at which the result for another member of the set may differ from it."""
        for step in self.steps:
            labels, uncertain = step.carry(labels, uncertain) if uncertain.any() else (step.apply(labels), uncertain)
        return labels, uncertain


def _bits(channels: Sequence[int], labels: np.ndarray) -> np.integer:
    return labels.dtype.type(sum(1 << channel for channel in set(channels)))


def _members(labels: np.ndarray, group: Sequence[int], regions: bool) -> np.ndarray:
    if regions:
        return labels & _bits(group, labels) != 0
    return labels == group[0] if len(group) == 1 else np.isin(labels, group, kind="table")


def _box(mask: np.ndarray) -> Box:
    """The smallest box around a mask that is not empty."""
    plane = np.logical_or.reduce(mask)
    hits = [np.flatnonzero(line) for line in (mask.any((1, 2)), plane.any(1), plane.any(0))]
    return tuple(slice(hit[0], hit[-1] + 1) for hit in hits)


def _neighbours(connectivity: int) -> np.ndarray:
    return scipy.ndimage.generate_binary_structure(3, connectivity)


def _components(mask: np.ndarray, connectivity: int) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's component, numbered from 1, and each number's size. The background has the number and size 0."""
    numbers, count = scipy.ndimage.label(mask, _neighbours(connectivity))
    return numbers, np.bincount(numbers[mask], minlength=count + 1)
