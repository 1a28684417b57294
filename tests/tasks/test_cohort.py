import csv
import operator
import os
import socket
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import unet_star
from unet_star.execution.pool import one_by_one
from unet_star.execution.processes import Processes
from unet_star.results.pages import write_page
from unet_star.study.patients import find_scans, mask_for

BEAM = "beam-hardening low=0 high=20"


@pytest.fixture
def scans(tmp_path, grey):
    folder = tmp_path / "scans"
    folder.mkdir()
    np.save(folder / "=1+1.npy", grey)
    np.save(folder / "b.npy", grey[::-1])
    (folder / "broken.nii").write_text("not a scan")
    (folder / "notes.txt").write_text("not a scan either")
    return folder


def table(out):
    with (out / "cohort.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_cohort_survives_a_bad_scan_gates_and_resumes(run, model, scans, grey, tmp_path):
    out = tmp_path / "out"
    command = "cohort", model, scans, "--out", out, "--workers", 2, "--perturb"
    assert run(*command, BEAM, "--fail-above", 1).code == 1
    first, _, broken = table(out)
    assert [row["status"] for row in table(out)] == ["complete", "complete", "error"]
    assert first["scan"] == "'=1+1.npy" and "damaged" in broken["cause"]
    assert float(first["fragility_high"]) == unet_star.analyze(model, grey, BEAM).report["fragility"][1]

    (scans / "broken.nii").unlink()
    np.save(scans / "b.npy", grey[:, ::-1])
    before = [(out / name / "report.json").read_text("utf-8") for name in ("=1+1", "b")]
    assert run(*command, BEAM, "--fail-above", 1).code == 0
    assert [(out / name / "report.json").read_text("utf-8") in before for name in ("=1+1", "b")] == [True, False]
    run(*command, "noise eps=1").refused("differs in perturbations")
    assert run("replay", out).code == 0


def test_on_ray_each_perturbation_can_have_its_own_row(run, model, scans, grey, tmp_path):
    pytest.importorskip("ray", reason="needs the ray extra")
    options = "--separately", "--ray", "local", "--workers", 1, "--out", tmp_path / "out"
    assert run("cohort", model, scans, "--perturb", BEAM, "noise eps=1", *options).code == 0
    rows = table(tmp_path / "out")
    assert [row["folder"] for row in rows] == ["'=1+1-1", "'=1+1-2", "b-1", "b-2", "", ""]
    assert int(rows[1]["unstable"]) == unet_star.analyze(model, grey, "noise eps=1").report["counts"]["unstable"]


def test_an_unreachable_cluster_is_refused(run, model, scans, tmp_path):
    pytest.importorskip("ray", reason="needs the ray extra")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        run("cohort", model, scans, "--perturb", BEAM, "--ray", address, "--out", tmp_path / "out").refused(
            "cannot reach"
        )
    assert not (tmp_path / "out").exists()


def test_a_dying_process_costs_only_its_own_job():
    jobs = [partial(abs, -4), partial(os._exit, 1), partial(abs, -5)]
    answers = dict(
        Processes(unet_star.Options().resources, 2, isolated=True).each(operator.call, operator.call, one_by_one(jobs))
    )
    assert [answers[job] for job in jobs] == [4, None, 5]


@pytest.mark.parametrize(("text", "cause"), [("noyse eps=1", "noise"), (f"{BEAM} slices=7,8", "outside the volume")])
def test_a_perturbation_that_fits_no_scan_stops_the_whole_run(run, model, scans, text, cause, tmp_path):
    run("cohort", model, scans, "--perturb", BEAM, text, "--separately", "--out", tmp_path / "out").refused(cause)
    assert not (tmp_path / "out").exists()


def test_scans_of_one_name_get_different_folders(tmp_path):
    for name in "a.nii", "a.nii.gz", "b.1.nrrd", "._b.nii":
        (tmp_path / name).touch()
    assert list(find_scans(tmp_path)) == ["a.nii", "a.nii.gz", "b.1"]


@pytest.mark.parametrize(
    ("scan", "mask"),
    [("p_1.nii", "p_1.nrrd"), ("p_3.nii", None), ("p_2_0000.nii.gz", "p_2.nii.gz"), ("c1_ct.nii", "c1_kidney.nii")],
)
def test_masks_are_matched_by_name(scan, mask):
    masks = [Path(name) for name in ("p_1.nrrd", "p_2.nii.gz", "c1_kidney.nii", "c11_kidney.nii")]
    assert mask_for(Path(scan), masks) == (mask and Path(mask))


def test_a_row_says_what_real_inputs_did_and_has_no_empty_bound(model, grey, tmp_path):
    (tmp_path / "one").mkdir()
    np.save(tmp_path / "one/scan.npy", grey)
    report = unet_star.cohort(model, tmp_path / "one", BEAM, tmp_path / "out")
    (row,), seen = report["rows"], unet_star.Result.read(tmp_path / "out/scan").report["observed"]
    assert (row["observed_flips"], row["observed_worst_dice"]) == (seen["flips"], seen["worst_dice"])
    row |= {"fragility_low": 0.0, "fragility_high": 86.4, "dice_at_least": 0.0}
    page = write_page(tmp_path, report).read_text("utf-8")
    assert f"not bounded; {seen['inputs']} real inputs flipped" in page and "86.4000" not in page
    assert ">0.0000<" not in page
