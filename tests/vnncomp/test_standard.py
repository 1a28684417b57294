"""The command line and the queries of VNN-LIB 2.0."""

import onnx
import pytest

from unet_star.cli import main

BOX = "(assert (and (>= X[0,0] 0.0) (<= X[0,0] 1.0) (>= X[0,1] 0.0) (<= X[0,1] 1.0)))"
F = "(declare-network f (declare-input X float32 [1,2]) (declare-output Y float32 [1,2]))"
G = "(declare-network g {} (declare-input U real [1,2]) (declare-output V real [1,2]))"
SAME_INPUT = "(assert (== U[0,0] X[0,0])) (assert (== U[0,1] X[0,1]))"


@pytest.fixture
def ask(tmp_path, capsys):
    def run(query, *extra, **networks):
        (tmp_path / "query.vnnlib").write_text(f"(vnnlib-version <2.0>)\n{query}")
        given = [f"--network={name}={path}" for name, path in networks.items()]
        code = main(["verify", str(tmp_path / "query.vnnlib"), *given, "--workers=1", *extra])
        out, err = capsys.readouterr()
        return code, out.splitlines(), err

    return run


def test_a_witness_lists_each_tensor_and_floats_get_a_caveat(ask, linear):
    code, lines, err = ask(f"{F} {BOX} (assert (>= Y[0,0] 3.0))", f=linear)
    assert (code, lines) == (0, ["sat", "X float32 [1,2]", "1.0", "1.0", "Y float32 [1,2]", "3.0", "0.0"])
    assert "real arithmetic" in err


def test_reals_get_no_caveat(ask, linear):
    assert ask(f"{F.replace('float32', 'real')} {BOX} (assert (> Y[0,0] 3.1))", f=linear) == (0, ["unsat"], "")


def test_assignments_as_tensor_files(ask, linear, tmp_path):
    assert ask(f"{F} {BOX} (assert (>= Y[0,0] 3.0))", f"--serialise-assignments={tmp_path}", f=linear)[1] == ["sat"]
    assert onnx.numpy_helper.to_array(onnx.load_tensor(tmp_path / "Y.pb")).tolist() == [[3, 0]]


def test_running_out_of_time(ask, linear):
    assert ask(f"{F} {BOX} (assert (>= Y[0,0] 3.1))", "--timeout=1e-9", f=linear)[:2] == (0, ["timed-out"])


@pytest.mark.parametrize(("gap", "expected"), [(0.45, "sat"), (0.55, "unsat")])
def test_two_networks_on_one_input(ask, linear, model_file, gap, expected):
    other = model_file("(float[1,2] x) => (float[1,2] y) {y = MatMul(x, w)}", opset=11, w=[[1.0, 1], [1.5, -1]])
    query = f"{F} {G.format('')} {BOX} {SAME_INPUT} (assert (>= (- Y[0,0] V[0,0]) {gap}))"
    assert ask(query, f=linear, g=other)[1][0] == expected


def test_a_network_equal_to_another_needs_no_model(ask, linear):
    assert ask(f"{F} {G.format('(equal-to f)')} {BOX} {SAME_INPUT} (assert (> Y[0,0] (+ V[0,0] 0.01)))", f=linear)[
        1
    ] == ["unsat"]


def test_a_model_given_for_an_equal_network_must_be_the_same(ask, linear, model_file):
    query = f"{F} {G.format('(equal-to f)')} {BOX} {SAME_INPUT} (assert (> Y[0,0] (+ V[0,0] 0.01)))"
    assert ask(query, f=linear, g=linear)[1] == ["unsat"]
    code, _, err = ask(query, f=linear, g=model_file("(float[1,2] x) => (float[1,2] y) {y = Relu(x)}"))
    assert code == 2 and "their models differ" in err


def test_a_tensor_may_be_declared_flat(ask, linear):
    query = f"{F.replace('float32 [1,2]', 'real [2]')} {BOX.replace('[0,', '[')} (assert (>= Y[0] 3.0))"
    assert ask(query, f=linear)[1] == ["sat", "X real [2]", "1.0", "1.0", "Y real [2]", "3.0", "0.0"]


def test_several_inputs_and_a_hidden_tensor(ask, model_file):
    model = model_file("(float[2] a, float[1] b) => (float[2] y) {h = Sub(a, b) y = Relu(h)}")
    query = """(declare-network f (declare-input A real [2]) (declare-input B real [1])
        (declare-hidden H real [2] "h") (declare-output Y real [2]))
        (assert (and (== A[0] 1.0) (== A[1] 4.0) (>= B[0] 2.0) (<= B[0] 3.0) (<= H[0] -2.0)))"""
    lines = ["A real [2]", "1.0", "4.0", "B real [1]", "3.0", "H real [2]", "-2.0", "1.0", "Y real [2]", "0.0", "1.0"]
    assert ask(query, f=model)[1] == ["sat", *lines]
    assert ask(query.replace("-2.0", "-2.1"), f=model)[1] == ["unsat"]


@pytest.mark.parametrize(
    ("declared", "names", "cause"),
    [
        (F, "g", "give --network f=MODEL"),
        (F, "fg", "needs no model for a network 'g'"),
        (F.replace("X float32", "X float16"), "f", "X is declared float16"),
        (F.replace("Y float32 [1,2]", "Y float32 [3,1]"), "f", "the model's is float32 [1, 2]"),
        (F.replace("(declare-output", '(declare-hidden H real [1] "h") (declare-output'), "f", "output 'h'"),
    ],
)
def test_a_query_must_fit_its_models(ask, linear, declared, names, cause):
    code, lines, err = ask(f"{declared} {BOX}", **dict.fromkeys(names, linear))
    assert (code, lines) == (2, []) and cause in err


def test_capabilities_are_listed_one_to_a_line(capsys):
    for flag, item in (
        ("--vnnlib-versions", "2.0"),
        ("--onnx-operators", "ConvTranspose"),
        ("--onnx-opset-versions", "7"),
    ):
        assert main(["supports", flag]) == 0
        assert item in capsys.readouterr().out.splitlines()
