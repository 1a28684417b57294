"""What the verdicts prove about fragility, Dice, volume and surface distance.

Every bound lets each voxel that is not robust take whichever label is worst, so it holds for every single input.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from specs.input_set import VARIES
from unet_star.search.outcomes import Verdict
from unet_star.study import surfaces
from unet_star.study.surfaces import Bracket, Rim


def measure(
    reference: np.ndarray,
    verdicts: np.ndarray,
    channels: int,
    expected: np.ndarray | None = None,
    mask: np.ndarray | None = None,
    spacing: Sequence[float] | None = None,
    regions: bool = False,
    distances: bool = True,
    asked: np.ndarray | None = None,
) -> dict[str, Any]:
    """The report's figures. `expected` holds the labels that all inputs should have, if motion moves the reference.

    With `regions` each of the 2^channels masks counts as a class, and a region is the classes that have its bit. A
    ground truth's labels do not say which regions they stand for, so only its foreground is compared.

    With `asked`, the figures are those of all segmentations cut to these voxels, with background around them.
    """
    if asked is not None:
        expected, mask = (None if volume is None else volume * asked for volume in (expected, mask))
        cut = measure(reference * asked, verdicts * asked, channels, expected, mask, spacing, regions, distances)
        others = int(asked.size - np.count_nonzero(asked))
        return cut | {"counts": cut["counts"] | {"robust": cut["counts"]["robust"] - others, "not_asked": others}}
    classes = 2**channels if regions else channels
    if regions and mask is not None:
        mask = (mask > 0).view(np.uint8)
    table = _histogram(reference, verdicts, classes, mask)
    foreground = np.arange(classes) > 0
    moved = expected is not None and expected is not reference and not np.array_equal(expected, reference)
    steady = table.sum(0)[:, Verdict.ROBUST]
    if moved and expected is not None:
        steady = np.bincount(expected[(verdicts == Verdict.ROBUST) & (expected != VARIES)], minlength=classes)
    changes = int(table.sum() - table[..., Verdict.ROBUST].sum())
    distance = (
        _surface_bounds(expected if moved and expected is not None else reference, verdicts, spacing)
        if distances
        else None
    )

    def figures(members: np.ndarray, counted: np.ndarray) -> dict[str, Any]:
        size = int(table[:, members].sum())
        counts = {verdict.name.lower(): int(table[:, counted, verdict].sum()) for verdict in Verdict}
        fragile = counts["misclassified"] + counts["unstable"]
        found = {
            "counts": {"of_interest": size, **counts},
            "fragility": [fragile / size, (fragile + counts["unknown"]) / size] if size else None,
            "dice_at_least": dice(int(steady[members].sum()), changes),
            "volume": None if moved else _volume(table, members, spacing),
        }
        if distance:
            found["distance"] = surfaces.stated(distance(members), spacing)
        if mask is not None and not moved and (members is foreground or not regions):
            marked = np.arange(len(table))
            truth = marked > 0 if members is foreground else np.isin(marked, np.flatnonzero(members))
            found["dice_with_mask"] = _dice_with_mask(table, members, truth)
        return found

    whole, labels = figures(foreground, np.ones(classes, bool)), np.arange(classes)
    if not moved:
        whole |= {"lost": _flips(table[:, 1:]), "gained": _flips(table[:, :1])}
    if regions:
        inside = [labels >> region & 1 == 1 for region in range(channels)]
        return whole | {"classes": [], "regions": [{"region": c} | figures(own, own) for c, own in enumerate(inside)]}
    each = [{"label": label} | figures(labels == label, labels == label) for label in range(1, classes)]
    return whole | {"classes": each}


def dice(shared: int, differing: int) -> float:
    """Dice rises with the voxels that two sets share and falls with those in only one, so bounds carry over."""
    return 2 * shared / (2 * shared + differing) if differing else 1.0


def _histogram(reference: np.ndarray, verdicts: np.ndarray, classes: int, mask: np.ndarray | None) -> np.ndarray:
    """Voxel counts `[mask label, reference label, verdict]`, slice by slice to keep the int64 copies small."""
    shape = (1 if mask is None else int(mask.max()) + 1, classes, len(Verdict))
    table = np.zeros(math.prod(shape), np.int64)
    for z in range(len(reference)):
        truth = np.zeros_like(reference[z]) if mask is None else mask[z]
        cell = (truth.astype(np.int64) * classes + reference[z]) * len(Verdict) + verdicts[z]
        table += np.bincount(cell.ravel(), minlength=len(table))
    return table.reshape(shape)


def _membership(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[reference label, verdict]`: whether such a voxel surely, and whether it possibly, has one of these labels."""
    surely, possibly = np.zeros((len(members), len(Verdict)), bool), np.ones((len(members), len(Verdict)), bool)
    surely[:, Verdict.ROBUST] = possibly[:, Verdict.ROBUST] = members
    other_members = members.sum() - members
    surely[:, Verdict.MISCLASSIFIED] = other_members == len(members) - 1
    possibly[:, Verdict.MISCLASSIFIED] = other_members > 0
    return surely, possibly


def _flips(table: np.ndarray) -> list[int]:
    """How many of these voxels are known to flip, and how many may."""
    counts = table.sum((0, 1))
    known = int(counts[Verdict.MISCLASSIFIED] + counts[Verdict.UNSTABLE])
    return [known, known + int(counts[Verdict.UNKNOWN])]


def _surface_bounds(
    expected: np.ndarray, verdicts: np.ndarray, spacing: Sequence[float] | None
) -> Callable[[np.ndarray], tuple[float, float]]:
    """For a set of labels, the distances between their surface in any segmentation and in the expected one."""
    rim = Rim([expected], (verdicts != Verdict.ROBUST) | (expected == VARIES), spacing)
    labels, kinds = rim.around(expected), rim.around(verdicts)
    varies = labels == VARIES

    def bounds(members: np.ndarray) -> tuple[float, float]:
        surely, possibly = (table[labels, kinds] for table in _membership(members))
        wanted = members[labels]
        return rim.distances(Bracket(surely & ~varies, possibly | varies), Bracket(wanted & ~varies, wanted | varies))

    return bounds


def _volume(table: np.ndarray, members: np.ndarray, spacing: Sequence[float] | None) -> dict[str, Any]:
    clean, ends = int(table[:, members].sum()), [int(table[:, cells].sum()) for cells in _membership(members)]
    volume: dict[str, Any] = {"clean_voxels": clean, "voxels": ends}
    if spacing:
        millilitres = math.prod(spacing) / 1000
        volume |= {"clean_ml": clean * millilitres, "ml": [end * millilitres for end in ends]}
    return volume


def _dice_with_mask(table: np.ndarray, members: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    inside, outside = table[truth].sum(0), table[~truth].sum(0)
    surely, possibly = _membership(members)

    def dice_of(hits: np.ndarray, strays: np.ndarray) -> float:
        return dice(int(inside[hits].sum()), int(inside[~hits].sum() + outside[strays].sum()))

    return {"clean": dice_of(members, members), "range": [dice_of(surely, possibly), dice_of(possibly, surely)]}
