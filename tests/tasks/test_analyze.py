import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import unet_star
from unet_star import Deployment, Options, Result

BEAM = "beam-hardening low=0 high=20"
FORMAT_1 = Path(__file__).parent / "fixtures" / "result-1"


def test_the_folder_agrees_with_onnxruntime(run, model, image, grey, segment, cup, tmp_path):
    out = tmp_path / "new" / "out"
    assert "Fragility" in run("analyze", model, image, "--perturb", BEAM, "--out", out).out
    report, verdicts = json.loads((out / "report.json").read_text("utf-8")), np.load(out / "verdicts.npy")
    clean = segment(grey)
    flipped = np.any([segment(grey - t * cup) != clean for t in np.linspace(0, 20, 201)], axis=0)
    assert flipped.any() and verdicts.dtype == np.uint8
    np.testing.assert_array_equal(verdicts, 2 * flipped)
    assert (report["format"], report["status"]) == (1, "complete")
    assert report["counts"]["of_interest"] == clean.sum()
    assert report["fragility"] == [flipped.sum() / clean.sum()] * 2
    assert np.load(out / "witnesses.npz")["parameters"].shape == (report["witnesses"], 1)
    assert (out / "slices.png").read_bytes().startswith(b"\x89PNG")
    table = np.genfromtxt(out / "unstable.csv", delimiter=",", names=True)
    assert len(table) == flipped.sum()
    for z, y, x, label, _, strength in table.tolist():
        assert segment(grey - strength * cup)[int(z), int(y), int(x)] != label


@pytest.mark.parametrize(
    "saved",
    [np.asfortranarray, np.float16, lambda a: a.astype(">i2"), lambda a: a[None], lambda a: np.float64(a[None, None])],
)
def test_any_layout_of_an_array_gives_the_same_verdicts(model, grey, saved, tmp_path):
    np.save(tmp_path / "other.npy", saved(grey))
    expected = unet_star.analyze(model, grey, BEAM).verdicts
    np.testing.assert_array_equal(unet_star.analyze(model, tmp_path / "other.npy", BEAM).verdicts, expected)


def test_a_2d_model_gets_2d_verdicts(build, grey, tmp_path):
    unet_star.analyze(build(channels=2, spatial=2), grey[:2], BEAM, tmp_path / "out")
    assert np.load(tmp_path / "out" / "verdicts.npy").shape == (8, 10)
    assert not unet_star.replay(tmp_path / "out")[0].contradictions
    assert unet_star.report(tmp_path / "out").exists()


def test_a_torch_module_is_stored_as_onnx(grey, tmp_path):
    module = torch.nn.Conv3d(1, 1, 1)
    module.weight.data[:], module.bias.data[:] = 1, -128.5
    result = unet_star.analyze(module, grey, "noise eps=3", tmp_path / "out")
    np.testing.assert_array_equal(result.verdicts, 2 * (abs(grey - 128.5) < 3))
    assert not unet_star.replay(tmp_path / "out")[0].contradictions


def test_sliding_windows_are_verified_as_monai_runs_them(model, grey, segment, tmp_path):
    import onnx2torch
    from monai.inferers import sliding_window_inference

    deployment = Deployment(window=(4, 4, 6), overlap=0.5, blend="gaussian")
    result = unet_star.analyze(
        model, grey, "patch corner=2,2,2 size=1 low=0 high=255", tmp_path / "o", deployment=deployment
    )
    volume, network = torch.tensor(grey[None, None]).float(), onnx2torch.convert(onnx.load(model))
    blended = sliding_window_inference(volume, (4, 4, 6), 1, network, 0.5, "gaussian")[0].argmax(0).numpy()
    assert (blended != segment(grey)).any() and result.verdicts[2, 2, 2] == 2
    np.testing.assert_array_equal(result.reference, blended)
    assert not unet_star.replay(tmp_path / "o")[0].contradictions


def test_motion_leaves_out_the_bounds_that_would_not_hold(model, grey, tmp_path):
    options = Options(method="star")
    result = unet_star.analyze(
        model, grey, "translation pixels=0,0,0.6", tmp_path / "o", mask=grey > 128, options=options
    )
    assert result.report["volume"] is None and "dice_with_mask" not in result.report
    assert not unet_star.replay(tmp_path / "o")[0].contradictions


def test_an_empty_segmentation_and_an_idle_perturbation_are_valid(run, model, tmp_path):
    np.save(tmp_path / "dark.npy", np.zeros((4, 4, 4)))
    text = "darkening threshold=9 eps=0.1"
    assert run("analyze", model, tmp_path / "dark.npy", "--perturb", text, "--out", tmp_path / "out").code == 0
    result = Result.read(tmp_path / "out")
    assert result.report["fragility"] is None and result.witnesses.shape == (0, 0) and not result.verdicts.any()
    assert run("report", tmp_path / "out").code == 0
    run("witness", tmp_path / "out", "--out", tmp_path / "w.npy").refused("no witness")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.full((4, 4, 4), np.nan), "NaN"),
        (np.full((4, 4, 4), 1e300), "too large"),
        (np.array([{}], object), "not a .npy file of numbers"),
        (np.zeros((4, 4, 4), complex), "not real numbers"),
        (np.zeros((2, 1, 4, 4, 4)), "give one image"),
        (np.zeros((3, 4, 4, 4)), "the model takes"),
        (np.zeros((0, 4, 4)), "0 voxels"),
    ],
)
def test_a_bad_array_is_refused(run, model, array, cause, tmp_path):
    np.save(tmp_path / "bad.npy", array)
    run("analyze", model, tmp_path / "bad.npy", "--perturb", BEAM, "--out", tmp_path / "out").refused(cause)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["bad.npy", "model.onnx"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--perturb", "noyse eps=1"], "noise"),
        (["--timeout", "nan"], "above 0"),
        (["--workers", "0"], "whole number"),
        (["--clip", "-200,800"], "already the model's input"),
        (["--overlap", "0.5"], "needs a window"),
        (["--output", "other"], "no output"),
        (["--mask", "absent.npy"], "No such file"),
    ],
)
def test_a_bad_option_is_refused(run, model, image, words, cause, tmp_path):
    run("analyze", model, image, "--perturb", BEAM, "--out", tmp_path / "out", *words).refused(cause)
    assert not (tmp_path / "out").exists()


def test_a_timeout_is_a_result_that_can_be_resumed(run, model, image, tmp_path):
    command = "analyze", model, image, "--out", tmp_path / "out", "--perturb"
    assert run(*command, BEAM, "--timeout", "1e-9").code == 0
    report = Result.read(tmp_path / "out").report
    assert report["status"] == "timeout" and report["counts"]["unknown"]
    run(*command, BEAM).refused("--force")
    run(*command, "noise eps=1", "--resume").refused("differs in perturbations")
    assert run(*command, BEAM, "--resume").code == 0
    assert Result.read(tmp_path / "out").report["counts"]["unknown"] == 0
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["image.npy", "model.onnx", "out"]


def test_ctrl_c_writes_what_was_proved(model, grey, tmp_path):
    def press(progress):
        signal.raise_signal(signal.SIGINT)

    unet_star.analyze(model, grey, "noise eps=9", tmp_path / "out", on_progress=press)
    assert Result.read(tmp_path / "out").report["status"] == "timeout"
    assert not unet_star.replay(tmp_path / "out")[0].contradictions


def test_a_folder_of_format_1_is_still_read(run, segment, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "result")
    assert run("replay", folder).code == run("report", folder).code == 0
    result = Result.read(folder)
    voxel = tuple(result.unstable[0])
    assert run("witness", folder, "--voxel", ",".join(map(str, voxel)), "--out", tmp_path / "w.npy").code == 0
    assert segment(np.load(tmp_path / "w.npy"))[voxel] != result.reference[voxel]
    run("witness", folder, "--out", tmp_path / "w.npy").refused("--force")
    run("witness", folder, "--index", "99", "--out", tmp_path / "v.nii").refused("no witness 99")


@pytest.mark.parametrize(
    ("name", "damage", "finding"),
    [
        ("verdicts.npy", np.zeros_like, "are robust but a witness flips them"),
        ("verdicts.npy", np.ones_like, "are misclassified but a witness keeps"),
        ("verdicts.npy", lambda verdicts: np.full_like(verdicts, 2), "their witness does not flip them"),
        ("reference.npy", np.zeros_like, "another label on the clean image"),
        ("image.npy", np.zeros_like, "not the one that was verified"),
    ],
)
def test_replay_finds_a_wrong_result(run, name, damage, finding, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "result")
    np.save(folder / name, damage(np.load(folder / name)))
    replayed = run("replay", folder)
    assert replayed.code == 1 and finding in replayed.out


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("report.json", '{"format": 2}', "format 2"), ("report.json", "[", "damaged"), ("witnesses.npz", "", "damaged")],
)
def test_a_damaged_folder_is_refused(run, name, content, cause, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "result")
    (folder / name).write_text(content)
    run("report", folder).refused(cause)


def test_the_demo_finds_fragile_voxels(run, tmp_path):
    assert run("demo", "--out", tmp_path).code == 0
    report = Result.read(tmp_path).report
    assert report["counts"]["unstable"] > 0 == report["counts"]["unknown"]
    assert report["dice_with_mask"]["clean"] > 0.9 and (tmp_path / "report.html").exists()


def test_inspect_lists_every_unsupported_node(run, build, model):
    assert "1,536 relu" in run("inspect", model, "--shape", "8,8,8").out
    proto = build()
    proto.graph.node[1].op_type, proto.graph.node[1].name = "Atan", "wave"
    onnx.save(proto, model)
    inspected = run("inspect", model)
    inspected.refused("cannot be verified")
    assert "wave" in inspected.out


def test_help_loads_nothing_heavy():
    code = "import sys, unet_star.cli; unet_star.cli.build_parser(); print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
