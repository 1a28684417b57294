"""From a case's comparisons of inputs to a region that holds every input which meets them as they are written."""

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from specs.errors import SpecError
from specs.vnnlib.atoms import Atoms
from specs.vnnlib.equalities import Solution, find_equalities, solve_equalities
from specs.vnnlib.polytope import InputPolytope
from specs.vnnlib.region import Region
from unet_star import rounding

# A generator that moves several inputs is stored whole. Past both of these, or the last, equalities stay constraints.
MANY_FIELDS = 256
MANY_FIELD_VALUES = 2**22
MOST_FIELD_VALUES = 2**27


def region_of(
    atoms: Atoms, name: Callable[[int], str], precision: type[np.floating] = np.float32, deadline: float = math.inf
) -> Region | None:
    """The closed region of inputs that these comparisons allow, or None if they provably allow nothing."""
    terms = np.diff(atoms.matrix.indptr)
    bounds, general = atoms[np.flatnonzero(terms == 1)], atoms[np.flatnonzero(terms > 1)]
    (low, high), inner = _bounds(bounds, False), _bounds(bounds, True)
    pairs = np.array(find_equalities(general.matrix, general.limit), int).reshape(-1, 2)
    if ((terms == 0) & np.where(atoms.strict, atoms.limit <= 0, atoms.limit < 0)).any():
        return None
    if (low > high).any() or _is_open_and_shut(bounds, general, pairs):
        return None

    stated = np.isfinite(low), np.isfinite(high)
    whole = InputPolytope(general.matrix, general.limit, low, high)
    whole.fill_bounds(pairs, deadline)
    if (low > high).any() or (
        np.isinf(high - low).any() and len(whole.limit) and whole.deepest_point(deadline) is None
    ):
        return None
    _require_bounds(low, high, name)

    matrix = general.matrix
    limit = general.limit
    flat = np.isin(np.arange(len(general.limit)), pairs)
    basis = sparse.eye_array(len(low), format="csr")
    offset = np.zeros(len(low))
    width = np.zeros(len(low))
    equalities = general[pairs[:, 0]]
    dependent = np.zeros(len(low), bool)
    if solved := _solve(equalities, low, high, ~(stated[0] & stated[1]), deadline):
        dependent = solved.dependent
        offset = solved.offset
        own = basis
        rest = np.union1d(np.flatnonzero(~flat), pairs[solved.unused]).astype(int)
        below, above = (np.flatnonzero(dependent & side) for side in stated)
        matrix = sparse.vstack([matrix[rest], own[above], -own[below]], format="csr")
        limit = np.concatenate([limit[rest], high[above], -low[below]])
        flat = np.append(flat[rest], np.zeros(len(above) + len(below), bool))
        # A dependent input's own variable now stands for its residual.
        ends = (
            abs(offset + solved.basis.maximum(0) @ a + solved.basis.minimum(0) @ b)
            for a, b in ((low, high), (high, low))
        )
        size = np.minimum(np.maximum(*ends), np.maximum(-low, high))
        kept = solved.width * (rounding.RESIDUAL_FACTOR * solved.width > np.finfo(precision).eps * size)
        basis = solved.basis + own
        width = solved.width - kept
        low, high = np.where(dependent, -kept, low), np.where(dependent, kept, high)

    basis = sparse.csc_array(basis)
    free = np.flatnonzero(low < high)
    free = free[np.argsort(np.diff(basis.indptr)[free] > 1, kind="stable")]
    spread = sparse.csc_array(((high - low)[free], free, np.arange(len(free) + 1)), shape=(len(low), len(free)))
    reach = abs(offset) + abs(basis) @ np.maximum(-low, high)
    offset = offset + basis @ low
    generators = sparse.csc_array(basis @ spread)
    middle = np.full(len(free), 0.5)
    with np.errstate(all="ignore"):
        room = rounding.sum_room(np.diff(matrix.indptr), abs(limit) + 2 * (abs(matrix) @ reach))
        limit = limit - matrix @ offset + abs(matrix) @ width + room
    matrix = sparse.csr_array(matrix @ generators)
    binding = np.flatnonzero(np.isfinite(limit) & (matrix.maximum(0).sum(axis=1) > limit))
    matrix = matrix[binding]
    limit = limit[binding]
    flat = flat[binding]
    if not (matrix @ middle < limit).all():
        cube = InputPolytope(matrix, limit, np.zeros(len(free)), np.ones(len(free)))
        if not np.diff(matrix.indptr).all() or (deepest := cube.deepest_point(deadline)) is None:
            return None
        middle = deepest
    return Region(
        offset=offset,
        generators=generators,
        matrix=matrix,
        limit=limit,
        flat=flat,
        residual=dependent[free],
        middle=middle,
        low=inner[0],
        high=inner[1],
        equalities=equalities,
        tolerance=width,
    )


def _bounds(atoms: Atoms, inner: bool) -> tuple[np.ndarray, np.ndarray]:
    """The tightest bounds that atoms of one variable give; if `inner`, with strict ones moved in.

    Each is the float64 nearest to the one written, and rounding keeps order, so bounds that cross did so as written.
    """
    index, sign = atoms.matrix.indices, atoms.matrix.data
    values = sign * np.where(atoms.strict & inner, np.nextafter(atoms.limit, -np.inf), atoms.limit)
    low, high = np.full(atoms.matrix.shape[1], -np.inf), np.full(atoms.matrix.shape[1], np.inf)
    np.maximum.at(low, index[sign < 0], values[sign < 0])
    np.minimum.at(high, index[sign > 0], values[sign > 0])
    return low, high


def _is_open_and_shut(bounds: Atoms, general: Atoms, pairs: np.ndarray) -> bool:
    """Whether a strict comparison contradicts its own reverse, as in `x < 1` and `x >= 1`.

    Only exactly read numbers count: two that merely round alike may have a gap between them.
    """
    if bounds.strict.any():
        low, high = _bounds(faithful := bounds[np.flatnonzero(bounds.faithful)], False)
        if ((low == high) & np.greater(*_bounds(faithful, True))).any():
            return True
    if not len(pairs := pairs[general.strict[pairs].any(axis=1) & general.faithful[pairs].all(axis=1)]):
        return False
    one, other = general[pairs[:, 0]], general[pairs[:, 1]]
    return bool(((abs(one.matrix + other.matrix).sum(axis=1) == 0) & (one.limit == -other.limit)).any())


def _require_bounds(low: np.ndarray, high: np.ndarray, name: Callable[[int], str]) -> None:
    for side, bound in (("lower", low), ("upper", high)):
        if np.isinf(bound).any():
            raise SpecError(f"{name(int(np.isinf(bound).argmax()))} has no {side} bound")
    if not (np.maximum(-low, high) < 1e300).all():
        raise SpecError(f"the bounds of {name(int(np.maximum(-low, high).argmax()))} are too large")


def _solve(rows: Atoms, low: np.ndarray, high: np.ndarray, wanted: np.ndarray, deadline: float) -> Solution | None:
    """The solution of the equalities, if there are any and its generators are of a size to store."""
    if not len(rows.limit) or not (solved := solve_equalities(rows.matrix, rows.limit, low, high, wanted, deadline)):
        return None
    fields = (low < high)[np.unique(solved.basis.indices)].sum()
    return solved if fields * len(low) <= (MANY_FIELD_VALUES if fields > MANY_FIELDS else MOST_FIELD_VALUES) else None
