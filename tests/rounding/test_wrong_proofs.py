"""Kinds of query that once ended in a wrong proof. Each has a point at which onnxruntime meets it."""

from decimal import Decimal
from itertools import pairwise

import numpy as np
import pytest

from specs import perturb
from tests.engine.cases import options
from tests.onnx_ops.sketch import Sketch, run
from unet_star import rounding, tuning, verify
from unet_star.search import decide_voxels
from unet_star.search.outcomes import Verdict

pytestmark = pytest.mark.usefixtures("proofs_only")


def exactly(number):
    return f"{Decimal(float(number)):f}"


def at(sketch, point):
    return run(sketch.proto(), np.array([point], np.float32))[0][0]


@pytest.fixture
def is_unsat(tmp_path):
    def ask(sketch, low, high, *claims, **choices):
        names = [f"X_{i}" for i in range(len(low))] + [f"Y_{i}" for i in range(len(at(sketch, low)))]
        box = [f"({word} X_{i} {exactly(x)})" for word, end in ((">=", low), ("<=", high)) for i, x in enumerate(end)]
        lines = [f"(declare-const {name} Real)" for name in names] + [f"(assert {one})" for one in (*box, *claims)]
        (tmp_path / "query.vnnlib").write_text("\n".join(lines))
        found = verify(sketch.proto(), tmp_path / "query.vnnlib", options=options(timeout=5, **choices))
        assert not any("no proof was tried" in note for note in found.notes)
        return found.result == "unsat"

    return ask


def dense(s, x, weight, bias):
    return s.Gemm(x, np.array(weight, float), np.array(bias, float), transB=1)


def corner(s):
    """Zero on all of the unit square but the corner at `(1, 1)`, where it rises to 1."""
    return s.Relu(dense(s, "x", [[8, 8]], [-15]))


@pytest.mark.parametrize(("up", "down"), [(3, 5), (4, 6), (7, 3), (5, 11)])
def test_two_halfspaces_that_leave_one_point(is_unsat, up, down):
    s = Sketch(1, 2)
    dense(s, "x", [[1, 1]], [0])
    claims = f"(<= (+ (* {up} X_0) X_1) {up * 0.375 + 2})", f"(>= (- (* {down} X_0) X_1) {exactly(down * 0.375 - 2)})"
    assert at(s, [0.375, 2]) >= 1 and not is_unsat(s, [0, 2], [0.9, 2], *claims, "(>= Y_0 1)")


def plain_mlp_is_unsat(is_unsat):
    """On a narrow box the rounding varies more than the real output does."""
    s, x = Sketch(1, 12, seed=4), "x"
    for inputs, outputs in pairwise([12, *[256] * 5]):
        x = s.Relu(dense(s, x, 1.4 * s.weights(outputs, inputs), s.weights(outputs) / 10))
    dense(s, x, s.weights(6, 256), np.zeros(6))
    points = (s.rng.random(12) + np.linspace(0, 4e-6, 40)[:, None] * np.eye(12)[3]).astype(np.float32)
    network = s.model().function()
    tops = np.max([network.outputs(point.reshape(-1, 1, 1, 1)) for point in points], 0)
    return any(is_unsat(s, points[0], points[-1], f"(>= Y_{k} {exactly(top)})") for k, top in enumerate(tops))


def test_a_plain_mlp_at_the_values_that_it_reaches(is_unsat, monkeypatch):
    assert not plain_mlp_is_unsat(is_unsat)
    monkeypatch.setattr(rounding, "DEVIATIONS", 0.1)
    assert plain_mlp_is_unsat(is_unsat)


@pytest.mark.parametrize(
    ("head", "height", "lead"), [("Softmax", 150, 2), ("Softmax", 250, 3e-6), ("LogSoftmax", 250, 3e-6)]
)
def test_probabilities_that_tie_in_a_corner(is_unsat, head, height, lead):
    s = Sketch(1, 2)
    getattr(s, head)(dense(s, corner(s), [[0], [0], [height]], [lead, 0, 0]), axis=1)
    first, second, _ = at(s, [1, 1])
    assert second >= first and not is_unsat(s, [0, 0], [1, 1], "(>= Y_1 Y_0)")


def test_a_constant_that_is_absorbed_in_a_corner(is_unsat):
    s = Sketch(1, 2)
    dense(s, s.Relu(dense(s, corner(s), [[3e8], [3e8]], [2, 0])), [[1, -1]], [0])
    assert at(s, [0.5, 0.5]) == 2 and at(s, [1, 1]) == 0
    assert not is_unsat(s, [0, 0], [1, 1], "(<= Y_0 1)")


def test_a_constant_that_is_absorbed_at_the_end_of_a_beam():
    def pointwise(x, weight, bias):
        return s.Conv(x, np.array(weight, float)[..., None, None, None], np.array(bias, float))

    s, image = Sketch(1, 1, 9, 9, 9), np.full((1, 9, 9, 9), 40, np.float32)
    pair = s.Relu(pointwise(s.Relu(pointwise("x", [[1]], [-41])), [[3e8], [3e8]], [2, 0]))
    pointwise(pair, [[1, -1], [0, 0]], [0, 1])
    network, members = s.model().segmenter(image.shape), perturb(image, ["beam-hardening low=-2 high=2"])
    result = decide_voxels(network, image, members, options())
    flips = network.segment(members.realise(np.zeros(1)))[0] != result.labels
    assert flips.any() and not (result.verdicts[flips] == Verdict.ROBUST).any()


def test_an_overflow_between_scalings_that_are_folded(is_unsat):
    s = Sketch(1, 2)
    x = s.Relu(dense(s, "x", [[8, 8]], [-80015]))
    for factor in (1e25, 1e25, 1e-25, 1e-25):
        x = s.Mul(x, factor)
    s.Min(x, 9.0)
    assert at(s, [5001, 5001]) == 9 and not is_unsat(s, [5000, 5000], [5001, 5001], "(>= Y_0 2)", method="star")


def test_a_chain_of_equalities_that_magnifies_rounding(is_unsat):
    """Each input is `3 x - 2 c` of the one before, so all are `c`."""
    s, c = Sketch(1, 40), float(np.float32(0.7))
    dense(s, "x", np.eye(40)[-1:], [0])
    links = [f"(= X_{i + 1} (- (* 3 X_{i}) {exactly(2 * c)}))" for i in range(39)]
    claims = f"(= X_0 {exactly(c)})", *links, "(>= Y_0 0.69)", "(<= Y_0 0.71)"
    assert at(s, [c] * 40) == c and not is_unsat(s, [0] * 40, [1] * 40, *claims)


def test_many_kinks_within_rounding_of_an_end_add_up(is_unsat, monkeypatch):
    """Each ReLU rises by three epsilons at the very end, and the output takes the chords of all off again."""
    monkeypatch.setattr(tuning, "SMALL_NETWORK", -1)
    s = Sketch(1, 1)
    slopes = s.rng.uniform(1, 2, 190).astype(np.float32)
    biases = slopes * np.float32(3 * 2.0**-23 - 1)
    hidden = s.Relu(dense(s, "x", np.array([*slopes, 1])[:, None], np.array([*biases, 2])))
    dense(s, hidden, [[1] * 190 + [-(slopes + biases).sum() / 2]], [0])
    assert not is_unsat(s, [-1], [1], f"(<= Y_0 {exactly(at(s, [0.999])[0])})")
