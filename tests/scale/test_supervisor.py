"""Commands whose process is killed. One script runs them all, since loading the program takes seconds."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.scale.cases import LINE, case, decide, sketch, volume
from unet_star.execution.supervisor import CAN_SUPERVISE
from unet_star.search.outcomes import Verdict

pytestmark = pytest.mark.skipif(not CAN_SUPERVISE, reason="only Linux has the supervisor")
SCRIPT = """
import ctypes, json, os, signal, sys, threading
from unet_star import cli, tuning
from unet_star.errors import Contradiction
from unet_star.execution import alarm, journal
from unet_star.search import cascade
from unet_star.tasks.competition import verify
from unet_star.tasks.segmentation import analyze, cohort
from unet_star.tasks.segmentation.proof import prover, tolerance

def stuck(*_):
    # The alarm rings twice while no line of Python runs, as it does in one long native call.
    list(map(getattr(ctypes.CDLL(None), "raise"), [int(signal.SIGALRM)] * 2))

def killed(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)

def contradicted(*_):
    raise Contradiction("a proof is broken")

def interrupted(*_):
    os.kill(os.getppid(), signal.SIGINT)
    threading.Event().wait()

def at_third(function, calls=[]):
    return lambda *given, **named: killed() if calls.append(1) or len(calls) == 3 else function(*given, **named)

tuning.CHECKPOINT_SECONDS = tuning.WORK_PER_SAVE = 0
for name, (fault, words) in json.loads(sys.argv[1]).items():
    if not (child := os.fork()):
        os.dup2(log := os.open(f"{name}.log", os.O_WRONLY | os.O_CREAT), 1), os.dup2(log, 2)
        exec(fault)
        sys.argv[1:] = [*words, "--workers=1", "--device=cpu"]
        os._exit(cli.main())
    print(name, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
AFTER_A_STAR = "cascade._Cascade._screen_batch = "
ANALYZE = "analyze", "model.onnx", "scans/a.npy", "--perturb", LINE
SEARCH = "--perturb", "beam-hardening low=0 high=?", "--search=0,0.5", "--max-fragility=0.001"
VERIFY = "verify", "model.onnx", "absent.vnnlib"
COMMANDS = {
    "stuck": (AFTER_A_STAR + "stuck", [*ANALYZE, "--out=stuck"]),
    "killed": (AFTER_A_STAR + "killed", [*ANALYZE, "--out=killed"]),
    "interrupted": (AFTER_A_STAR + "interrupted", [*ANALYZE, "--out=interrupted"]),
    "contradicted": (AFTER_A_STAR + "contradicted", [*ANALYZE, "--out=contradicted"]),
    "loading": ("analyze.Study.open = killed", [*ANALYZE, "--out=loading"]),
    "writing": ("prover.save = killed", [*ANALYZE, "--out=writing"]),
    "cohort": (AFTER_A_STAR + "killed", ["cohort", "model.onnx", "scans", "--perturb", LINE, "--out=cohort"]),
    "stopped": (AFTER_A_STAR + "interrupted", ["cohort", "model.onnx", "scans", "--perturb", LINE, "--out=stopped"]),
    "tolerance": (
        "tolerance.ProvedSearch._guesses = at_third(tolerance.ProvedSearch._guesses)",
        ["tolerance", "model.onnx", "scans/a.npy", *SEARCH, "--out=tolerance"],
    ),
    "timeout": ("verify.read_spec = stuck", [*VERIFY, "--result=timeout"]),
    "unknown": ("verify.read_spec = killed", [*VERIFY, "--result=unknown"]),
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """The folder, and each command's exit code."""
    folder = tmp_path_factory.mktemp("supervised")
    onnx.save(sketch().proto(), folder / "model.onnx")
    (folder / "scans").mkdir()
    for name in "ab":
        np.save(folder / f"scans/{name}.npy", volume())
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n{SCRIPT}"
    command = [sys.executable, "-c", script, json.dumps(COMMANDS)]
    lines = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return folder, {name: int(code) for name, code in map(str.split, lines)}


def report_in(folder):
    return json.loads((folder / "report.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("name", "advice"),
    [("stuck", "raise --timeout"), ("killed", "killed"), ("interrupted", ""), ("cohort/a", "killed"), ("cohort/b", "")],
)
def test_what_was_proved_is_written(ran, name, advice):
    (folder, codes), exact = ran, decide(case()).verdicts
    report, verdicts = report_in(folder / name), np.load(folder / name / "verdicts.npy")
    assert codes[name.partition("/")[0]] == 0 and report["status"] == "timeout" and advice in "".join(report["advice"])
    proved = verdicts <= Verdict.MISCLASSIFIED
    assert proved.mean() > 0.5 and (verdicts == exact)[proved].all() and (verdicts == Verdict.UNKNOWN).any()


@pytest.mark.parametrize(("name", "code"), [("contradicted", 3), ("loading", 2), ("writing", 2)])
def test_without_a_result_there_is_one_line(ran, name, code):
    folder, codes = ran
    last = [
        line
        for line in (folder / f"{name}.log").read_text("utf-8").splitlines()
        if " s: fragility" not in line and "Plan: " not in line
    ]
    assert codes[name] == code and len(last) == 1 and not (folder / name).exists()


def test_ctrl_c_ends_a_whole_cohort(ran):
    folder, codes = ran
    assert codes["stopped"] == 130 and not (folder / "stopped/b").exists()


def test_tolerance_keeps_the_strengths_that_were_judged(ran):
    report = report_in(ran[0] / "tolerance")
    assert report["status"] == "timeout" and report["tolerance"] == {"proved": 0, "refuted": 0.5}
    assert report_in(ran[0] / "tolerance/refuted")["counts"]["unstable"] > 0


@pytest.mark.parametrize("word", ["timeout", "unknown"])
def test_verify_answers(ran, word):
    folder, codes = ran
    assert codes[word] == 0 and (folder / word).read_text("utf-8") == f"{word}\n"
    assert (folder / f"{word}.log").read_text("utf-8").splitlines().count(word) == 1
