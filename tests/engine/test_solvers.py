"""LPs by HiGHS and Gurobi, and the methods `star` and `paper` that rest on them."""

import multiprocessing
import sys

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.optimize import linprog

from specs.conditions import AnyOf
from tests.engine.cases import Case, assert_sound, options, solved, without_witnesses
from unet_star import lp, tuning
from unet_star.bounds import lp_ranges
from unet_star.clock import Clock
from unet_star.errors import InputError
from unet_star.lp import Polytope
from unet_star.search import cascade, find_violation
from unet_star.search.outcomes import Verdict
from unet_star.search.stages import solver as solver_stage
from unet_star.star import TensorStar, reach


@pytest.mark.parametrize("is_flat", [False, True])
def test_the_least_excess_is_the_lps(solver, is_flat):
    """A ReLU that was split is an equation, so the polytopes of branching have no interior."""
    rng = np.random.default_rng(0)
    for _ in range(30):
        matrix, rows = rng.standard_normal((3, 8)), rng.standard_normal((2, 8))
        matrix = np.r_[matrix, -3 * matrix]
        limit, offsets = matrix @ rng.uniform(-0.5, 0.5, 8) + (not is_flat), rng.normal(-1, 2, 2)
        joint = np.block([[matrix, np.zeros((6, 1))], [rows, -np.ones((2, 1))]])
        least = linprog(np.eye(9)[8], joint, np.append(limit, offsets), bounds=[(-1, 1)] * 8 + [(None, None)]).fun
        bound, point = Polytope(solver, sparse.csr_array(matrix), limit).least_excess(rows, offsets)
        assert (bound > 0) == (least > 0) and bound <= least + 1e-9
        assert (rows @ point - offsets).max() == pytest.approx(least, abs=1e-6)
        assert (matrix @ point <= limit + 1e-6).all()


def test_an_empty_polytope_refutes_any_row(solver):
    polytope = Polytope(solver, sparse.csr_array([[1.0, 1.0], [-1.0, -1.0]]), np.array([0.3, -0.301]))
    assert polytope.least_excess(np.array([[1.0, 0.0]]), np.array([5.0]))[0] > 0


def random_polytope(solver):
    rng = np.random.default_rng(1)
    matrix, limit, costs = rng.standard_normal((9, 6)), rng.random(9), rng.standard_normal((10, 6))
    least = np.array([linprog(cost, matrix, limit, bounds=(-1, 1)).fun for cost in costs])
    return Polytope(solver, sparse.csr_array(matrix), limit), costs, least


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_a_minimum_is_the_lps_at_any_scale(solver, scale):
    polytope, costs, least = random_polytope(solver)
    np.testing.assert_allclose([polytope.minimum(scale * cost)[0] / scale for cost in costs], least, atol=1e-7)


@pytest.mark.parametrize("answer", [None, (np.linspace(-1, 1, 9), np.zeros(6))])
def test_a_solver_that_fails_or_errs_only_loosens_a_bound(answer, monkeypatch):
    monkeypatch.setitem(lp.SOLVERS, "highs", lambda _: lambda cost: answer)
    polytope, costs, least = random_polytope("highs")
    assert ([polytope.minimum(cost)[0] for cost in costs] <= least).all()


def test_an_lp_too_large_for_the_gurobi_licence_gets_advice():
    pytest.importorskip("gurobipy")
    try:
        Polytope("gurobi", sparse.csr_array(np.ones((1, 2500))), np.ones(1)).minimum(np.ones(2500))
    except InputError as error:
        assert "2500 variables" in str(error) and "too large for this Gurobi licence; use --solver highs" in str(error)
    else:
        pytest.skip("this Gurobi licence has no limit on size")
    with pytest.raises(InputError, match="too large for this Gurobi licence"):
        Case(0, 2100, 0.1).decide(method="paper", solver="gurobi")
    assert not multiprocessing.active_children()


def test_a_missing_gurobi_gets_advice(monkeypatch):
    monkeypatch.setitem(sys.modules, "gurobipy", None)
    with pytest.raises(InputError, match="needs gurobipy"):
        random_polytope("gurobi")[0].minimum(np.ones(6))


@pytest.mark.parametrize("method", ["star", "paper"])
@pytest.mark.parametrize("parameters, radius", [(1, 0.7), (20, 0.15)])
def test_one_star_is_sound_and_leaves_little_open(method, solver, parameters, radius):
    case, truth = solved(2, parameters, radius, 3, 0.1)
    result = case.decide(method=method, solver=solver)
    assert_sound(case, result, truth)
    assert (result.status, result.initial_generators) == ("complete", parameters)
    assert np.count_nonzero(result.verdicts == Verdict.UNKNOWN) <= 3


@pytest.mark.parametrize("method", ["star", "paper"])
@pytest.mark.parametrize("choices", [{}, {"relu": "parallelogram"}, {"concat": "rename"}], ids=str)
def test_no_choice_proves_a_fragile_voxel(method, choices, monkeypatch):
    without_witnesses(monkeypatch)
    case, truth = solved(1, 3, 0.4, 3, None)
    verdicts = case.decide(method=method, drop_zero_generators=not choices, **choices).verdicts.ravel()
    proved = np.isin(verdicts, [Verdict.ROBUST, Verdict.MISCLASSIFIED])
    assert proved.mean() > 0.5 and (verdicts == truth)[proved].all()


@pytest.mark.parametrize("method", ["star", "paper"])
def test_the_solver_proves_what_the_stars_lp_proves(method, solver, monkeypatch):
    """Ascent is given no steps, so that the proof must be the solver's."""
    minimise = cascade.minimise
    for module in cascade, solver_stage:
        monkeypatch.setattr(module, "minimise", lambda net, box, rows, _, clock: minimise(net, box, rows, 0, clock))
    monkeypatch.setattr(tuning, "SOLVER_NEAR", np.inf)
    case = Case(4, 3, 0.4)
    star = reach(case.network.graph, TensorStar.of(case.set.image, case.set.generators))
    row = np.random.default_rng(0).standard_normal(star.anchor.numel())
    cost = star.generators.flatten(1).numpy() @ row
    least = linprog(cost, *star.predicate.inequalities(), bounds=(-1, 1)).fun + star.anchor.numpy().ravel() @ row
    condition = AnyOf(sparse.csr_array(row[None]), np.array([least - 1e-3]), np.arange(2))
    assert find_violation(case.network, case.set, condition, options(method=method, solver=solver)).result == "unsat"


@pytest.mark.parametrize("workers", [1, 2])
def test_the_papers_ranges_are_the_lps(workers, solver, monkeypatch):
    monkeypatch.setattr(tuning, "LP_ROWS_PER_JOB", 4)
    polytope, costs, least = random_polytope(solver)
    star = TensorStar.of(
        np.ones((20, 1, 1, 1)), np.r_[costs, -costs].T[..., None, None, None], polytope.matrix, polytope.limit
    )
    lower, upper = lp_ranges.lp_ranges(
        solver, options(workers=workers).resources, Clock(), star.predicate, star.rows(torch.arange(20))
    )
    np.testing.assert_allclose([lower[:10], upper[10:]], [1 + least, 1 - least], atol=1e-7)


def test_the_papers_method_gives_the_same_on_two_workers(monkeypatch):
    monkeypatch.setattr(tuning, "LP_ROWS_PER_JOB", 32)
    case, truth = solved(1, 3, 0.4, 3, None)
    one, two = (case.decide(method="paper", workers=workers) for workers in (1, 2))
    assert_sound(case, two, truth)
    assert (one.verdicts == two.verdicts).all() and one.final_generators == two.final_generators
    assert not multiprocessing.active_children()
