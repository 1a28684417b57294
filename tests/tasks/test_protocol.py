import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import unet_star
from unet_star.tasks.segmentation.protocol.battery import BUILT_IN, Battery

FIXTURE = Path(__file__).parent / "fixtures/protocol-1"
ONE = unet_star.Options(workers=1)
TEXT = """format = 1
name = "<b>Release 3"
risk = 0.1
confidence = 0.9

[limits]
min_dice = 0.9

[[artefact]]
name = "Drift"
perturb = "offset low=-1 high=1"

[[artefact]]
name = "Noise"
perturb = "gaussian-noise sigma=0.5"

[[artefact]]
name = "Implant"
perturb = ["field file=implant.npy low=0 high=1", "offset low=-1 high=1"]
"""


@pytest.fixture
def battery(tmp_path):
    np.save(tmp_path / "implant.npy", np.full((8, 10), -60.0))
    (tmp_path / "own.toml").write_text(TEXT)
    return tmp_path / "own.toml"


def answers(report):
    return [(row["outcome"], row["kind"]) for row in report["rows"]]


def test_each_row_says_which_kind_of_answer_it_has(run, model, image, battery, tmp_path):
    done = run("analyze", model, image, "--protocol", battery, "--workers", 1, "--out", out := tmp_path / "out")
    report, page = json.loads((out / "report.json").read_text("utf-8")), (out / "report.html").read_text("utf-8")
    assert done.code == 1 and report["outcome"] == "failed" and "&lt;b&gt;Release 3" in page
    assert answers(report) == [("passed", "proved"), ("passed", "statistical"), ("failed", "observed")]
    alone = unet_star.analyze(model, image, "offset low=-1 high=1").report
    assert report["rows"][0]["bounds"]["dice"] == alone["dice_at_least"] and not report["rows"][2]["bounds"]
    assert report["rows"][2]["observed"]["dice"] < 0.9
    assert run("replay", out).code == run("report", out).code == 0


def test_no_time_passes_nothing_and_resume_goes_on(model, image, battery, tmp_path):
    early = unet_star.protocol(model, image, battery, tmp_path / "out", options=unet_star.Options(timeout=1e-3))
    assert (early["status"], early["outcome"]) == ("timeout", "undecided")
    later = unet_star.protocol(model, image, battery, tmp_path / "out", options=ONE, resume=True)
    kept = (tmp_path / "out" / later["rows"][0]["folder"] / "report.json").read_bytes()
    battery.write_text(TEXT.replace("min_dice = 0.9", "min_dice = 1"))
    strict = unet_star.protocol(model, image, battery, tmp_path / "out", options=ONE, resume=True)
    assert answers(later)[0] == ("passed", "proved") and answers(strict)[0] == ("failed", "observed")
    assert (tmp_path / "out" / later["rows"][0]["folder"] / "report.json").read_bytes() == kept


def test_a_changed_artefact_does_not_inherit_the_old_proof(model, image, battery, tmp_path):
    unet_star.protocol(model, image, battery, tmp_path / "out", options=ONE)
    battery.write_text(TEXT.replace('= "offset low=-1 high=1"', '= "offset low=-80 high=1"'))
    np.save(tmp_path / "implant.npy", np.zeros((8, 10)))
    again = unet_star.protocol(model, image, battery, tmp_path / "out", options=ONE, resume=True)
    assert [outcome for outcome, _ in answers(again)] == ["failed", "passed", "passed"]


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_manual_lists_the_built_in_protocols_and_they_run(name, model, grey, tmp_path):
    page = (Path(__file__).parents[2] / "docs/protocols.md").read_text("utf-8")
    for one in (artefacts := Battery.read(name).artefacts):
        assert f"| {one.name} | `{one.texts[0]}` | {one.limits.min_dice} |" in page
    image, grid = np.where(grey < 60, -1000, np.int16(grey)), unet_star.Preprocessing(spacing=(2, 1, 1))
    report = unet_star.protocol(model, image, name, tmp_path / "out", options=ONE, preprocessing=grid, risk=0.2)
    assert len(report["rows"]) == len(artefacts) and report["status"] == "complete"
    assert not any("not tested" in row["reason"] for row in report["rows"])
    bare = unet_star.protocol(model, image, name, tmp_path / "bare", options=unet_star.Options(timeout=1e-9))
    assert bare["outcome"] == "undecided" and any("not tested" in row["reason"] for row in bare["rows"])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("min_dice = 0.9", "min_dise = 0.9", "min_dice"),
        ("min_dice = 0.9", "", "has no limit"),
        ("min_dice = 0.9", "max_hausdorff = 3", "needs --spacing"),
        ("sigma=0.5", "sigma=", "artefact 2"),
        ("implant.npy", "gone.npy", "gone.npy"),
        ('"Noise"', '"Drift"', "same name"),
        ("format = 1", "format = 3", "format 3"),
    ],
)
def test_a_fault_in_any_row_is_refused_before_the_first_runs(old, new, cause, run, model, image, battery, tmp_path):
    battery.write_text(TEXT.replace(old, new))
    run("analyze", model, image, "--protocol", battery, "--out", tmp_path / "out").refused(cause)
    assert not (tmp_path / "out").exists()


def test_strengths_in_the_models_units_are_not_applied_to_the_scan(model, grey, battery, tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(grey), scan := tmp_path / "scan.nii")
    battery.write_text('units = "model"\n' + TEXT)
    with pytest.raises(unet_star.InputError, match="perturbs the scan itself"):
        unet_star.protocol(model, scan, battery, tmp_path / "out", preprocessing=unet_star.Preprocessing(z_score="all"))


def test_the_record_names_the_files_that_were_used(model, image, battery, tmp_path):
    battery.write_text(TEXT.replace('= "offset low=-1 high=1"', '= "field file=implant.npy low=0 high=0.01"'))
    used = hashlib.sha256(battery.read_bytes()).hexdigest()
    report = unet_star.protocol(
        model, image, battery, tmp_path / "out", options=ONE, on_row=lambda _: battery.unlink(True)
    )
    assert report["protocol"]["sha256"] == used and [len(row["fields"]) for row in report["rows"]] == [1, 0, 1]


def test_a_file_from_windows_is_the_same(battery):
    clean = Battery.read(battery)
    battery.write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert Battery.read(battery) == clean


def test_a_folder_and_a_file_of_format_1_open(run, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "stored")
    assert [one.name for one in Battery.read(folder / "protocol.toml").artefacts] == ["Drift", "Noise"]
    assert run("replay", folder).code == run("report", folder).code == 0
    assert "1 passed with proof, 1 passed statistically" in (folder / "report.html").read_text("utf-8")
