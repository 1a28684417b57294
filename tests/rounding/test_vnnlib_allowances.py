"""Each allowance of `specs.vnnlib.allowances` prevents a wrong result, and they cover what onnxruntime does."""

from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

from onnx_ops import load_model
from specs.vnnlib.constraints import region_of
from specs.vnnlib.parser import parse_property
from specs.vnnlib.region import RegionSet
from specs.vnnlib.scanner import Scanner
from unet_star import Options, rounding, verify
from unet_star.tasks.competition.queries import rounds
from unet_star.tasks.competition.queries.judge import Judge
from unet_star.tasks.competition.queries.query import LinearQuery

HEADS = ["Softmax", "LogSoftmax"]


def text(inputs, outputs, *formulas):
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{i}" for i in range(outputs)]
    return "".join([*(f"(declare-const {name} Real)" for name in names), *(f"(assert {one})" for one in formulas)])


def region(inputs, *formulas):
    claim = parse_property(Scanner(text(inputs, 1, *formulas)))
    return region_of(claim.input_atoms(claim.cases()[0]), claim.input_name)


def model(body, inputs, element="float", **weights):
    graph = f"net ({element}[N,{inputs}] x) => ({element}[] y) {{{body}}}"
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    proto.graph.initializer.extend(numpy_helper.from_array(np.float32(value), name) for name, value in weights.items())
    return proto


def run(proto, points):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": points})[0]


def exactly(number):
    return f"{Decimal(float(number)):f}"


def needs(monkeypatch, name, is_right):
    """Whether something is right with an allowance, and wrong without it."""
    before = is_right()
    monkeypatch.setattr(rounding, name, 0)
    return before and not is_right()


@pytest.mark.parametrize("word", ["=", "<="])
def test_sums_need_room_to_leave_a_region(monkeypatch, word):
    assert needs(monkeypatch, "TERM_ULPS", lambda: region(2, "(= X_0 0.1)", "(= X_1 0.2)", f"({word} (+ X_0 X_1) 0.3)"))


def test_sums_need_room_to_keep_a_single_point_in_every_box(monkeypatch):
    def keeps_it():
        for top in np.arange(26, 100) / 100:
            meet = "(<= (+ (* 4 X_0) X_1) 1.5)", "(>= (- (* 6 X_0) X_1) 1.0)"
            if not (found := region(2, f"(<= 0 X_0 {top})", "(= X_1 0.5)", *meet)):
                return False
            for width in (1e-1, 1e-7, 1e-13):
                ends = np.clip([[0.25 / top - width], [0.25 / top + width / 3]], 0, 1)
                star = RegionSet(found, (2, 1, 1, 1), np.arange(2)).enclose(*ends)
                at = (Fraction(1, 4) - Fraction(star.anchor.flat[0])) / Fraction(star.terms[0].radius[0])
                if any(Fraction(a) * at > Fraction(b) for a, b in zip(star.matrix.data, star.limit, strict=True)):
                    return False
        return True

    assert needs(monkeypatch, "TERM_ULPS", keeps_it)


def test_sums_need_room_to_enclose_both_ends_of_a_bound(monkeypatch):
    def encloses():
        star = RegionSet(region(1, "(<= -1e20 X_0 1)"), (1, 1, 1, 1), np.arange(1)).enclose(np.zeros(1), np.ones(1))
        return star.anchor.item() + star.terms[0].radius.item() >= 1

    assert needs(monkeypatch, "TERM_ULPS", encloses)


@pytest.mark.parametrize("name", ["TERM_ULPS", "RESIDUAL_FACTOR"])
def test_an_equality_needs_its_residual(monkeypatch, name):
    def holds_the_solution():
        low, high = region(3, "(= X_0 1e20)", "(= X_1 100000000000000000001)", "(= X_2 (- X_1 X_0))").hull()
        return low[2] <= 1 <= high[2]

    assert needs(monkeypatch, name, holds_the_solution)


def test_a_small_residual_outlasts_the_slack_of_a_domain(tmp_path):
    """The least X_2 is 0 as written, where Y_0 is 0, and 7e-12 in float64."""
    weights = {"w": np.outer([0, 0, 1], np.ones(4)), "b": [0, -0.3, -1.5, -1e-6], "v": [[1], [-0.4], [8], [-0.5]]}
    proto = model("a = Gemm(x, w, b) r = Relu(a) y = MatMul(r, v)", 3, **weights)
    bounds = "(<= 30000.4 X_0 30001.4)", "(<= 30000.7 X_1 30001.7)"
    (spec := tmp_path / "p.vnnlib").write_text(text(3, 1, *bounds, "(= X_2 (- (+ X_0 X_1) 60001.1))", "(<= Y_0 0)"))
    assert run(proto, np.float32([[30000.4, 30000.7, 0]])) == 0
    assert verify(proto, spec, options=Options(workers=1, timeout=5)).result != "unsat"


def test_a_witness_needs_room_on_an_equality(monkeypatch):
    claim = parse_property(Scanner(text(2, 1, "(= (+ X_0 X_1) 0.3)")))
    assert needs(monkeypatch, "WITNESS_SHARE", lambda: claim.holds(np.array([0.1, 0.2]), np.zeros(1)))


def is_admitted(proto, logits, formula):
    """Whether the engine would be told that these logits may meet a formula, which onnxruntime's outputs do."""
    claim = parse_property(Scanner(text(logits.size, logits.size, formula)))
    judge = Judge(load_model(proto), claim)
    assert claim.holds(logits.ravel(), judge.outputs(logits.ravel()))
    query = LinearQuery(claim, judge)
    values = logits.ravel().astype(float)
    if not query.network.head:  # in real arithmetic, as the engine reasons
        values = np.exp(values - values.max())
        values /= values.sum() if len(values) == 2 else 1
    condition = query.condition(claim.cases()[0], None, None, np.inf)
    met = condition.matrix[:, query.network.output_order] @ values <= condition.limit
    return any(met[a:b].all() for a, b in pairwise(condition.starts))


def test_a_softmax_needs_room_for_its_own_error(monkeypatch):
    """The threshold is the probability that onnxruntime puts furthest above the real one."""
    proto, logits = model("y = Softmax(x)", 2), np.random.default_rng(0).normal(0, 2, (200_000, 2)).astype(np.float32)
    found = run(proto, logits)[:, 0]
    worst = (found - 1 / (1 + np.exp(np.diff(logits.astype(float))[:, 0]))).argmax()
    formula = f"(>= Y_0 {exactly(found[worst])})"
    assert needs(monkeypatch, "SOFTMAX_FACTOR", lambda: is_admitted(proto, logits[worst], formula))


@pytest.mark.parametrize(("head", "top"), [("Softmax", 60), ("LogSoftmax", 60), ("LogSoftmax", 1e4)])
def test_a_softmax_needs_room_for_ties(monkeypatch, head, top):
    proto, logits = model(f"y = {head}(x)", 3), np.float32([top, 1e-6, 0])
    assert needs(monkeypatch, "SOFTMAX_FACTOR", lambda: is_admitted(proto, logits, "(>= Y_2 Y_1)"))


def test_a_softmax_needs_its_floor(monkeypatch, tmp_path):
    proto = model("z = Gemm(x, w, b) y = Softmax(z)", 1, w=[[200, 0, 0]], b=[0, 1, 0])
    (spec := tmp_path / "p.vnnlib").write_text(text(1, 3, "(<= 0 X_0 1)", "(>= Y_2 Y_1)"))
    monkeypatch.setattr(rounds, "_observe", lambda *_: None)
    assert verify(proto, spec, options=Options(timeout=20, workers=1)).result == "sat"
    monkeypatch.setattr(rounding, "SOFTMAX_FLOOR", 0)
    assert verify(proto, spec, options=Options(timeout=20, workers=1)).result == "unsat"


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [2, 3, 10, 1000])
def test_onnxruntime_stays_within_the_error_that_is_allowed(monkeypatch, head, precision, classes):
    monkeypatch.setattr(rounding, "SOFTMAX_FACTOR", 1)
    random, limits = np.random.default_rng(0), np.finfo(precision)
    scales = random.choice([0.01, 1, 30, 300], (60_000 // classes, 1))
    logits = (scales * random.standard_normal((len(scales), classes))).astype(precision)
    found = run(model(f"y = {head}(x)", classes, "float" if precision is np.float32 else "double"), logits)
    depth = logits.max(axis=1, keepdims=True) - logits.astype(np.longdouble)
    real, top = -depth - np.log(np.exp(-depth).sum(axis=1, keepdims=True)), logits.argmax(axis=1)[:, None]
    own, slope, most = rounding.softmax_error(precision, classes, head == "LogSoftmax")
    floor, error = rounding.SOFTMAX_FLOOR * limits.tiny, found - real
    if head == "Softmax":
        normal = np.exp(real) >= floor
        assert (found[~normal] <= floor * 1.001).all()
        error = np.where(normal, found / np.exp(real) - 1, np.nan)
    shared = np.take_along_axis(error, top, axis=1)
    assert not (abs(error - shared) > own + slope * depth).any()
    assert (abs(shared) <= most).all()


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("classes", [2, 4])
def test_no_comparison_that_onnxruntime_meets_is_ruled_out(head, classes):
    random, proto = np.random.default_rng(classes), model(f"y = {head}(x)", classes)
    for _ in range(30):
        logits = (random.standard_normal(classes) * random.choice([1e-8, 1e-6, 1e-3, 1, 10])).astype(np.float32)
        logits[random.integers(classes)] += random.choice([0, 5, 40, 86, 89, 120, 1e4, 1e9])
        y, (a, b) = run(proto, logits[None])[0], random.permutation(classes)[:2]
        orders = [f"(<= Y_{i} Y_{j})" for i in range(classes) for j in range(classes) if i != j and y[i] <= y[j]]
        never = [f"(<= Y_{i} Y_{j})" for i in range(classes) for j in range(classes) if y[i] > y[j]]
        value = exactly(y[a]) if head == "LogSoftmax" else f"(+ {exactly(y[a])} {exactly(y[b])})"
        term = f"Y_{a}" if head == "LogSoftmax" else f"(+ Y_{a} Y_{b})"
        formulas = [f"(and {' '.join(orders)})", f"(or {' '.join([random.choice(orders), *never[::2]])})"]
        formulas += [f"(= {term} {value})", f"(= (- Y_{a} Y_{b}) (- {exactly(y[a])} {exactly(y[b])}))"]
        for formula in formulas:
            assert is_admitted(proto, logits, formula), (logits, formula)


@pytest.mark.parametrize(
    ("head", "height", "lead"),
    [("Softmax", 60, 1e-6), ("Softmax", 200, 1), ("LogSoftmax", 60, 1e-6), ("LogSoftmax", 1e9, 1)],
)
def test_a_tie_in_a_corner_is_never_unsat(monkeypatch, tmp_path, head, height, lead):
    weights = {"w": [[1], [-1]], "b": [-0.8], "v": [[5 * height, 0, 0]], "c": [0, lead, 0]}
    proto = model(f"h = Gemm(x, w, b) r = Relu(h) z = Gemm(r, v, c) y = {head}(z)", 2, **weights)
    assert np.ptp(run(proto, np.float32([[1, 0]]))[0, 1:]) == 0
    (spec := tmp_path / "p.vnnlib").write_text(text(2, 3, "(<= 0 X_0 1)", "(<= 0 X_1 1)", "(>= Y_2 Y_1)"))
    monkeypatch.setattr(rounds, "_observe", lambda *_: None)
    assert verify(proto, spec, options=Options(timeout=2, workers=1)).result != "unsat"
