"""What linear constraints on a box imply. HiGHS only proposes multipliers: each conclusion is recomputed from them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from specs.vnnlib.deadline import seconds_left
from specs.vnnlib.equalities import MOST_ENTRIES
from unet_star import rounding


@dataclass(frozen=True, eq=False)
class InputPolytope:
    """Every `x` from `low` to `high` with `matrix @ x <= limit`. Bounds may be infinite, and are filled in in place."""

    matrix: sparse.csr_array
    limit: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def fill_bounds(self, pairs: np.ndarray, deadline: float) -> None:
        """Supply the missing bounds that the constraints can be shown to imply. Each pair of rows is an equality."""
        while self._missing().any() and self._propagate():
            seconds_left(deadline)
        if not (len(self.limit) and self._missing().any()):
            return
        scaled = InputPolytope(*self._scaled(), self.low, self.high)
        if 0 < len(pairs) * self._missing().sum() <= MOST_ENTRIES:  # far quicker than two LPs for each variable
            scaled._fill_from(scaled._by_inversion(pairs), deadline)
        if self._missing().any():
            solver = _Solver(scaled)
            scaled._fill_from(lambda variable, sign: solver.minimise(variable, sign, deadline)[0], deadline)

    def deepest_point(self, deadline: float) -> np.ndarray | None:
        """A guess at the point that is furthest inside the constraints. None only if there is provably no point."""
        rows, limit = self._scaled()
        excess = sparse.csr_array(sparse.hstack([rows, -np.ones((len(limit), 1))]))
        solver = _Solver(InputPolytope(excess, limit, np.append(self.low, -1), np.append(self.high, np.inf)))
        multipliers, point = solver.minimise(len(self.low), 1, deadline)
        bound, leak = InputPolytope(rows, limit, self.low, self.high)._least(np.zeros(len(self.low)), multipliers)
        return None if bound > 0 and not leak else np.clip(np.nan_to_num(point[:-1]), self.low, self.high)

    def _missing(self) -> np.ndarray:
        return np.isinf(self.low) | np.isinf(self.high)

    def _propagate(self) -> bool:
        """One round of interval arithmetic: a row bounds a variable if its other terms are bounded below."""
        column = self.matrix.indices
        weight = self.matrix.data
        terms = np.diff(self.matrix.indptr)
        row = np.repeat(np.arange(len(terms)), terms)
        with np.errstate(all="ignore"):
            least = weight * np.where(weight > 0, self.low[column], self.high[column])
            least[unbounded := ~np.isfinite(least)] = 0
            total, size, gaps = (np.bincount(row, part, len(terms)) for part in (least, abs(least), unbounded))
            left = self.limit - total + rounding.sum_room(terms, size + abs(self.limit))
            value = (left[row] + least) / weight
        wanted = np.isinf(np.where(weight > 0, self.high[column], self.low[column]))
        found = wanted & (gaps[row] == unbounded) & np.isfinite(value)
        np.minimum.at(self.high, column[found & (weight > 0)], value[found & (weight > 0)])
        np.maximum.at(self.low, column[found & (weight < 0)], value[found & (weight < 0)])
        return bool(found.any())

    def _by_inversion(self, pairs: np.ndarray) -> Callable[[int, int], np.ndarray]:
        """Multipliers of the equalities that cancel all unbounded variables but one, if they determine it."""
        missing = np.flatnonzero(self._missing())
        one = self.matrix[pairs[:, 0]]
        other = self.matrix[pairs[:, 1]]
        inverse = np.linalg.pinv(one[:, missing].toarray())
        ratio = abs(one).sum(axis=1) / np.maximum(abs(other).sum(axis=1), 0.5)

        def multipliers(variable: int, sign: int) -> np.ndarray:
            found = np.zeros(len(self.limit))
            signed = -sign * inverse[np.searchsorted(missing, variable)]
            np.add.at(found, pairs, np.column_stack([signed, -signed * ratio]).clip(min=0))
            return found

        return multipliers

    def _fill_from(self, multipliers: Callable[[int, int], np.ndarray], deadline: float) -> None:
        """All the missing bounds or none, from multipliers that are proposed for each variable and sign.

        With `T` the largest size among the unbounded variables, each shows `±x >= bound - leak T`. So `T` is at most
        `largest + leak T`, and with leaks under a half it is under twice the largest bound.
        """
        found = []
        ends = np.concatenate([self.low, self.high])
        for sign, side in ((1, self.low), (-1, self.high)):
            for i in np.flatnonzero(np.isinf(side)).tolist():
                cost = sign * (np.arange(len(side)) == i)
                bound, leak = self._least(cost, multipliers(i, sign))
                seconds_left(deadline)
                if not (leak < 0.25 and np.isfinite(bound)):
                    return
                found.append((sign, side, i, bound, leak))
        stated = abs(ends[np.tile(self._missing(), 2) & np.isfinite(ends)]).max(initial=0)
        size = 2 * max(stated, *(abs(bound) for *_, bound, _ in found))
        for sign, side, i, bound, leak in found:
            side[i] = sign * (bound - leak * size)

    def _least(self, cost: np.ndarray, multipliers: np.ndarray) -> tuple[float, float]:
        """`(bound, leak)` with `cost @ x >= bound - leak T`, where no unbounded variable is larger than `T`.

        For any `y >= 0`, `cost @ x >= (cost + y @ matrix) @ x - y @ limit`, which is least at a corner of the box.
        """
        with np.errstate(all="ignore"):
            reduced, sizes = cost + multipliers @ self.matrix, abs(cost) + multipliers @ abs(self.matrix)
            tolerance = np.where(sizes > 0, rounding.sum_room(len(self.limit), sizes), 0)
            corner = np.where(reduced > 0, self.low, self.high)
            loose = np.isinf(corner) | (self._missing() & (abs(reduced) <= tolerance))
            reach = np.where(abs(reduced) > tolerance, abs(corner), np.maximum(-self.low, self.high))[~loose]
            size = (sizes[~loose] + np.finfo(float).tiny) @ reach + multipliers @ abs(self.limit)
            bound = reduced[~loose] @ corner[~loose] - multipliers @ self.limit
            room = rounding.sum_room(len(self.limit) + len(cost), size)
            return float(bound - room), float((abs(reduced) + tolerance)[loose].sum())

    def _scaled(self) -> tuple[sparse.csr_array, np.ndarray]:
        """The matrix and limits with each row scaled to a largest weight near 1. A row with no finite limit becomes `0
        <= 1`."""
        with np.errstate(over="ignore"):
            scale = np.ldexp(1.0, -np.frexp(abs(self.matrix).max(axis=1).toarray().ravel())[1].clip(-1000, 1000))
            finite = np.isfinite(limit := self.limit * scale)
        return sparse.csr_array(sparse.diags_array(scale * finite) @ self.matrix), np.where(finite, limit, 1)


class _Solver:
    """A HiGHS model of one polytope, over which several costs are minimised in turn."""

    def __init__(self, polytope: InputPolytope) -> None:
        import highspy  # slow to import, and boxes do without

        matrix = polytope.matrix
        self._shape = polytope.matrix.shape
        self._highs = highspy.Highs()
        for option, value in (("output_flag", False), ("threads", 1), ("presolve", "off")):
            self._highs.setOptionValue(option, value)
        self._highs.addVars(len(polytope.low), polytope.low, polytope.high)
        floor = np.full(len(polytope.limit), -np.inf)
        self._highs.addRows(
            len(floor), floor, polytope.limit, matrix.nnz, matrix.indptr[:-1], matrix.indices, matrix.data
        )

    def minimise(self, variable: int, sign: int, deadline: float) -> tuple[np.ndarray, np.ndarray]:
        """Minimise `sign` times one variable, and return the rows' multipliers and a point; zeros if the solver has
        none."""
        highs, (rows, variables) = self._highs, self._shape
        # HiGHS's clock runs on from one solve to the next.
        highs.setOptionValue("time_limit", highs.getRunTime() + seconds_left(deadline))
        highs.changeColCost(variable, sign)
        highs.run()
        duals, point = (np.array(part) for part in (highs.getSolution().row_dual, highs.getSolution().col_value))
        highs.changeColCost(variable, 0)
        seconds_left(deadline)
        if len(duals) != rows or len(point) != variables:
            return np.zeros(rows), np.zeros(variables)
        return np.maximum(-np.nan_to_num(duals), 0), point
