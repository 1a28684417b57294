"""Post-processing against MONAI, nnU-Net and brute force."""

import json
import pickle
from itertools import product

import numpy as np
import pytest
import torch
from scipy import ndimage

from tests.pipelines.frameworks import ARGMAX, INVERT, NEAREST, save_bundle, save_nnunet, step
from unet_star.errors import InputError
from unet_star.files.pipelines.reading import read_pipeline
from unet_star.study.label_steps import LabelSteps

transforms = pytest.importorskip("monai.transforms")
LARGEST, FILL = "KeepLargestConnectedComponent", "FillHoles"
MASKS = step("AsDiscreted", "pred", threshold=0.5)
SETTINGS = [
    [(LARGEST, {})],
    [(LARGEST, {"connectivity": 1, "num_components": 2})],
    [(LARGEST, {"applied_labels": [2, 1], "independent": False, "connectivity": 1})],
    [(LARGEST, {"applied_labels": 2, "connectivity": 2})],
    [(FILL, {})],
    [(FILL, {"connectivity": 1})],
    [(FILL, {"applied_labels": [2], "connectivity": 1}), (LARGEST, {"connectivity": 1})],
]


def segmentation(random, classes=3, shape=(5, 6, 7)):
    """Specks, which often tie, or a solid block with holes."""
    labels = random.integers(1, classes, shape) * (random.random(shape) < random.choice([0.08, 0.3, 0.9]))
    if random.random() < 0.5:
        block = labels[:, :5, 1:6]
        block[random.random(block.shape) < 0.9] = random.integers(1, classes)
    return labels.astype(np.uint8)


def of_bundle(folder, settings, regions):
    after = INVERT, MASKS if regions else ARGMAX, *(step(f"{name}d", "pred", **more) for name, more in settings)
    described = read_pipeline(save_bundle(folder, after=after, out_channels=3)).label_steps
    return LabelSteps.of(json.loads(json.dumps(described)), regions)


def in_monai(labels, settings, regions):
    channels = np.stack([labels >> bit & 1 for bit in range(3)]) if regions else labels[None]
    image = torch.tensor(channels.transpose(0, 3, 2, 1).copy(), dtype=torch.float32)
    for name, more in settings:
        image = getattr(transforms, name)(**more)(image)
    return np.tensordot([1, 2, 4][: len(image)], np.asarray(image), 1).T


def assert_carried(steps, theirs, random, classes):
    """Every segmentation that differs at a few voxels, through the framework itself."""
    labels = segmentation(random, classes)
    uncertain = np.zeros(labels.shape, bool)
    uncertain.flat[random.choice(labels.size, 2 if classes > 3 else 3, replace=False)] = True
    carried, still_open = steps.carry(labels, uncertain)
    assert np.array_equal(carried, theirs(labels))
    for values in product(range(classes), repeat=uncertain.sum()):
        labels[uncertain] = values
        assert (still_open | (steps.apply(labels) == carried)).all()
    return still_open.mean()


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_steps_are_monais_and_carry_every_segmentation(settings, regions, tmp_path):
    steps, random = of_bundle(tmp_path, settings, regions), np.random.default_rng(0)
    classes = 8 if regions else 3
    shares = [assert_carried(steps, lambda x: in_monai(x, settings, regions), random, classes) for _ in range(20)]
    assert np.median(shares) < 0.1


@pytest.mark.parametrize("connectivity", [1, 3])
@pytest.mark.parametrize("kind", ["largest_component", "filled_holes"])
def test_wide_uncertainty_is_carried(kind, connectivity):
    random = np.random.default_rng(1)
    for _ in range(60):
        own = {"groups": [[1], [2]], "ties": "monai", "count": int(random.integers(1, 3)), "exhaustive": True}
        own = {"labels": [1, 2]} if kind == "filled_holes" else own
        steps = LabelSteps.of([{"step": kind, "connectivity": connectivity} | own], False)
        labels = segmentation(random)
        uncertain = random.random(labels.shape) < random.choice([0.03, 0.15, 0.8])
        carried, still_open = steps.carry(labels, uncertain)
        for other in 0, 1, 2, *(segmentation(random) for _ in range(4)):
            assert (still_open | (steps.apply(np.where(uncertain, other, labels)) == carried)).all()


def test_uncertainty_that_cannot_reach_the_largest_component_is_settled():
    labels = np.zeros((12, 12, 12), np.uint8)
    labels[1:6, 1:6, 1:6] = labels[9:11, 9:11, 9:11] = 1
    rim = ndimage.binary_dilation(labels) & (labels == 0)
    steps = LabelSteps.of([{"step": "largest_component", "groups": [[1]], "exhaustive": True}], False)
    carried, still_open = steps.carry(labels, rim)
    assert carried.sum() == 125 and np.array_equal(still_open[:7], rim[:7]) and not still_open[7:].any()
    assert not steps.carry(labels, np.zeros_like(rim))[1].any() and not LabelSteps.of([], False)


@pytest.mark.parametrize("place", ["", "crossval_results_folds_0_1_2_3_4"])
@pytest.mark.parametrize("given", [[[np.int64(1), np.int64(2)], np.int64(2)], [1, 2], [(1, 2), (2,)]], ids=str)
def test_steps_are_nnunets(given, place, tmp_path):
    theirs = pytest.importorskip("nnunetv2.postprocessing.remove_connected_components")
    folder = save_nnunet(tmp_path / "model")
    stored = [theirs.remove_all_but_largest_component_from_segmentation] * 2, [{"labels_or_regions": g} for g in given]
    (folder / place).mkdir(exist_ok=True)
    (folder / place / "postprocessing.pkl").write_bytes(pickle.dumps(stored))
    pipeline, random = read_pipeline(folder), np.random.default_rng(2)
    steps = LabelSteps.of(json.loads(json.dumps(pipeline.label_steps)), False)
    for _ in range(15):
        assert_carried(steps, lambda labels: theirs.apply_postprocessing(labels, *stored), random, 3)
    assert folder / place / "postprocessing.pkl" in pipeline.files
    assert steps and not read_pipeline(folder, postprocessing=False).label_steps


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        ((INVERT, ARGMAX, step("RemoveSmallObjectsd", "pred")), "RemoveSmallObjectsd"),
        ((ARGMAX, step(f"{LARGEST}d", "pred"), NEAREST), "network's grid"),
        ((INVERT, ARGMAX, step(f"{LARGEST}d", "pred", is_onehot=True)), "is_onehot"),
        ((INVERT, ARGMAX, step(f"{LARGEST}d", "pred", applied_labels=[0, 1])), "applied_labels"),
    ],
)
def test_other_steps_are_refused_unless_dropped(after, cause, tmp_path):
    folder = save_bundle(tmp_path, after=after)
    with pytest.raises(InputError, match=f"{cause}.*--no-postprocessing"):
        read_pipeline(folder)
    assert not read_pipeline(folder, postprocessing=False).label_steps
