"""The figures of each structure, for one segmentation or for all that some verdicts allow.

A bound lets each uncertain voxel take whichever label is worst, so it holds for every single input. A real
segmentation is the case with no uncertain voxel, and its figures are exact.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from specs.input_set import VARIES
from unet_star.study import lesions
from unet_star.study.figures import (
    AllExtremes,
    Clean,
    Contours,
    Counts,
    Part,
    Proved,
    ProvedFigures,
    VolumeRange,
    parts_in,
)
from unet_star.study.surfaces import Bracket, Rim
from unet_star.study.truth import OUTSIDE, Truth
from unet_star.verdict import Verdict

# The columns of a table of figures. Stored samples hold them, so new ones go at the end.
DICE, LEAST_VOXELS, MOST_VOXELS, LEAST_MASK_DICE, MOST_MASK_DICE, HAUSDORFF, HAUSDORFF95 = range(7)
MEAN_DISTANCE, SURFACE_DICE, ADDED_PATH, LESIONS_LOST, LESIONS_GAINED = range(7, 12)  # the contour measures, on request
BADNESS = np.array([-1, -1, 1, -1, 1, 1, 1, 1, -1, 1, 1, 1])  # the sign with which each figure grows worse
FAR = 1e9  # the badness of a figure that is infinite or not bounded, so that statistics of it stay finite
_UNCHANGED = np.array([1, 0, 0, 1, 1, 0, 0, 0, 1, 0, 0, 0], float)
_VERDICTS = len(Verdict)


class Cells(NamedTuple):
    """Voxel counts for each combination of a label, an expected label and a verdict. Robust background is left out."""

    labels: np.ndarray
    expected: np.ndarray
    verdicts: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True)
class Structures:
    """Measures each structure of a segmentation. Structure 0 is the foreground; then come labels from 1, or regions
    from 0.

    A set of segmentations is given by `labels` and `verdicts`. A robust voxel has its label, a misclassified one has
    any other, and the rest may have any. Under motion a label may be VARIES: that of the moved reference, whichever.
    """

    parts: int  # classes other than background, or regions
    regions: bool
    spacing: Sequence[float] | None = None  # mm
    drawn: Sequence[int] | None = None  # the labels that a ground truth has, if it is known to lack others
    tolerances: Sequence[float] = ()  # mm, of each structure's surface. Only with them are contour measures taken.
    slice_axis: int = 0  # the axis across which contours are drawn

    def figures(
        self,
        labels: np.ndarray,
        expected: np.ndarray,
        verdicts: np.ndarray | None = None,
        truth: Truth | None = None,
        distances: bool = True,
    ) -> np.ndarray:
        """`[structures, figures]`: the worst of each figure over the set, against the `expected` labels."""
        return self._figures(self._cells(labels, expected, verdicts), labels, expected, verdicts, truth, distances)

    def proved(
        self,
        reference: np.ndarray,
        verdicts: np.ndarray,
        expected: np.ndarray | None = None,
        truth: Truth | None = None,
        asked: np.ndarray | None = None,
        distances: bool = True,
    ) -> Proved:
        """The bounds on each structure's figures that the verdicts prove.

        `expected` holds the labels that all inputs should have, if motion moves the reference. With `asked`, the
        figures are those of all segmentations cut to these voxels, with background around them.
        """
        if asked is not None:
            reference, verdicts = reference * asked, verdicts * asked
            expected = None if expected is None else expected * asked
        is_moved = expected is not None and expected is not reference and not np.array_equal(expected, reference)
        cells = self._cells(reference, reference, verdicts)
        if expected is not None and is_moved:
            truth = None
            table = self.figures(expected, expected, verdicts, None, distances)
        else:
            table = self._figures(cells, reference, reference, verdicts, truth, distances)
        clean_dice = self._mask_dice(reference, None, truth)[0] if truth else None

        def of(structure: int) -> ProvedFigures:
            own = table[structure]
            counts = self._counts(cells, structure, reference.size, asked)
            size = counts["of_interest"]
            fragile = counts["misclassified"] + counts["unstable"]
            found: ProvedFigures = {
                **self.part(structure),
                "counts": counts,
                "fragility": [fragile / size, (fragile + counts["unknown"]) / size] if size else None,
                "dice_at_least": float(own[DICE]),
                "volume": None if is_moved else self._volume_range(size, own),
            }
            if distances:
                found["distance"] = self._distance(own)
            if distances and self.tolerances:
                found["contours"] = self._contours(own, structure)
            if clean_dice is not None and self._has_truth(structure):
                ends = own[[LEAST_MASK_DICE, MOST_MASK_DICE]].tolist()
                found["dice_with_mask"] = {"clean": float(clean_dice[structure]), "range": ends}
            return found

        whole: Proved = self._nested([of(structure) for structure in range(1 + self.parts)])
        if not is_moved:
            whole["lost"] = _flips(cells, cells.labels > 0)
            whole["gained"] = _flips(cells, cells.labels == 0)
        return whole

    def extremes(self, table: np.ndarray, has_mask: bool, dice: str) -> AllExtremes:
        """Convert a `[structures, figures]` table to a report's form. `dice` is the key for the Dice with the clean
        segmentation."""

        def of(structure: int) -> dict[str, Any]:
            own = table[structure]
            voxels = [int(own[end]) for end in (LEAST_VOXELS, MOST_VOXELS)]
            found = {**self.part(structure), dice: float(own[DICE]), "voxels": voxels}
            if self.spacing:
                found["ml"] = [self._millilitres(end) for end in voxels]
            if has_mask and self._has_truth(structure):
                found["dice_with_mask"] = own[[LEAST_MASK_DICE, MOST_MASK_DICE]].tolist()
            if len(own) > HAUSDORFF:
                found["distance"] = self._distance(own)
            if len(own) > MEAN_DISTANCE:
                found["contours"] = self._contours(own, structure)
            return found

        return self._nested([of(structure) for structure in range(len(table))])

    def clean(self, table: np.ndarray, has_mask: bool) -> Clean:
        """The clean image's table of figures as a report states it."""

        def of(ends: Any) -> dict[str, Any]:
            own = {key: ends[key] for key in ("label", "region") if key in ends}
            return own | {key: ends[key][0] for key in ("voxels", "ml", "dice_with_mask") if key in ends}

        whole = self.extremes(table, has_mask, "worst_dice")
        return self._nested([of(one) for one in (whole, *parts_in(whole))])

    def part(self, structure: int) -> Part:
        if not structure:
            return {}
        return {"region": structure - 1} if self.regions else {"label": structure}

    def has_new_label(self, labels: np.ndarray) -> bool:
        """Whether a model that shows only labels has given one above all that it was known to have."""
        return int(labels.max()) >= self._known

    @property
    def _known(self) -> int:
        """The number of labels, background included. The next index stands for all higher ones, the last for VARIES."""
        return 2**self.parts if self.regions else self.parts + 1

    @property
    def _all(self) -> np.ndarray:
        """The numbers of all structures, as a column vector."""
        return np.arange(1 + self.parts)[:, None]

    def _has(self, structures: np.ndarray | int, indices: np.ndarray) -> np.ndarray:
        """Whether labels, by their indices, belong to structures."""
        is_own = (indices >> np.maximum(structures - 1, 0)) & 1 == 1 if self.regions else indices == structures
        return np.where(structures == 0, (indices > 0) & (indices <= self._known), is_own & (indices < self._known))

    def _may_have(
        self, structures: np.ndarray | int, indices: np.ndarray, verdicts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Whether voxels with these labels and verdicts surely, and whether they possibly, belong to structures."""
        has = self._has(structures, indices)
        others = np.where(structures == 0, self._known - 1, self._known // 2 if self.regions else 1) - has
        is_known = indices <= self._known
        is_robust = is_known & (verdicts == Verdict.ROBUST)
        is_lost = is_known & (verdicts == Verdict.MISCLASSIFIED)
        surely = (is_robust & has) | (is_lost & (others == self._known - 1))
        return surely, np.where(is_robust, has, ~is_lost | (others > 0))

    def _indices(self, labels: np.ndarray) -> np.ndarray:
        indices = np.minimum(labels, self._known, dtype=np.int32)
        return np.where(indices == VARIES, self._known + 1, indices)

    def _cells(self, labels: np.ndarray, expected: np.ndarray, verdicts: np.ndarray | None) -> Cells:
        span = self._known + 2
        codes, counts = [], []
        depth = max(2**22 // labels[0].size, 1)  # slices at a time, which keeps the int64 copies small
        for slab in (slice(z, z + depth) for z in range(0, len(labels), depth)):
            is_used = (labels[slab] != 0) | (expected[slab] != 0)
            if verdicts is not None:
                is_used |= verdicts[slab] != 0
            code = (
                self._indices(labels[slab][is_used]) * np.int64(span) + self._indices(expected[slab][is_used])
            ) * _VERDICTS
            found = np.unique(code if verdicts is None else code + verdicts[slab][is_used], return_counts=True)
            codes.append(found[0])
            counts.append(found[1])
        pairs, kinds = np.divmod(np.concatenate(codes), _VERDICTS)
        return Cells(pairs // span, pairs % span, kinds, np.concatenate(counts))

    def _figures(
        self,
        cells: Cells,
        labels: np.ndarray,
        expected: np.ndarray,
        verdicts: np.ndarray | None,
        truth: Truth | None,
        distances: bool,
    ) -> np.ndarray:
        surely, possibly = self._may_have(self._all, cells.labels, cells.verdicts)
        wanted = self._has(self._all, cells.expected)
        is_steady = (cells.verdicts == Verdict.ROBUST) & (cells.labels == cells.expected)
        may_differ = np.where(wanted, ~surely, possibly) & ~is_steady
        table = np.tile(_UNCHANGED if self.tolerances else _UNCHANGED[:MEAN_DISTANCE], (1 + self.parts, 1))
        table[:, DICE] = dice((surely & wanted) @ cells.counts, may_differ @ cells.counts)
        table[:, LEAST_VOXELS] = surely @ cells.counts
        table[:, MOST_VOXELS] = possibly @ cells.counts
        if truth:
            table[:, LEAST_MASK_DICE], table[:, MOST_MASK_DICE] = self._mask_dice(labels, verdicts, truth)
        changed = np.flatnonzero(may_differ.any(1))
        table[changed, HAUSDORFF:] = FAR * BADNESS[HAUSDORFF : table.shape[1]]
        if distances and len(changed):
            self._measure_surfaces(table, changed, labels, expected, verdicts)
        return table

    def _mask_dice(self, labels: np.ndarray, verdicts: np.ndarray | None, truth: Truth) -> np.ndarray:
        """`[2, structures]`: the lower and upper bound on each structure's Dice with the ground truth."""

        def states(voxels: np.ndarray) -> np.ndarray:
            found = self._indices(labels.reshape(-1)[voxels]) * _VERDICTS
            return found if verdicts is None else found + verdicts.reshape(-1)[voxels]

        def totals(codes: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            distinct, places = np.unique(codes, return_inverse=True)
            return distinct, np.bincount(places, weights, len(distinct))

        used = np.flatnonzero(labels if verdicts is None else labels | verdicts)
        ours, sizes = totals(states(used), None if truth.weights is None else truth.weights.flat[used])
        span = int(truth.labels.max(initial=0)) + 1
        pairs, counts = totals(
            np.where(truth.voxels == OUTSIDE, 0, states(truth.voxels)) * span + truth.labels, truth.counts
        )
        is_marked = (self._all == 0) | (self._all == pairs % span)
        least, most = (one @ sizes for one in self._may_have(self._all, *np.divmod(ours, _VERDICTS)))
        hits = self._may_have(self._all, *np.divmod(pairs // span, _VERDICTS))
        fewest_hits, most_hits = ((one & is_marked) @ counts for one in hits)
        marked = is_marked @ counts
        found = np.array(
            [
                dice(fewest_hits, marked - fewest_hits + most - most_hits),
                dice(most_hits, marked - most_hits + least - fewest_hits),
            ]
        )
        found[:, [not self._has_truth(structure) for structure in range(1 + self.parts)]] = 1
        return found

    def _measure_surfaces(
        self,
        table: np.ndarray,
        changed: np.ndarray,
        labels: np.ndarray,
        expected: np.ndarray,
        verdicts: np.ndarray | None,
    ) -> None:
        """Fill in the distances and any contour measures of the structures that may have changed."""
        kinds = np.zeros(labels.shape, np.uint8) if verdicts is None else verdicts
        uncertain = kinds != Verdict.ROBUST
        if expected.dtype.kind == "i":
            uncertain |= expected == VARIES
        rim = Rim([labels] if expected is labels else [labels, expected], uncertain, self.spacing)
        if rim.is_too_large:
            return
        on_rim = self._states(*map(rim.around, (labels, kinds, expected)))
        for structure in changed if self.parts > 1 else changed[:1]:
            found, wanted = self._brackets(structure, *on_rim)
            row = table[structure]
            if gaps := rim.gaps(found, wanted):
                row[[HAUSDORFF, HAUSDORFF95]] = gaps.hausdorff()
            if self.tolerances:
                if gaps:
                    row[MEAN_DISTANCE] = gaps.mean_distance()
                    row[SURFACE_DICE] = gaps.surface_dice(self.tolerances[structure])
                row[ADDED_PATH] = rim.added_path(found, wanted, self.tolerances[structure], self.slice_axis)
                box = rim.box(found.possible[0] | wanted.possible[0])
                found, wanted = self._brackets(structure, *self._states(labels[box], kinds[box], expected[box]))
                row[LESIONS_LOST] = lesions.unmatched(wanted, found)
                row[LESIONS_GAINED] = lesions.unmatched(found, wanted)
            row[HAUSDORFF:] = np.minimum(row[HAUSDORFF:], FAR)
        if self.parts == 1:  # a lone class is the foreground
            table[changed, HAUSDORFF:] = table[changed[0], HAUSDORFF:]

    def _states(self, labels: np.ndarray, verdicts: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One number for each voxel's label and verdict, and the index of its expected label."""
        return (self._indices(labels) * _VERDICTS + verdicts).astype(np.int32), self._indices(expected).astype(np.int32)

    def _brackets(self, structure: int, states: np.ndarray, expected: np.ndarray) -> tuple[Bracket, Bracket]:
        """Two brackets for a structure: around the masks that it may have, and around those that it may be expected to
        have."""
        every_state = np.arange((self._known + 2) * _VERDICTS)
        surely, possibly = (one[states] for one in self._may_have(structure, *np.divmod(every_state, _VERDICTS)))
        members = self._has(structure, every_state[: self._known + 2])[expected]
        return Bracket(surely, possibly), Bracket(members, members | (expected == self._known + 1))

    def _counts(self, cells: Cells, structure: int, voxels: int, asked: np.ndarray | None) -> Counts:
        """Count a structure's voxels by verdict. A class or region counts its own in the reference; the foreground
        counts all."""
        is_member = self._has(structure, cells.labels)
        is_counted = is_member if structure else np.ones(len(is_member), bool)
        each = np.bincount(cells.verdicts[is_counted], cells.counts[is_counted], _VERDICTS).astype(int).tolist()
        counts: Counts = {
            "of_interest": int(cells.counts[is_member].sum()),
            "robust": each[Verdict.ROBUST],
            "misclassified": each[Verdict.MISCLASSIFIED],
            "unstable": each[Verdict.UNSTABLE],
            "unknown": each[Verdict.UNKNOWN],
        }
        if not structure:
            judged = voxels if asked is None else int(np.count_nonzero(asked))
            counts["robust"] += judged - sum(each)
            if asked is not None:
                counts["not_asked"] = voxels - judged
        return counts

    def _volume_range(self, clean: int, own: np.ndarray) -> VolumeRange:
        volume: VolumeRange = {"clean_voxels": clean, "voxels": [int(own[LEAST_VOXELS]), int(own[MOST_VOXELS])]}
        if self.spacing:
            volume["clean_ml"] = self._millilitres(clean)
            volume["ml"] = [self._millilitres(end) for end in volume["voxels"]]
        return volume

    def _millilitres(self, voxels: int) -> float:
        assert self.spacing
        return voxels * math.prod(self.spacing) / 1000

    def _distance(self, own: np.ndarray) -> Any:
        return {
            "unit": "mm" if self.spacing else "voxels",
            "hausdorff": _finite(own[HAUSDORFF]),
            "hausdorff95": _finite(own[HAUSDORFF95]),
        }

    def _contours(self, own: np.ndarray, structure: int) -> Contours:
        """A structure's contour measures from its row of figures. Those that need mm are None without a spacing."""
        mean, share, path = (_finite(value) if self.spacing else None for value in own[MEAN_DISTANCE:LESIONS_LOST])
        lost, gained = (int(count) if count < FAR else None for count in own[LESIONS_LOST:])
        return {
            "tolerance": self.tolerances[structure],
            "surface_dice": share,
            "mean_distance": mean,
            "added_path_length": path,
            "lesions_lost": lost,
            "lesions_gained": gained,
        }

    def _has_truth(self, structure: int) -> bool:
        """Whether the mask has a ground truth for this structure.

        It has none for one of a model's overlapping regions, nor for a structure that nobody drew.
        """
        if self.regions or self.drawn is None:
            return not (self.regions and structure)
        return set([structure] if structure else range(1, self.parts + 1)) <= set(self.drawn)

    def _nested(self, each: Sequence[Any]) -> Any:
        """The foreground's figures, with those of the others under `classes` or `regions`."""
        foreground, *parts = each
        return foreground | ({"classes": [], "regions": parts} if self.regions else {"classes": parts})


def signed(table: np.ndarray) -> np.ndarray:
    """A table of figures with signs flipped so that larger always means worse. A second call undoes the first."""
    return table * BADNESS[: table.shape[-1]]


def _finite(figure: float) -> float | None:
    return float(figure) if abs(figure) < FAR else None


def dice(shared: Any, differing: Any) -> Any:
    """The Dice of two sets, from the number of voxels in both and the number in only one; 1 if none differs.

    Dice rises with `shared` and falls with `differing`, so bounds on those give a bound on it.
    """
    return np.where(differing > 0, 2 * shared / np.maximum(2 * shared + differing, 1e-9), 1.0)


def _flips(cells: Cells, chosen: np.ndarray) -> list[int]:
    """How many of these voxels are known to flip, and how many may."""
    may_flip = chosen & (cells.verdicts != Verdict.ROBUST)
    return [int(cells.counts[may_flip & (cells.verdicts != Verdict.UNKNOWN)].sum()), int(cells.counts[may_flip].sum())]
