import json
import pickle
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import unet_star
from onnx_ops.inference.sliding import window_starts
from tests.files.scan_files import OBLIQUE
from tests.pipelines.frameworks import (
    ONE,
    assert_same,
    nnunet_labels,
    our_labels,
    save_nnunet,
    segmenter_of,
    voxels_of,
    write_scan,
)
from unet_star import Deployment, Options
from unet_star.errors import InputError
from unet_star.files.pipelines.nnunet.windows import half_windows

pytest.importorskip("nnunetv2")
TURNED = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]], float)
Z_SCORE = ("ZScoreNormalization",)
CASES = {
    "odd sizes and mirroring": ({"mirror": (0, 2)}, {}),
    "older plans and two folds": ({"older": True, "folds": (0, 1)}, {}),
    "a residual encoder on an oblique scan": ({"residual": True}, {"direction": OBLIQUE}),
    "thick slices": ({"spacing": (4.0, 1.0, 1.0)}, {"spacing": (1.3, 1.2, 5.0)}),
    "2D": ({"patch": (8, 12), "spacing": (1.5, 1.5), "mirror": (1,)}, {}),
    "regions": ({"regions": True}, {}),
    "transposed axes": ({"transpose": (2, 0, 1), "patch": (4, 8, 12)}, {"spacing": (4.5, 1.2, 1.1)}),
    "a reader that reorients": ({"reader": "NibabelIOWithReorient"}, {"direction": TURNED}),
    "a crop, and a z-score in its mask": ({"schemes": Z_SCORE, "masked": True}, {"border": 2}),
    "two modalities": ({"schemes": (*Z_SCORE, "RescaleTo01Normalization")}, {}),
    "torch's resampling": ({"in_torch": True}, {}),
    "torch's resampling of thick slices": (
        {"in_torch": True, "spacing": (4.0, 1.0, 1.0)},
        {"spacing": (1.3, 1.2, 5.0)},
    ),
    "a scan smaller than the patch": ({"patch": (16, 16, 16)}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_labels_are_those_of_its_own_predictor(case, tmp_path):
    model, scan = CASES[case]
    folder, count = save_nnunet(tmp_path / "model", **model), len(model.get("schemes", "1"))
    files = [write_scan(tmp_path / f"case_{c:04}.nii.gz", seed=c, **scan) for c in range(count)]
    assert_same(our_labels(folder, files[0]), *nnunet_labels(folder, *files))


def test_the_reference_leaves_out_only_the_underflow_along_the_edges(tmp_path):
    folder, scan = save_nnunet(tmp_path / "model", folds=(0, 1)), write_scan(tmp_path / "scan.nii.gz")
    reference = segmenter_of(folder, scan).clean().labels()
    differing = np.argwhere(reference != our_labels(folder, scan))
    assert (
        len(differing) and ((np.minimum(differing, np.subtract(reference.shape, 1) - differing) < 3).sum(1) >= 2).all()
    )
    with mock.patch("torch.half", torch.float32):
        assert_same(reference, *nnunet_labels(folder, scan))


@pytest.mark.parametrize("step", [0.1, 0.2, 0.3, 1 / 3, 0.7])
def test_windows_lie_where_its_predictor_puts_them(step):
    from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

    for size, length in product(range(4, 21, 2), range(20, 60)):
        (theirs,) = compute_steps_for_sliding_window([length], [size], step)
        assert half_windows((length, 4, 4), (size, 4, 4), step, ()).starts[0] == theirs
        assert step == 1 / 3 or window_starts(length, size, round(1 - step, 1), "nnunet") == theirs


def test_an_early_key_and_a_trainer_of_ones_own(tmp_path):
    folder, scan = save_nnunet(tmp_path / "model"), write_scan(tmp_path / "scan.nii.gz")
    usual, plans, path = our_labels(folder, scan), folder / "plans.json", folder / "fold_0/checkpoint_final.pth"
    plans.write_text(plans.read_text("utf-8").replace("per_channel", "by_modality"))
    torch.save(torch.load(path, weights_only=False) | {"trainer_name": "MyTrainer"}, path)
    with pytest.raises(InputError, match=r"MyTrainer.*--trainer"):
        our_labels(folder, scan)
    assert_same(our_labels(folder, scan, deployment=Deployment(trainer="nnUNetTrainer")), usual)


@pytest.mark.parametrize("spacing", [(1.3, 1.1, 1.6), (1.3, 1.2, 5.0)])
def test_a_cascade_is_its_two_stages(spacing, tmp_path):
    first = save_nnunet(tmp_path / "first/trainer__plans__low", spacing=(3, 3, 3), folds=(1,))
    second = save_nnunet(first.with_name("trainer__plans__own"), previous="low", transpose=(1, 0, 2))
    scan = write_scan(tmp_path / "case_0000.nii.gz", spacing=spacing, border=1)
    nnunet_labels(first, scan)
    (first.parent / "predicted.nii.gz").rename(tmp_path / "case.nii.gz")
    assert_same(our_labels(second, scan), *nnunet_labels(second, scan, earlier=str(tmp_path)))
    with pytest.raises(InputError, match=r"cascade.*assess"):
        _ = segmenter_of(second, scan).network


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_conv_per_stage", [10**7, 1]),
        ("n_conv_per_stage", [8000, 1]),
        ("features_per_stage", [3, 8000]),
        ("n_stages", 10**9),
    ],
)
def test_a_network_beyond_reason_is_refused(name, value, tmp_path):
    folder = save_nnunet(tmp_path / "model")
    plans = json.loads((folder / "plans.json").read_text("utf-8"))
    plans["configurations"]["base"]["architecture"]["arch_kwargs"] |= {"n_conv_per_stage": [2, 2], name: value}
    (folder / "plans.json").write_text(json.dumps(plans))
    with pytest.raises(InputError, match=r"too large|more than"):
        unet_star.inspect(folder)


def test_a_clinical_patch_is_inspected_and_planned_and_not_proved(tmp_path):
    folder = save_nnunet(tmp_path / "model", patch=(128, 128, 128), mirror=(0, 1, 2))
    assert unet_star.inspect(folder).parameters and not unet_star.inspect(folder).unsupported
    segmenter = segmenter_of(folder, write_scan(tmp_path / "scan.nii.gz", spacing=(20, 20, 20)), Options(memory=2))
    assert (segmenter.cost().windows, segmenter.cost().inferences) == (6, 48)
    segmenter.options = Options(memory=0.3)
    with pytest.raises(InputError, match="assess"):
        _ = segmenter.network


def test_proofs_and_witnesses_hold_in_its_own_predictor(tmp_path):
    folder = save_nnunet(tmp_path / "model", spacing=(2.6, 2.4, 2.4))
    scan, out = write_scan(tmp_path / "scan.nii.gz"), tmp_path / "out"
    result = unet_star.analyze(folder, scan, "offset low=-3 high=3", out, options=ONE)
    verdicts, reference = voxels_of(out / "verdicts.nii.gz"), voxels_of(out / "reference.nii.gz")
    unknown = verdicts == 3  # mostly along the edges, where the float16 weights underflow
    assert unknown.mean() < 0.05 and unknown[2:-2, 2:-2, 2:-2].sum() <= 10
    assert (verdicts == 2).sum() > 20 and not unet_star.replay(out)[0].contradictions
    theirs, _ = nnunet_labels(folder, scan)
    assert_same(reference[verdicts == 0], theirs[verdicts == 0])
    for index in range(min(len(result.witnesses), 2)):
        unet_star.witness(out, index, tmp_path / "witness.nii.gz", force=True)
        assert verdicts[nnunet_labels(folder, tmp_path / "witness.nii.gz")[0] != reference].all()
        with mock.patch("torch.half", torch.float32):  # a witness is judged on the graph, which sums in float32
            labels, ties = nnunet_labels(folder, tmp_path / "witness.nii.gz")
        assert ((labels != reference) | ties)[*result.unstable[result.witness_of == index].T].all()


def test_an_assessment_has_its_envelope_on_the_scan(run, tmp_path):
    folder, scan = save_nnunet(tmp_path / "model"), write_scan(tmp_path / "scan.nii.gz")
    words = "--perturb", "gaussian-noise sigma=2", "--risk", 0.2, "--confidence", 0.8, "--out", tmp_path / "out"
    assert run("assess", folder, scan, *words).code == run("replay", tmp_path / "out").code == 0
    envelope = voxels_of(tmp_path / "out/envelope.nii.gz")
    assert envelope.shape == voxels_of(scan).shape and 0 < envelope.sum() < envelope.size / 2
    assert "resample the logits back with order 1" in run("inspect", folder).out


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_in_the_folder_is_run(run, tmp_path):
    folder = save_nnunet(tmp_path / "model")
    (folder / "postprocessing.pkl").write_bytes(pickle.dumps(Planted(tmp_path / "ran")))
    run("inspect", folder).refused("--no-postprocessing")
    (folder / "postprocessing.pkl").unlink()
    plans = json.loads((folder / "plans.json").read_text("utf-8"))
    plans["configurations"]["base"]["architecture"]["arch_kwargs"]["nonlin"] = "os.system"
    (folder / "plans.json").write_text(json.dumps(plans))
    run("inspect", folder).refused("os.system")
    torch.save({"network_weights": Planted(tmp_path / "ran")}, folder / "fold_0/checkpoint_final.pth")
    run("inspect", folder).refused("would run code")
    assert not (tmp_path / "ran").exists()
