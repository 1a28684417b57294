import json

import nibabel
import numpy as np
import pytest
import torch

import unet_star
from specs.perturbations import perturb
from tests.files.scan_files import OBLIQUE
from tests.pipelines.frameworks import (
    ARGMAX,
    INVERT,
    NEAREST,
    ONE,
    RAS,
    SLIDING,
    SOFTMAX,
    SPACING,
    WINDOW,
    assert_same,
    bundle_labels,
    our_labels,
    save_bundle,
    segmenter_of,
    step,
    voxels_of,
    write_scan,
)
from unet_star import Deployment, Preprocessing
from unet_star.errors import InputError

pytest.importorskip("monai")
TURNED = np.array([[0, 0, 1], [-1, 0, 0], [0, -1, 0]], float)
CROP = step("CropForegroundd", source_key="image", allow_smaller=True)
SIGNED = WINDOW | {"b_min": -1}
SIGMOID = step("Activationsd", "pred", sigmoid=True)
CASES = {
    "the spleen bundle's steps": ({}, {}),
    "an oblique scan": ({}, {"direction": OBLIQUE}),
    "turned axes and thick slices": ({}, {"direction": TURNED, "spacing": (0.9, 0.9, 4.0)}),
    "three classes": ({"out_channels": 3}, {}),
    "labels back by the nearest": ({"after": (SOFTMAX, ARGMAX, NEAREST)}, {}),
    "logits back": ({"after": (INVERT, SOFTMAX, ARGMAX)}, {}),
    "Gaussian windows": ({"inferer": SLIDING | {"mode": "gaussian", "overlap": 0.5}}, {}),
    "a window larger than the scan": ({"inferer": SLIDING | {"roi_size": [16] * 3, "padding_mode": "replicate"}}, {}),
    "a crop": ({"before": (WINDOW | {"a_min": 0}, CROP, RAS, SPACING)}, {"border": 3}),
    "a z-score": ({"before": (RAS, SPACING, step("NormalizeIntensityd"))}, {}),
    "percentiles": (
        {"before": (RAS, step("ScaleIntensityRangePercentilesd", lower=2, upper=97, b_min=-1, b_max=1, clip=True))},
        {},
    ),
    "a resized image, and no windows": (
        {
            "before": (step("Resized", spatial_size=[8, 10, 8], mode="trilinear"), SIGNED),
            "inferer": {"_target_": "SimpleInferer"},
        },
        {},
    ),
    "the largest component": ({"after": (INVERT, ARGMAX, step("KeepLargestConnectedComponentd", "pred"))}, {}),
    "Sigmoids that round to 1": (
        {"before": (RAS, SPACING, WINDOW | {"b_max": 500}), "after": (INVERT, SIGMOID, ARGMAX), "out_channels": 3},
        {},
    ),
    "padding": ({"before": (RAS, SPACING, SIGNED, step("DivisiblePadd", k=8))}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_labels_are_those_of_monai(case, tmp_path):
    model, scan = CASES[case]
    folder, scan = save_bundle(tmp_path / "model", **model), write_scan(tmp_path / "scan.nii.gz", **scan)
    assert_same(our_labels(folder, scan), bundle_labels(folder, scan)[0])


def test_modalities_on_the_fourth_axis_give_masks(tmp_path):
    after = step("Activationsd", "pred", sigmoid=True), INVERT, step("AsDiscreted", "pred", threshold=0.5)
    folder = save_bundle(tmp_path / "model", (RAS, SPACING, SIGNED), after, in_channels=2)
    parts = [nibabel.load(write_scan(tmp_path / f"{seed}.nii", seed=seed)) for seed in (0, 1)]
    nibabel.save(nibabel.concat_images(parts), scan := tmp_path / "scan.nii.gz")
    masks = bundle_labels(folder, scan)
    assert_same(our_labels(folder, scan), masks[0] + 2 * masks[1])


@pytest.mark.parametrize("case", ["an oblique scan", "three classes", "a z-score"])
def test_proofs_and_witnesses_hold_in_monai(case, tmp_path):
    model, scan = CASES[case]
    folder, scan = save_bundle(tmp_path / "model", **model), write_scan(tmp_path / "scan.nii.gz", **scan)
    result = unet_star.analyze(folder, scan, "beam-hardening low=-4 high=4", out := tmp_path / "out", options=ONE)
    verdicts, reference = voxels_of(out / "verdicts.nii.gz"), voxels_of(out / "reference.nii.gz")
    assert (verdicts == 3).sum() <= 5 and (verdicts == 2).any() and not unet_star.replay(out)[0].contradictions
    assert_same(reference, bundle_labels(folder, scan)[0])
    for index in range(len(result.witnesses)):
        unet_star.witness(out, index, tmp_path / "witness.nii.gz", force=True)
        flipped = bundle_labels(folder, tmp_path / "witness.nii.gz")[0] != reference
        assert verdicts[flipped].all() and flipped[*result.unstable[result.witness_of == index].T].all()


def test_a_stated_recipe_is_the_bundle(tmp_path):
    from monai.networks.nets import UNet

    folder, scan = save_bundle(tmp_path / "model"), write_scan(tmp_path / "scan.nii.gz", direction=TURNED)
    network = UNet(3, 1, 2, [3, 4], [2], norm="batch").eval()
    network.load_state_dict(torch.load(folder / "models/model.pt"))
    steps = Preprocessing("RAS", (-70, 150), spacing=(1.7, 1.7, 2), scale=(0, 1), grid="monai", back="probabilities")
    ours = our_labels(network, scan, preprocessing=steps, deployment=Deployment(window=(8, 8, 8)))
    assert_same(ours, bundle_labels(folder, scan)[0])


@pytest.mark.parametrize("jump", [CROP, step("NormalizeIntensityd", nonzero=True)], ids=["crop", "mask"])
def test_a_fact_that_moves_is_found_anew_in_a_run_and_refused_by_a_proof(jump, tmp_path):
    after = (SOFTMAX, INVERT, ARGMAX) if jump is CROP else (SOFTMAX, ARGMAX)
    folder = save_bundle(tmp_path / "model", (jump, WINDOW) if jump is CROP else (jump,), after)
    segmenter = segmenter_of(folder, scan := write_scan(tmp_path / "scan.nii.gz", border=2))
    image = segmenter.subject.image
    segmenter.clean()
    segmenter.check_provable(perturb(image, ["gain low=0 high=0.001"]))
    with pytest.raises(InputError, match=f"may change .*{jump['_target_']}"):
        segmenter.check_provable(perturb(image, ["offset low=0 high=0.1"]))
    moved = nibabel.load(scan)
    nibabel.save(nibabel.Nifti1Image(np.asarray(moved.dataobj) + np.float32(5), None, moved.header), scan)
    assert_same(segmenter.run(image + 5).labels(), bundle_labels(folder, scan)[0])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (step("GaussianSmoothd"), "the transform GaussianSmoothd is not supported"),
        (step("pathlib.Path.touch"), "pathlib.Path.touch"),
        (SPACING | {"pixdim": "$open('ran', 'w')"}, "never run"),
        (SPACING | {"pixdim": "@preprocessing::transforms::2::pixdim"}, "refers to itself"),
        (SPACING | {"scale_extent": True}, "scale_extent"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(entry, cause, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("inspect", save_bundle(tmp_path / "model", [entry])).refused(cause)
    assert not (tmp_path / "ran").exists()


def test_a_cohort_and_a_tolerance_take_a_bundle(run, tmp_path):
    folder, scans = save_bundle(tmp_path / "model"), tmp_path / "scans"
    scans.mkdir()
    for seed, shape in enumerate([(11, 17, 14), (9, 12, 13)]):
        write_scan(scans / f"{seed}.nii.gz", shape, seed=seed)
    common = "--workers", 1, "--out"
    assert run("cohort", folder, scans, "--perturb", "offset low=0 high=1", *common, tmp_path / "all").code == 0
    assert [row["status"] for row in json.loads((tmp_path / "all/report.json").read_text("utf-8"))["rows"]] == [
        "complete"
    ] * 2
    search = "--perturb", "offset low=0 high=?", "--search", "0,20", "--max-fragility", 0.02
    assert run("tolerance", folder, scans / "1.nii.gz", *search, *common, tmp_path / "one").code == 0
    found = json.loads((tmp_path / "one/report.json").read_text("utf-8"))["tolerance"]
    assert 0 < found["proved"] < found["refuted"] and run("report", tmp_path / "one").code == 0
