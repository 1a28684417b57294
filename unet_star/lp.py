"""Linear programs by HiGHS or Gurobi. A solver only proposes multipliers: each bound is recomputed from them."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from unet_star import rounding
from unet_star.errors import InputError

# Solves an LP for a cost vector. Returns a multiplier for each constraint and a point, or None if the solver fails.
Solve = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray] | None]

STIFFNESS = 1e4  # how much more a constraint's excess costs than a row's in `least_excess`


class Polytope:
    """The set of all `v` between `low` and `high` with `matrix @ v <= limit`, over which LPs can be solved."""

    def __init__(
        self,
        solver: str,
        matrix: sparse.csr_array,
        limit: np.ndarray,
        low: np.ndarray | None = None,
        high: np.ndarray | None = None,
        seconds: float = np.inf,
    ) -> None:
        self.solver = solver
        self.matrix = matrix
        self.limit = limit
        self.seconds = seconds  # the solver's time limit
        self.low = -np.ones(matrix.shape[1]) if low is None else low
        self.high = np.ones(matrix.shape[1]) if high is None else high
        self._transposed = sparse.csr_array(matrix.T)
        self._sizes = abs(self._transposed)
        self._reach = np.maximum(np.abs(self.low), np.abs(self.high))
        self._solve: Solve | None = None

    def minimum(self, cost: np.ndarray) -> tuple[float, np.ndarray | None]:
        """A lower bound on `cost @ v` over the polytope, and the solver's best point, or None if the solver failed.

        For any `y >= 0`, `cost @ v >= (cost + y @ matrix) @ v - y @ limit`, which is least at a corner of the box.
        """
        self._solve = self._solve or SOLVERS[self.solver](self)
        scale = np.abs(cost).max(initial=0) or 1.0  # solvers take tiny costs for zero
        solution = self._solve(cost / scale)
        multipliers = np.maximum(solution[0], 0) * scale if solution else np.zeros(len(self.limit))
        reduced = cost + self._transposed @ multipliers
        bound = np.minimum(reduced * self.low, reduced * self.high).sum() - multipliers @ self.limit
        size = (np.abs(cost) + self._sizes @ multipliers) @ self._reach + multipliers @ np.abs(self.limit)
        return float(bound - rounding.SUM_ULPS * np.finfo(float).eps * size), solution[1] if solution else None

    def ranges(self, rows: np.ndarray) -> np.ndarray:
        """Lower and upper bounds on each `row @ v` over the polytope, as `[2, rows]`."""
        return np.array([[sign * self.minimum(sign * row.astype(np.float64))[0] for row in rows] for sign in (1, -1)])

    def least_excess(self, rows: np.ndarray, limit: np.ndarray) -> tuple[float, np.ndarray | None]:
        """A lower bound on the minimum over the polytope of `max(rows @ v - limit)`, and the solver's best point.

        A positive bound shows that no point meets all the rows. An empty polytope gives a large bound.
        """
        rows = rows.astype(np.float64)
        reach = np.abs(rows) @ self._reach
        most = 2 * (reach + np.abs(limit)).max(initial=0) or 1.0
        # Two more variables: the excess, in units of `most`, and how much the constraints give, so that a point always
        # exists. The second is zero throughout the polytope, so a bound on their sum holds for the excess there.
        soft = sparse.hstack([self.matrix, np.tile([0, -1 / STIFFNESS], (len(self.limit), 1))])
        matrix = sparse.csr_array(sparse.vstack([soft, np.c_[rows / most, np.tile([-1, 0], (len(rows), 1))]]))
        top = 2 * STIFFNESS * (1 + (abs(self.matrix).sum(1) + np.abs(self.limit)).max(initial=0))
        box = np.append(self.low, [-1, 0]), np.append(self.high, [1, top])
        excess = Polytope(self.solver, matrix, np.append(self.limit, limit / most), *box, self.seconds)
        bound, point = excess.minimum(np.append(np.zeros(len(self.low)), [1, 1]))
        return bound * most, None if point is None else point[:-2]


def _highs(polytope: Polytope) -> Solve:
    import highspy

    matrix = polytope.matrix
    constraints, variables = polytope.matrix.shape
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("threads", 1)
    highs.setOptionValue("presolve", "off")
    highs.setOptionValue("time_limit", polytope.seconds)
    highs.addVars(variables, polytope.low, polytope.high)
    unbounded = np.full(constraints, -np.inf)
    highs.addRows(constraints, unbounded, polytope.limit, matrix.nnz, matrix.indptr[:-1], matrix.indices, matrix.data)
    columns = np.arange(variables, dtype=np.int32)

    def solve(cost: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        highs.changeColsCost(variables, columns, cost)
        if highs.run() == highspy.HighsStatus.kError:
            # A process has one pool of HiGHS's threads. If another user made it, only 0, for any number, is taken.
            highs.setOptionValue("threads", 0)
            highs.run()
        solution = highs.getSolution()
        # HiGHS refuses rows with huge entries.
        is_valid = solution.dual_valid and len(solution.row_dual) == constraints
        return (-np.array(solution.row_dual), np.array(solution.col_value)) if is_valid else None

    return solve


def _gurobi(polytope: Polytope) -> Solve:
    try:
        import gurobipy
    except ImportError:
        raise InputError("--solver gurobi needs gurobipy: install the extra `gurobi`, or use --solver highs") from None

    def explained(error: gurobipy.GurobiError) -> InputError:
        constraints, variables = polytope.matrix.shape
        size = f"an LP of {variables} variables and {constraints} constraints"
        if error.errno == gurobipy.GRB.Error.SIZE_LIMIT_EXCEEDED:
            return InputError(f"{size} is too large for this Gurobi licence; use --solver highs or a full licence")
        return InputError(f"Gurobi refused {size}: {error}; use --solver highs")

    try:
        settings = {"OutputFlag": 0, "Threads": 1, "TimeLimit": min(polytope.seconds, 1e9)}
        model = gurobipy.Model(env=gurobipy.Env(params=settings))
    except gurobipy.GurobiError as error:
        raise explained(error) from None
    v = model.addMVar(len(polytope.low), lb=polytope.low, ub=polytope.high)
    rows = model.addMConstr(sparse.csr_matrix(polytope.matrix), v, "<", polytope.limit)

    def solve(cost: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        v.setAttr("Obj", cost)
        try:
            model.optimize()
        except gurobipy.GurobiError as error:
            raise explained(error) from None
        return (-np.asarray(rows.Pi), np.asarray(v.X)) if model.Status == gurobipy.GRB.OPTIMAL else None

    return solve


SOLVERS = {"highs": _highs, "gurobi": _gurobi}
