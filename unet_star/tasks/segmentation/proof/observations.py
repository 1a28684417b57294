"""What real inputs of one set did in onnxruntime. Outside the engine, only this makes a voxel unstable."""

from collections.abc import Callable
from typing import Any

import numpy as np

from specs.input_set import VARIES, InputSet
from unet_star.results.units import in_units
from unet_star.search import outcomes
from unet_star.study.figures import Observed
from unet_star.study.measures import BADNESS, DICE, LEAST_VOXELS, MOST_VOXELS, Structures, signed
from unet_star.study.study import Study

SLAB = 2**22  # voxels of a perturbed image that are computed at once


class Observations:
    """Records what real inputs do, and keeps as a witness each that flips a new voxel or gives a structure its worst
    Dice yet."""

    def __init__(self, study: Study, structures: Structures, members: InputSet, reference: np.ndarray) -> None:
        self.study = study
        self.structures = structures
        self.members = members
        self.reference = reference
        self.inputs = 0
        self.witnesses = np.zeros((0, members.parameters))
        self.witness_of = np.full(reference.shape, -1, np.int16)
        # [structures, figures]: the worst values so far, signed so that larger is worse.
        self._badness: np.ndarray | None = None
        self._largest_change = 0.0

    def run(self, point: np.ndarray, labels_at: Callable[[np.ndarray], np.ndarray]) -> None:
        """Run the input at `point`, and record its flips and figures. `labels_at` gives its labels after all
        post-processing."""
        subject = self.study.subject
        labels = labels_at(point)
        expected = self.members.expected_labels(self.reference, point, point)
        expected = subject.inside(np.where(expected == VARIES, labels, expected).astype(labels.dtype))
        labels = subject.inside(labels)
        truth = self.study.truth if self.members.is_local else None
        badness = signed(self.structures.figures(labels, expected, None, truth))
        is_new = (labels != expected) & (self.witness_of < 0)
        worst_dice = -1 if self._badness is None else self._badness[:, DICE]
        if (is_new.any() or (badness[:, DICE] > worst_dice).any()) and len(self.witnesses) < 2**15:
            self.witness_of[is_new] = len(self.witnesses)
            self.witnesses = np.vstack([self.witnesses, point])
        self._badness = badness if self._badness is None else np.maximum(self._badness, badness)
        self.inputs += 1
        if subject.placement and self.members.is_local:
            self._largest_change = max(self._largest_change, _largest_change(self.members, subject.image, point))

    def state(self) -> dict[str, Any]:
        """The observations so far, for the journal. Restore them with `vars(other).update`."""
        return {key: value for key, value in vars(self).items() if key not in ("study", "members", "reference")}

    def stated(self, engines: outcomes.ObservedRuns | None = None) -> Observed | None:
        """The report's `observed` entry, merged with the engine's own observations, which cover only the foreground."""
        if engines:
            counts: Any = {"inputs": int(engines.inputs), "flips": int(engines.flips)}
        else:
            counts = {"inputs": self.inputs, "flips": int(np.count_nonzero(self.witness_of >= 0))}
        if self._badness is None:
            if not engines:
                return None
            return counts | {
                "worst_dice": float(engines.worst_dice),
                "voxels": list(map(int, engines.voxels)),
            }
        badness = self._badness.copy()
        if engines:
            rows = slice(1 if self.structures.parts > 1 else 2)  # a lone class is the foreground
            for column, value in zip(
                (DICE, LEAST_VOXELS, MOST_VOXELS), (engines.worst_dice, *engines.voxels), strict=True
            ):
                badness[rows, column] = np.maximum(badness[rows, column], value * BADNESS[column])
        if self._largest_change:
            counts["largest_change"] = in_units(self._largest_change, self.study.subject)
        has_mask = self.study.truth is not None and self.members.is_local
        return counts | self.structures.extremes(signed(badness), has_mask, "worst_dice")


def _largest_change(members: InputSet, image: np.ndarray, point: np.ndarray) -> float:
    if not (support := members.support()):
        return 0.0
    depth = max(SLAB // image[:, 0].size, 1)
    z, *plane = support
    slabs = [(slice(at, min(at + depth, z.stop)), plane[0], plane[1]) for at in range(z.start, z.stop, depth)]
    return max(float(np.abs(members.crop(slab).realise(point) - image[:, *slab]).max()) for slab in slabs)
