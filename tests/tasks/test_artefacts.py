"""The families through the commands: proofs against brute force, tiles, specs, and fields that move or change."""

import itertools
import json

import numpy as np
import onnxruntime
import pytest
import SimpleITK as sitk

import unet_star
from specs import perturb
from tests.scale.cases import decide, force_tiles, residual, sketch, volume
from unet_star import Options, Preprocessing
from unet_star.files.scans.subject import read_subject
from unet_star.search.outcomes import Verdict

QUICK = Options(workers=1, device="cpu", timeout=60)
OFFSET, GAIN, BLUR = "offset low=-2 high=2", "gain low=-0.02 high=0.02", "blur sigma=1 low=-0.05 high=0.05"
LINES = [GAIN, BLUR, "ghosting low=0 high=0.025", "ring low=-5 high=5", "streak low=0 high=9 angle=30 count=3"]
FIELD = "field file={} low=-1 high=2"


@pytest.fixture
def measured(tmp_path, grey):
    np.save(path := tmp_path / "my field.npy", np.random.default_rng(2).normal(0, 2, grey.shape[1:]))
    return path


@pytest.mark.parametrize(
    "texts", [*([text] for text in LINES), ["bias-field strength=0.01"], [OFFSET, GAIN], [GAIN, BLUR]], ids=str
)
def test_verdicts_are_complete_and_agree_with_brute_force(model, grey, segment, texts):
    result, members = unet_star.analyze(model, grey, texts, options=QUICK), perturb(grey[None], texts)
    grid = itertools.product(np.linspace(0, 1, 7), repeat=members.parameters)
    flips = np.any([segment(members.realise(np.array(point))) != result.reference for point in grid], 0)
    assert flips.any() and not result.report["counts"]["unknown"]
    assert not flips[result.verdicts == Verdict.ROBUST].any()
    for voxel, index in zip(result.unstable, result.witness_of, strict=True):
        assert segment(members.realise(result.witnesses[index]))[*voxel] != result.reference[*voxel]


@pytest.mark.parametrize(
    "texts",
    [
        ["blur sigma=0.8 low=0 high=0.01"],
        ["ghosting low=0 high=0.01"],
        ["ring radius=5 low=0 high=0.05"],
        ["offset low=0 high=0.04", "gain low=0 high=0.005"],
    ],
    ids=str,
)
def test_tiles_give_the_verdicts_of_the_whole_volume(monkeypatch, texts):
    image = volume((3, 26, 34))
    question = sketch(residual).model().segmenter(image.shape), image, perturb(image, texts)
    whole = decide(question)
    force_tiles(monkeypatch)
    tiled = decide(question)
    assert whole.verdicts.any() and (whole.verdicts != Verdict.UNKNOWN).all() and tiled.units > whole.units
    np.testing.assert_array_equal(tiled.verdicts, whole.verdicts)


@pytest.mark.parametrize("task", ["analyze", "assess"])
def test_a_result_keeps_its_field(run, model, image, measured, tmp_path, task):
    out, kept = tmp_path / "out", np.load(measured)
    command = task, model, image, "--out", out, "--workers", 1, *(("--risk", 0.2) if task == "assess" else ())
    assert run(*command, "--perturb", FIELD.format(measured)).code == 0
    before = unet_star.witness(out)
    np.save(measured, 2 * kept)
    run(*command, "--resume", "--perturb", FIELD.format(measured)).refused("differs in fields")
    measured.unlink()
    assert run("replay", out).code == run("report", out).code == 0
    assert np.array_equal(unet_star.witness(out), before)
    assert run(*command, "--resume", "--perturb", FIELD.format(out / "field-1.npy")).code == 0
    np.save(out / "field-1.npy", -kept)
    assert (replayed := run("replay", out)).code == 1 and "not the one that was verified" in replayed.out


def test_a_cohort_analyses_again_when_its_field_has_changed(run, model, image, measured, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    image.rename(scans / "one.npy")

    def fragility():
        assert run("cohort", model, scans, "--perturb", FIELD.format(measured), "--out", tmp_path / "out").code == 0
        return json.loads((tmp_path / "out/report.json").read_text("utf-8"))["rows"][0]["fragility_high"]

    weak = fragility()
    np.save(measured, 5 * np.load(measured))
    assert fragility() > weak > 0


def test_tolerance_searches_a_field_and_a_length_in_mm(model, grey, measured, tmp_path):
    asked = {"max_fragility": 0.02, "options": QUICK, "preprocessing": Preprocessing(spacing=(2, 2, 2))}
    for number, text in enumerate([f"field file={measured} low=0 high=?", "blur sigma=?mm low=0 high=0.2"]):
        found = unet_star.tolerance(model, grey, text, (0, 8), out := tmp_path / str(number), **asked)["tolerance"]
        assert 0 < found["proved"] < found["refuted"] < 8
        assert not any(part.contradictions for part in unet_star.replay(out))


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones((6, 8, 9)), "has shape (6, 8, 9), which does not broadcast to the image's (6, 8, 10)"),
        (np.ones((2, 1, 6, 8, 10)), "does not broadcast"),
        (np.where(np.eye(8, 10, 3), np.nan, 0), "holds NaN, infinity or a value above 1e+30, first at (0, 3)"),
        (np.ones((8, 10), complex), "not real numbers"),
        (np.array([{}]), "not a .npy file of numbers"),
        (None, "No such file"),
    ],
)
def test_a_bad_field_gets_one_line(run, model, image, tmp_path, array, cause):
    if array is not None:
        np.save(tmp_path / "field.npy", array)
    run("analyze", model, image, "--perturb", FIELD.format(tmp_path / "field.npy"), "--out", tmp_path / "out").refused(
        cause
    )
    assert not (tmp_path / "out").exists()


def written(array, path, spacing=(1, 2, 3), origin=(5, 6, 7), axes=None):
    scan = sitk.GetImageFromArray(np.float32(array))
    scan.SetSpacing(spacing)
    scan.SetOrigin(origin)
    sitk.WriteImage(sitk.DICOMOrient(scan, axes) if axes else scan, str(path))
    return path


def test_a_scan_field_acts_as_if_it_were_added_to_the_scan(grey, tmp_path):
    """It covers a part of the scan, and is stored along other axes."""
    steps, part = (
        Preprocessing(average=3, spacing=(4, 2.5, 1.5), size=(4, 7, 5)),
        np.random.default_rng(3).random((3, 4, 5)),
    )
    added = grey + np.pad(part, ((1, 2), (2, 2), (3, 2)))
    field = written(part, tmp_path / "field.nrrd", origin=(5 + 3, 6 + 4, 7 + 3), axes="SRA")
    clean, wanted = (read_subject(written(one, tmp_path / "scan.nii.gz"), steps) for one in (grey, added))
    got = perturb(clean.image, [f"field file={field} low=1 high=1"], clean.spacing, clean.read_field).realise(
        np.ones(1)
    )
    inside = clean.image != clean.placement.fill
    assert np.allclose(got[inside], wanted.image[inside], atol=1e-3) and abs(got - clean.image).max() > 0.3


@pytest.mark.parametrize(
    ("value", "origin", "is_scan", "cause"),
    [(1, (500, 6, 7), True, "wholly outside"), (np.nan, (5, 6, 7), True, "NaN"), (1, (5, 6, 7), False, "an array")],
)
def test_a_scan_field_that_has_no_place_is_refused(run, model, image, grey, tmp_path, value, origin, is_scan, cause):
    field = written(np.full(grey.shape, value), tmp_path / "field.mha", origin=origin)
    scan = written(grey, tmp_path / "scan.nii.gz") if is_scan else image
    run("analyze", model, scan, "--perturb", FIELD.format(field), "--out", tmp_path / "out").refused(cause)


@pytest.mark.parametrize(
    "first", ["bias-field strength=0.1", "blur sigma=2mm low=-1 high=1", "ghosting low=0 high=0.1"]
)
def test_an_export_counts_the_labels_that_a_member_keeps(model, grey, segment, measured, tmp_path, first):
    texts, spacing = [first, FIELD.format(measured), "ring low=0 high=9"], (1.0, 2.0, 2.0)
    spec = unet_star.spec(
        model, grey, texts, 0.01, tmp_path / "a/spec.vnnlib", preprocessing=Preprocessing(spacing=spacing)
    )
    members = perturb(grey[None], texts, spacing, np.load)
    measured.unlink()
    session = onnxruntime.InferenceSession(unet_star.export(model, spec, tmp_path / "b") / "model.onnx")
    for point in np.random.default_rng(0).random((4, members.parameters), np.float32):
        kept = np.count_nonzero(segment(members.realise(point)) == segment(grey))
        assert session.run(None, {"parameters": point[None]})[0] == kept < grey.size


def test_a_product_is_verified_and_not_exported(run, model, image, tmp_path):
    for share, answer in (0.0, "sat"), (0.2, "unsat"):
        spec = unet_star.spec(model, image, [OFFSET, GAIN], share, tmp_path / "spec.vnnlib", force=True)
        assert run("verify", model, spec, "--workers", 1).out.split()[0] == answer
    run("export", model, spec, "--out", tmp_path / "out").refused("multiplies their parameters")


def test_a_spec_reads_no_field_outside_its_folder(run, model, image, measured, tmp_path):
    spec = unet_star.spec(model, image, OFFSET, 0, tmp_path / "a/spec.vnnlib")
    spec.write_text(spec.read_text("utf-8").replace("offset", f"field file={measured}"))
    run("verify", model, spec).refused("outside the spec's folder")
