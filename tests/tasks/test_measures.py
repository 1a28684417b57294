import itertools

import numpy as np
import pytest

from specs.input_set import VARIES
from tests.tasks.figures import measure
from unet_star.printing import between
from unet_star.study.measures import Structures
from unet_star.study.truth import Truth


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum()) if (a | b).any() else 1.0


def segmentations(reference, verdicts, classes):
    """Every labelling that the verdicts allow."""
    choices = [
        [label] if verdict == 0 else [other for other in range(classes) if verdict != 1 or other != label]
        for label, verdict in zip(reference.flat, verdicts.flat, strict=True)
    ]
    return np.array(list(itertools.product(*choices))).reshape(-1, *reference.shape)


@pytest.mark.parametrize("seed", range(40))
def test_bounds_are_the_extremes_over_all_allowed_segmentations(seed):
    random, classes = np.random.default_rng(seed), 2 + seed % 2
    reference, mask = random.integers(0, classes, (2, 2, 2, 2), np.uint8)
    verdicts = random.choice(4, (2, 2, 2), p=[0.4, 0.2, 0.2, 0.2]).astype(np.uint8)
    report, allowed = (
        measure(reference, verdicts, classes, mask=mask, spacing=(10, 10, 20)),
        segmentations(reference, verdicts, classes),
    )
    groups = [range(1, classes), *([label] for label in range(1, classes))]
    for figures, labels in zip([report, *report["classes"]], groups, strict=True):
        found, clean, truth = (np.isin(array, labels) for array in (allowed, reference, mask))
        sizes, overlaps = found.sum((1, 2, 3)), [dice(one, truth) for one in found]
        assert figures["volume"]["ml"] == [2 * sizes.min(), 2 * sizes.max()]
        assert figures["dice_with_mask"] == {"clean": dice(clean, truth), "range": [min(overlaps), max(overlaps)]}
        worst = min(dice(one, clean) for one in found)
        assert figures["dice_at_least"] == worst or (classes > 2 and figures["dice_at_least"] < worst)


@pytest.mark.parametrize("seed", range(20))
def test_bounds_of_regions_hold_for_all_allowed_masks(seed):
    random, regions = np.random.default_rng(seed), 2 + seed % 2
    reference, mask = random.integers(0, 2**regions, (2, 1, 2, 2), np.uint8)
    verdicts = random.choice(4, (1, 2, 2), p=[0.4, 0.3, 0.2, 0.1]).astype(np.uint8)
    report = measure(reference, verdicts, regions, mask=mask, regions=True)
    allowed = segmentations(reference, verdicts, 2**regions)
    for figures, bits in zip([report, *report["regions"]], [255, *2 ** np.arange(regions)], strict=True):
        found, clean = allowed & bits > 0, reference & bits > 0
        assert figures["counts"]["of_interest"] == clean.sum()
        assert figures["volume"]["voxels"] == [found.sum((1, 2, 3)).min(), found.sum((1, 2, 3)).max()]
        assert figures["dice_at_least"] <= min(dice(one, clean) for one in found)
        assert ("dice_with_mask" in figures) == (figures is report)
    overlaps = [dice(one > 0, mask > 0) for one in allowed]
    assert report["dice_with_mask"]["range"] == [min(overlaps), max(overlaps)]


@pytest.mark.parametrize("seed", range(20))
def test_dice_holds_against_every_moved_reference(seed):
    random = np.random.default_rng(seed)
    reference, expected = np.ones((1, 2, 3), np.uint8), random.choice([VARIES, 0, 1], (1, 2, 3))
    verdicts = random.choice([0, 0, 2], (1, 2, 3)).astype(np.uint8)
    worst = min(
        dice(moved > 0, found > 0)
        for moved in segmentations(expected, 3 * (expected == VARIES), 2)
        for found in segmentations(moved, verdicts, 2)
    )
    assert measure(reference, verdicts, 2, expected)["dice_at_least"] <= worst


@pytest.mark.parametrize("seed", range(12))
def test_a_mask_counts_whole_on_its_own_grid_and_without_its_ignored_label(seed):
    random = np.random.default_rng(seed)
    reference, mask = random.integers(0, 3, (1, 2, 3), np.uint8), random.integers(0, 4, (2, 5, 7), np.uint8)
    verdicts = random.choice(4, (1, 2, 3), p=[0.4, 0.2, 0.2, 0.2]).astype(np.uint8)
    nearest = [np.array([0, -1]), np.array([-1, 0, 0, 1, 1]), np.array([0, 0, 1, 2, 2, 2, -1])]
    report = Structures(2, False).proved(reference, verdicts, None, Truth.of(mask, (1, 2, 3), nearest, ignore=3))
    on_scan = [np.pad(one, [(0, 1)] * 3)[np.ix_(*nearest)][mask != 3] for one in segmentations(reference, verdicts, 3)]
    for figures, labels in zip([report, *report["classes"]], [[1, 2], [1], [2]], strict=True):
        overlaps = [dice(np.isin(one, labels), np.isin(mask[mask != 3], labels)) for one in on_scan]
        least, most = figures["dice_with_mask"]["range"]  # a model voxel may be both in and out of the mask
        assert least <= min(overlaps) + 1e-12 and max(overlaps) <= most + 1e-12
        clean = np.pad(reference, [(0, 1)] * 3)[np.ix_(*nearest)][mask != 3]
        assert figures["dice_with_mask"]["clean"] == dice(np.isin(clean, labels), np.isin(mask[mask != 3], labels))


def test_printed_bounds_are_rounded_outwards():
    assert between([0.12349, 0.20001]) == "0.1234 to 0.2001"
    assert between([0.29, 0.57]) == "0.2900 to 0.5700"
    assert between([14 / 452] * 2) == "0.0310" and between([0.02, 0.02 + 1e-15]) == "0.0200"
    assert between([8, 9.000000000009], 1) == "8.0 to 9.0" and between([8, 9.0000001], 1) == "8.0 to 9.1"
