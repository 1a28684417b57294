from decimal import Decimal

import numpy as np
import pytest
from scipy.optimize import linprog

from specs import SpecError
from specs.input_set import Fields, Voxels
from specs.vnnlib.parser import parse_property
from specs.vnnlib.region import RegionSet, region_of
from specs.vnnlib.scanner import Scanner


def region(inputs, *formulas):
    text = "".join(f"(declare-const X_{i} Real)" for i in range(inputs)) + "(declare-const Y_0 Real)"
    claim = parse_property(Scanner(text + "".join(f"(assert {formula})" for formula in formulas)))
    return region_of(claim.input_atoms(claim.cases()[0]), claim.input_name)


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
    stated = region(3, "(<= 0.7 X_0 1.1)", "(< 0 X_1 1)", "(= X_2 0.1)").witnesses(np.full(2, end), np.float32)[0]
    assert 0.7 <= stated[0] <= 1.1 and 0 < stated[1] < 1 and stated[2] == 0.1
    assert stated[:2].astype(np.float32).tolist() == stated[:2].tolist()
