"""What is said when unknown voxels leave the bounds empty."""

import shlex

import numpy as np
import pytest
import SimpleITK as sitk

import unet_star
from tests.tasks.figures import measure
from unet_star.cli import build_parser
from unet_star.cli.terminal import print_analysis
from unet_star.results import next_steps, wording
from unet_star.results.pages import volumes, write_page

BEAM = "beam-hardening low=0 high=20"
COMMAND = (
    f"unet-star analyze --perturb '{BEAM}' --force 'a <b>.onnx' '$(ct).nii' --clip -200,800 --method=exact "
    "--labels regions --out 'my result/' --timeout 5 --perturb 'noise eps=1' --memory 2"
)


@pytest.fixture
def result(model, grey):
    return unet_star.analyze(model, grey, BEAM, options=unet_star.Options(timeout=60, workers=1))


def stopped(result, verdicts):
    seen = {"inputs": 40, "flips": 73, "worst_dice": 0.95, "voxels": [370, 391]}
    figures = measure(result.reference, verdicts, 2, mask=result.reference, spacing=(2, 2, 2))
    return result.report | figures | {"status": "timeout", "observed": seen, "command": COMMAND}


def test_the_report_holds_what_was_observed(result):
    seen, counts = result.report["observed"], result.report["counts"]
    assert seen["inputs"] > 0 and 0 < seen["flips"] <= counts["unstable"] + counts["misclassified"]
    assert result.report["dice_at_least"] <= seen["worst_dice"] < 1 and len(seen["voxels"]) == 2


def test_a_complete_proof_needs_no_next_step(result):
    assert not next_steps.suggestions(result.report, shlex.split(COMMAND))
    assert "Not bounded" not in wording.findings(result.report)


def test_empty_bounds_give_way_to_what_was_observed(result, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", shlex.split(COMMAND))
    report = stopped(result, np.full_like(result.verdicts, 3))
    print_analysis(report)
    page = write_page(tmp_path, report, viewer=volumes.viewer_data(result, None)).read_text("utf-8")
    printed = capsys.readouterr().out
    for text in printed, page:
        assert text.index("40 real inputs flipped 73 voxels") < text.index("480 unknown")
        assert "fragility, Dice, volume, Dice with the mask" in text and "the timeout" in text
        assert "0.0000" not in text and " mL" not in text and "unet-star assess" in text
    assert "<b>" not in page and "a &lt;b&gt;.onnx" in page


def test_a_bound_keeps_its_useful_end(result):
    verdicts = np.where(result.reference > 0, 0, 3).astype(np.uint8)
    lone = result.reference * (np.arange(6) == 0)[:, None, None]
    verdicts[lone == 0], verdicts[tuple(np.argwhere(lone)[0])] = 3, 2
    lines = wording.findings(result.report | measure(lone.astype(np.uint8), verdicts, 2))
    assert lines["Volume"].startswith(f"at least {lone.sum() - 1} voxels") and lines["Fragility"].startswith("at least")


def test_a_low_end_that_rounds_to_zero_is_empty(result):
    report = stopped(result, np.full_like(result.verdicts, 3)) | {"fragility": [0.00003, 6.0]}
    assert "Fragility" not in wording.findings(report)


def test_the_next_commands_keep_the_settings(result):
    steps = next_steps.suggestions(stopped(result, 0 * result.verdicts + 3), shlex.split(COMMAND))
    assess, resume = map(shlex.split, steps.values())
    same = ["a <b>.onnx", "$(ct).nii", "--clip", "-200,800", "--labels", "regions", "--timeout", "5", "--memory", "2"]
    assert assess == ["unet-star", "assess", *same, "--perturb", BEAM, "noise eps=1", "--out", "my result-assess"]
    first, again = (vars(build_parser().parse_args(words[1:])) for words in (shlex.split(COMMAND), resume))
    assert again == first | {"resume": True, "force": False, "timeout": 240}


@pytest.mark.parametrize("command", ["analyze", "assess"])
def test_a_grid_beyond_the_memory_is_refused_before_it_is_made(run, model, grey, tmp_path, command):
    sitk.WriteImage(sitk.GetImageFromArray(grey), scan := tmp_path / "scan.nii")
    done = run(command, model, scan, "--perturb", BEAM, "--size", "1024,1024,1024", "--out", tmp_path / "out")
    done.refused("--memory is 4")
