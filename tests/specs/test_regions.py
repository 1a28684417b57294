import time
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from scipy.optimize import linprog

from specs import SpecError
from specs.input_set import Fields, Voxels
from specs.vnnlib import polytope
from specs.vnnlib.constraints import region_of
from specs.vnnlib.deadline import Expired
from specs.vnnlib.parser import parse_property
from specs.vnnlib.region import RegionSet
from specs.vnnlib.scanner import Scanner


def region(inputs, *formulas, **keywords):
    text = "".join(f"(declare-const X_{i} Real)" for i in range(inputs)) + "(declare-const Y_0 Real)"
    claim = parse_property(Scanner(text + "".join(f"(assert {formula})" for formula in formulas)))
    return region_of(claim.input_atoms(claim.cases()[0]), claim.input_name, **keywords)


def weighted(row):
    return "(+ " + " ".join(f"(* {weight} X_{i})" for i, weight in enumerate(row)) + ")"


@pytest.mark.parametrize("seed", range(40))
def test_a_random_polytope_keeps_its_extent_in_every_direction(seed):
    random = np.random.default_rng(seed)
    inside, slack = random.integers(-8, 8, 6) / 8, random.integers(0, 3, (2, 6)) / 4
    low, high = inside - slack[0], inside + slack[1]
    equal, under = (random.integers(-2, 3, (random.integers(1, 4), 6)) for _ in range(2))
    equal = np.vstack([equal, equal.sum(axis=0)])  # a redundant row
    found = region(
        6,
        *(f"(<= {a} X_{i} {b})" for i, (a, b) in enumerate(zip(low, high, strict=True))),
        *(f"(= {weighted(row)} {row @ inside})" for row in equal),
        *(f"(<= {weighted(row)} {row @ inside + 0.25})" for row in under),
    )
    order = random.permutation(6)
    images = RegionSet(found, (1, 1, 2, 3), order)
    star = images.enclose(np.zeros(images.parameters), np.ones(images.parameters))
    generators = np.zeros((0, 6))
    for term in star.terms:
        rows = np.eye(6)[term.index] * term.radius[:, None] if isinstance(term, Voxels) else term.values.reshape(-1, 6)
        generators = np.vstack([generators, rows])
    for direction in random.standard_normal((4, 6)):
        stated = linprog(direction[order], under, under @ inside + 0.25, equal, equal @ inside, np.c_[low, high]).fun
        spread = linprog(generators @ direction, star.matrix, star.limit, bounds=(-1, 1)).fun if len(generators) else 0
        assert direction @ star.anchor.ravel() + spread == pytest.approx(stated, abs=1e-6)


def test_inputs_that_follow_one_become_one_generator_without_constraints():
    follows = (f"(and (<= X_{i} (+ {i} (* 2 X_0))) (>= X_{i} (+ {i} (* 2 X_0))))" for i in range(1, 50))
    found = region(50, "(<= 0 X_0 1)", *follows)
    star = RegionSet(found, (50, 1, 1, 1), np.arange(50)).enclose(np.zeros(1), np.ones(1))
    assert [type(term) for term in star.terms] == [Fields] and star.matrix is None
    assert found.point(np.ones(1)).tolist() == [1, *range(3, 52)]


def test_constraints_supply_missing_bounds():
    low, high = region(2, "(>= X_0 0)", "(>= X_1 0)", "(<= (+ X_0 (* 2 X_1)) 1)").hull()
    assert low.tolist() == [0, 0] and (high >= [1, 0.5]).all() and np.allclose(high, [1, 0.5], atol=1e-4)


@pytest.mark.parametrize(
    "formula",
    [
        "(>= X_0 1.5)",
        "(> X_0 1)",
        "(< 1 1)",
        "(>= (+ X_0 X_1) 2.1)",
        "(and (< X_0 X_1) (<= X_1 X_0))",
        "(and (= X_0 X_1) (= X_0 (+ X_1 0.5)))",
        "(and (= X_0 1) (= X_1 1) (<= (+ X_0 X_1) 1))",
    ],
)
def test_contradictions_leave_no_region(formula):
    assert region(2, "(<= 0 X_0 1)", "(<= 0 X_1 1)", formula) is None


@pytest.mark.parametrize(
    "formulas",
    [
        ["(>= X_0 (+ 0.1 0.2))", "(<= X_0 0.3)", "(= X_1 0)"],
        ["(= X_0 0.1)", "(= X_1 0.2)", "(= (+ X_0 X_1) 0.3)"],
        ["(= X_0 0.1)", "(= X_1 0.2)", "(<= (+ X_0 X_1) 0.3)"],
    ],
)
def test_rounding_does_not_empty_a_region(formulas):
    assert region(2, *formulas)


@pytest.mark.parametrize(
    "formulas",
    [
        ["(= X_0 0.001)", "(= X_1 100)", "(= X_2 100.001)", "(= X_2 (+ X_0 X_1))"],
        ["(= X_0 100.001)", "(= X_1 100)", "(= X_2 0.001)", "(= X_0 (+ X_1 X_2))"],
        ["(<= 0 X_0 1)", "(<= -1e10 X_1 0)", "(= X_2 0)", "(<= (+ X_0 (* 1e-10 X_1)) -0.5)"],
        ["(<= 1e21 X_0 2e21)", "(<= 0 X_1 1)", "(= X_2 0)", "(<= X_1 X_0)"],
        ["(<= -1e22 X_0 0)", "(<= 0 X_1 1)", "(= X_2 0)", "(<= (+ X_0 X_1) -1e21)"],
    ],
)
def test_numbers_of_unlike_sizes_do_not_empty_a_region(formulas):
    assert region(3, *formulas)


@pytest.mark.parametrize("factors", [(0.001, 100, 100.001), (100, 0.001, 100.001)])
def test_a_redundant_equality_that_cancels_inexactly_pins_nothing(factors):
    follows = [f"(= X_{i + 1} (* {factor} X_0))" for i, factor in enumerate(factors)]
    low, high = region(4, "(<= 0 X_0 1)", *follows, "(= X_3 (+ X_1 X_2))").hull()
    np.testing.assert_allclose([low[0], high[0]], [0, 1], atol=1e-5)


def test_equalities_in_decimals_keep_a_solution_on_the_edge_of_its_box():
    random = np.random.default_rng(0)

    def decimals(*shape):
        return random.integers(-99, 99, shape).astype(object) * Decimal(10) ** random.integers(-4, 1, shape).astype(
            object
        )

    for _ in range(60):
        inside, rows = decimals(6), decimals(3, 6) * (random.random((3, 6)) < 0.6)
        rows = random.permutation(np.vstack([rows, decimals(2, 3) @ rows]))
        box = (
            f"(<= {at - int(random.integers(2))} X_{i} {at + int(random.integers(2))})" for i, at in enumerate(inside)
        )
        low, high = region(6, *box, *(f"(= {weighted(row)} {row @ inside})" for row in rows)).hull()
        assert (low - 1e-9 <= inside.astype(float)).all() and (inside.astype(float) <= high + 1e-9).all()


@pytest.mark.parametrize("formula", ["(>= X_1 0)", "(>= X_1 X_0 0)"])
def test_an_unbounded_input_is_named(formula):
    with pytest.raises(SpecError, match="X_1 has no (upper|lower) bound"):
        region(2, "(<= 0 X_0 1)", formula)


@pytest.mark.parametrize("end", [0.0, 1.0])
def test_a_witness_stays_inside_its_bounds_after_rounding(end):
    stated = next(region(3, "(<= 0.7 X_0 1.1)", "(< 0 X_1 1)", "(= X_2 0.1)").witnesses(np.full(2, end), np.float32))
    assert 0.7 <= stated[0] <= 1.1 and 0 < stated[1] < 1 and stated[2] == 0.1
    assert stated[:2].astype(np.float32).tolist() == stated[:2].tolist()


@pytest.mark.parametrize(
    "formulas",
    [
        ["(> X_0 0.1)", "(< X_0 0.10000000000000000001)", "(= X_1 0)"],
        ["(<= 0 X_0 1)", "(> X_1 0.1)", "(< (* 3 X_1) 0.30000000000000000001)"],
        ["(<= 0 X_0 1)", "(<= 0 X_1 1)", "(> (+ X_0 X_1) 0.1)", "(<= (+ X_0 X_1) 0.10000000000000000001)"],
        ["(= X_0 0)", "(= X_1 0)", "(< 0 1e-400)"],
    ],
)
def test_numbers_that_only_read_alike_leave_a_gap(formulas):
    assert region(2, *formulas)


def planted(random, inputs):
    """A point in decimals, and formulas that it meets: equalities, some nearly dependent, and a box that it is on."""

    def decimals(*shape, digits=25):
        tops = random.integers(-(10**9), 10**9, shape).astype(object)
        return tops * Fraction(random.integers(1, 10**16).item(), 10**digits)

    def text(number):
        return f"(/ {number.numerator} {number.denominator})"

    point, count = decimals(inputs), random.integers(1, inputs + 1)
    rows = decimals(count, inputs) * (random.random((count, inputs)) < random.choice([0.4, 1]))
    if random.random() < 0.5:
        rows[-1] = decimals(count - 1) @ rows[:-1] + decimals(inputs, digits=random.integers(28, 45).item())
    formulas = [f"(= {weighted(map(text, row))} {text(row @ point)})" for row in rows]
    sides = random.choice(np.array([0, 1, 1, 1000], object), (inputs, 2))
    box = [f"(<= {text(x - a)} X_{i} {text(x + b)})" for i, (x, (a, b)) in enumerate(zip(point, sides, strict=True))]
    return point, box + formulas


def test_random_equalities_never_lose_a_planted_solution():
    """The parameters that the solution's free inputs give must meet every constraint, and reach its other inputs."""
    random, exact = np.random.default_rng(0), np.vectorize(Fraction, otypes=[object])
    for _ in range(150):
        point, formulas = planted(random, 5)
        found = region(5, *formulas, precision=np.float64)
        generators, left = exact(found.generators.toarray()), point - exact(found.offset)
        parameters = np.zeros(generators.shape[1], object)
        for stage in (~found.residual, found.residual):
            for i in np.flatnonzero((generators[:, stage] != 0).sum(axis=1) == 1):
                if not (generators[i, found.residual & ~stage] != 0).any():
                    (j,) = np.flatnonzero(stage & (generators[i] != 0))
                    parameters[j] = min(max(left[i] / generators[i, j], 0), 1)
            left = left - generators[:, stage] @ parameters[stage]
        assert (abs(left) <= 2 * np.spacing(np.abs(found.hull()).max(axis=0))).all(), formulas
        assert (exact(found.matrix.toarray()) @ parameters <= exact(found.limit)).all(), formulas


def test_an_ill_conditioned_chain_keeps_its_solution():
    c = Decimal(float(np.float32(0.3)))
    links = [f"(= X_{i + 1} (- (* 4 X_{i}) (* 3 {c})))" for i in range(31)]
    low, high = region(32, *(f"(<= 0 X_{i} 1)" for i in range(32)), f"(= X_0 {c})", *links).hull()
    assert (low <= float(c) + 1e-9).all() and (float(c) - 1e-9 <= high).all()


DIAMOND = [f"(<= -1 ({sign} X_0 X_1) 1)" for sign in "+-"]


def test_constraints_that_only_together_give_bounds():
    np.testing.assert_allclose(region(2, *DIAMOND).hull(), [[-1, -1], [1, 1]])
    assert (np.abs(region(2, *DIAMOND).hull()) >= 1).all()


def test_dense_equalities_give_bounds_without_a_solver(monkeypatch):
    monkeypatch.delattr(polytope, "_Solver")
    found = region(3, "(<= 0 X_0 1)", "(= (+ X_1 X_2) X_0)", "(= (- X_1 X_2) (* 3 X_0))")
    np.testing.assert_allclose(found.point(np.ones(1)), [1, 2, -1])


@pytest.mark.parametrize("seed", range(10))
def test_a_solver_that_lies_shrinks_no_region(monkeypatch, seed):
    random = np.random.default_rng(seed)
    lies = lambda self, *_: [random.random(size) * (random.random(size) < 0.7) for size in self._shape]  # noqa: E731
    monkeypatch.setattr(polytope._Solver, "minimise", lies)
    assert region(2, "(<= 0 X_0 1)", "(<= 0 X_1 1)", "(>= (+ X_0 X_1) 1.9)", "(>= (- X_0 X_1) 0.1)")
    with pytest.raises(SpecError, match="has no (upper|lower) bound"):
        region(2, *DIAMOND)


@pytest.mark.parametrize("formulas", [DIAMOND, ["(<= 0 X_0 1)", "(<= 0 X_1 1)", "(= X_0 X_1)"]])
def test_working_out_a_region_stops_at_a_deadline(formulas):
    with pytest.raises(Expired):
        region(2, *formulas, deadline=time.monotonic())


def test_a_large_simplex_stays_sparse_and_has_witnesses():
    found = region(3000, *(f"(>= X_{i} 0)" for i in range(3000)), f"(= {weighted([1] * 3000)} 1)")
    star = RegionSet(found, (3000, 1, 1, 1), np.arange(3000)).enclose(np.zeros(3000), np.ones(3000))
    assert [type(term) for term in star.terms] == [Voxels]
    *_, stated = found.witnesses(np.full(3000, 1 / 3001), np.float32)
    assert stated.min() >= 0 and stated.sum() == pytest.approx(1, abs=1e-13)
