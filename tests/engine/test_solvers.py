"""LPs by HiGHS and Gurobi, and the methods `star` and `paper` that rest on them."""

import importlib.util

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

from unet_star.solvers import Polytope


@pytest.fixture(params=["highs", "gurobi"])
def solver(request):
    if request.param == "gurobi" and not importlib.util.find_spec("gurobipy"):
        pytest.skip("needs the extra `gurobi`")
    return request.param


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
