"""Equalities among inputs, solved so that they become generators. As constraints they would leave a set with no
inside, in which no search finds a witness.

No solution is lost: whatever reading, elimination and rounding may have moved an input by is kept as its width.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from decimal import Context, Decimal, localcontext

import numpy as np
from scipy import sparse

from specs.vnnlib.deadline import seconds_left
from unet_star import rounding

MOST_ENTRIES = 2**21  # the most entries of the rows that are solved together, and of their solution

# These choose among solutions that are all sound.
_SMALLEST_PIVOT = 1e-6  # as a share of a row's largest weight
_RANK = 1e-11  # the share under which a pivot is taken for zero
_NOISE = 1e-14  # the same for a weight of the solution
_DIGITS = 80  # so that the middle of each width is a witness, even at the end of a long chain

_CONSTANT = -1
Linear = dict[int, Decimal]


@dataclass(frozen=True, eq=False)
class Solution:
    """Solved equalities: on the `dependent` inputs, each solution `x` is within `width` of `basis @ x + offset`.

    The basis reads no dependent input.
    """

    basis: sparse.csr_array  # [inputs, inputs]
    offset: np.ndarray
    width: np.ndarray
    dependent: np.ndarray
    unused: np.ndarray  # the rows that may say more than this


def find_equalities(matrix: sparse.csr_array, limit: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of rows of `matrix @ x <= limit` in which one is the other reversed."""
    seen: dict[tuple[bytes, bytes], int] = {}
    pairs = []
    matrix.sort_indices()
    for row in range(len(limit)):
        own = slice(matrix.indptr[row], matrix.indptr[row + 1])
        values = np.append(matrix.data[own], limit[row]) / abs(matrix.data[own][0])
        columns = matrix.indices[own].tobytes()
        if (other := seen.get((columns, (0.0 - values).tobytes()))) is not None:
            pairs.append((other, row))
        seen[columns, (0.0 + values).tobytes()] = row  # the sum turns -0 into 0
    return pairs


def solve_equalities(
    matrix: sparse.csr_array, limit: np.ndarray, low: np.ndarray, high: np.ndarray, wanted: np.ndarray, deadline: float
) -> Solution | None:
    """Solve `matrix @ x == limit` in a finite box, for the `wanted` inputs first. None if it is too large to solve."""
    reach = np.maximum(-low, high)
    count = len(low)
    pivots = _peel(matrix, high - low, wanted, deadline)
    core = np.setdiff1d(np.arange(len(limit)), list(pivots))
    used = np.unique(matrix[core].indices)
    if len(core) * len(used) > MOST_ENTRIES:
        return None
    width = np.zeros(count)
    size = reach.copy()
    unused = core
    with localcontext(Context(prec=_DIGITS, traps=[])), np.errstate(all="ignore"):
        terms = {
            int(i): {_CONSTANT: _shortest(low[i])} for i in np.intersect1d(np.flatnonzero(low == high), matrix.indices)
        }
        dependent = list(pivots.values())
        if (low < high)[used].any():
            ranges = (high - low)[used]
            typical = np.median(ranges[ranges > 0])
            preference = np.where(wanted[used], 1e3, (ranges / typical).clip(1e-2, 1e2)) * (ranges > 0)
            chosen, rows, spread = _solve_together(
                matrix[core][:, used].toarray(), limit[core], reach[used], preference
            )
            keys = np.append(used, _CONSTANT)
            for i, row in zip(used[chosen].tolist(), rows, strict=True):
                seconds_left(deadline)
                terms[i] = dict(zip(keys[row != 0].tolist(), map(_shortest, row[row != 0].tolist()), strict=True))
            width[used[chosen]] = spread
            size[used[chosen]] = abs(rows) @ np.append(reach[used], 1) + spread
            dependent = dependent + used[chosen].tolist()
            unused = core if len(chosen) < len(core) else core[:0]
        entries = sum(map(len, terms.values()))
        for row, pivot in reversed(pivots.items()):  # each mentions only later pivots
            own = slice(matrix.indptr[row], matrix.indptr[row + 1])
            others = matrix.indices[own] != pivot
            columns = matrix.indices[own][others]
            weights = matrix.data[own][others]
            (lead,) = matrix.data[own][~others]
            term: Linear = defaultdict(Decimal, {_CONSTANT: _shortest(limit[row])})
            for column, weight in zip(columns.tolist(), map(_shortest, weights.tolist()), strict=True):
                seconds_left(deadline)
                for key, factor in terms.get(column, {column: Decimal(1)}).items():
                    term[key] -= weight * factor
            divisor = _shortest(lead)
            terms[pivot] = {key: weight / divisor for key, weight in term.items() if weight}
            total = (abs(limit[row]) + abs(weights) @ size[columns]) / abs(lead)
            width[pivot] = abs(weights) @ width[columns] / abs(lead) + rounding.sum_room(len(columns), total)
            size[pivot] = total + width[pivot]
            if (entries := entries + len(term)) > MOST_ENTRIES:
                return None
    offset = np.zeros(count)
    offset[dependent] = [float(terms[i].pop(_CONSTANT, 0)) for i in dependent]
    found = np.array([(float(w), i, j) for i in dependent for j, w in terms[i].items()]).reshape(-1, 3)
    basis = sparse.csr_array((found[:, 0], tuple(found[:, 1:].T.astype(int))), shape=(count, count))
    # The basis and offset are rounded to float64 here, and again when they are scaled to parameters.
    width[dependent] += rounding.sum_room(np.diff(basis.indptr), size)[dependent]
    if not (width < 1e15 * np.maximum(reach, 1)).all():
        return None
    return Solution(basis, offset, width, np.isin(np.arange(count), dependent), unused)


def _peel(matrix: sparse.csr_array, ranges: np.ndarray, wanted: np.ndarray, deadline: float) -> dict[int, int]:
    """Pivots by row, in an order in which no later row mentions an earlier pivot.

    Such rows need no elimination, and keep a sparse system sparse. An input that many others follow is mentioned to the
    last, so it stays a parameter.
    """
    uses = np.bincount(matrix.indices, minlength=len(ranges))
    by_column = sparse.csc_array(matrix)
    left = uses.copy()
    waiting = deque(range(matrix.shape[0]))
    pivots: dict[int, int] = {}
    while waiting:
        seconds_left(deadline)
        if (row := waiting.popleft()) in pivots:
            continue
        own = slice(matrix.indptr[row], matrix.indptr[row + 1])
        columns = matrix.indices[own]
        weights = abs(matrix.data[own])
        large = wanted[columns] | (weights >= _SMALLEST_PIVOT * weights.max())
        if not (able := (left[columns] == 1) & (ranges[columns] > 0) & large).any():
            continue
        order = np.lexsort((columns, weights * ranges[columns], uses[columns] == 1, wanted[columns], able))
        pivots[row] = int(columns[order[-1]])
        left[columns] -= 1
        for column in columns[left[columns] == 1]:
            waiting += by_column.indices[by_column.indptr[column] : by_column.indptr[column + 1]].tolist()
    return pivots


def _solve_together(
    matrix: np.ndarray, limit: np.ndarray, reach: np.ndarray, preference: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Solve dense equalities as `(chosen, rows, width)`, such that `x[chosen]` is within `width` of `rows @ [x, 1]`.

    For any matrix `R`, a solution has `R @ (matrix @ x - limit) == 0`. So `R` need only be near an inverse: what it
    leaves beside `x[chosen] - rows @ [x, 1]` is bounded over the box (Krawczyk 1969).
    """
    from scipy.linalg import qr  # slow to import, and boxes do without

    scale = abs(matrix * preference).max(axis=1, keepdims=True)
    scale[scale == 0] = np.inf
    triangle, order = qr(matrix * preference / scale, mode="r", pivoting=True, check_finite=False)
    chosen = order[: (abs(triangle.diagonal()) > _RANK * abs(triangle[0, 0])).sum()]
    inverse = preference[chosen, None] * np.linalg.pinv((matrix * preference / scale)[:, chosen]) / scale.T
    whole = np.column_stack([matrix, -limit])
    reach = np.append(reach, 1)
    product, sizes = inverse @ whole, abs(inverse) @ abs(whole)
    product[np.arange(len(chosen)), chosen] -= 1
    kept = abs(product) > _NOISE * sizes
    kept[:, chosen] = False
    rows, rest = np.where(kept, -product, 0), np.where(kept, 0, abs(product))
    for _ in range(4):  # a stated bound may be far looser than the solution's own
        width = rest @ reach + rounding.sum_room(len(limit), sizes @ reach)
        reach[chosen] = np.fmin(reach[chosen], 2 * (abs(rows) @ reach + width))
    return chosen, rows, width


def _shortest(number: float) -> Decimal:
    return Decimal(repr(float(number)))
