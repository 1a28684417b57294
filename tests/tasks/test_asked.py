"""--region: the verdicts inside are those of the whole question, and nothing outside is ever robust."""

import csv
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

import unet_star
from specs import perturb
from tests.tasks.figures import measure
from tests.tasks.opening import study_of
from unet_star import Options, Result
from unet_star.search.voxels import frontiers_of
from unet_star.tiling import scan as tiling
from unet_star.tiling.planning import star_plan

BEAM, BOX = "beam-hardening low=0 high=20", "1:4,:,2:7"
ONE = Options(workers=1)


@pytest.fixture
def box(grey):
    asked = np.zeros(grey.shape, bool)
    asked[1:4, :, 2:7] = True
    return asked


@pytest.fixture
def ragged(box):
    return box & (np.random.default_rng(2).random(box.shape) < 0.6)


@pytest.mark.parametrize("is_tiled", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "beam-hardening low=10 high=20",
        "noise eps=3",
        "patch corner=0,0,0 size=3 low=0 high=255",
        "patch corner=5,7,9 size=1 low=0 high=255",
        "translation pixels=0,0,0.1",
    ],
)
def test_the_region_has_the_verdicts_of_the_whole_and_the_rest_has_none(
    build, grey, ragged, text, is_tiled, monkeypatch, tmp_path
):
    whole = unet_star.analyze(build(3), grey, text, options=ONE)
    monkeypatch.setattr(tiling, "SMALL", 0 if is_tiled else tiling.SMALL)
    unet_star.analyze(build(3), grey, text, tmp_path / "out", region=ragged, options=ONE)
    result = Result.read(tmp_path / "out")
    counts, seen = result.report["counts"], result.report["observed"]
    assert (result.verdicts[~ragged] == 3).all() and (result.verdicts == whole.verdicts)[ragged].all()
    assert (counts["not_asked"], counts["unknown"]) == ((~ragged).sum(), (whole.verdicts[ragged] == 3).sum())
    assert (
        counts["robust"] == (result.verdicts == 0).sum()
        and counts["of_interest"] == (whole.reference > 0)[ragged].sum()
    )
    assert seen["flips"] == counts["unstable"] + counts["misclassified"] and seen["voxels"][1] <= ragged.sum()
    assert result.report["dice_at_least"] <= seen["worst_dice"] and result.report["status"] == "complete"
    assert (np.load(tmp_path / "out/asked.npy") == ragged).all() and not unet_star.replay(tmp_path / "out")[
        0
    ].contradictions


def test_tiles_are_cut_to_the_region_and_owe_only_its_voxels(model):
    image, asked = np.zeros((70, 70, 70), np.float32), np.zeros((70, 70, 70), bool)
    asked[30:33, 10, 40], asked[31, 12, 44] = True, True
    scan = tiling.TileableScan(
        study_of(model, image).segmenter.network,
        image[None],
        perturb(image[None], [BEAM]),
        resources=ONE.resources,
        asked=asked,
    )
    (tile,) = star_plan(scan).tiles
    assert tile.core == np.s_[30:33, 10:13, 40:45] and image[tile.crop].size < 400
    assert len(frontiers_of(scan, asked.view(np.uint8), [tile])[0].ledger.units[0].questions) == 4


def test_the_figures_are_those_of_the_segmentations_cut_to_the_region():
    reference, verdicts = np.uint8([[[1, 1, 1, 0, 0, 1, 1, 0]]]), np.uint8([[[0, 0, 2, 3, 0, 3, 3, 3]]])
    figures = measure(reference, verdicts, 2, mask=reference, asked=np.arange(8).reshape(1, 1, 8) < 5)
    assert figures["fragility"] == [1 / 3, 2 / 3] and figures["volume"]["voxels"] == [2, 4]
    assert figures["dice_with_mask"]["clean"] == 1 and figures["distance"]["hausdorff"] == 1


def test_a_checkpoint_serves_its_own_region_alone(model, grey, box, tmp_path):
    early = Options(workers=1, timeout=1e-9)
    assert unet_star.analyze(model, grey, BEAM, tmp_path / "out", region=BOX, options=early).report["counts"]["unknown"]
    kept = Options(workers=1, checkpoint=(tmp_path / "kept"))
    shutil.copy(tmp_path / "out/checkpoint", kept.checkpoint)
    for other in None, "1:5,:,2:7":
        with pytest.raises(ValueError, match="differs in region"):
            unet_star.analyze(model, grey, BEAM, tmp_path / "out", region=other, resume=True)
        with pytest.raises(ValueError, match="another region"):
            unet_star.analyze(model, grey, BEAM, region=other, options=kept)
    resumed = unet_star.analyze(model, grey, BEAM, tmp_path / "out", region=box, resume=True)
    assert (resumed.verdicts == np.where(box, unet_star.analyze(model, grey, BEAM).verdicts, 3)).all()


def test_a_mask_is_placed_by_its_geometry(run, model, grey, box, tmp_path):
    scan, mask = sitk.GetImageFromArray(grey), sitk.GetImageFromArray(box.astype(np.uint8) * 7)
    sitk.WriteImage(scan, tmp_path / "scan.nii")
    sitk.WriteImage(sitk.DICOMOrient(mask[1:, :, :5], "SRA"), tmp_path / "mask.nrrd")
    words = "--region", tmp_path / "mask.nrrd", "--size", "6,6,10", "--out", tmp_path / "out"
    done = run("analyze", model, tmp_path / "scan.nii", "--perturb", BEAM, *words)
    asked, verdicts = (
        sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / f"out/{n}.nii.gz")) for n in ("asked", "verdicts")
    )
    box[:, [0, -1]] = False  # which the model's grid leaves out
    assert (asked == box).all() and ((verdicts == 3) == ~box).all()
    assert "mask.nrrd, 90 voxels" in done.out and "0 unknown; 270 not asked" in done.out and "Next" not in done.out


@pytest.mark.parametrize(
    ("region", "cause"),
    [
        ("1:4,2:3", "START:STOP"),
        ("1,2,3", "START:STOP"),
        ("4:4,:,:", "along z"),
        (":,:,0:11", "<= 10 along x"),
        ("missing.npy", "neither a file nor a box"),
        (np.ones((6, 8, 9)), "has shape"),
        (np.zeros((6, 8, 10)), "marks no voxel"),
        (np.full((6, 8, 10), np.nan), "real numbers"),
    ],
)
def test_a_bad_region_is_refused(run, model, image, tmp_path, region, cause):
    if not isinstance(region, str):
        np.save(tmp_path / "region.npy", region)
        region = tmp_path / "region.npy"
    run("analyze", model, image, "--perturb", BEAM, "--region", region, "--out", tmp_path / "out").refused(cause)


def test_a_tolerance_is_the_regions(model, grey, ragged, segment, cup, tmp_path):
    search = "beam-hardening low=0 high=?", (0, 200), tmp_path / "out"
    found = unet_star.tolerance(model, grey, *search, max_fragility=0.1, region=ragged, options=ONE)["tolerance"]
    size = (segment(grey) > 0)[ragged].sum()
    flips = {name: (segment(grey - at * cup) != segment(grey))[ragged].sum() / size for name, at in found.items()}
    assert flips["proved"] <= 0.1 < flips["refuted"] and found["refuted"] < 1.02 * found["proved"]
    assert all((Result.read(tmp_path / "out" / name).verdicts[~ragged] == 3).all() for name in found)
    assert not any(one.contradictions for one in unet_star.replay(tmp_path / "out"))


def test_an_assessment_says_nothing_of_the_rest(model, grey, box, tmp_path):
    result = unet_star.assess(
        model, grey, "gaussian-noise sigma=4", tmp_path / "out", region=BOX, risk=0.2, confidence=0.8
    )
    likely = result.report["likely"]
    assert result.envelope[~box].all() and 0 < likely["envelope"] == result.envelope[box].sum() < box.sum()
    assert result.report["clean"]["voxels"] == (result.reference > 0)[box].sum() <= likely["voxels"][1] < box.sum()
    assert not unet_star.replay(tmp_path / "out")[0].contradictions


def test_a_cohort_takes_a_mask_for_each_scan(run, model, grey, box, tmp_path):
    for path, array in {"scans/a": grey, "scans/b": grey, "regions/a_liver": box}.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        np.save(tmp_path / path, array)
    command = "cohort", model, tmp_path / "scans", "--perturb", BEAM, "--workers", 1, "--out", tmp_path / "out"
    run(*command, "--region", "0:99,:,:").refused("along z")
    assert "region alone" in run(*command, "--region", tmp_path / "regions", "--fail-above", 1).out
    first, second = csv.DictReader((tmp_path / "out/cohort.csv").read_text("utf-8").splitlines())
    assert (first["not_asked"], first["unknown"], first["gate"]) == ("360", "0", "passed")
    assert second["gate"] == "undecided" and "no mask" in second["cause"]
    run(*command).refused("differs in region")


def test_a_scan_does_not_borrow_the_masks_of_another(model, grey, box, tmp_path):
    for path, array in {"scans/p_jones": grey, "scans/p_smith": grey, "masks/p_smith": box}.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        np.save(tmp_path / path, array)
    question, options = (model, tmp_path / "scans", BEAM), unet_star.Options(workers=1)
    rows = unet_star.cohort(*question, tmp_path / "a", region=tmp_path / "masks", fail_above=1, options=options)["rows"]
    assert [row["gate"] for row in rows] == ["undecided", "passed"]
    rows = unet_star.cohort(*question, tmp_path / "b", masks=tmp_path / "masks", options=options)["rows"]
    assert [row["dice_with_mask_low"] is None for row in rows] == [True, False]
