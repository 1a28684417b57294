"""The contour measures against MONAI and SimpleITK, and their bounds against every segmentation that verdicts allow."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.distance import cdist

from specs.input_set import VARIES
from tests.tasks.test_measures import segmentations
from tests.tasks.test_surfaces import SPACING, blobs
from unet_star.study import surfaces
from unet_star.study.measures import ADDED_PATH, MEAN_DISTANCE, SURFACE_DICE, Structures

KEYS = "mean_distance", "surface_dice", "added_path_length", "lesions_lost", "lesions_gained"
SIGNS = np.array([1, -1, 1, 1, 1])


def brute(found, clean, tolerance, across=0):
    """The five measures of one mask, from their definitions."""

    def places(mask, axes):
        faces = ndimage.generate_binary_structure(3, 1)
        faces = faces[tuple(slice(None) if axis in axes else slice(1, 2) for axis in range(3))]
        return np.argwhere(mask & ~ndimage.binary_erosion(mask, faces)) * SPACING

    def unmatched(mask, other):
        numbers, count = ndimage.label(mask, np.ones((3, 3, 3)))
        return sum(not other[numbers == number].any() for number in range(1, count + 1))

    axes = [axis for axis in range(3) if found.shape[axis] > 1]
    table = cdist(places(found, axes), places(clean, axes))
    gaps = np.concatenate([table.min(axis, initial=np.inf) for axis in (0, 1)])
    wanted, drawn = (places(one, set(axes) - {across}) for one in (clean, found))
    is_near = (cdist(wanted, drawn) <= tolerance) & (wanted[:, None, across] == drawn[:, across])
    path = np.sum(~is_near.any(1)) * np.delete(SPACING, across).mean()
    means = (gaps.mean(), np.mean(gaps <= tolerance)) if len(gaps) else (0, 1)
    return np.array([*means, path, unmatched(clean, found), unmatched(found, clean)])


def badness_of(figures):
    return np.array(
        [
            np.inf if (one := figures["contours"][key]) is None else sign * one
            for key, sign in zip(KEYS, SIGNS, strict=True)
        ]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(7, 9, 8), (1, 14, 12)])
def test_surface_dice_and_mean_distance_are_monais(shape):
    metrics, torch = pytest.importorskip("monai.metrics"), pytest.importorskip("torch")
    labels, expected = (blobs(np.random.default_rng(seed), shape, 3) for seed in (1, 2))
    tolerances, spacing = [0, 1.2, 2.6], SPACING[shape[0] == 1 :]
    found = Structures(2, False, SPACING, tolerances=tolerances).figures(labels, expected)
    masks = [torch.tensor(np.array([one > 0, one == 1, one == 2]).squeeze())[None] for one in (labels, expected)]
    mean = metrics.compute_average_surface_distance(*masks, True, symmetric=True, spacing=spacing)
    np.testing.assert_allclose(found[:, MEAN_DISTANCE], mean[0], 1e-6)
    shares = metrics.compute_surface_dice(*masks, tolerances, True, spacing=spacing)
    np.testing.assert_allclose(found[:, SURFACE_DICE], shares[0], 1e-6)


def test_the_added_path_is_the_part_of_simpleitks_contours_that_is_missing():
    labels, expected = (np.pad(blobs(np.random.default_rng(seed), (5, 9, 8), 2), 1) for seed in (1, 2))
    drawn, wanted = (
        np.array([sitk.GetArrayFromImage(sitk.LabelContour(sitk.GetImageFromArray(plane))) for plane in one])
        for one in (labels, expected)
    )
    found = Structures(1, False, SPACING, tolerances=[0, 0]).figures(labels, expected)[:, ADDED_PATH]
    assert found[0] > 0 and found == pytest.approx(np.sum(wanted > drawn) * np.mean(SPACING[1:]))


@pytest.mark.parametrize("seed", range(30))
def test_the_bounds_hold_for_all_allowed_segmentations_and_one_is_measured_exactly(seed):
    random, kind = np.random.default_rng(seed), seed % 3
    shape, classes, count = [(4, 6, 5), (1, 9, 8)][seed % 2], [2, 3, 4][kind], [5, 3, 2][kind]
    reference, verdicts = blobs(random, shape, classes), np.zeros(shape, np.uint8)
    if seed % 5 < 2:  # a few specks, which can vanish
        reference *= random.random(shape) < 0.15
    chosen = random.choice(verdicts.size, count, False)
    chosen[0] = random.choice(np.flatnonzero(reference))
    verdicts.flat[chosen] = random.integers(1, 4, count)
    groups = [[[1], [1]], [[1, 2], [1], [2]], [[1, 2, 3], [1, 3], [2, 3]]][kind]
    tolerance, across = random.choice([0, 0.8, 1.5]), 0 if seed % 2 else seed % 3
    structures = Structures(len(groups) - 1, kind == 2, SPACING, None, [tolerance] * len(groups), across)
    report, allowed = structures.proved(reference, verdicts), segmentations(reference, verdicts, classes)
    one_table = structures.figures(allowed[-1].astype(np.uint8), reference)[:, MEAN_DISTANCE:]
    for figures, labels, own in zip(
        [report, *report.get("regions", report["classes"])], groups, one_table, strict=True
    ):
        real = np.array([brute(np.isin(one, labels), np.isin(reference, labels), tolerance, across) for one in allowed])
        worst = (real * SIGNS).max(0)
        assert (worst <= badness_of(figures) + 1e-9).all()
        assert own == pytest.approx(real[-1].clip(max=1e9))
        if kind == 0:  # two labels leave no slack in whether a lesion can vanish
            assert badness_of(figures)[3] == worst[3]


@pytest.mark.parametrize("seed", range(6))
def test_the_bounds_hold_against_every_moved_reference(seed):
    random = np.random.default_rng(seed)
    expected, verdicts = np.int16(random.random((3, 5, 5)) < 0.1), np.zeros((3, 5, 5), np.uint8)
    chosen = random.choice(75, 4, False)
    expected.flat[chosen[:3]] = VARIES
    verdicts.flat[chosen[1:]] = random.integers(1, 4, 3)
    bounds = badness_of(Structures(1, False, SPACING, None, [1, 1]).proved(0 * verdicts, verdicts, expected))
    for moved in segmentations(expected, 3 * (expected == VARIES), 2):
        for one in segmentations(moved, verdicts, 2):
            assert (brute(one > 0, moved > 0, 1) * SIGNS <= bounds + 1e-9).all()


def test_uncertainty_beside_a_lesion_makes_no_new_one():
    reference, verdicts = np.zeros((2, 12, 12, 12), np.uint8)
    reference[2:6, 2:6, 2:6] = reference[9, 9, 9] = 1
    verdicts[6, 2:7, 2:7] = verdicts[5, 2:6, 2:6] = 3
    structures = Structures(1, False, None, None, [1, 1])
    calm = structures.proved(reference, verdicts)["contours"]
    verdicts[9, 9, 9] = verdicts[9, 1, 1] = 3
    both = structures.proved(reference, verdicts)["contours"]
    assert (both["lesions_lost"], both["surface_dice"]) == (1, None) and both["lesions_gained"] > 0
    verdicts[5] = verdicts[9] = 0
    assert calm["lesions_lost"] == structures.proved(reference, verdicts)["contours"]["lesions_gained"] == 0


@pytest.mark.parametrize("cap", ["MOST_POINTS", "MOST_QUERIES"])
def test_a_figure_that_is_too_costly_is_neither_a_bound_nor_a_failure(cap, monkeypatch):
    labels, expected = (blobs(np.random.default_rng(seed), (7, 9, 8), 2) for seed in (1, 2))
    monkeypatch.setattr(surfaces, cap, 10)
    structures = Structures(1, False, SPACING, None, [1, 1])
    seen = structures.extremes(structures.figures(labels, expected), False, "worst_dice")["contours"]
    assert [seen[key] for key in KEYS[:3]] == [None] * 3
