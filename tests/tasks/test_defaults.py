"""What must hold with default settings: the deployed function, one identity, the limits, and the user's files."""

import json
import os
import shlex
import subprocess
import sys

import nibabel
import numpy as np
import onnx
import onnx.parser
import pytest
from scipy import ndimage

import unet_star
from tests.files.scan_files import series
from tests.tasks.opening import experiment_on, study_of
from unet_star import Deployment, Options, Preprocessing, Sampling
from unet_star.files import atomic
from unet_star.study.perturbation import Perturbation
from unet_star.tasks.segmentation.assessment.assessor import Assessor
from unet_star.tasks.segmentation.proof.prover import Prover

ONE, FEW = Options(workers=1), Sampling(0.3, 0.6)
DRIFT, SEARCH = "offset low=-5 high=5", "offset low=-? high=?"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(slopes, biases, ending="Identity"):
    """model.onnx, whose scores are straight lines of each voxel's value."""
    text = f"g (float[1,1,Z,Y,X] x) => (float[1,C,Z,Y,X] y) {{s = Conv(x, w, b) y = {ending}(s)}}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    for name, value in ("w", np.reshape(slopes, (-1, 1, 1, 1, 1))), ("b", biases):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    onnx.save(model, "model.onnx")
    return "model.onnx"


def organ(value=150.0, spot=None):
    image = np.zeros((8, 8, 8), np.float32)
    image[2:6, 2:6, 2:6] = value
    image[3, 3, 3:5] = spot or value
    return image


def scan(image, name="scan.nii.gz"):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)  # noqa: PTH103, PTH120
    nibabel.save(nibabel.Nifti1Image(image.T, np.eye(4)), name)
    return name


def edit_report(folder, change):
    report = json.loads((path := folder / "report.json").read_text("utf-8"))
    change(report)
    path.write_text(json.dumps(report), "utf-8")


def largest(mask):
    components, count = ndimage.label(mask, np.ones((3, 3, 3)))
    sizes = np.bincount(components.ravel())[1:]
    return np.isin(components, 1 + np.flatnonzero(sizes == sizes.max())) if count else mask


@pytest.mark.parametrize("seed", range(8))
def test_verdicts_and_draws_hold_behind_post_processing(seed):
    random = np.random.default_rng(seed)
    image = np.float32(100 + 25 * ndimage.gaussian_filter(random.normal(-0.3, 3, (5, 9, 9)), 0.8))
    study = study_of(lines([1], [-100]), image)
    study.inputs["postprocessing"] = [{"step": "largest_component", "groups": [[1]], "exhaustive": True}]
    drift = "offset low=-1 high=1.5" if seed % 2 else "offset low=1 high=2"
    low, high = (float(word.partition("=")[2]) for word in drift.split()[1:])
    result = Prover(study).answer(Perturbation.on(study.subject, drift), ONE, unet_star.clock.task_start())
    clean = largest(image > 100)
    flips = np.array([largest(image + np.float32(t) > 100) != clean for t in np.linspace(low, high, 200)])
    assert np.array_equal(result.reference, clean) and (result.verdicts == 0).mean() > 0.5
    assert not flips.any(0)[result.verdicts == 0].any() and flips.all(0)[result.verdicts == 1].all()
    for voxel, strength in zip(result.unstable, result.strengths, strict=True):
        assert largest(image + np.float32(strength) > 100)[*voxel] != clean[*voxel]
    experiment = experiment_on(study, drift)
    drawn = largest(np.float32(experiment.member(1).image[0]) > 100)
    assert np.array_equal(experiment.draw(1).flips, np.flatnonzero(drawn != clean))


@pytest.mark.parametrize("assess", [None, FEW])
def test_a_tolerance_holds_each_class_to_its_limit(assess):
    report = unet_star.tolerance(
        lines([0, 1, 2], [0, -50, -200]), organ(100, 152), SEARCH, (0, 20), min_dice=0.95, assess=assess, options=ONE
    )
    kept, broken = report["tolerance"].values()
    assert 1.9 < kept <= 2 <= broken < 2.1
    assert all("class 2" in probe["reason"] for probe in report["probes"] if probe["strength"] == broken)


@pytest.mark.parametrize("assess", [None, FEW])
def test_an_empty_segmentation_and_a_wrong_one_pass_no_gate(assess):
    scan(0 * organ(), "scans/empty.nii.gz"), scan(organ(), "scans/wrong.nii.gz"), scan(organ(), "scans/right.nii.gz")
    for name, mask in ("empty", organ()), ("wrong", np.roll(organ(), 4, 0)), ("right", organ()):
        scan(np.uint8(mask > 0), f"masks/{name}.nii.gz")

    def gates(**limits):
        settings = {"masks": "masks", "assess": assess, "options": ONE, "force": True}
        report = unet_star.cohort(Cut() if assess else lines([1], [-100]), "scans", DRIFT, "out", **settings, **limits)
        return [row["gate"] for row in report["rows"]]

    assert gates(min_dice_with_mask=0.9) == ["failed", "passed", "failed"]
    assert not assess or gates(max_volume_change=1) == ["undecided", "passed", "passed"]


class Cut:
    """A predictor that counts its calls."""

    calls = 0

    def __call__(self, image):
        self.calls += 1
        return image[0] > 100


def test_a_label_that_the_clean_image_lacks_fails_a_predictors_gate():
    scan(organ(148), "scans/a.nii.gz")
    report = unet_star.cohort(
        lambda image: np.digitize(image, [100, 150]), "scans", DRIFT, "out", min_dice=1e-9, assess=FEW, options=ONE
    )
    assert report["rows"][0]["gate"] == "failed" and "a new label" in report["rows"][0]["gate_reason"]


def test_the_ends_go_first_a_broken_limit_ends_the_row_and_a_fixed_change_runs_once():
    scan(organ(104), "scans/a.nii.gz")
    (row,) = unet_star.cohort(cut := Cut(), "scans", DRIFT, "out", min_dice=0.9, assess=Sampling(), options=ONE)["rows"]
    assert (row["gate"], row["observed_inputs"], row["draws"]) == ("failed", 2, 0) and cut.calls <= 4
    seen = unet_star.assess(lines([1], [-100]), organ(104), DRIFT, draws=2).report
    assert seen["likely"] is None and seen["observed"]["voxels"] == [0, 64] and seen["draws"] == 2
    fixed = unet_star.assess("model.onnx", organ(104, 101), "offset low=-2 high=-2").report
    assert (fixed["draws"], fixed["status"], fixed["likely"]["envelope"]) == (1, "complete", 2)


def test_the_users_own_code_is_assessed_and_says_what_cannot_be_repeated(run, tmp_path):
    def stripes(image, random):
        return image + random.uniform(-200, 0) * (np.arange(8) % 2)

    first, second = (unet_star.assess(Cut(), organ(), stripes, "out", draws=9, seed=4, force=True) for _ in range(2))
    assert np.array_equal(first.sample.times, second.sample.times) and first.report["observed"]["flips"] == 32
    assert first.report["not_repeatable"] == ["model", "perturbation"] and not (tmp_path / "out/model.onnx").exists()
    assert "no draw can be run again" in run("replay", "out").out and run("report", "out").code == 0
    with pytest.raises(ValueError, match="assess takes"):
        unet_star.analyze(Cut(), organ(), DRIFT)


@pytest.mark.parametrize("command", ["analyze", "assess", "tolerance", "cohort", "protocol"])
def test_a_dry_run_prints_its_plan_and_writes_nothing(run, tmp_path, command):
    image = scan(organ() - 1000 * (organ() == 0), "scans/a.nii.gz")
    words = {
        "tolerance": [image, "--perturb", SEARCH, "--search", "0,9", "--min-dice", 0.9],
        "cohort": ["scans", "--perturb", DRIFT, "--assess", "--min-dice", 0.9, "--risk", 0.05, "--confidence", 0.95],
        "protocol": [image, "--protocol", "ct", "--risk", 0.05, "--confidence", 0.95],
    }.get(command, [image, "--perturb", DRIFT])
    more = "--window", "8,4,8", "--overlap", 0, "--mirror", "x", "--out", "out", "--dry-run"
    done = run("analyze" if command == "protocol" else command, lines([1], [-100]), *words, *more)
    plan = json.loads(done.out)
    assert (done.code, plan["windows"], plan["inferences"]) == (0, 2, 4) and plan["gb"] > 0 and plan["seconds"] >= 0
    assert plan["draws"] == {"assess": 1038, "cohort": 59, "protocol": 9 * 59}.get(command, 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "scans"]


def test_the_commands_that_are_suggested_run(run, monkeypatch):
    def suggested(*words):
        monkeypatch.setattr(sys, "argv", ["unet-star", *map(str, words)])
        return [shlex.split(line)[1:] for line in run(*words).out.splitlines() if line.startswith("  unet-star")]

    question = lines([1], [-100]), scan(organ(102), "Doe Jane/scan.nii.gz"), "--perturb", DRIFT, "--timeout", 1e-9
    commands = suggested("analyze", *question, "--out", "out", "--certificate", "--method", "exact")
    assert {words[0] for words in commands} == {"analyze", "assess"}
    assert [run(*words, "--dry-run").code for words in commands[-2:]] == [0, 0]


def test_a_cohort_shares_its_model_resumes_without_running_it_and_keeps_nothing_stale(tmp_path, monkeypatch):
    for name in "ab":
        scan(organ(), f"scans/{name}.nii.gz")
    question = lines([1], [-100]), "scans", DRIFT, "out"
    unet_star.cohort(*question, assess=FEW, min_dice=0.9, options=ONE)
    assert len(list(tmp_path.glob("out/**/*.onnx"))) == 1 and len(unet_star.replay("out")) == 2
    (tmp_path / "out/b/notes.txt").write_text("mine")
    (tmp_path / "scans/b.nii.gz").unlink()
    monkeypatch.delattr(Assessor, "answer")
    assert unet_star.cohort(*question, assess=FEW, min_dice=0.9, options=ONE)["parts"] == ["a"]
    assert [path.name for path in tmp_path.glob("out/b/[!.]*")] == ["notes.txt"]


def test_a_cohort_loses_no_result_to_a_dry_run_an_unreadable_scan_or_other_scans(tmp_path):
    model = lines([1], [-100])
    for name in "first/a", "first/b", "second/c":
        scan(organ(), f"{name}.nii.gz")
    unet_star.cohort(model, "first", DRIFT, "out", options=ONE)
    with pytest.raises(ValueError, match="other scans"):
        unet_star.cohort(model, "second", DRIFT, "out", options=ONE)
    (tmp_path / "first/a.nii.gz").write_bytes(b"cut short")
    assert unet_star.cohort(model, "first", DRIFT, "out", options=ONE)["parts"] == ["b"]
    (tmp_path / "first/b.nii.gz").unlink()
    for force in False, True:
        unet_star.dry_run(unet_star.cohort, model, "first", DRIFT, "out", options=ONE, force=force)
    assert (tmp_path / "out/a/verdicts.npy").exists() and (tmp_path / "out/b/verdicts.npy").exists()


@pytest.mark.parametrize("limit", [{"max_volume_change": 1}, {"fail_above": 0.1}])
def test_a_class_that_may_appear_passes_no_limit(limit):
    scan(organ(150, 102.7), "scans/a.nii.gz")
    for model, assess in (lines([0, 2, 1], [0, -200, -99.7]), None), (lambda x: np.digitize(x[0], [50, 152]), FEW):
        found = unet_star.cohort(model, "scans", DRIFT, "out", assess=assess, options=ONE, force=True, **limit)
        assert found["failing"] == ["a.nii.gz"]


def test_a_resume_with_another_label_rule_is_refused():
    question = lines([1, 1], [-100, -160], "Sigmoid"), organ(), DRIFT, "out"
    unet_star.analyze(*question, deployment=Deployment(labels="largest"), options=Options(timeout=0, workers=1))
    with pytest.raises(ValueError, match="differs in deployment"):
        unet_star.analyze(*question, deployment=Deployment(labels="regions"), resume=True)
    regions = unet_star.analyze(*question, deployment=Deployment(labels="regions"), resume=True, force=True)
    assert np.array_equal(regions.reference, organ() > 100)


def test_no_folder_of_the_users_is_kept(run, tmp_path, monkeypatch):
    (home := tmp_path / "Doe_Jane 1956").mkdir()
    np.save(home / "field.npy", np.ones((8, 8, 8)))
    scan(organ(102), f"{home}/scans/a.nii.gz"), (home / "scans/b.nii.gz").symlink_to(home / "gone.nii.gz")
    field = f"field file={shlex.quote(str(home / 'field.npy'))} low=-5 high=0"
    for command, subject in ("analyze", home / "scans/a.nii.gz"), ("cohort", home / "scans"):
        words = [
            command,
            lines([1], [-100]),
            str(subject),
            "--perturb",
            field,
            f"--out={home}/{command}",
            "--workers=1",
        ]
        monkeypatch.setattr(sys, "argv", ["unet-star", *words])
        assert run(*words).code == run("report", home / command).code == run("replay", home / command).code == 0
        files = [path for path in (home / command).rglob("*") if path.is_file()]
        assert not [path.name for path in files if b"Doe_Jane" in path.read_bytes()]


def test_the_name_of_a_series_folder_is_not_kept(run, tmp_path, monkeypatch):
    series(tmp_path / "Doe_Jane")
    words = ["analyze", lines([1], [-100]), "Doe_Jane", "--perturb", DRIFT, "--out", "results/Doe_Jane", "--workers=1"]
    monkeypatch.setattr(sys, "argv", ["unet-star", *words])
    assert run(*words).code == run("report", "results/Doe_Jane").code == 0
    assert not [path.name for path in (tmp_path / "results").rglob("*.*") if b"Doe_Jane" in path.read_bytes()]


def test_resume_does_not_replace_the_result_of_another_command(run, tmp_path):
    with atomic.result_folder("out") as folder:
        (folder / "property.vnnlib").touch()
    run("analyze", lines([1], [-100]), scan(organ()), "--perturb", DRIFT, "--out", "out", "--resume").refused("--force")
    assert (tmp_path / "out/property.vnnlib").exists()


def test_force_and_resume_lose_no_file_of_the_users_and_no_certificate(run, tmp_path):
    question = lines([1], [-100]), scan(organ(150, 102))
    search = "tolerance", *question, "--perturb", SEARCH, "--search", "0,9", "--min-dice", 0.999, "--out", "search"
    run(*search)
    (notes := tmp_path / "search/proved/notes.txt").write_text("mine")
    assert run(*search, "--force").code == 0 and notes.read_text("utf-8") == "mine"
    analysis = "analyze", *question, "--perturb", DRIFT, "--out", "out"
    run(*analysis, "--certificate")
    run(*analysis, "--force").refused("certificate")
    assert run(*analysis, "--resume").code == run("recheck", "out").code == 0


EDITS = {
    "volume": lambda out: edit_report(out, lambda report: report["volume"].update(voxels=[64, 64])),
    "distance": lambda out: edit_report(out, lambda report: report["distance"].update(hausdorff=0)),
    "mask": lambda out: edit_report(out, lambda report: report["dice_with_mask"].update(range=[1, 1])),
    "spacing": lambda out: edit_report(out, lambda report: report["inputs"].update(spacing=[1, 1, 2])),
    "range": lambda out: edit_report(out, lambda report: report.update(strength_range=[-500, 500])),
    "proved range": lambda out: edit_report(out, lambda report: report.update(proved_range=[-500, 500])),
    "revision": lambda out: edit_report(out, lambda report: report.update(revision=99)),
    "table": lambda out: (out / "unstable.csv").write_text("z,y,x\n"),
    "copy": lambda out: scan(np.zeros((8, 8, 8), np.uint8), f"{out}/verdicts.nii.gz"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_recheck_confirms_all_that_the_page_shows_and_its_mark_goes_with_any_edit(tmp_path, edit):
    mask, options = scan(np.uint8(organ() > 0), "mask.nii.gz"), Options(workers=1, certificate=True)
    unet_star.analyze(lines([1], [-100]), scan(organ(150, 102)), DRIFT, "out", mask=mask, options=options)
    assert unet_star.recheck("out").confirmed and unet_star.Result.read("out").report["rechecked"]
    EDITS[edit](tmp_path / "out")
    assert unet_star.Result.read("out").report["rechecked"] is False and not unet_star.recheck("out").confirmed


def test_a_cohort_that_cannot_write_exits_with_2(run, tmp_path):
    scan(organ(), "scans/a.nii.gz")
    words = "cohort", lines([1], [-100]), "scans", "--perturb", DRIFT, "--out", "out", "--workers", 1
    (tmp_path / "out").mkdir(), (tmp_path / "out" / atomic.MANIFEST).touch(), (tmp_path / "out/a").write_text("mine")
    run(*words).refused("is a file")


IN_A_POOL = f"""
import multiprocessing
import shutil
import unet_star

def gate():
    return unet_star.cohort("model.onnx", "scans", "{DRIFT}", "out", min_dice=0.9)["rows"][0]["gate"]

gate()  # so that the fork inherits torch's and onnxruntime's state
shutil.rmtree("out")
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(gate))
"""


def test_a_cohort_runs_inside_a_pool():
    """In a program of its own: forks of a process that has hosted a Ray cluster may die, and a Pool then waits."""
    lines([1], [-100]), scan(organ(), "scans/a.nii.gz")
    done = subprocess.run([sys.executable, "-c", IN_A_POOL], capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "passed", done.stderr


def test_a_protocol_has_limits_for_a_structure_and_refuses_one_that_the_model_lacks(run, tmp_path):
    text = 'risk = 0.3\n[limits]\nmin_dice = 0.9\n[limits.{}]\nmin_dice = 0\n[[artefact]]\nperturb = "{}"'
    words = "analyze", lines([0, 1, 2], [0, -50, -200]), scan(organ(100, 152)), "--names", "kidney,tumour"
    for name, outcomes in ("kidney", ["passed", "failed"]), ("Tumour", ["passed", "passed"]):
        (tmp_path / "own.toml").write_text(text.format(name, DRIFT))
        run(*words, "--protocol", "own.toml", "--out", name)
        (row,) = json.loads((tmp_path / name / "report.json").read_text("utf-8"))["rows"]
        assert [one["outcome"] for one in row["structures"]] == outcomes
    (tmp_path / "own.toml").write_text(text.format("liver", DRIFT))
    run(*words, "--protocol", "own.toml", "--out", "liver").refused("'liver', and the model's structures are kidney")


def test_what_would_be_ignored_or_misread_is_refused(run):
    model, grey = lines([1], [-100]), scan(organ())
    search = "tolerance", model, grey, "--perturb", SEARCH, "--search", "0,9", "--min-dice", 0.9, "--out", "out"
    run(*search, "--assess", "--relu", "parallelogram").refused("--relu")
    run("analyze", model, grey, "--protocol", "ct", "--out", "out").refused("in HU")
    with pytest.raises(ValueError, match="hounsfield"):
        unet_star.cohort(model, ".", DRIFT, "out", preprocessing=Preprocessing(clip=(0, 9), scale=(0, 1)))
