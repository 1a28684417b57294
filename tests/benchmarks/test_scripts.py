"""Each script of benchmarks/ on a tiny case. Times are not looked at."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import unet_star
from tests.benchmarks.tiny_data import flips
from tests.pipelines.frameworks import bundle_labels, nnunet_labels, save_bundle, save_nnunet, write_scan
from unet_star.cli import build_parser

ONE = "--workers", 1
# Stands in for the fuzzer: it feeds the target each seed, and then mutations of them, until the script ends itself.
ATHERIS = """
import contextlib, itertools, pathlib
instrument_imports = lambda include: contextlib.nullcontext()
Mutate = lambda data, limit: data[:-1]
def Setup(flags, run, custom_mutator):
    global Fuzz
    def Fuzz():
        for number, path in enumerate(itertools.cycle(sorted(pathlib.Path(flags[1]).iterdir()))):
            run(custom_mutator(path.read_bytes(), 4000, number) if number else path.read_bytes())
"""


def test_kidney_rows_are_checked_against_their_reference(script, data):
    printed = script("kidney.py", "exact", "models", "each", "--groups", "paper", "--rows", 6, "--data", data, *ONE)
    groups, models, rows = printed.tables
    assert groups["The paper's 35"]["Unknown"] == models["`dynunet32`"]["Unknown"] == "0"
    assert int(rows["6"]["Unstable"]) == flips(-2.5, 2.5).sum() > 0
    wrong = script("kidney.py", "exact", "--groups", "matched", "--data", data, *ONE)
    assert "a voxel that flips is called robust" in wrong.code and wrong.fits_the_page


def test_artefacts(script, data):
    printed = script("artefacts.py", 1, "--data", data, *ONE)
    assert int(printed.tables[0]["`offset low=-2.5 high=2.5`"]["Can flip"]) == flips(-2.5, 2.5).sum()
    assert printed.fits_the_page


def test_third_party_rows(script, data):
    printed = script("third_party.py", "local", "whole", "--data", data, *ONE)
    line = printed.tables[1]["`meshnet`"]
    assert (line["Unknown"], line["Range proved"]) == ("0", "100%") and printed.fits_the_page


def test_deep_rows(script, data):
    (line,) = script("deep.py", 3, "--data", data, *ONE).tables[0].values()
    assert int(line["Unknown"]) <= int(line["Allowed"])


def test_clinical_rows(script, data):
    printed = script("clinical.py", "targets", "volumes", "--rows", 1, "--sizes", 16, "--data", data, *ONE)
    targets, volumes = printed.tables
    assert [line["Met"] for line in targets.values()] == ["yes"] and volumes["16³"]["Unknown"] == "0"
    assert printed.fits_the_page


def test_few_fresh_draws_escape_an_assessment(script, data):
    coverage = script("assess.py", "coverage", "--risk", 0.1, "--fresh", 100, "--data", data, *ONE).tables[0]
    assert float(coverage["`paper32`"]["Fresh draws that escape"].rstrip("%")) <= 10
    printed = script("assess.py", "networks", "--networks", "meshnet", "--data", data, *ONE)
    assert int(printed.tables[0]["`meshnet`"]["Draws"]) >= 59 and printed.fits_the_page


def test_certificates_are_rechecked(script, data):
    printed = script("certificates.py", "matched", "acasxu", "--data", data)
    assert len(printed.tables[0]) == 2 and printed.fits_the_page


def test_geometric_rows(script, data):
    printed = script("geometric.py", "adaptive", "--rows", "r30", "--count", 2, "--data", data, *ONE)
    line = printed.tables[0]["MNIST R(30)"]
    assert (line["Certified"], line["Misclassified"]) == ("1", "1") and printed.fits_the_page


def test_the_slack_exceeds_the_error(script, data):
    printed = script("rounding.py", "paper32", "--members", 4, "--data", data)
    assert 1 < float(printed.tables[0]["`kidney/paper32`"]["Least factor"].replace(",", "")) < np.inf
    assert printed.fits_the_page


def test_a_stage_that_is_switched_off_leaves_its_goals(load, data, page, capsys, monkeypatch):
    stages = load("stages")  # its forks find their function by the module's name
    words = "decided", "without", "--cases", "ACAS Xu 1_1", "--off", *stages.SWITCHES, "--data", data
    monkeypatch.setattr(sys, "argv", ["stages.py", *map(str, words)])
    stages.main()
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.count("`unsat` in") == 2 for line in lines) == len(stages.SWITCHES) and lines[0] in page
    monkeypatch.setitem(stages.CASES, "sampled", stages.Case(stages._kidney(1), 60))
    with_it, without_it = (stages.run("sampled", off, data) for off in ((), ("sampling",)))
    assert with_it.result == without_it.result == "0 unknown"
    assert with_it.decided["observed"] > without_it.decided["observed"] == 0


def test_competition_instances_are_judged(script, data):
    printed = script("vnncomp.py", "known", "--groups", "others", "--data", data)
    assert printed.tables[0]["The others of `instances.csv`"]["Solved"] == "1 of 1" and printed.fits_the_page
    wrong = script("vnncomp.py", "families", "--data", data)
    assert wrong.code == 1 and "| `acasxu` | 1 of 2 |" in wrong.text and wrong.fits_the_page


def test_a_rival_that_gives_up_solves_nothing(script, tmp_path, monkeypatch):
    for name, answer in ("ours", "unsat"), ("abcrown", "unknown"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "prepare_instance.sh").write_text("true")
        (tmp_path / name / "run_instance.sh").write_text(f'echo {answer} > "$5"')
    monkeypatch.setattr(import_module("unet_star.tasks.competition.bench"), "OUR_SCRIPTS", tmp_path / "ours")
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    printed = script("rival.py", "--out", tmp_path / "out", "--tool", tmp_path / "abcrown", "--count", 1)
    line = printed.tables[0]["`all`"]
    assert (line["Solved by `unet-star`"], line["Solved by `abcrown`"]) == ("1", "0") and printed.fits_the_page


def test_limits_are_watched(script, data):
    line = script("limits.py", "--cases", "forks", "--data", data, *ONE).tables[0]["forks"]
    assert line["Answer"] == "complete, 0 unknown" and 0 < float(line["Share"]) < 1


def test_tolerance_a_cohort_and_a_report(script, data, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)  # tests/pages opens pages in Chromium
    printed = script("physicist.py", "--data", data)
    tolerance, cohort, report = (line["Result"] for line in printed.tables[0].values())
    assert tolerance.startswith("proved") and cohort.startswith("3 of 3 analyses complete") and " MB" in report
    assert printed.fits_the_page


def test_attention(script):
    printed = script("attention.py", "--networks", "unetr", "--side", 16, "--timeout", 0.01)
    assert printed.tables[0]["UNETR of width 24"]["Size"] == "16 × 16 × 16" and printed.fits_the_page


def test_every_planted_bug_has_its_place(load):
    planted = load("planted_bugs")
    for edits in planted.BUGS.values():
        for name, text in zip(edits[::3], edits[1::3], strict=True):
            assert (planted.ROOT / name).read_text("utf-8").count(text) == 1, (name, text)


def test_a_planted_bug_is_caught(script):
    (line,) = script("planted_bugs.py", "A radius is too small", "--questions", 1).tables[0].values()
    assert line["Results with some"] == line["Of those, rejected"] == "1"


def test_the_fuzzer_finds_nothing_near_its_seeds(load, tmp_path):
    (tmp_path / "atheris.py").write_text(ATHERIS)
    root = load("planted_bugs").ROOT
    command = [sys.executable, root / "benchmarks/fuzz.py", "checker-vnnlib", "--seconds", "0.2"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": f"{tmp_path}:{root}"}, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.endswith(" texts, 0 finds\n"), done


@pytest.fixture(scope="module")
def pipelines(data):
    """The data's folder with an nnU-Net and a MONAI bundle, and what their own predictors say of its scan."""
    folder, scan = data / "pipelines", data / "kidney/ct/case05_ct.nii.gz"
    nnunet, bundle = save_nnunet(folder / "nnunet", patch=(12, 12, 12)), save_bundle(folder / "monai")
    clean = {"nnunet_clean": nnunet_labels(nnunet, scan)[0], "monai_clean": bundle_labels(bundle, scan)[0]}
    sitk.WriteImage(sitk.ReadImage(scan) + 1, brighter := folder / "brighter.nii.gz")
    moved = {"nnunet": nnunet_labels(nnunet, brighter)[0], "monai": bundle_labels(bundle, brighter)[0]}
    flipped = {f"{name}_flips": labels != clean[f"{name}_clean"] for name, labels in moved.items()}
    np.savez(folder / "expected.npz", **clean, **flipped)

    full = shutil.copytree(nnunet, folder / "nnunet-full")
    checkpoint = torch.load(full / "fold_0/checkpoint_final.pth", weights_only=False)
    for weights in checkpoint["network_weights"].values():  # as if trained: no InstanceNorm keeps its weights of 1
        weights += 0.01 * torch.rand(weights.shape, generator=torch.Generator().manual_seed(0))
    torch.save(checkpoint, (full / "fold_0").rename(full / "fold_all") / "checkpoint_final.pth")
    plans = json.loads((full / "plans.json").read_text("utf-8"))
    plans["configurations"] = {"3d_fullres": plans["configurations"]["base"], "own": {"inherits_from": "3d_fullres"}}
    (full / "plans.json").write_text(json.dumps(plans))
    write_scan(folder / "one_window.nii.gz", (12, 12, 12))
    return data


def test_pipelines_against_their_frameworks(script, pipelines):
    printed = script("pipelines.py", "flips", "--risk", 0.5, "--data", pipelines)
    line = printed.tables[0]["`analyze`, a MONAI bundle"]
    marked, _, flipped = line["The framework's flips that are marked"].split()
    assert line["Clean labels that differ"] == "0" and marked == flipped != "0" and printed.fits_the_page


def test_a_clinical_input_gets_nnunets_labels(load, pipelines, tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "false")
    model, series = load("clinical_inputs").clinical_inputs(pipelines, tmp_path, (14, 14, 10), 12)
    assert len(list(series.iterdir())) == 10
    *_, ours, _ = load("clinical_nnunet").table(model, tmp_path / "ct.nii.gz", "A scan", 1, is_alone=False)
    assert ours[-1].startswith("0 for a drawn input")


def test_short_sums_have_room_for_their_rounding(script, pipelines):
    printed = script("normalisation.py", "--data", pipelines)
    assert float(printed.tables[0]["Axis by axis"]["Least factor"].replace(",", "")) > 1 and printed.fits_the_page


def test_each_command_and_its_function_take_their_arguments(load, pipelines, tmp_path):
    commands = load("commands")
    for _, task, given in commands.small_rows(pipelines, tmp_path):
        build_parser().parse_args([str(word) for word in commands.words_of(task, given)])
        inspect.signature(getattr(unet_star, task)).bind(**given)


def test_a_command_is_timed(script, pipelines):
    printed = script("commands.py", "small", "--only", "inspect", "--data", pipelines)
    assert float(printed.tables[0]["`inspect`"]["GB"]) > 0.1 and printed.fits_the_page
