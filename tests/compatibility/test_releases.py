"""Programs, scripts and files of each release keep working. `make_fixtures.py` wrote a folder for each."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import unet_star
from tests.compatibility.offered import offered
from unet_star.cli import main
from unet_star.results.folder import read_report

HERE = Path(__file__).parent
ARRAY = HERE.parent / "tasks/fixtures/result-1"
BEAM = "beam-hardening low=0 high=20"
ONE = unet_star.Options(workers=1)


@pytest.fixture(autouse=True, params=["6754da9", "de2e212"])
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / request.param, tmp_path / request.param))  # which names bench's category
    shutil.copytree(ARRAY, "array")
    return request.param


def stored(folder):
    return json.loads(Path(folder, "report.json").read_text("utf-8"))


def keys(value, path=()):
    """The paths of a report's keys, but for those that name a stage or an image."""
    if not isinstance(value, dict) or path[-1:] in (("stages",), ("counterexamples",), ("counterexample_values",)):
        return {path}
    return {path}.union(*(keys(inner, (*path, key)) for key, inner in value.items()))


def test_every_name_parameter_and_flag_is_still_offered():
    now = offered()
    for name, before in json.loads((HERE / "de2e212/offered.json").read_text("utf-8")).items():
        assert name in now
        for key, old in before.items():
            assert key in now[name], f"{name} lost {key}"
            new = now[name][key]
            assert new["required"] <= old["required"] and new.get("nargs") == old.get("nargs"), (name, key)
            assert old.get("position") in (None, new.get("position")), (name, key)
            assert not new.get("choices") or set(old["choices"]) <= set(new["choices"]), (name, key)
        assert not [key for key, new in now[name].items() if new["required"] and key not in before], name


def test_each_folder_replays_and_gets_a_page_that_marks_it_as_earlier():
    folders = [path.parent for path in Path().glob("*/report.json") if path.parent.name != "certify"]
    assert len(folders) >= 5
    for folder in folders:
        before = (folder / "report.json").read_bytes()
        assert main(["replay", str(folder)]) == main(["report", str(folder)]) == 0, folder
        assert "earlier release" in (folder / "report.html").read_text("utf-8"), folder
        assert keys(stored(folder)) - {("rechecked", "date"), ("rechecked", "sha256")} <= keys(read_report(folder))
        assert (folder / "report.json").read_bytes() == before


def test_a_certificate_is_confirmed_again():
    if Path("certified").exists():
        assert unet_star.Result.read("certified").report["rechecked"] is False
        assert unet_star.recheck("certified").confirmed and unet_star.Result.read("certified").report["rechecked"]


@pytest.mark.parametrize("folder", ["array", "scan", "tolerance/refuted", "cohort/one"])
def test_a_witness_is_written(folder):
    assert main(["witness", folder, "--out", "witness.npy"]) == 0
    image, clean = np.load("witness.npy"), np.load(f"{folder}/image.npy")
    assert image.shape == clean.shape and (image != clean).any()


def test_a_scan_gets_the_same_answer_from_its_preprocessing_file():
    before = unet_star.Result.read("scan")
    words = ["inputs/model.onnx", "inputs/scan.nii.gz", "--preprocessing", "inputs/preprocessing.toml", "--workers=1"]
    words += [
        "--mask",
        "inputs/mask.nii.gz",
        "--window",
        "2,6,4",
        "--perturb",
        *before.report["inputs"]["perturbations"],
    ]
    witness = sitk.GetArrayFromImage(sitk.ReadImage("scan/witness.nii.gz"))
    assert main(["witness", "scan", "--out", "witness.nii.gz"]) == 0
    np.testing.assert_allclose(sitk.GetArrayFromImage(sitk.ReadImage("witness.nii.gz")), witness)
    assert main(["analyze", *words, "--out", "scan", "--resume"]) == 0
    after = unet_star.Result.read("scan")
    assert (after.verdicts == before.verdicts).all() and keys(before.report) <= keys(after.report)


def test_a_run_that_timed_out_is_proved_again():
    before = unet_star.Result.read("timeout")
    question = "inputs/model.onnx", "inputs/scans/one.npy", before.report["inputs"]["perturbations"]
    assert before.report["counts"]["unknown"] and Path("timeout/checkpoint").is_file()
    after = unet_star.analyze(*question, "timeout", options=ONE, resume=True)
    assert after.report["status"] == "complete" and "nothing was taken over" in after.report["advice"][-1]
    assert (after.verdicts == unet_star.analyze(*question, options=ONE).verdicts).all()


def test_a_cohort_proves_its_finished_scans_again():
    before, finished = stored("cohort"), Path("cohort/one/report.json").read_bytes()
    header = Path("cohort/cohort.csv").read_text("utf-8").splitlines()[0].split(",")
    np.save("inputs/scans/two.npy", np.load("inputs/scans/one.npy")[::-1])
    after = unet_star.cohort("inputs/model.onnx", "inputs/scans", BEAM, "cohort", options=ONE)
    assert after["parts"] == ["one", "two"] and Path("cohort/one/report.json").read_bytes() != finished
    assert keys(before) <= keys(stored("cohort")) and before["rows"][0]["unstable"] == after["rows"][0]["unstable"]
    assert not read_report(Path("cohort/one"))["warnings"]
    assert set(header) <= set(Path("cohort/cohort.csv").read_text("utf-8").splitlines()[0].split(","))


def test_a_tolerance_is_replaced_by_one_that_agrees():
    before, question = stored("tolerance"), ("inputs/model.onnx", "inputs/scans/one.npy", "beam-hardening low=0 high=?")
    after = unet_star.tolerance(*question, (0, 60), "tolerance", min_dice=0.97, options=ONE, force=True)["tolerance"]
    assert after["proved"] < before["tolerance"]["refuted"] and before["tolerance"]["proved"] < after["refuted"]
    assert keys(before) <= keys(stored("tolerance"))


def test_a_certification_is_replaced_by_one_that_agrees():
    before, question = stored("certify"), ("inputs/classifier.onnx", "inputs/images.npz", "rotation degrees=60")
    assert unet_star.certify(*question, "certify", options=ONE, force=True)["verdicts"] == before["verdicts"]
    assert keys(before) <= keys(stored("certify"))


def test_a_spec_is_verified_exported_and_written_the_same():
    model, spec = "inputs/model.onnx", Path("spec/beam.vnnlib")
    plain = unet_star.export(model, spec, "plain")
    assert unet_star.verify(model, spec, options=ONE).result == "sat"
    assert unet_star.verify(plain / "model.onnx", plain / "property.vnnlib", options=ONE).result == "sat"
    assert unet_star.spec(model, "inputs/scans/one.npy", BEAM, 0, "new.vnnlib").read_text("utf-8") == spec.read_text(
        "utf-8"
    )


def test_a_bench_is_kept_and_compared():
    table = Path("bench/results.csv").read_text("utf-8")
    assert [run.result for run in unet_star.bench("instances.csv", "bench/results.csv")] == ["sat"]
    assert Path("bench/results.csv").read_text("utf-8") == table
    (score,) = unet_star.compare(["bench/results.csv"], instances="instances.csv").scores.values()
    assert score.sat == 1
