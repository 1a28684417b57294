"""Distances against MONAI, and their bounds against every segmentation that the verdicts allow."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist

import unet_star
from specs.input_set import VARIES
from tests.tasks.figures import measure
from tests.tasks.opening import experiment_on, study_of
from tests.tasks.test_measures import segmentations
from unet_star.study import surfaces
from unet_star.study.measures import HAUSDORFF, Structures
from unet_star.tasks.segmentation.assessment.design import Design

SPACING = (2.5, 0.7, 1.1)
KEYS = "hausdorff", "hausdorff95"


def brute(a, b, spacing=SPACING):
    if not (a.any() and b.any()):
        return (np.inf, np.inf) if (a | b).any() else (0, 0)
    surfaces = [(one.squeeze() & ~ndimage.binary_erosion(one.squeeze())).reshape(one.shape) for one in (a, b)]
    table = cdist(*(np.argwhere(one) * spacing for one in surfaces))
    return [max(np.percentile(table.min(axis), share) for axis in (0, 1)) for share in (100, 95)]


def blobs(random, shape, classes):
    smooth = ndimage.gaussian_filter(random.normal(size=shape), 1.5)
    return np.digitize(smooth, np.quantile(smooth, np.linspace(0.4, 1, classes)[:-1])).astype(np.uint8)


def bounds_of(figures):
    return np.array([np.inf if figures["distance"][key] is None else figures["distance"][key] for key in KEYS])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(7, 9, 8), (1, 14, 12)])
def test_the_distances_of_one_segmentation_are_monais(shape):
    metrics, torch = pytest.importorskip("monai.metrics"), pytest.importorskip("torch")
    labels, expected = (blobs(np.random.default_rng(seed), shape, 3) for seed in (1, 2))
    found = Structures(2, False, SPACING).figures(labels, expected)[:, HAUSDORFF:]
    masks = [torch.tensor(np.array([one > 0, one == 1, one == 2]).squeeze())[None] for one in (labels, expected)]
    for column, percentile in enumerate([None, 95]):
        spacing = SPACING[shape[0] == 1 :]
        theirs = metrics.compute_hausdorff_distance(*masks, True, percentile=percentile, spacing=spacing)
        np.testing.assert_allclose(found[:, column], theirs[0], 1e-6)


@pytest.mark.parametrize("seed", range(36))
def test_the_bounds_hold_for_all_allowed_segmentations(seed):
    random, kind = np.random.default_rng(seed), seed % 3
    shape, classes = [(4, 6, 5), (1, 9, 8)][seed % 2], [2, 3, 4][kind]
    reference, verdicts = blobs(random, shape, classes), np.zeros(shape, np.uint8)
    nearest = np.argsort(cdist(np.argwhere(verdicts == 0), random.random((1, 3)) * shape).ravel())[:10]
    count = [6, 4, 3][kind]
    verdicts.flat[random.choice(nearest if seed % 4 else verdicts.size, count, False)] = random.integers(1, 4, count)
    report = measure(reference, verdicts, [2, 3, 2][kind], spacing=SPACING, regions=kind == 2)
    groups = [[[1], [1]], [[1, 2], [1], [2]], [[1, 2, 3], [1, 3], [2, 3]]][kind]
    allowed = segmentations(reference, verdicts, classes)
    for figures, labels in zip([report, *report.get("regions", report["classes"])], groups, strict=True):
        worst = np.max([brute(np.isin(one, labels), np.isin(reference, labels)) for one in allowed], 0)
        assert (worst <= bounds_of(figures) + 1e-9).all()
        assert bounds_of(figures)[0] == pytest.approx(worst[0]) or kind  # two labels leave no slack


@pytest.mark.parametrize("seed", range(12))
def test_the_bounds_hold_against_every_moved_reference(seed):
    random = np.random.default_rng(seed)
    expected, verdicts = blobs(random, (3, 5, 5), 2).astype(np.int16), np.zeros((3, 5, 5), np.uint8)
    expected.flat[random.choice(75, 3)], verdicts.flat[random.choice(75, 3)] = VARIES, random.integers(1, 4, 3)
    bounds = bounds_of(measure(0 * verdicts, verdicts, 2, expected, spacing=SPACING))
    for moved in segmentations(expected, 3 * (expected == VARIES), 2):
        assert all((brute(one > 0, moved > 0) <= bounds + 1e-9).all() for one in segmentations(moved, verdicts, 2))


def test_one_stray_voxel_moves_the_maximum_and_not_the_percentile(monkeypatch):
    reference, verdicts = np.zeros((2, 20, 20, 20), np.uint8)
    reference[2:9, 2:9, 2:9], verdicts[18, 5, 5] = 1, 3
    assert measure(reference, verdicts, 2)["distance"] == {"unit": "voxels", "hausdorff": 10, "hausdorff95": 0}
    assert measure(reference, 0 * verdicts + 3, 2)["distance"]["hausdorff"] is None
    monkeypatch.setattr(surfaces, "MOST_POINTS", 100)
    assert measure(reference, verdicts, 2)["distance"]["hausdorff"] is None


def test_observed_figures_are_attained_and_lie_within_the_bounds(build, grey):
    import onnxruntime

    model, steps = build(classes=3), unet_star.Preprocessing(spacing=SPACING)
    result = unet_star.analyze(model, grey, "offset low=-4 high=9", preprocessing=steps)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    offsets = [-4, 9, *(13 * result.witnesses[:, 0] - 4)]
    runs = [session.run(None, {"image": np.float32(grey + np.float64(t))[None, None]})[0][0].argmax(0) for t in offsets]
    for label, seen, proved in zip([1, 2], result.report["observed"]["classes"], result.report["classes"], strict=True):
        worst = np.max([brute(one == label, result.reference == label) for one in runs], 0)
        assert worst[0] > 0 and bounds_of(seen) == pytest.approx(worst) and (worst <= bounds_of(proved) + 1e-9).all()
        sizes = [np.sum(one == label) * np.prod(SPACING) / 1000 for one in runs]
        assert seen["ml"] == pytest.approx([min(sizes), max(sizes)]) and proved["dice_at_least"] <= seen["worst_dice"]


@pytest.mark.parametrize("classes", [2, 3])
def test_fresh_draws_keep_the_likely_distances(build, grey, classes):
    steps, noise = unet_star.Preprocessing(spacing=SPACING), ["gaussian-noise sigma=3"]
    result = unet_star.assess(build(classes), grey, noise, risk=0.1, confidence=0.9, preprocessing=steps)
    fresh = experiment_on(study_of(build(classes), grey, None, steps), noise, Design(unet_star.Sampling(seed=7)))
    draws = [fresh.segment(fresh.member(index).image) for index in range(60)]
    for part in result.report["likely"]["classes"]:
        found = np.array([brute(one == part["label"], result.reference == part["label"]) for one in draws])
        assert (found > bounds_of(part) + 1e-9).any(1).mean() <= 0.1 and 0 < bounds_of(part)[0] < 4 * found.max()
