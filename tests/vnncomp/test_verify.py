import re
import time

import numpy as np
import onnx
import onnxruntime
import pytest
from scipy.optimize import linprog

from unet_star import InputError, Options, verify
from unet_star.cli import main
from unet_star.search.outcomes import Answer
from unet_star.tasks.competition.queries import rounds

BOX = "(<= 0 X_0 1)", "(<= 0 X_1 1)"
OPTIONS = Options(timeout=20, workers=1)


def answer(model, spec):
    """The verdict, after checking any witness in the result file as the competition does."""
    result = spec.with_name("result.txt")
    found = verify(model, spec, result, options=OPTIONS)
    first, _, rest = result.read_text("utf-8").partition("\n")
    assert first == found.result
    if first == "sat":
        assert re.fullmatch(r"\((\s*\([XY]_\d+ -?\d+\.\d+\))+\s*\)\n", rest)
        x, y = (np.array(re.findall(rf"{letter}_\d+ (\S+?)\)", rest), float) for letter in "XY")
        session = onnxruntime.InferenceSession(model)
        (port,) = session.get_inputs()
        shape = [length if isinstance(length, int) else 1 for length in port.shape]
        fed = x.reshape(shape).astype(np.float32 if port.type == "tensor(float)" else float)
        assert np.allclose(session.run(None, {port.name: fed})[0].ravel(), y, atol=1e-5)
    return first


@pytest.mark.parametrize(
    ("formulas", "expected"),
    [
        (["(>= Y_0 2.9)"], "sat"),
        (["(>= Y_0 3.01)"], "unsat"),
        (["(>= Y_0 3)"], "sat"),
        ([], "sat"),
        (["(>= X_0 2)"], "unsat"),
        (["(<= X_0 0.5)", "(<= X_0 0.9)", "(>= Y_1 0.6)"], "unsat"),
        (["(= X_0 0.1)", "(= X_1 0.7)", "(>= Y_0 1.49)"], "sat"),
        (["(= X_0 0.1)", "(= X_1 0.7)", "(>= Y_0 1.51)"], "unsat"),
        (["(>= Y_0 2.5)", "(>= Y_1 0.3)"], "unsat"),
        (["(or (>= Y_0 3.1) (and (>= Y_0 1.9) (<= Y_1 -0.9)))"], "sat"),
        (["(or (>= Y_0 1) (>= Y_1 0.5))", "(or (>= Y_1 1.1) (<= Y_1 -1.1))"], "unsat"),
        (["(or (<= X_0 0.2) (>= X_0 0.8))", "(<= X_1 0.1)", "(<= 0.3 Y_1 0.6)"], "unsat"),
        (["(or (and (<= X_0 0.2) (>= Y_1 0.3)) (and (>= X_0 0.8) (<= Y_1 -0.15)))"], "sat"),
        (["(<= (+ X_0 X_1) 1)", "(>= Y_0 2.05)"], "unsat"),
        (["(<= (+ X_0 X_1) 1.1)", "(>= Y_0 2.05)"], "sat"),
        (["(= X_0 X_1)", "(>= Y_1 0.01)"], "unsat"),
        (["(= (* 3 X_0) (+ X_1 0.1))", "(>= Y_0 2.3)"], "sat"),
        (["(>= Y_1 (+ X_0 0.01))"], "unsat"),
        (["(>= Y_0 (+ X_0 1.9))"], "sat"),
        (["(< X_1 1)", "(> Y_0 2.99)"], "sat"),
        (["(!= Y_1 0)"], "sat"),
    ],
)
def test_each_form_of_property(linear, property_file, formulas, expected):
    assert answer(linear, property_file(*BOX, *formulas)) == expected


def test_a_tie_does_not_meet_a_strict_comparison(linear, property_file):
    assert answer(linear, property_file(*BOX, "(> Y_0 3)")) in ("unsat", "unknown")


def test_a_witness_at_a_corner_is_a_float32_inside_the_box(linear, property_file):
    found = verify(linear, property_file("(<= 0.7 X_0 1.1)", "(<= 0.7 X_1 1.1)", "(>= Y_1 0.39999)"), options=OPTIONS)
    assert found.result == "sat" and (found.inputs.astype(np.float32) == found.inputs).all()
    assert ((found.inputs >= 0.7) & (found.inputs <= 1.1)).all()


@pytest.mark.parametrize(
    ("given", "body", "weights"),
    [
        ("float[1,2,2,3]", "y = Transpose<perm=[0,2,3,1]>(x)", {}),
        ("float[N,2,3,2]", "t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w)", {"w": (3, 2, 1, 1)}),
        ("float[1,2,1,2,3]", "y = Conv<pads=[1,0,0,0,1,0]>(x, w)", {"w": (2, 2, 1, 2, 2)}),
        ("float[3,4]", "t = MatMul(w, x) y = Add(t, x)", {"w": (3, 3)}),
        ("double[N,12]", "y = MatMul(x, w)", {"w": (12, 3)}),
    ],
    ids=["transposed", "channels last", "padded", "reused", "float64"],
)
def test_variables_keep_their_order_in_every_layout(model_file, property_file, given, body, weights):
    random, dtype = np.random.default_rng(0), np.float32 if "float" in given else np.float64
    text = f"({given} x) => ({given.partition('[')[0]}[] y) {{{body}}}"
    model = model_file(text, dtype=dtype, **{name: random.uniform(-1, 1, shape) for name, shape in weights.items()})
    session = onnxruntime.InferenceSession(model)
    shape = [length if isinstance(length, int) else 1 for length in session.get_inputs()[0].shape]
    matrix = np.stack([session.run(None, {"x": unit.reshape(shape)})[0].ravel() for unit in np.eye(12, dtype=dtype)])
    low, high = np.sort(random.uniform(-1, 1, (2, 12)), axis=0)
    top = np.maximum(low[:, None] * matrix, high[:, None] * matrix).sum(axis=0)
    box, sizes = [f"(<= {low[i]} X_{i} {high[i]})" for i in range(12)], {"inputs": 12, "outputs": len(top)}
    beyond = " ".join(f"(>= Y_{j} {value + 0.01})" for j, value in enumerate(top))
    assert answer(model, property_file(*box, f"(or {beyond})", **sizes)) == "unsat"
    assert answer(model, property_file(*box, f"(>= Y_1 {top[1] - 0.01})", **sizes)) == "sat"


def test_a_violation_in_a_thin_slab_is_found(model_file, property_file):
    text = "(float[1,2] x) => (float[1,1] y) {a = Gemm(x, w, b) r = Relu(a) s = Gemm(r, v, c) y = Relu(s)}"
    model = model_file(text, w=[[1.0, -1], [0.3, -0.3]], b=[-0.987, 0.987], v=[[-1e4], [-1e4]], c=[1.0])
    assert answer(model, property_file(*BOX, "(>= Y_0 0.5)", outputs=1)) == "sat"


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("head", "formula", "expected"),
    [
        ("Softmax", "(>= Y_1 Y_0)", "sat"),
        ("Softmax", "(>= Y_2 Y_0)", "unsat"),
        ("Softmax", "(>= Y_0 0.66)", "sat"),  # at most e / (e + 1 + 1/e) = 0.665
        ("Softmax", "(>= Y_0 0.68)", "unsat"),
        ("Softmax", "(<= (+ Y_0 Y_1) 0.8)", "unsat"),  # at least 2 / (2 + 1/e) = 0.845
        ("LogSoftmax", "(>= Y_0 -0.42)", "sat"),
        ("LogSoftmax", "(>= Y_0 -0.38)", "unsat"),
        ("LogSoftmax", "(>= (- Y_0 Y_2) 2.1)", "unsat"),
    ],
)
def test_a_final_softmax(model_file, property_file, opset, head, formula, expected):
    text = f"(float[1,2] x) => (float[1,3] y) {{z = Gemm(x, w, b) y = {head}(z)}}"
    model = model_file(text, opset=opset, w=[[1.0, 0, 0], [0, 1, 0]], b=[0.0, 0, -1])
    assert answer(model, property_file(*BOX, "(<= X_1 (+ X_0 0.1))", "(>= X_0 0)", formula, outputs=3)) == expected


@pytest.mark.parametrize(
    ("classes", "rival", "expected"), [(2, 0, "unsat"), (2, 9, "sat"), (3, 0, "unsat"), (3, 9, "sat")]
)
def test_probabilities_of_two_voxels_are_not_compared_by_their_logits(
    model_file, property_file, classes, rival, expected
):
    model = model_file(f"(float[1,{classes},1,2] x) => (float[1,{classes},1,2] y) {{y = Softmax<axis=1>(x)}}")
    fixed = [f"(= X_{i} {rival if i == 2 else 0})" for i in range(2, 2 * classes)]
    sizes = {"inputs": 2 * classes, "outputs": 2 * classes}
    assert answer(model, property_file("(<= 2 X_0 3)", "(<= 0 X_1 1)", *fixed, "(<= Y_0 Y_1)", **sizes)) == expected


def test_an_operator_that_only_onnxruntime_knows_can_be_refuted_but_not_proved(model_file, property_file):
    model = model_file("(float[1,2] x) => (float[1,2] y) {y = Tan(x)}")
    assert answer(model, property_file(*BOX, "(>= Y_0 1.55)")) == "sat"
    found = verify(model, property_file(*BOX, "(>= Y_0 9)"), options=Options(timeout=0.5, workers=1))
    assert found.result == "unknown" and "Tan" in found.notes[0]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("(<= Y_0 1)", "sat"),
        ("(< Y_0 1)", "unsat"),
        ("(<= Y_0 0.5)", "unsat"),
        ("(>= Y_0 3)", "sat"),
        ("(> Y_0 3)", "unsat"),
        ("(< Y_0 1.00000000000000000001)", "unknown"),  # it holds, but not for the number as read
    ],
)
def test_a_count_of_pixels_that_agree_with_a_mask(model_file, property_file, formula, expected):
    text = """(float[1,2,1,4] x) => (int64 y) {
        image = Gather<axis=1>(x, zero) mask = Gather<axis=1>(x, one) scores = Conv(image, w)
        labels = ArgMax<axis=1>(scores) wanted = Cast<to=7>(mask) same = Equal(labels, wanted)
        ones = Cast<to=7>(same) y = ReduceSum<keepdims=0>(ones)}"""
    model = model_file(text, zero=[0], one=[1], w=np.reshape([-1.0, 1], (2, 1, 1, 1)))
    ranges = [(1, 2), (-2, -1), (-1, 2), (-2, 1), (1, 1), (1, 1), (1, 1), (1, 1)]  # always, never, and two that may
    box = [f"(<= {low} X_{i} {high})" for i, (low, high) in enumerate(ranges)]
    assert answer(model, property_file(*box, formula, inputs=8, outputs=1)) == expected
    with pytest.raises(InputError, match="fix each pixel's expected label"):
        verify(model, property_file(*box[:-1], "(<= 0 X_7 1)", "(<= Y_0 0)", inputs=8, outputs=1))


@pytest.mark.parametrize("lucky", [None, 0, 57, 99])
def test_many_boxes_are_one_search_in_which_each_keeps_its_own_condition(linear, property_file, monkeypatch, lucky):
    engine, calls = rounds.find_violation, []
    monkeypatch.setattr(rounds, "find_violation", lambda *arguments: calls.append(1) or engine(*arguments))
    boxes = [f"(and (<= {i} X_0 {i + 0.5}) (>= Y_0 {i + (2.4 if i == lucky else 2.6)}))" for i in range(100)]
    assert answer(linear, property_file(BOX[1], f"(or {' '.join(boxes)})")) == ("unsat" if lucky is None else "sat")
    assert len(calls) < 5


def test_a_hard_case_does_not_starve_an_easy_one(linear, property_file, monkeypatch):
    budgets = []

    def engine(network, input_set, condition, options):
        budgets.append(options.timeout)
        if len(budgets) == 1:
            time.sleep(options.timeout)
            return Answer("timeout")
        return Answer("sat", np.ones(2))

    monkeypatch.setattr(rounds, "find_violation", engine)
    monkeypatch.setattr(rounds, "GLANCE", 1)
    monkeypatch.setattr(rounds, "QUICK", 0.2)
    assert answer(linear, property_file(*BOX, "(or (<= X_0 0.5) (>= X_0 0.6))", "(>= Y_0 2.9)")) == "sat"
    assert max(budgets) <= 0.2


@pytest.mark.parametrize(
    ("answers", "expected"),
    [(["unknown", "unsat"], "unknown"), (["sat"] * 4 + ["unsat"], "unknown"), (["sat", "unsat", "unsat"], "unknown")],
)
def test_only_proofs_of_every_case_give_unsat(linear, property_file, monkeypatch, answers, expected):
    script = (Answer(word, np.zeros(2) if word == "sat" else None) for word in answers)
    monkeypatch.setattr(rounds, "find_violation", lambda *_: next(script))
    monkeypatch.setattr(rounds, "GLANCE", 1)
    assert answer(linear, property_file(*BOX, "(or (<= X_0 0.5) (>= X_0 0.6))", "(>= Y_0 2.9)")) == expected


@pytest.mark.parametrize(
    ("formulas", "sizes", "damage", "cause"),
    [
        (BOX[:1], {}, None, "X_1 has no lower bound"),
        (BOX, {"inputs": 3}, None, "declares 3 input variables, but the model has 2"),
        (BOX, {"outputs": 1}, None, "declares 1 output variables, but the model has 2"),
        (["(<= X_0 1"], {}, None, "line 5"),
        (BOX, {}, lambda data: data[:40], "damaged"),
        (BOX, {}, lambda data: data.replace(b"MatMul", b"MatMal"), "MatMal"),
        (BOX, {}, lambda data: data.replace(np.float32(2).tobytes(), np.float32("nan").tobytes()), "NaN"),
    ],
)
def test_bad_input_is_one_line_and_error_in_the_result(linear, property_file, capsys, formulas, sizes, damage, cause):
    if damage:
        linear.write_bytes(damage(linear.read_bytes()))
    result = linear.with_name("result.txt")
    assert main(["verify", str(linear), str(property_file(*formulas, **sizes)), "--result", str(result)]) == 2
    assert re.fullmatch(f"unet-star: .*{cause}.*\n", capsys.readouterr().err)
    assert result.read_text("utf-8") == "error\n"


def test_the_result_never_replaces_an_input(linear, property_file):
    with pytest.raises(InputError, match="would replace an input"):
        verify(linear, property_file(*BOX), linear)
    onnx.load(linear)


def test_an_output_that_overflows_is_no_witness(linear, property_file):
    spec = property_file("(<= 3e38 X_0 3.1e38)", "(<= 3e38 X_1 3.1e38)", "(>= Y_0 1e50)")
    assert verify(linear, spec, options=Options(timeout=0.5, workers=1)).result in ("unknown", "timeout")


@pytest.mark.parametrize("formula", ["(>= Y_0 3)", "(<= Y_0 0)", "(>= Y_1 1)", "(<= 0.55 Y_0 1.4)"])
def test_ends_corners_and_members_are_tried_before_any_proof(linear, property_file, monkeypatch, formula):
    monkeypatch.delattr(rounds, "open_query")
    monkeypatch.setattr(rounds, "GLANCE_SECONDS", 60)
    found = verify(linear, property_file(*BOX, formula), options=Options(timeout=3000, workers=1))
    assert found.result == "sat"


def test_a_region_that_runs_out_of_time_is_a_timeout(linear, property_file):
    spec = property_file(*BOX, "(= X_0 X_1)", "(>= Y_0 4)")
    assert verify(linear, spec, options=Options(timeout=1e-9, workers=1)).result == "timeout"


def test_halfspaces_that_leave_one_point_keep_it(linear, property_file):
    meet = "(<= (+ (* 4 X_0) X_1) 1.5)", "(>= (- (* 6 X_0) X_1) 1.0)"
    assert answer(linear, property_file("(<= 0 X_0 0.7)", "(= X_1 0.5)", *meet, "(>= Y_0 0)")) == "sat"


@pytest.mark.parametrize(("beyond", "expected"), [(-0.01, "sat"), (0.01, "unsat")])
def test_dense_equalities_have_witnesses_and_proofs(model_file, property_file, beyond, expected):
    random = np.random.default_rng(0)
    rows, point = random.integers(-99, 99, (20, 30)), random.integers(2, 8, 30)
    sums = (" ".join(f"(* {weight}e-2 X_{i})" for i, weight in enumerate(row)) for row in rows)
    formulas = [f"(= (+ {terms}) {value}e-3)" for terms, value in zip(sums, rows @ point, strict=True)]
    top = -linprog(-np.ones(30), A_eq=rows, b_eq=rows @ point / 10, bounds=(0, 1)).fun
    model = model_file("(float[1,30] x) => (float[1,1] y) {y = MatMul(x, w)}", w=np.ones((30, 1)))
    box = [f"(<= 0 X_{i} 1)" for i in range(30)]
    assert answer(model, property_file(*box, *formulas, f"(>= Y_0 {top + beyond})", inputs=30, outputs=1)) == expected


@pytest.mark.parametrize("head", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(
    "formula",
    ["(or (>= Y_1 Y_0) (>= Y_2 Y_0) (>= Y_3 Y_0))", "(and (>= Y_2 Y_0) (>= Y_2 Y_1) (>= Y_2 Y_3))", "(>= Y_3 Y_0)"],
)
def test_a_classifier_whose_rivals_underflow_is_still_proved(model_file, property_file, head, formula):
    text = f"(float[1,2] x) => (float[1,4] y) {{z = Gemm(x, w, b) y = {head}(z)}}"
    model = model_file(text, w=[[500.0, 0, 0, 0], [0, 0.999, -300, 1]], b=[1.0, 0, 0, -1])
    assert answer(model, property_file(*BOX, formula, outputs=4)) == "unsat"


def test_the_chances_that_probes_misled_add_up_over_the_cases(linear, property_file, monkeypatch):
    monkeypatch.setattr(rounds, "find_violation", lambda *_: Answer("unsat", error_probability=1e-12))
    spec = property_file(*BOX, "(or (<= X_0 0.2) (>= X_0 0.8))", "(>= Y_0 9)")
    assert verify(linear, spec, options=OPTIONS).error_probability == 2e-12
