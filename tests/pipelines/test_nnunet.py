import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import unet_star
from tests.files.scan_files import OBLIQUE
from tests.pipelines.frameworks import ONE, assert_same, nnunet_labels, our_labels, save_nnunet, voxels_of, write_scan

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
    "a scan smaller than the patch": ({"patch": (16, 16, 16)}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_labels_are_those_of_its_own_predictor(case, tmp_path):
    model, scan = CASES[case]
    folder, count = save_nnunet(tmp_path / "model", **model), len(model.get("schemes", "1"))
    files = [write_scan(tmp_path / f"case_{c:04}.nii.gz", seed=c, **scan) for c in range(count)]
    assert_same(our_labels(folder, files[0]), *nnunet_labels(folder, *files))


def test_its_float16_sums_change_only_near_ties_and_the_volumes_edges(tmp_path):
    folder, scan = save_nnunet(tmp_path / "model", folds=(0, 1)), write_scan(tmp_path / "scan.nii.gz")
    labels, ties = nnunet_labels(folder, scan, sums=torch.float16)
    differing = np.argwhere((our_labels(folder, scan) != labels) & ~ties)
    faces = (np.minimum(differing, np.subtract(labels.shape, 1) - differing) < 3).sum(1)
    assert len(differing) < labels.size / 200 and (faces >= 2).all()


def test_proofs_and_witnesses_hold_in_its_own_predictor(tmp_path):
    folder = save_nnunet(tmp_path / "model", spacing=(2.6, 2.4, 2.4))
    scan, out = write_scan(tmp_path / "scan.nii.gz"), tmp_path / "out"
    result = unet_star.analyze(folder, scan, "offset low=-3 high=3", out, options=ONE)
    verdicts, reference = voxels_of(out / "verdicts.nii.gz"), voxels_of(out / "reference.nii.gz")
    assert (verdicts == 3).sum() <= 5 and (verdicts == 2).sum() > 20 and not unet_star.replay(out)[0].contradictions
    assert_same(reference, *nnunet_labels(folder, scan))
    for index in range(min(len(result.witnesses), 2)):
        unet_star.witness(out, index, tmp_path / "witness.nii.gz", force=True)
        labels, ties = nnunet_labels(folder, tmp_path / "witness.nii.gz")
        assert verdicts[(labels != reference) & ~ties].all()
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
    plans = json.loads((folder / "plans.json").read_text("utf-8"))
    plans["configurations"]["base"]["architecture"]["arch_kwargs"]["nonlin"] = "os.system"
    (folder / "plans.json").write_text(json.dumps(plans))
    run("inspect", folder).refused("os.system")
    torch.save({"network_weights": Planted(tmp_path / "ran")}, folder / "fold_0/checkpoint_final.pth")
    run("inspect", folder).refused("would run code")
    assert not (tmp_path / "ran").exists()
