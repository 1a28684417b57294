"""The competition's scripts, `bench` and `compare`."""

import gzip
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from unet_star import InputError, bench, compare
from unet_star.cli import main
from unet_star.files.competition.tables import read_instances, read_results, witness_path

SCRIPTS = Path(__file__).parents[2] / "vnncomp_scripts"
BOX = "(<= 0 X_0 1)", "(<= 0 X_1 1)"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the competition's scripts are for Linux")


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


def is_running(pid_file):
    status = Path(f"/proc/{pid_file.read_text('utf-8').strip()}/cmdline")
    subprocess.run(["sleep", "0.1"], check=True)
    return status.exists() and bool(status.read_bytes())


def run_instance(folder, *arguments, python=sys.executable):
    command = [SCRIPTS / "run_instance.sh", "v1", "never seen", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | {"UNET_STAR_PYTHON": str(python)}).returncode


def test_our_scripts_through_bench(linear, property_file, tmp_path):
    linear.with_name("a b.onnx.gz").write_bytes(gzip.compress(linear.read_bytes()))
    property_file(*BOX, "(>= Y_0 2.9)")
    (tmp_path / "instances.csv").write_bytes(b"a b.onnx,property.vnnlib,60.0\r\n")
    assert main(["bench", str(tmp_path / "instances.csv"), f"--out={tmp_path / 'results.csv'}"]) == 0
    assert [(run.category, run.result) for run in read_results(tmp_path / "results.csv")] == [(tmp_path.name, "sat")]
    assert witness_path(tmp_path / "results.csv", 1).read_text("utf-8").startswith("((X_0 ")


def test_a_list_of_networks_through_bench(linear, model_file, tmp_path):
    other = model_file("(float[1,2] x) => (float[1,2] y) {y = Relu(x)}")
    for folder, model in (("original", linear), ("changed", other)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "m.onnx.gz").write_bytes(gzip.compress(model.read_bytes()))
    (tmp_path / "p.vnnlib").write_text("""(vnnlib-version <2.0>)
        (declare-network f (declare-input X real [2]) (declare-output Y real [2]))
        (declare-network g (isomorphic-to f) (declare-input U real [2]) (declare-output V real [2]))
        (assert (and (<= 0.0 X[0] 1.0) (<= 0.0 X[1] 1.0) (== U[0] X[0]) (== U[1] X[1]) (> Y[0] (+ V[0] 1.9))))""")
    (tmp_path / "instances.csv").write_text("\"[('f', 'original/m.onnx'), ('g', 'changed/m.onnx')]\",./p.vnnlib,60")
    assert [run.result for run in bench(tmp_path / "instances.csv", tmp_path / "results.csv")] == ["sat"]
    assert witness_path(tmp_path / "results.csv", 1).read_text("utf-8").startswith("X real [2]")


@pytest.mark.parametrize("field", ["[('f', 'a'), ('f', 'b')]", "[('f', 'a', 'b')]", "[('f', 1)]", "[('f', open('a'))]"])
def test_a_malformed_list_of_networks_is_refused(field, capsys):
    assert main(["verify", field, "p.vnnlib"]) == 2
    assert "each name once" in capsys.readouterr().err


def test_bad_files_at_relative_paths_give_error_and_exit_0(tmp_path):
    (tmp_path / "-p.vnnlib").write_text("(assert")
    assert run_instance(tmp_path, "absent.onnx", "-p.vnnlib", "out.txt", "60") == 0
    assert (tmp_path / "out.txt").read_text("utf-8") == "error\n"


@pytest.mark.parametrize(
    ("body", "timeout", "expected"), [("exec sleep 60", "0.5", "timeout"), ("kill -9 $$", "60", "error")]
)
def test_a_run_that_hangs_or_dies_leaves_a_result_and_no_process(tmp_path, body, timeout, expected):
    python = script(tmp_path / "python", f"echo $$ > pid; {body}")
    assert run_instance(tmp_path, "m", "p", "out.txt", timeout, python=python) == 0
    assert (tmp_path / "out.txt").read_text("utf-8") == f"{expected}\n"
    assert not is_running(tmp_path / "pid")


@pytest.fixture
def other_tool(tmp_path):
    """A tool that runs each property file as a script, with the result file as its argument."""
    script(tmp_path / "tool/prepare_instance.sh", "[[ $4 != *unprepared ]] || exit 3")
    script(tmp_path / "tool/run_instance.sh", 'bash "$4" "$5"')

    def run(**properties):
        for name, body in properties.items():
            script(tmp_path / name, body)
        (tmp_path / "instances.csv").write_text("".join(f"{name},{name},5\n" for name in properties))
        return bench(tmp_path / "instances.csv", tmp_path / "results.csv", tmp_path / "tool", timeout=0.5)

    return run


def test_bench_records_each_way_to_fail_as_the_competition_does(other_tool, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.import_module("unet_star.tasks.competition.bench"), "GRACE_SECONDS", 0.5)
    runs = other_tool(unprepared="", silent="", crashes="exit 7", hangs=f"sleep 60 & echo $! > {tmp_path}/pid; wait")
    expected = ["prepare_instance_error_3", "no_result_in_file", "error_exit_code_7", "run_instance_timeout"]
    assert [run.result for run in runs] == [run.result for run in read_results(tmp_path / "results.csv")] == expected
    assert not is_running(tmp_path / "pid")


def test_bench_resumes_and_keeps_names_as_text(other_tool, tmp_path):
    other_tool(**{"=a": "echo unsat > $1"})
    runs = other_tool(**{"=a": "exit 1", "b": "echo 'sat ((X_0 1))' > $1"})
    assert [run.result for run in runs] == ["unsat", "sat"]
    assert ",'=a,'=a," in (tmp_path / "results.csv").read_text("utf-8")


@pytest.mark.parametrize(
    "text", ["a.onnx;a.vnnlib;5", "a.onnx,a.vnnlib,soon", "a.onnx,a.vnnlib,1,5", "a.onnx,a.vnnlib,0"]
)
def test_a_bad_row_is_named(tmp_path, text):
    (tmp_path / "instances.csv").write_text(f"\ufeffonnx, vnnlib, Timeout\n,,\n{text}", encoding="utf-8")
    with pytest.raises(InputError, match="line 3"):
        read_instances(tmp_path / "instances.csv")


@pytest.fixture
def results(tmp_path):
    (tmp_path / "official").mkdir()
    (tmp_path / "official/results.csv").write_text(
        "c,./benchmarks/c/onnx/linear.onnx,./benchmarks/c/vnnlib/agreed.vnnlib,30.1,holds,.0079\n"
        "c,./benchmarks/c/onnx/linear.onnx,./benchmarks/c/vnnlib/hard.vnnlib,30.1,,260.4\n"
        "c,./benchmarks/c/onnx/linear.onnx,./benchmarks/c/vnnlib/property.vnnlib,30.1,unsat,7\n"
        "c,./benchmarks/c/onnx/linear.onnx,./benchmarks/c/vnnlib/extra.vnnlib,30.1,unsat,7\n"
        "c,./benchmarks/test/test_nano.onnx,./benchmarks/test/test_nano.vnnlib,24.0,unsat,6.8\n"
    )
    rows = [("agreed", "unsat"), ("hard", "unsat"), ("property", "sat")]
    (tmp_path / "ours.csv").write_text("".join(f"c,linear.onnx.gz,{name}.vnnlib,1,{word},2\n" for name, word in rows))
    return [tmp_path / "ours.csv", tmp_path / "official/results.csv"]


def test_compare_matches_official_rows_and_scores_no_unsettled_dispute(results, tmp_path):
    found = compare(results, tmp_path / "out")
    assert (found.instances, found.left_out) == (3, 1)
    assert {tool: (score.points, score.percent) for tool, score in found.scores.items()} == {
        "ours": (20, 100),
        "official": (10, 50),
    }
    assert "| property.vnnlib | sat | unsat | unsettled |" in (tmp_path / "out/comparison.md").read_text("utf-8")
    assert (tmp_path / "out/cactus.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("x", "points"), [(1.0, [30, -140]), (0.0, [-130, 20])])
def test_a_replayed_witness_settles_a_dispute_before_the_expected_column(
    results, linear, property_file, tmp_path, x, points
):
    property_file(*BOX, "(>= Y_0 2.9)")
    (tmp_path / "instances.csv").write_text(
        "benchmark,onnx,vnnlib,timeout,expected\nc,linear.onnx,property.vnnlib,9,unsat"
    )
    witness_path(results[0], 3).parent.mkdir()
    witness_path(results[0], 3).write_text(f"((X_0 {x})\n (X_1 1.0)\n (Y_0 3.0)\n (Y_1 0.0))")
    assert [score.points for score in compare(results, instances=tmp_path / "instances.csv").scores.values()] == points


def official(path, *rows):
    path.write_text("".join(f"c,{onnx},{vnnlib},1,{word},{seconds}\n" for onnx, vnnlib, word, seconds in rows))
    return path


def test_files_of_one_name_in_two_folders_are_two_instances(tmp_path):
    def row(root, topic, word):
        return f"{root}onnx/{topic}/a.onnx", f"{root}vnnlib/{topic}/a.vnnlib", word, 1

    root = "vnncomp2026_benchmarks/benchmarks/c/2.0/"
    theirs = official(tmp_path / "a.csv", row(root, "medical", "sat"), *[row(root, "robot", "unsat")] * 2)
    ours = official(tmp_path / "b.csv", *[row("", "robot", "unsat")] * 2, row("", "medical", "sat"))
    found = compare([ours, theirs])
    assert (found.instances, found.left_out, found.disagreements) == (3, 0, ())
    with pytest.raises(InputError, match="no instance in common"):
        compare([official(ours, row("", "robot", "sat")), official(theirs, row(root, "medical", "sat"))])
    elsewhere = [official(path, (f"/{path.stem}/x.onnx", "specs/x.vnnlib", "sat", 1)) for path in (ours, theirs)]
    assert compare(elsewhere).instances == 1


@pytest.mark.parametrize("category", ["c", "1.0"])
def test_the_new_layout_gives_the_category_and_a_late_answer_is_none(category, tmp_path):
    (tmp_path / "c/1.0").mkdir(parents=True)
    (tmp_path / "c/1.0/instances.csv").write_text("onnx/a.onnx,vnnlib/a.vnnlib,20\n")
    assert read_instances(tmp_path / "c/1.0/instances.csv")[0].category == "c"
    late = official(tmp_path / "late.csv", ("c/1.0/onnx/a.onnx", "c/1.0/vnnlib/a.vnnlib", "sat", 20.5))
    (tmp_path / "ours.csv").write_text(f"{category},onnx/a.onnx,vnnlib/a.vnnlib,1,unsat,20\n")
    found = compare([tmp_path / "ours.csv", late], instances=tmp_path)
    assert [score.points for score in found.scores.values()] == [10, 0] and (found.late, found.untimed) == (1, 0)
    assert compare([late], timeout=20).scores["late"].points == 0
    assert "a late answer counts" in compare([late]).markdown()


@pytest.mark.parametrize(("x", "truth"), [(1.0, "sat"), (0.0, "")])
def test_a_witness_of_two_networks_settles_a_dispute(linear, tmp_path, x, truth):
    networks = "".join(
        f"(declare-network {f} (declare-input {f}x real [1,2]) (declare-output {f}y real [1,2]))" for f in "fg"
    )
    box = "".join(f"(assert (>= {f}x[0,{i}] 0))(assert (<= {f}x[0,{i}] 1))" for f in "fg" for i in (0, 1))
    (tmp_path / "q.vnnlib").write_text(f"(vnnlib-version <2.0>){networks}{box}(assert (>= gy[0,0] (+ fy[0,0] 2.9)))")
    field = "\"[('f', 'linear.onnx'), ('g', 'linear.onnx')]\""
    (tmp_path / "instances.csv").write_text(f"benchmark,onnx,vnnlib,timeout\nc,{field},q.vnnlib,9")
    tables = [official(tmp_path / f"{word}.csv", (field, "q.vnnlib", word, 1)) for word in ("sat", "unsat")]
    witness_path(tables[0], 1).parent.mkdir()
    witness_path(tables[0], 1).write_text(
        f"fx real [1,2]\n0\n0\nfy real [1, 2]\n9\n9\ngx real [1,2]\n{x}\n1.0\ngy real [1,2]\n9\n9\n"
    )
    assert compare(tables, instances=tmp_path / "instances.csv").disagreements[0].truth == truth


def test_the_module_runs_beside_a_users_own_modules(linear, property_file, tmp_path):
    for name in "specs", "onnx_ops", "star_check":
        (tmp_path / f"{name}.py").write_text("raise SystemExit('mine')")
    spec = property_file("(<= 0 X_0 1)", "(<= 0 X_1 1)", "(>= Y_0 4)")
    command = [sys.executable, "-m", "unet_star", "verify", linear, spec]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "unsat\n"


def test_compare_takes_start_up_off_and_marks_a_refuted_tool(tmp_path):
    rows = {
        "quick": [("test_nano", "unsat", 2), ("a", "unsat", 2.5), ("b", "unsat", 3.5), ("c", "sat", 2.01)],
        "blind": [("a", "unsat", 7), ("b", "unsat", 17), ("c", "unsat", 8)],
    }
    for tool, runs in rows.items():
        lines = (f"own,{name}.onnx,{name}.vnnlib,0,{result},{seconds}\n" for name, result, seconds in runs)
        (tmp_path / f"{tool}.csv").write_text("".join(lines))
    (tmp_path / "instances.csv").write_text("benchmark,onnx,vnnlib,timeout,expected\nown,c.onnx,c.vnnlib,60,sat\n")
    found = compare([tmp_path / f"{tool}.csv" for tool in rows], tmp_path / "out", instances=tmp_path / "instances.csv")
    quick, blind = found.scores.values()
    assert (quick.start_up, quick.medians, quick.net_seconds) == (2, (3, 1), (0.1, 0.5, 1.5))
    assert (blind.start_up, blind.medians, found.solved_by_all) == (7, (12, 5), 2)
    assert "| blind (refuted) | 7.00 | 12.00 | 5.00 |" in found.markdown() and "quick (" not in found.markdown()
