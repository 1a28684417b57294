"""Equalities among inputs, solved so that they become generators. As constraints they would leave a set with no
inside, in which no search finds a witness."""

from collections import defaultdict
from decimal import Context, Decimal, localcontext

import numpy as np
from scipy import sparse

_CONSTANT = -1
_SMALLEST_PIVOT = Decimal("1e-3")  # of a row's largest weight
_DIGITS = 80  # in float64, elimination amplifies the rounding of decimals until it loses solutions
_ZERO, _DOUBT = Decimal("1e-40"), Decimal("1e-7")  # shares of a sum's terms: rounding here, and perhaps in the file

Linear = dict[int, Decimal]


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
    matrix: sparse.csr_array, limit: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray, np.ndarray] | None:
    """Gaussian elimination of `matrix @ x == limit`, as `(basis, offset, dependent)`; None if nothing solves it.

    Each solution is `basis @ x + offset`, which reads only inputs that are not dependent. Unbounded inputs are
    eliminated first, and then those that few rows mention, so that the one that many follow stays a parameter.
    A row that cancels to within rounding is left out, which can only add solutions.
    """
    with localcontext(Context(prec=_DIGITS)):
        if (solved := _eliminate(matrix, limit, low, high)) is None:
            return None
    offset, dependent = np.zeros(len(low)), np.zeros(len(low), bool)
    for pivot, term in solved.items():
        offset[pivot], dependent[pivot] = float(term.pop(_CONSTANT, 0)), True
    entries = np.array([(float(w), i, j) for i, term in solved.items() for j, w in term.items()]).reshape(-1, 3)
    follows = sparse.csr_array((entries[:, 0], tuple(entries[:, 1:].T.astype(int))), shape=(len(low), len(low)))
    return sparse.csr_array(follows + sparse.diags_array(1.0 * ~dependent)), offset, dependent


def _eliminate(
    matrix: sparse.csr_array, limit: np.ndarray, low: np.ndarray, high: np.ndarray
) -> dict[int, Linear] | None:
    unbounded, uses = np.isinf(high - low), np.bincount(matrix.indices, minlength=len(low))
    solved = {int(i): {_CONSTANT: _as_written(low[i])} for i in np.flatnonzero((low == high) & (uses > 0))}
    for row in range(len(limit)):
        own = slice(matrix.indptr[row], matrix.indptr[row + 1])
        zero = dict(zip(matrix.indices[own].tolist(), map(_as_written, matrix.data[own].tolist()), strict=True))
        zero, sizes = _substitute(zero | {_CONSTANT: _as_written(-limit[row])}, solved)
        clear = {key: abs(weight) for key, weight in zero.items() if abs(weight) > _DOUBT * sizes[key]}
        if not (weights := {key: weight for key, weight in clear.items() if key != _CONSTANT}):
            if clear and len(zero) == 1:
                return None
            continue
        least = _SMALLEST_PIVOT * max(weights.values())
        pivot = max(weights, key=lambda i: (unbounded[i], uses[i] == 1, weights[i] >= least, -uses[i], i))
        solved[pivot] = {key: -weight / zero[pivot] for key, weight in zero.items() if key != pivot}
    for pivot in reversed(solved):  # each mentions only later pivots
        solved[pivot], _ = _substitute(solved[pivot], solved)
    return solved


def _as_written(number: float) -> Decimal:
    return Decimal(repr(float(number)))


def _substitute(term: Linear, solved: dict[int, Linear]) -> tuple[Linear, Linear]:
    """The term without solved variables or weights that cancel, and the size of what each weight was summed from."""
    term = {key: weight for key, weight in term.items() if weight}
    sizes = defaultdict(Decimal, {key: abs(weight) for key, weight in term.items()})
    waiting = [key for key in term if key in solved]
    while waiting:
        factor = term.pop(pivot := waiting.pop(), 0)
        for key, weight in solved[pivot].items() if factor else ():
            before = term.pop(key, Decimal())
            sizes[key] += abs(factor * weight)
            if abs(after := before + factor * weight) > _ZERO * sizes[key]:
                term[key] = after
                if key in solved and not before:
                    waiting.append(key)
    return term, sizes
