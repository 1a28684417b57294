"""A pipeline as a result keeps it. `stored/format_1` was written by `write_fixtures`, and must never be rewritten."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.pipelines.frameworks import (
    ARGMAX,
    INVERT,
    ONE,
    RAS,
    SPACING,
    WINDOW,
    save_bundle,
    save_nnunet,
    step,
    write_scan,
)
from tests.pipelines.test_streaming import onnx_model
from tests.pipelines.test_totalsegmentator import save_task
from unet_star import Deployment, Preprocessing
from unet_star.errors import InputError
from unet_star.study.segmenter import open_model, open_stored_model

KINDS = ["nnunet", "cascade", "bundle", "recipe", "totalsegmentator"]
FIXTURES = Path(__file__).parent / "stored/format_1"


def model_of(kind, folder):
    folder = folder / "Doe_Jane"
    if kind == "nnunet":
        return open_model(save_nnunet(folder, folds=(0, 1), mirror=(1,)), None, Deployment(step_size=0.7))
    if kind == "cascade":
        save_nnunet(folder / "trainer__low", spacing=(3, 3, 3))
        return open_model(save_nnunet(folder / "trainer__own", previous="low"))
    if kind == "bundle":
        crop = step("CropForegroundd", source_key="image", select_fn="$lambda x: x > 60")
        after = INVERT, ARGMAX, step("FillHolesd", "pred"), step("SaveImaged", "pred", output_dir=str(folder))
        return open_model(save_bundle(folder, (crop, RAS, SPACING, WINDOW), after))
    if kind == "recipe":
        steps = Preprocessing(clip=(-70, 150), scale=(-1, 1), spacing=(2, 2, 2), grid="nnunet")
        return open_model(onnx_model(), steps, Deployment(window=(8, 8, 8)))
    return open_model(save_task(folder, "total_mr"))


def run(model, folder):
    segmenter = model.on(model.read(write_scan(folder / "scan.nii.gz"), None, 4), ONE)
    return segmenter, segmenter.run(segmenter.subject.image).labels()


def reopened(path):
    return open_stored_model(path, Preprocessing(axes="stored", hounsfield=True), Deployment())


def write_fixtures(scratch):
    for kind in KINDS:
        (FIXTURES / kind).mkdir(parents=True)
        (model := model_of(kind, scratch / kind)).save(FIXTURES / kind)
        np.savez_compressed(FIXTURES / kind / "labels.npz", labels=run(model, scratch)[1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_pipeline_is_the_same_function_and_names_no_folder(kind, tmp_path):
    model = model_of(kind, tmp_path / "home")
    stored = tmp_path / model.save(tmp_path)
    (first, labels), (second, again) = run(model, tmp_path), run(reopened(stored), tmp_path)
    assert np.array_equal(labels, again) and len(np.unique(labels)) > 1
    assert (first.pipeline, first.label_steps, first.deployment) == (
        second.pipeline,
        second.label_steps,
        second.deployment,
    )
    assert not any(b"home" in path.read_bytes() or b"_best_ema" in path.read_bytes() for path in stored.iterdir())


@pytest.mark.parametrize("kind", KINDS)
def test_format_1_opens(kind, tmp_path):
    labels = np.load(FIXTURES / kind / "labels.npz")["labels"]
    assert (run(reopened(FIXTURES / kind / "pipeline"), tmp_path)[1] != labels).mean() < 0.002


def test_other_weights_or_a_later_format_are_refused(tmp_path):
    stored = tmp_path / model_of("nnunet", tmp_path).save(tmp_path)
    torch.save(
        {name: 2 * tensor for name, tensor in torch.load(stored / "weights_1.pt").items()}, stored / "weights_1.pt"
    )
    with pytest.raises(InputError, match="has changed"):
        reopened(stored)
    (stored / "pipeline.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="format 2"):
        reopened(stored)
