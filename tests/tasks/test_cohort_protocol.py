"""A protocol over a cohort: its statistics, its comparison of two models, its resuming and its files."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import unet_star
from tests.tasks.test_defaults import lines, organ, scan
from unet_star.execution.pool import Pool
from unet_star.study.groups import UNLISTED, Groups
from unet_star.tasks.segmentation.cohort import loop

FIXTURE = Path(__file__).parent / "fixtures/cohort-protocol-3"
SETTINGS = {"options": unet_star.Options(workers=1), "deployment": unet_star.Deployment(names=["kidney", "tumour"])}
PROTOCOL = """format = 2
name = 'Release "3" </style>'
risk = 0.2
confidence = 0.8

[limits]
min_dice = 0.9
min_surface_dice = 0.9
surface_tolerance = 0.5

[limits.tumour]
max_lesions_lost = 0

[[artefact]]
name = "Drift"
perturb = "offset low=-5 high=5"

[[artefact]]
name = "Noise"
perturb = "gaussian-noise sigma=0.1"
"""


def write_inputs():
    """The new model finds a tumour from 150 on, and the old one from 140."""
    Path(lines([0, 1, 2], [0, -50, -200])).rename("new.onnx")
    Path(lines([0, 1, 2], [0, -50, -190])).rename("old.onnx")
    scan(organ(100, 200), "scans/a.nii.gz")
    scan(organ(110, 200), "scans/b.nii.gz")
    Path("protocol.toml").write_text(PROTOCOL)


def add_faint_tumour():
    scan(organ(100, 152), "scans/c.nii.gz")


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    (tmp_path / "Mrs Smith").mkdir()
    monkeypatch.chdir(tmp_path / "Mrs Smith")
    monkeypatch.setattr(loop, "_local_pool", lambda resources, jobs: Pool(resources))  # new processes start slowly
    write_inputs()


def cohort(model="new.onnx", out="out", **settings):
    return unet_star.cohort(model, "scans", out=out, protocol="protocol.toml", **SETTINGS | settings)


def table(out="out"):
    with Path(out, "structures.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def answers(cells):
    return {(one["artefact"], one["structure"]): (one.get("outcome") or one["answer"], one["kind"]) for one in cells}


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("out").glob("*/report.json")}


def test_each_scan_gets_each_kind_of_answer_and_every_measure(run):
    add_faint_tumour()
    words = "cohort", "new.onnx", "scans", "--protocol", "protocol.toml", "--names", "kidney,tumour", "--workers", 1
    assert run(*words, "--out", "out").code == 1
    rows = {(row["scan"][0], row["artefact"], row["structure"]): row for row in table()}
    assert len(rows) == len(table()) == 12
    kinds = {key: (row["outcome"], row["kind"]) for key, row in rows.items()}
    assert kinds["a", "Drift", "tumour"] == kinds["c", "Drift", "kidney"] == ("passed", "proved")
    assert kinds["c", "Noise", "tumour"] == ("passed", "statistical")
    assert kinds["c", "Drift", "tumour"] == ("failed", "observed")
    lost, kidney = rows["c", "Drift", "tumour"], rows["c", "Drift", "kidney"]
    assert (lost["observed_lesions_lost"], lost["observed_surface_dice"], lost["bound_dice"]) == ("1", "0.0", "")
    assert float(lost["observed_added_path_length_mm"]) == 2 and kidney["bound_lesions_lost"] == "0"
    assert float(kidney["bound_surface_dice"]) <= float(kidney["observed_surface_dice"]) < 1
    assert float(kidney["bound_mean_distance_mm"]) >= float(kidney["observed_mean_distance_mm"]) > 0


def test_pooled_draws_are_independent_shared_by_both_models_and_about_no_one_scan():
    shutil.copy("scans/a.nii.gz", "scans/twin.nii.gz")
    report = cohort(versus="old.onnx", pooled=True)
    assert report["outcome"] == "passed" and {cell["draws"] for cell in report["grid"]} == {9}  # 8 would do
    assert {(row["outcome"], row["kind"], row["scope"], row["bound_dice"]) for row in table()} == {
        ("passed", "statistical", "cohort", "")
    }
    own, other, twin = (unet_star.witness(f"out/{name}/02-noise-assessment", 1) for name in ("a", "a.versus", "twin"))
    assert (own == other).all() and (own != twin).all()
    assert (report["versus"]["answer"], report["versus"]["kind"]) == ("no worse", "statistical")
    assert "not about each scan" in Path("out/report.html").read_text("utf-8")
    stored = sorted(str(path) for path in Path("out").rglob("*.onnx"))
    assert stored == ["out/shared-model-versus/model.onnx", "out/shared-model/model.onnx"]


@pytest.mark.parametrize("fault", ["fails", "is empty", "is damaged", "has no mask"])
def test_one_scan_that_does_not_keep_its_share_leaves_no_guarantee(fault):
    masks = None
    if fault == "has no mask":
        masks = Path(scan(np.uint8(organ(1, 2)), "masks/a.nii.gz")).parent
        Path("protocol.toml").write_text(PROTOCOL.replace("min_dice = 0.9", "min_dice_with_mask = 0"))
    elif fault == "is damaged":
        Path("scans/c.nii.gz").write_text("no scan")
    else:
        scan(organ(100, 152) * (fault == "fails"), "scans/c.nii.gz")
    report = cohort(pooled=True, masks=masks)
    drift = [row for row in table() if row["artefact"] == "Drift"]
    assert report["outcome"] == ("failed" if fault == "fails" else "undecided")
    assert not [row for row in drift if row["outcome"] == "passed" or row["kind"] == "statistical"]
    assert all("no guarantee" in row["reason"] for row in drift if row["scan"] == "a.nii.gz")


def test_a_run_that_was_interrupted_passes_nothing_and_goes_on():
    def interrupt(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cohort(pooled=True, on_row=interrupt)
    assert {row["outcome"] for row in table()} == {"undecided"}
    first = stamps()
    assert cohort(pooled=True)["outcome"] == "passed" and len(first) == 1 and first.items() < stamps().items()


def test_resuming_keeps_a_share_only_for_the_same_scans_and_leaves_no_stale_part():
    add_faint_tumour()
    seeds = [one["seed"] for one in cohort(pooled=True)["scans"]]
    before = stamps()
    assert unet_star.dry_run(cohort, pooled=True).draws == 0
    assert cohort(pooled=True)["outcome"] == "failed" and stamps() == before
    Path("scans/c.nii.gz").unlink()
    report = cohort(pooled=True)
    assert report["outcome"] == "passed" and {one["seed"] for one in report["scans"]}.isdisjoint(seeds)
    assert {row["draws"] for row in report["rows"]} == {4} and not Path("out/c").exists()
    Path("protocol.toml").write_text(PROTOCOL.replace("lost = 0", "lost = 0\nmax_lesions_gained = 0"))
    assert {row["draws"] for row in cohort(pooled=True, risk=0.1)["rows"]} == {8}
    with pytest.raises(unet_star.InputError, match="differs in pooled"):
        cohort()


def test_the_comparison_names_the_structure_that_got_worse():
    add_faint_tumour()
    worse = cohort(versus="old.onnx", pooled=True)["versus"]
    assert (worse["answer"], worse["kind"]) == answers(worse["cells"])["Drift", "tumour"] == ("worse", "observed")
    assert answers(worse["cells"])["Drift", "kidney"] == ("undecided", None)
    paired = next(cell["paired"] for cell in worse["cells"] if cell["answer"] == "worse")
    assert paired == {"inputs": 12, "lower": 1, "higher": 0, "largest_drop": 1}
    better = cohort("old.onnx", "better", versus="new.onnx", pooled=True)
    assert (better["outcome"], better["versus"]["answer"]) == ("passed", "no worse")
    same = cohort(out="same", versus="new.onnx", pooled=True)
    assert answers(same["versus"]["cells"])["Drift", "tumour"] == ("both fail", "observed")


def test_the_dice_with_a_mask_is_shown_without_a_limit():
    scan(np.uint8(np.roll(organ(1), 2, 0)), "masks/a.nii.gz")
    cohort(pooled=True, masks="masks")
    seen = {row["scan"]: row["observed_dice_with_mask"] for row in table() if row["structure"] == "kidney"}
    assert float(seen["a.nii.gz"]) == pytest.approx(64 / 126) and seen["b.nii.gz"] == ""
    assert "No limit holds it" in (page := Path("out/report.html").read_text("utf-8")) and "no mask for b.nii" in page


@pytest.mark.parametrize(
    ("old", "new", "words", "cause"),
    [
        ("tumour", "liver", [], "'liver', and the model's structures are kidney, tumour"),
        ("surface_tolerance = 0.5", "", [], "needs a surface_tolerance"),
        ("min_dice = 0.9", "min_dice_with_mask = 0.9", [], "needs --masks"),
        ("min_dice = 0.9", "max_fragility = 0.1", ["--pooled"], "no limit on fragility"),
        ("risk", 'units = "HU"\nrisk', [], "in HU"),
        ("", "", ["--versus", "gone.onnx"], "gone.onnx"),
        ("", "", ["--min-dice", 0.9], "protocol's file"),
        ("", "", ["--groups", "protocol.toml"], "row of headings"),
    ],
)
def test_bad_input_is_refused_before_any_work(old, new, words, cause, run):
    Path("protocol.toml").write_text(PROTOCOL.replace(old, new))
    command = "cohort", "new.onnx", "scans", "--protocol", "protocol.toml", "--names", "kidney,tumour"
    run(*command, *words, "--out", "out").refused(cause)
    assert not Path("out").exists()


def test_a_plain_cohort_takes_the_contour_measures_for_a_limit(run):
    add_faint_tumour()
    words = "cohort", "new.onnx", "scans", "--perturb", "offset low=-5 high=5", "--workers", 1, "--out"
    run(*words, "out", "--pooled").refused("needs --protocol")
    for out, more in ("proved", []), ("drawn", ["--assess", "--risk", 0.3, "--fail-above", 9]):
        assert run(*words, out, "--max-lesions-lost", 0, *more).code == 1
        rows = json.loads(Path(out, "report.json").read_text("utf-8"))["rows"]
        assert [(row["gate"], row["lesions_lost"]) for row in rows] == [("passed", 0), ("passed", 0), ("failed", 1)]
        assert run("replay", out).code == 0


def test_a_stored_folder_opens_and_its_document_has_working_links_and_no_folders(run):
    folder = shutil.copytree(FIXTURE, Path("stored").absolute())
    assert run("replay", folder).code == run("report", folder).code == 0
    assert "new.onnx is worse than old.onnx (observed)" in (page := (folder / "report.html").read_text("utf-8"))
    assert "c/01-drift-assessment/report.html" in page and page.count("</style>") == 1
    shutil.copy(folder / "protocol.toml", "protocol.toml")  # of format 2
    add_faint_tumour()
    Path("scans/d.nii").write_text("no scan")
    paths = [Path(name).absolute() for name in ("new.onnx", "scans", "protocol.toml", "out")]
    unet_star.cohort(*paths[:2], protocol=paths[2], out=paths[3], pooled=True, **SETTINGS)
    for file in *folder.rglob("report.html"), *Path("out").rglob("report.html"), Path("out/structures.csv"):
        text = file.read_text("utf-8")
        assert "Smith" not in text
        assert all((file.parent / link).is_file() for link in re.findall(r'<a href="([^"#]+)"', text)), file


SCANS = [Path(name) for name in ("p1_ct.nii.gz", "p2_ct.nii.gz", "p3.nii", "p3.nrrd")]


@pytest.mark.parametrize(
    "text",
    [
        "scan,site\np1_ct.nii.gz,Malmö\np2_ct,Malmö\n",
        '\ufeffOur scans\r\n\r\nsite;Scan;\r\n"Malmö";P1;\r\n;;\r\n MALMÖ ;p2;\r\nLund;p9;\r\n',
        "scan\tsite\np1\tMalmö\0\np2\tMalmö\np2\tMalmö",
    ],
)
def test_groups_are_read_as_spreadsheets_save_them(text):
    Path("groups.csv").write_bytes(text.encode())
    groups = Groups.read(Path("groups.csv"), SCANS)
    assert list(groups.by_column["site"].values()) == ["Malmö", "Malmö", UNLISTED, UNLISTED]
    assert "no group to 2 scans" in groups.warnings[0]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("p3,A", "may be p3.nii or"), ("p1,A\np1_ct,B", "second group"), ("p1,A, B", "no heading"), ("q,A", "none of")],
)
def test_ambiguous_groups_are_refused(rows, cause):
    Path("groups.csv").write_text(f"scan,site\n{rows}")
    with pytest.raises(unet_star.InputError, match=cause):
        Groups.read(Path("groups.csv"), SCANS)


def test_an_artefact_that_a_scan_cannot_have_keeps_it_from_passing():
    shutil.rmtree("scans")
    Path("scans").mkdir()
    np.save("scans/a.npy", organ(100, 200))
    np.save("scans/b.npy", organ(100, 200))
    Path("protocol.toml").write_text('extends = "mr"\nrisk = 0.9\nconfidence = 0.1\n[limits]\nmin_dice = 0')
    report = cohort(pooled=True)
    untested = {cell["artefact"] for cell in report["grid"] if cell["outcome"] != "passed"}
    assert report["outcome"] == "undecided" and untested == {"Coarse slices", "Motion"}
    before = stamps()
    assert cohort(pooled=True)["grid"] == report["grid"] and stamps() == before


def with_limits(limits):
    drift = '[[artefact]]\nname = "Drift"\nperturb = "offset low=-5 high=5"\n'
    Path("protocol.toml").write_text("format = 2\nrisk = 0.2\nconfidence = 0.8\n" + limits.format(drift=drift))


def test_an_artefacts_limit_overrides_that_of_a_structure_in_any_spelling():
    add_faint_tumour()
    with_limits("[limits.tumour]\nmin_dice = 0\n{drift}[artefact.limits.Tumour]\nmin_dice = 0.99")
    kidney, tumour = cohort()["grid"]
    assert (tumour["outcome"], kidney["kind"]) == ("failed", None)  # and the kidney has no limit to be proved
    assert "No limit" in Path("out/report.html").read_text("utf-8")
    with_limits("[limits.tumour]\nmin_dice = 0\n[limits.Tumour]\nmin_dice = 0.99\n{drift}")
    with pytest.raises(ValueError, match="same structure"):
        cohort(out="twice")


@pytest.mark.parametrize(("table", "outcome"), [("limits", "passed"), ("limits.tumour", "undecided")])
def test_a_model_that_lost_a_structure_is_not_called_no_worse(table, outcome):
    with_limits(f"[{table}]\nmin_dice = 0.9\n{{drift}}")
    report = cohort(lines([0, 1, 1], [0, -50, -900]), versus="old.onnx")
    assert (report["outcome"], report["versus"]["answer"]) == (outcome, "undecided")


def test_masks_that_number_their_structures_differently_decide_nothing():
    Path("masks").mkdir()
    for name, structures in ("a", ("kidney", "tumour")), ("b", ("tumour", "kidney")):
        mask = sitk.GetImageFromArray(np.digitize(organ(100, 200), [50, 150]).astype(np.uint8))
        mask.SetDirection((-1, 0, 0, 0, -1, 0, 0, 0, 1))
        for number, structure in enumerate(structures):
            for key, value in {"ID": structure, "Name": structure, "Layer": 0, "LabelValue": number + 1}.items():
                mask.SetMetaData(f"Segment{number}_{key}", str(value))
        sitk.WriteImage(mask, f"masks/{name}.seg.nrrd")
    with_limits("[limits]\nmin_dice = 0.9\n{drift}")
    report = cohort(masks="masks", deployment=None)
    assert report["outcome"] == "undecided" and "--names" in report["grid"][0]["reason"]
    with pytest.raises(ValueError, match="differs in mask"):
        cohort(deployment=None)
