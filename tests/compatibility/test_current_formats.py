"""Files in today's stored formats open, and are built on. `make_fixtures.py` wrote them with version 0.2.0."""

import shutil
from pathlib import Path

import pytest

import unet_star
from unet_star.cli import main
from unet_star.results.folder import read_report
from unet_star.revision import REVISION

ONE = unet_star.Options(workers=1)


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "0.2.0", tmp_path / "stored"))


def test_each_folder_replays_and_gets_a_page():
    folders = [path.parent for path in Path().glob("*/report.json") if path.parent.name != "certify"]
    assert len(folders) >= 12
    for folder in folders:
        assert main(["replay", str(folder)]) == main(["report", str(folder)]) == 0, folder


def test_a_certificate_is_confirmed_again():
    assert unet_star.recheck("certified").confirmed


def test_a_checkpoint_is_built_on_until_the_revision_rises():
    before = read_report(Path("timeout"))
    question = "inputs/model.onnx", "inputs/scans/one.npy", before["inputs"]["perturbations"]
    assert before["counts"]["unknown"] and Path("timeout/checkpoint").is_file()
    after = unet_star.analyze(*question, "timeout", options=ONE, resume=True)
    assert any("nothing was taken over" in line for line in after.report["advice"]) == (before["revision"] < REVISION)
    assert (after.verdicts == unet_star.analyze(*question, options=ONE).verdicts).all()
