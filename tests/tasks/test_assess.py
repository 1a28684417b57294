import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import SimpleITK as sitk
from scipy import stats

import unet_star
from onnx_ops import load_model
from tests.onnx_ops.sketch import Sketch
from tests.tasks.opening import study_of
from unet_star import Assessment, Deployment, Options, Preprocessing, Sampling
from unet_star.results.sample import Sample
from unet_star.study.segmenter import budget
from unet_star.tasks.segmentation.assessment import assessor as task

NOISE = "gaussian-noise sigma=4"
QUICK = {"risk": 0.1, "confidence": 0.9}
FLAGS = "--risk", 0.1, "--confidence", 0.9
PROOF_WORDS = re.compile(
    r"robust|proved|(?<!not a )proof|unstable|misclassified|#00c08b|#e8290b|#ffd21f", re.IGNORECASE
)


def assess(model, image, perturb=NOISE, out=None, **settings):
    return unet_star.assess(model, image, perturb, out, **(QUICK | settings))


def same(first, second):
    assert np.array_equal(first.envelope, second.envelope) and np.array_equal(first.flip_rate, second.flip_rate)
    assert all(first.report[key] == second.report[key] for key in ("likely", "observed", "draws", "risk", "worst_draw"))


def stopped_after(count):
    def watch(made, needed):
        if made == count:
            raise KeyboardInterrupt

    return watch


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_the_command_writes_its_folder_in_words_of_its_own(run, model, image, grey, segment, tmp_path):
    out = tmp_path / "out"
    done = run("assess", model, image, "--perturb", NOISE, "--out", out, *FLAGS)
    report, envelope, rate = (
        json.loads((out / "report.json").read_text("utf-8")),
        *map(np.load, (out / "envelope.npy", out / "flip_rate.npy")),
    )
    assert done.code == 0 and "confidence 90%" in done.out and not (out / "verdicts.npy").exists()
    assert np.array_equal(np.load(out / "reference.npy"), segment(grey))
    assert envelope.dtype == bool and envelope[rate > 0].all() and envelope.sum() == report["likely"]["envelope"]
    assert (report["status"], report["risk"], report["observed"]["flips"]) == ("complete", 0.1, (rate > 0).sum())
    assert run("report", out).code == 0 and (replayed := run("replay", out)).code == 0
    shown = [done.out, replayed.out, (out / "report.html").read_text("utf-8"), json.dumps(report | {"command": ""})]
    assert not PROOF_WORDS.findall(" ".join(shown))


def test_the_figures_of_each_class_are_those_of_the_draws(build, grey, tmp_path):
    mask = (grey // 80).astype(np.uint8)
    result = assess(
        build(classes=3), grey, out=tmp_path / "out", mask=mask, preprocessing=Preprocessing(spacing=(1, 2, 5))
    )
    network = load_model(build(classes=3)).segmenter((1, *grey.shape))
    draws = [network.segment(unet_star.witness(tmp_path / "out", i))[0] for i in range(result.report["draws"])]
    assert np.allclose(result.flip_rate, np.mean([draw != result.reference for draw in draws], 0))
    seen, likely = result.report["observed"], result.report["likely"]
    groups = zip([[1, 2], [1], [2]], [seen, *seen["classes"]], [likely, *likely["classes"]], strict=True)
    for labels, observed, bound in groups:
        own, clean, truth = np.isin(draws, labels), np.isin(result.reference, labels), np.isin(mask, labels)
        sizes, with_mask = own.sum((1, 2, 3)).tolist(), [dice(one, truth) for one in own]
        assert observed["voxels"] == [min(sizes), max(sizes)] and observed["ml"][0] == pytest.approx(min(sizes) / 100)
        assert bound["dice_at_least"] <= observed["worst_dice"] == min(dice(one, clean) for one in own) < 1
        assert observed["dice_with_mask"] == [min(with_mask), max(with_mask)]
        for key in "voxels", "dice_with_mask":
            assert bound[key][0] <= observed[key][0] <= observed[key][1] <= bound[key][1]
    worst = network.segment(unet_star.witness(tmp_path / "out"))[0]
    least = min(dice(worst == label, result.reference == label) for label in (1, 2))
    assert least == min(one["worst_dice"] for one in seen["classes"]) and result.report["scores"] == 4
    voxel = tuple(np.argwhere(result.flip_rate)[0])
    assert network.segment(unet_star.witness(tmp_path / "out", voxel=voxel))[0][voxel] != result.reference[voxel]


def test_a_seed_gives_one_result_for_any_workers_and_across_a_stop(model, grey, tmp_path):
    whole = assess(model, grey, options=Options(workers=1))
    same(whole, assess(model, grey, options=Options(workers=3)))
    assert not np.array_equal(whole.flip_rate, assess(model, grey, seed=1).flip_rate)
    part = assess(model, grey, out=tmp_path / "out", on_progress=stopped_after(20)).report
    assert (part["status"], part["draws"], part["pilot"]) == ("timeout", 20, 4) and "--resume" in part["advice"][0]
    assert stats.binom.cdf(2, 16, part["risk"]) == pytest.approx(0.1)
    made = []
    same(whole, assess(model, grey, out=tmp_path / "out", resume=True, on_progress=lambda n, _: made.append(n)))
    assert made[0] == 21
    same(assess(model, grey, risk=0.05), assess(model, grey, out=tmp_path / "out", resume=True, risk=0.05))
    with pytest.raises(ValueError, match="differs in seed"):
        assess(model, grey, out=tmp_path / "out", resume=True, seed=1)


def test_a_run_that_dies_leaves_its_last_saved_draws(model, grey, tmp_path, monkeypatch):
    monkeypatch.setattr(task, "SAVE_EVERY", 0)
    with pytest.raises(ZeroDivisionError):
        assess(model, grey, out=tmp_path / "out", on_progress=lambda made, _: 1 / (made - 4))
    assert len(Assessment.read(tmp_path / "out").sample) == 3


def test_no_time_gives_no_guarantee(run, model, image, tmp_path):
    done = run("assess", model, image, "--perturb", NOISE, "--out", tmp_path / "out", "--timeout", 1e-9)
    result = Assessment.read(tmp_path / "out")
    assert done.code == 0 and "too few draws" in done.out and result.envelope.all()
    assert (result.report["risk"], result.report["likely"]) == (1, None)
    assert run("report", tmp_path / "out").code == run("replay", tmp_path / "out").code == 0
    run("witness", tmp_path / "out", "--out", tmp_path / "worst.npy").refused("no draw")
    assert run("assess", model, image, "--perturb", NOISE, "--out", tmp_path / "out", "--resume", *FLAGS).code == 0


def test_ray_gives_the_same_result(model, grey):
    pytest.importorskip("ray", reason="needs the ray extra")
    same(assess(model, grey), assess(model, grey, options=Options(ray="local", workers=2)))


def test_motion_is_judged_against_the_moved_reference():
    image, s = np.full((10, 10, 10), -1.0), Sketch(1, 1, 10, 10, 10)
    image[3:7, 3:7, 3:7] = 1
    result = assess(s.proto(s.Identity("x")), image, "translation pixels=0,0,2", mask=image > 0)
    likely = result.report["likely"]
    assert (likely["envelope"], likely["dice_at_least"], likely["dice_with_mask"]) == (0, 1, [1, 1])


def test_bare_labels_get_an_envelope_along_their_boundary():
    s, image = Sketch(1, 1, 4, 4, 60), np.broadcast_to(np.arange(60.0) - 29.5, (4, 4, 60))
    result = assess(s.proto(s.Cast(s.Greater("x", 0.0), to=2)), image, "gaussian-noise sigma=1")
    assert result.envelope[..., 29:31].all() and not result.envelope[..., np.r_[:20, 40:60]].any()


@pytest.mark.parametrize(
    "deployment", [Deployment(labels="regions"), Deployment(window=(4, 4, 4), blend="nnunet", mirror="x")]
)
def test_a_scan_is_read_and_deployed_as_analyze_does(build, grey, deployment, tmp_path):
    scan = sitk.GetImageFromArray(4.0 * grey - 200)
    scan.SetSpacing((1, 2, 3))
    sitk.WriteImage(scan, tmp_path / "scan.nii.gz")
    question = build(classes=3), tmp_path / "scan.nii.gz"
    steps = Preprocessing(clip=(0, 600), scale=(50, 200), hounsfield=True)
    result = assess(*question, "noise eps=40", tmp_path / "out", preprocessing=steps, deployment=deployment)
    network = study_of(*question, None, steps, deployment).segmenter.network
    assert np.array_equal(result.reference, network.segment(result.subject.image)[0])
    flips = network.segment(unet_star.witness(tmp_path / "out"))[0] != result.reference
    assert flips.sum() == result.sample.counts[result.report["worst_draw"]][0] > 0
    assert ("regions" in result.report["likely"]) == (not deployment.window)
    for name in "envelope", "witness":
        assert sitk.ReadImage(tmp_path / f"out/{name}.nii.gz").GetSpacing() == (1, 2, 3)
    assert not unet_star.replay(tmp_path / "out")[0].contradictions


def test_a_torch_module_and_a_flat_image_keep_their_shape():
    import torch

    torch.manual_seed(0)
    result = assess(torch.nn.Conv2d(1, 2, 3, padding=1), np.random.default_rng(0).normal(0, 9, (8, 9)))
    assert result.report["output_shape"] == (8, 9) and result.flip_rate.any()


def test_an_inference_that_does_not_fit_is_tiled_or_refused(monkeypatch):
    monkeypatch.setattr(budget, "RUNTIME", 0)
    monkeypatch.setattr(budget, "TORCH", 0)
    image, tight = np.random.default_rng(0).normal(0, 20, (24, 24, 24)), Options(memory=0.006)
    s = Sketch(1, 1, *"zyx")
    wide = s.Relu(s.conv("x", 1, 64))
    local = s.proto(s.ArgMax(s.conv(wide, 64, 2, kernel=1), axis=1))
    (study := study_of(local, image, tight)).prepare()
    assert len(study.segmenter._runner.tiles.places) > 1
    same(assess(local, image, risk=0.5), assess(local, image, risk=0.5, options=tight))
    for size in (24, "y", "x"), (24, 24, 24):
        s.inputs["x"] = 1, 1, *size
        same(
            assess(local, image, risk=0.5), assess(s.proto(local.graph.output[0].name), image, risk=0.5, options=tight)
        )
    with pytest.raises(ValueError, match=r"needs --memory .* cannot be tiled exactly: .* normalises"):
        assess(s.proto(s.InstanceNormalization(wide, np.ones(64), np.ones(64))), image, options=tight)
    monkeypatch.setattr(budget, "LARGE_INFERENCE", 0)
    monkeypatch.setattr(budget, "MOST_REPEATS", 1)
    with pytest.raises(ValueError, match=r"needs --memory .* even in tiles"):
        assess(local, image, options=tight)


def test_torch_is_not_imported(model, image, tmp_path):
    words = ["assess", model, image, "--perturb", NOISE, "--out", tmp_path / "out", *FLAGS]
    script = "import sys; sys.modules['torch'] = None; from unet_star.cli import main; sys.exit(main(sys.argv[1:]))"
    assert not subprocess.run(
        [sys.executable, "-c", script, *map(str, words)], cwd=Path(__file__).parents[2]
    ).returncode


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["assess", "--risk", 1], "between 0 and 1"),
        (["assess", "--risk", 1e-9], "give a larger --risk"),
        (["assess", "--seed", -1], "0 or more"),
        (["assess", "--memory", 0.1], "needs --memory"),
        (["assess", "--output", "mask"], "no output 'mask'"),
        (["analyze"], "assess"),
        (["spec", "--max-changed", 0], "assess"),
        (["tolerance", "--search", "0,1", "--min-dice", 0.9, "--risk", 0.1], "needs --assess"),
    ],
)
def test_bad_input_gets_one_line(run, model, image, tmp_path, words, cause):
    run(words[0], model, image, "--perturb", NOISE, "--out", tmp_path / "out", *words[1:]).refused(cause)
    assert not (tmp_path / "out").exists()


def test_replay_finds_an_edited_result(model, grey, tmp_path):
    result = assess(model, grey, out=(out := tmp_path / "out"))
    np.save(out / "envelope.npy", np.zeros_like(result.envelope))
    report = json.loads((out / "report.json").read_text("utf-8"))
    (out / "report.json").write_text(json.dumps(report | {"risk": 0.001}))
    found = " ".join(unet_star.replay(out)[0].contradictions)
    assert "outside the envelope" in found and "report's risk does not follow" in found


def test_an_assessment_of_an_earlier_revision_is_read_and_made_again(tmp_path):
    out = shutil.copytree(Path(__file__).parent / "fixtures/assessment-1", tmp_path / "out")
    assert not unet_star.replay(out)[0].contradictions
    question, before = (out / "model.onnx", out / "image.npy"), Assessment.read(out)
    assert "earlier release" in before.report["warnings"][0] and before.sample.width == 5
    resumed = assess(*question, out=out, resume=True)
    assert np.array_equal(resumed.sample.figures, assess(*question).sample.figures)
    assert "nothing was taken over" in resumed.report["advice"][0] and not unet_star.replay(out)[0].contradictions
    np.savez(tmp_path / "later.npz", format=4)
    with pytest.raises(ValueError, match="has format 4"):
        Sample.read(tmp_path / "later.npz")


@pytest.mark.parametrize("limit", [{"min_dice": 0.95}, {"max_fragility": 0.3}])
def test_tolerance_finds_a_strength_whose_bounds_keep_the_limit(model, grey, limit, tmp_path):
    out = tmp_path / "out"
    report = unet_star.tolerance(
        model, grey, "gaussian-noise sigma=?", (0, 50), out, assess=Sampling(0.2, 0.8), **limit
    )
    kept, broken = (Assessment.read(out / name).report for name in ("likely", "exceeded"))
    assert 0 < report["tolerance"]["likely"] < report["tolerance"]["exceeded"] < 50 and report["status"] == "complete"
    assert kept["confidence"] == pytest.approx(0.99) and kept["inputs"]["seed"] != broken["inputs"]["seed"]
    if "min_dice" in limit:
        assert broken["observed"]["worst_dice"] < 0.95 <= kept["observed"]["worst_dice"]
        assert kept["draws"] == 21 > broken["draws"] and kept["design"]["limits"] == limit  # 0.8^21 < 0.01 < 0.8^20
    else:
        assert kept["likely"]["envelope"] <= 0.3 * kept["clean"]["voxels"] < broken["observed"]["flips"]
    assert not PROOF_WORDS.findall(unet_star.report(out).read_text("utf-8"))
    assert [one.contradictions for one in unet_star.replay(out)] == [(), ()]


def test_tolerance_checks_its_low_end_if_all_else_fails(run, model, image, tmp_path):
    search = "--perturb", "gaussian-noise sigma=?", "--search", "40,50", "--min-dice", 0.999
    done = run("tolerance", model, image, *search, "--assess", *FLAGS, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/report.json").read_text("utf-8"))["tolerance"] == {
        "likely": None,
        "exceeded": 40,
    }
    assert done.code == 0 and not PROOF_WORDS.findall(done.out + done.err)


def test_a_cohort_is_assessed_gated_and_continued(run, grey, tmp_path):
    s, out = Sketch(1, 1, *"zyx", dtype=np.float16), tmp_path / "out"
    onnx.save(s.proto(s.Sin(s.Div("x", 50.0))), model := tmp_path / "half.onnx")
    (scans := tmp_path / "scans").mkdir()
    np.save(scans / "=<b>.npy", grey)
    command = "cohort", model, scans, "--perturb", NOISE, "--out", out, "--fail-above", 5, "--workers", 1
    assert run(*command, "--assess", *FLAGS, "--timeout", 1e-9).code == 1
    done = run(*command, "--assess", *FLAGS)
    (row,) = csv.DictReader((out / "cohort.csv").read_text("utf-8").splitlines())
    alone = assess(model, grey).report
    assert (done.code, row["scan"], row["status"]) == (0, "'=<b>.npy", "complete")
    assert (int(row["envelope"]), int(row["observed_flips"])) == (
        alone["likely"]["envelope"],
        alone["observed"]["flips"],
    )
    page = unet_star.report(out).read_text("utf-8")
    assert "<b>" not in page and not PROOF_WORDS.findall(page + done.out + ",".join(row))
