import csv

import numpy as np
import pytest
import SimpleITK as sitk

import unet_star
from tests.tasks.figures import measure
from unet_star.results import wording
from unet_star.results.judging import standings_of
from unet_star.study import limits as judging
from unet_star.study.limits import Limits

BEAM = "beam-hardening low=0 high=20"
GRID = unet_star.Preprocessing(spacing=(2, 1, 1))
NAMES = {"max_fragility": "fragility", "min_dice": "dice", "max_volume_change": "volume_change"}
NAMES |= {"max_hausdorff": "hausdorff", "max_hausdorff95": "hausdorff95"}


def judge(report, limits):
    return judging.judge(standings_of(report), limits)


@pytest.mark.parametrize("task", ["analyze", "assess"])
def test_a_bound_passes_a_real_input_fails_and_between_them_is_undecided(build, grey, task):
    more = {"risk": 0.2, "confidence": 0.8} if task == "assess" else {}
    report = getattr(unet_star, task)(build(3), grey, "noise eps=6", preprocessing=GRID, **more).report
    between = 0
    for name, key in NAMES.items():
        (seen, bound), step = judging.worst_figures(standings_of(report))[key], -1e-6 if key == "dice" else 1e-6
        assert judge(report, Limits(**{name: bound})) == ("passed", "")
        assert not seen or judge(report, Limits(**{name: seen - step})).outcome == "failed"
        if seen != bound:
            between += 1
            assert judge(report, Limits(**{name: seen})).outcome == "undecided"
    assert between and "of class " in judge(report, Limits(min_dice=1)).reason


def test_nothing_passes_without_a_bound(model, grey):
    assert judge(unet_star.analyze(model, grey, BEAM).report, Limits(max_hausdorff=99)) == (
        "undecided",
        "the Hausdorff distance is not bounded without a --spacing, or on a grid that is not square",
    )
    assert judge(unet_star.analyze(model, 0 * grey, "noise eps=1").report, Limits(min_dice=0.5)).outcome == "undecided"
    early = unet_star.assess(model, grey, BEAM, risk=0.2, confidence=0.8).report | {"status": "timeout"}
    assert judge(early, Limits(min_dice=0.1)).outcome == "undecided"


@pytest.mark.parametrize("task", ["analyze", "assess"])
def test_a_class_that_the_clean_image_lacks_fails_if_it_appears_and_never_passes_if_it_may(build, grey, task):
    more, dim = {"risk": 0.2, "confidence": 0.8} if task == "assess" else {}, grey.clip(0, 100)
    calm, uncertain, wild = (
        getattr(unet_star, task)(build(3), dim, f"offset low=0 high={high}", preprocessing=GRID, **more).report
        for high in (1e-4, 1, 20)
    )
    assert [report["observed"]["classes"][0]["voxels"] for report in (calm, wild)] == [[0, 0], [0, 2]]
    for limits in Limits(min_dice=1e-9), Limits(max_hausdorff=99):
        assert judge(wild, limits).outcome == "failed"
        assert judge(calm, limits).outcome == "passed"
        assert judge(uncertain, limits) == ("undecided", "class 1 may appear, which the clean segmentation lacks")
    assert judge(calm, Limits(max_volume_change=99)) == ("passed", "")


def test_rounding_hides_no_change_of_a_tiny_volume(model, grey):
    steps = unet_star.Preprocessing(spacing=(1e-3, 1e-3, 1e-3))
    report = unet_star.analyze(model, grey, BEAM, preprocessing=steps).report
    assert judge(report, Limits(max_volume_change=0)).outcome == "failed"


@pytest.mark.parametrize(
    "limit", [{"min_dice": 90}, {"max_hausdorff": -1}, {"max_fragility": "1"}, {"min_dice": np.nan}]
)
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(unet_star.InputError, match="the limit on .* needs a number"):
        Limits(**limit)


def test_a_cohort_says_of_each_scan_why_it_does_not_pass(run, model, grey, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for name, image in {"edgy": grey, "flat": np.full_like(grey, 250), "nan": grey * np.nan}.items():
        np.save(scans / f"{name}.npy", image)
    command = "cohort", model, scans, "--perturb", BEAM, "--spacing", "2,1,1", "--workers", 1, "--out", tmp_path / "out"
    done = run(*command, "--max-volume-change", 0.001, "--max-hausdorff95", 5)
    rows = list(csv.DictReader((tmp_path / "out/cohort.csv").read_text("utf-8").splitlines()))
    assert done.code == 1 and [row["gate"] for row in rows] == ["failed", "passed", "undecided"]
    assert "volume change" in rows[0]["gate_reason"] and float(rows[0]["observed_volume_change_ml"]) > 0.001
    assert "1 scan failed by a real input (edgy.npy); 1 scan undecided (nan.npy)" in done.out
    (scans / "nan.npy").unlink()
    assert run(*command, "--min-dice", 0.5, "--max-hausdorff", 20).code == 0


def test_the_change_is_said_in_words():
    reference, verdicts = np.zeros((2, 1, 1, 1000), np.uint8)
    reference[..., :452], verdicts[..., 439:453] = 1, 2
    named = {"inputs": {"deployment": {"names": ["kidney"]}}}
    words = wording.in_words(named | measure(reference, verdicts, 2))
    assert words == "13 of 452 kidney voxels (2.9%) can be lost, and 1 gained"
    verdicts[..., :7], verdicts[..., 500:] = 3, 3
    words = wording.in_words(named | measure(reference, verdicts, 2))
    assert words == "13 to 20 of 452 kidney voxels (2.8 to 4.5%) can be lost, and at least 1 gained"


@pytest.mark.parametrize(("lowest", "unit"), [(-1200, "HU"), (0, "in the scan's units")])
def test_the_artefact_is_given_in_the_scans_units(run, model, grey, tmp_path, lowest, unit):
    sitk.WriteImage(sitk.GetImageFromArray(grey.astype(np.int16) * 4 + lowest), tmp_path / "scan.nii")
    (tmp_path / "steps.toml").write_text(f"clip = [{lowest}, {lowest + 1020}]\nscale = [0, 255]\nhounsfield = false")
    steps = "--preprocessing", tmp_path / "steps.toml", "--names", "kidney"
    done = run(
        "analyze", model, tmp_path / "scan.nii", *steps, "--perturb", "offset low=-3 high=1", "--out", tmp_path / "o"
    )
    assert f"changed a voxel by up to 12 {unit}" in done.out and " kidney voxels (" in done.out
