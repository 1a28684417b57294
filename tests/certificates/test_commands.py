"""`--certificate` and `recheck` on the command line."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.certificates.cases import confirmed
from tests.onnx_ops.sketch import Sketch
from tests.scale import cases as scale
from unet_star.tasks.competition.queries import rounds
from unet_star.tasks.segmentation.proof import engine

BOX = "(declare-const X_0 Real)(declare-const X_1 Real)(declare-const Y_0 Real)(declare-const Y_1 Real)" + "".join(
    f"(assert (>= X_{i} 0))(assert (<= X_{i} 1))" for i in range(2)
)


@pytest.fixture
def analyse(tmp_path, run):
    def command(*words, build=scale.unet):
        onnx.save(scale.sketch(build).proto(), tmp_path / "m.onnx")
        np.save(tmp_path / "i.npy", scale.volume((4, 8, 8)))
        return run("analyze", tmp_path / "m.onnx", tmp_path / "i.npy", "--out", tmp_path / "out", *words)

    return command


@pytest.fixture
def verify(tmp_path, run):
    def command(formula, *words, kind="Relu"):
        getattr(s := Sketch(1, 2), kind)("x")
        onnx.save(s.proto(), tmp_path / "m.onnx")
        (tmp_path / "p.vnnlib").write_text(f"{BOX}(assert {formula})")
        return run("verify", tmp_path / "m.onnx", tmp_path / "p.vnnlib", "--certificate", tmp_path / "out", *words)

    return command


def test_an_analysis_is_rechecked_with_and_without_the_verifier(analyse, run, tmp_path):
    assert "unet-star recheck" in analyse("--perturb", scale.LINE, "--certificate").out
    done = run("recheck", tmp_path / "out")
    assert done.code == 0 and "robust" in done.out
    code = "import runpy, sys; sys.modules.update(dict.fromkeys(['unet_star', 'specs', 'onnx_ops', 'torch', 'scipy']))"
    alone = [sys.executable, "-c", f"{code}; runpy.run_module('star_check', run_name='__main__')", tmp_path / "out"]
    assert subprocess.run(alone, check=True, capture_output=True, text=True).stdout in done.out


def test_a_folder_without_a_certificate_is_not_confirmed(analyse, run, tmp_path):
    analyse("--perturb", scale.LINE)
    done = run("recheck", tmp_path / "out")
    assert done.code == 1 and "--certificate" in done.out
    run("recheck", tmp_path / "nowhere").refused("not a result folder")


@pytest.mark.parametrize(
    ("words", "build", "cause"),
    [
        (["--perturb", scale.LINE], scale.normalised, "InstanceNormalization 'n1' is out of scope"),
        (["--perturb", "rotation degrees=1 axis=z"], scale.unet, "rotation is out of scope"),
        (["--perturb", scale.LINE, "gain low=0 high=1"], scale.unet, "not linear in their parameters"),
        (["--perturb", scale.LINE, "--method", "paper"], scale.unet, "--method paper"),
        (["--perturb", scale.LINE, "--relu", "parallelogram"], scale.unet, "--relu triangle"),
        (["--perturb", scale.LINE, "--resume"], scale.unet, "cannot be resumed"),
        (["--perturb", scale.LINE, "--window", "4,4,4", "--output", "t8"], scale.unet, "out of scope"),
        (["--protocol", "ct"], scale.unet, "--protocol"),
    ],
)
def test_an_analysis_out_of_scope_is_refused_before_it_starts(analyse, monkeypatch, tmp_path, words, build, cause):
    monkeypatch.delattr(engine, "decide_voxels")
    analyse(*words, "--certificate", build=build).refused(cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("formula", "kind", "cause"),
    [("(>= Y_0 2)", "Tanh", "Tanh"), ("(>= (+ Y_0 Y_1) 3)", "Relu", "(+ Y"), ("(<= X_0 X_1)", "Relu", "two inputs")],
)
def test_a_property_out_of_scope_is_refused_before_it_starts(verify, monkeypatch, formula, kind, cause):
    monkeypatch.delattr(rounds, "_decide")
    verify(formula, kind=kind).refused(cause)


def test_verify_keeps_an_earlier_certificate_unless_forced(verify, run, tmp_path):
    assert verify("(>= Y_0 2)").out == "unsat\n" and "confirmed unsat" in run("recheck", tmp_path / "out").out
    verify("(>= Y_0 0.5)").refused("--force")
    assert verify("(>= Y_0 0.5)", "--force").out == "sat\n" and "nothing" in run("recheck", tmp_path / "out").out


@pytest.mark.parametrize("task", ["analyze", "verify"])
def test_format_1_is_still_confirmed(task):
    assert "nothing" not in confirmed(Path(__file__).parent / "fixtures/1" / task)
