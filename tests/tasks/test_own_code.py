"""The user's own functions, modules and transforms are run as they are, and their output is never guessed at."""

import json
import random

import numpy as np
import pytest
import torch
from scipy import ndimage

import unet_star
from specs.own_code import own_code
from tests.tasks.test_defaults import DRIFT, ONE, organ, scan
from unet_star import Preprocessing, Sampling

FEW = {"risk": 0.3, "confidence": 0.6, "options": ONE}
RECIPE = Preprocessing(back="scores")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Branching(torch.nn.Module):
    """An export of it would hold only the branch that a blank image takes."""

    def forward(self, x):
        score = x - (200 if x.min() < -1 else 100)
        return torch.cat([-score, score], 1)


@pytest.mark.parametrize("steps", [None, RECIPE])
def test_a_module_is_run_and_not_its_export(steps):
    found = unet_star.assess(Branching(), scan(organ()), DRIFT, preprocessing=steps, **FEW)
    assert found.report["observed"]["worst_dice"] == 0
    with pytest.raises(ValueError, match="assess"):
        unet_star.analyze(Branching(), scan(organ()), DRIFT, preprocessing=steps, options=ONE)


def test_a_module_behind_a_recipe_is_proved_and_assessed_in_a_cohort(tmp_path):
    module = torch.nn.Conv3d(1, 1, 1)
    module.weight.data[:], module.bias.data[:] = 1, -100
    found = unet_star.analyze(module, scan(organ(150, 102), "scans/a.nii.gz"), DRIFT, preprocessing=RECIPE, options=ONE)
    assert (found.report["counts"]["unstable"], found.report["counts"]["unknown"]) == (2, 0)
    unet_star.cohort(module, "scans", DRIFT, "out", assess=Sampling(0.3, 0.6), preprocessing=RECIPE, options=ONE)
    assert json.loads((tmp_path / "out/a/report.json").read_bytes())["stored"]["model"] is None


def resampled_probabilities(image):
    return ndimage.shift(1 / (1 + np.exp(10 - image[0] / 10)), 0.3, order=3, mode="nearest")


@pytest.mark.parametrize(
    ("predictor", "image", "cause"),
    [
        (lambda x: np.stack([100 - x[0], x[0] - 100], -1)[None], organ(), "shape"),
        (lambda x: np.stack([100 - x[0, 0], x[0, 0] - 100], -1), organ()[3], "shape"),
        (resampled_probabilities, organ(), "threshold"),
        (lambda x: 2 * (x[0] > 100) - (x[0] == 0), organ(), "labels from 0"),
        (lambda x: (x[0] > 100)[..., : 8 if x.min() == 0 else 6], organ(), "for another"),
    ],
)
def test_an_output_that_could_be_misread_is_refused(predictor, image, cause):
    with pytest.raises(ValueError, match=cause):
        unet_star.assess(predictor, image, DRIFT, **FEW)


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (np.random.default_rng(1), lambda own: own.random()),
        (np.random.RandomState(1), lambda own: own.rand()),
        (random.Random(1), lambda own: own.random()),
        (torch.Generator(), lambda own: torch.rand(1, generator=own)),
    ],
)
def test_a_monai_transform_with_its_own_generator_follows_the_seed(generator, draw):
    class Shift(pytest.importorskip("monai.transforms").Transform):
        def __init__(self):
            self.own = generator

        def __call__(self, image):
            return image + draw(self.own)

    stage, images = own_code(Shift(), None, None), np.zeros((3, 1, 2, 2, 2))
    for image, seed in zip(images, (0, 1, 0), strict=True):
        stage.apply(image, np.random.default_rng(seed))
    assert images[0].mean() == images[2].mean() != images[1].mean()
