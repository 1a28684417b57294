import json
import signal

import numpy as np
import pytest
import torch

import unet_star
from tests.onnx_ops.sketch import Sketch
from unet_star.results import wording
from unet_star.tasks.segmentation.strengths import Bisection, Template

BEAM = "beam-hardening low=0 high=?"


def test_the_answer_brackets_a_fine_sweep(run, model, image, grey, segment, cup, tmp_path):
    out, clean, strengths = tmp_path / "out", segment(grey), np.linspace(0, 100, 4001)
    flipped = np.logical_or.accumulate([segment(grey - t * cup) != clean for t in strengths])
    broken = strengths[(flipped.sum((1, 2, 3)) / clean.sum() > 0.05).argmax()]
    command = "tolerance", model, image, "--perturb", BEAM, "--search", "0,100", "--max-fragility", 0.05, "--out", out
    assert "at every lower strength" in run(*command).out
    joined = {name: unet_star.Result.read(out / name) for name in ("proved", "refuted")}
    proved, refuted = (result.report["strength_range"][1] for result in joined.values())
    assert 0.99 * refuted <= proved < broken <= refuted + 0.025
    for result in joined.values():
        whole = unet_star.analyze(model, image, result.report["inputs"]["perturbations"])
        np.testing.assert_array_equal(result.verdicts, whole.verdicts)
    assert run("replay", out).code == run("report", out).code == 0


def test_a_flip_between_the_samples_is_not_proved_away():
    """The one voxel is foreground only within 0.05 of grey level 70."""
    bump = torch.nn.Sequential(torch.nn.Conv3d(1, 2, 1), torch.nn.ReLU(), torch.nn.Conv3d(2, 1, 1))
    for tensor, values in zip(bump.parameters(), ([1, -1], [-70, 70], [-1, -1], [0.05]), strict=True):
        tensor.data = torch.tensor(values).float().reshape(tensor.shape)
    image, text = np.array([[[0.0, 70.0]]]), "patch corner=0,0,0 size=1 low=0 high=?"
    found = unet_star.tolerance(bump, image, text, (0, 1000), max_fragility=0)["tolerance"]
    assert 69 < found["proved"] < 69.95 < found["refuted"] < 71


def test_dice_is_refuted_by_one_real_image(model, grey, segment, tmp_path):
    found = unet_star.tolerance(model, grey, "noise eps=?", (0, 20), tmp_path / "out", min_dice=0.97)["tolerance"]
    refuted, clean = unet_star.Result.read(tmp_path / "out" / "refuted"), segment(grey)
    labels = [segment(grey + (2 * point.reshape(grey.shape) - 1) * found["refuted"]) for point in refuted.witnesses]
    assert min(2 * (one & clean).sum() / (one.sum() + clean.sum()) for one in labels) < 0.97
    assert 0 < found["proved"] < found["refuted"]
    assert unet_star.analyze(model, grey, f"noise eps={found['proved']}").report["dice_at_least"] >= 0.97


@pytest.mark.parametrize(("search", "expected"), [((0, 0.01), (0.01, None)), ((90, 100), (None, 90))])
def test_an_answer_beyond_the_range_is_null(model, grey, search, expected):
    assert tuple(unet_star.tolerance(model, grey, BEAM, search, max_fragility=0.02)["tolerance"].values()) == expected


def test_ctrl_c_keeps_what_was_found(model, grey, tmp_path):
    def press(probe):
        signal.raise_signal(signal.SIGINT)

    report = unet_star.tolerance(model, grey, BEAM, (0, 100), tmp_path / "out", max_fragility=0.02, on_probe=press)
    assert (report["status"], report["tolerance"]) == ("timeout", {"proved": 0, "refuted": None})
    assert (tmp_path / "out" / "tolerance.png").exists()


@pytest.mark.parametrize(
    ("text", "nested"),
    [
        ("noise eps=?", True),
        ("beam-hardening low=-? high=?", True),
        ("translation pixels=0,?,?", True),
        ("beam-hardening low=? high=?", False),
        ("beam-hardening low=? high=9", False),
        ("darkening threshold=? eps=0.1", False),
        ("patch corner=0,0,0 size=? low=0 high=1", False),
    ],
)
def test_only_growing_sets_are_nested(text, nested):
    assert Template([text]).nested == nested


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("holds", "fails"), [(3.5, 3.5), (0, 0), (20, 70), (20, 200), (-1, 50)])
def test_the_bisection_closes_in_from_both_sides(holds, fails, whole):
    search, tried = Bisection(0.0, 100.0, whole), set()
    while (strength := search.next()) is not None:
        assert strength not in tried and len(tried) < 60
        tried.add(strength)
        search.record(strength, "proved" if strength <= holds else "refuted" if strength > fails else "undecided")
    close = {"abs": 1 if whole else 1e-4, "rel": 0.011}
    assert search.proved == (None if holds < 0 else pytest.approx(holds, **close))
    assert search.refuted == (None if fails > 100 else pytest.approx(fails, **close))


@pytest.mark.parametrize(
    ("text", "search", "cause"),
    [
        ("noise eps=1", "0,1", "write ?"),
        ("noise eps=1e?", "0,1", "eps=1e?"),
        ("noise eps=?", "2,1", "lower strength first"),
        ("noise eps=?", "-1,1", "must not be negative"),
        ("beam-hardening high=?", "0,1", "needs low="),
    ],
)
def test_a_bad_search_is_refused(run, model, image, text, search, cause, tmp_path):
    command = "tolerance", model, image, "--perturb", text, "--search", search, "--min-dice", 0.9
    run(*command, "--out", tmp_path / "out").refused(cause)


def test_overflow_refutes_no_strength():
    """Class 1 always wins in real arithmetic, and both scores overflow."""
    s = Sketch(1, 1, 1, 1, 1)
    s.Conv(s.Abs("x"), np.reshape([1e10, 2e10], (2, 1, 1, 1, 1)), np.array([0.0, 1]))
    limits = {"max_fragility": 0, "options": unet_star.Options(workers=1, timeout=1)}
    report = unet_star.tolerance(s.proto(), np.ones((1, 1, 1)), "noise eps=?", (1e30, 1e30), **limits)
    assert report["tolerance"] == {"proved": None, "refuted": None}


def test_what_real_inputs_did_is_reported_and_no_empty_bound_is(run, model, image, grey, segment, tmp_path):
    search = "--perturb", "noise eps=?", "--search", "60,60", "--min-dice", 0.99
    done = run("tolerance", model, image, *search, "--out", tmp_path / "out")
    result = unet_star.Result.read(tmp_path / "out/refuted")
    seen = json.loads((tmp_path / "out/report.json").read_text("utf-8"))["observed"]
    inputs = (unet_star.witness(tmp_path / "out/refuted", index) for index in range(len(result.witnesses)))
    assert seen["flips"] == np.any([segment(one) != segment(grey) for one in inputs], 0).sum()
    assert seen.items() <= (result.report["observed"] | {"strength": 60}).items() and seen["worst_dice"] < 0.99
    line = f", {seen['inputs']} real inputs flipped {seen['flips']} voxels"
    assert f"at 60{line}" in done.out
    assert f"at 60 input units{line}" in unet_star.report(tmp_path / "out").read_text("utf-8")
    empty = {"analysed": True, "fragility": [0.0, 86.4], "dice": [0.0, 0.95]}
    empty |= {"outcome": "undecided", "reason": "", "observed": None}
    assert wording.probe_bounds(empty) == "the worst Dice with the clean segmentation was 0.9500"
