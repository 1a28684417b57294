"""The inputs that one case of a property allows, as an input set."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from specs.errors import SpecError
from specs.input_set import Enclosure, Fields, InputSet, Voxels
from specs.vnnlib.atoms import Atoms
from specs.vnnlib.equalities import find_equalities, solve_equalities
from specs.vnnlib.property import ROUNDING

MOST_FIELD_VALUES = 2**27
_LP_MARGIN = 1e-6  # ten times the solver's tolerance
_LP_TINY, _LP_HUGE = 1e-8, 1e15  # the solver takes a weight not far below for 0, and a bound not far above for infinite


@dataclass(frozen=True, eq=False)
class Region:
    """Every `offset + generators @ p` with `p` in `[0, 1]` and `matrix @ p <= limit`, in the property's order."""

    offset: np.ndarray  # [inputs]
    generators: sparse.csc_array  # [inputs, parameters]; those that move one input alone come first
    matrix: sparse.csr_array  # [constraints, parameters]
    limit: np.ndarray
    low: np.ndarray  # [inputs], the stated bounds, with strict ones moved inside; may be infinite
    high: np.ndarray

    def point(self, parameters: np.ndarray) -> np.ndarray:
        return self.offset + self.generators @ parameters

    def hull(self) -> tuple[np.ndarray, np.ndarray]:
        ones = np.ones(self.generators.shape[1])
        return self.offset + self.generators.minimum(0) @ ones, self.offset + self.generators.maximum(0) @ ones

    def witnesses(self, parameters: np.ndarray, precision: type[np.floating]) -> list[np.ndarray]:
        """Ways to state a point, the safest first.

        Rounding to the model's precision may leave the bounds, so such a value steps back inside. Where the bounds hold
        no such value, or rounding breaks a constraint, the float64 value is stated, and the reader's cast rounds it.
        """
        exact = np.clip(self.point(parameters), self.low, self.high)
        with np.errstate(over="ignore"):
            near = exact.astype(precision)
        near = np.where(near < self.low, np.nextafter(near, precision(np.inf)), near)
        near = np.where(near > self.high, np.nextafter(near, precision(-np.inf)), near)
        return [np.where((self.low <= near) & (near <= self.high), near, exact), exact]


class RegionSet(InputSet):
    """A region laid out as a network's input: input `i` lies at flat position `order[i]`."""

    def __init__(self, region: Region, shape: tuple[int, int, int, int], order: np.ndarray) -> None:
        self.region, self.shape, self.order = region, shape, order
        self.parameters = region.generators.shape[1]
        self._alone = int((np.diff(region.generators.indptr) == 1).sum())
        if (self.parameters - self._alone) * len(order) > MOST_FIELD_VALUES:
            raise SpecError(f"the equalities among inputs need generators of more than {MOST_FIELD_VALUES:,} values")

    def lay_out(self, inputs: np.ndarray) -> np.ndarray:
        image = np.zeros(self.shape)
        image.reshape(-1)[self.order] = inputs
        return image

    def realise(self, point: np.ndarray) -> np.ndarray:
        return self.lay_out(self.region.point(point))

    def enclose(self, low: np.ndarray, high: np.ndarray) -> Enclosure:
        region, alone, middle, half = self.region, self._alone, (low + high) / 2, (high - low) / 2
        terms: list[Voxels | Fields] = []
        if alone:
            index, span = region.generators.indices[:alone], region.generators.data[:alone]
            terms.append(Voxels(self.order[index], span * half[:alone]))
        if alone < self.parameters:
            terms.append(Fields(self._fields * half[alone:].reshape(-1, 1, 1, 1, 1)))
        if not len(region.limit):
            return Enclosure(self.realise(middle), tuple(terms))
        matrix = sparse.csr_array(region.matrix @ sparse.diags_array(half))
        return Enclosure(self.realise(middle), tuple(terms), matrix, region.limit - region.matrix @ middle)

    @cached_property
    def _fields(self) -> np.ndarray:
        return np.stack([self.lay_out(column) for column in self.region.generators[:, self._alone :].T.toarray()])


def region_of(atoms: Atoms, name: Callable[[int], str]) -> Region | None:
    """The closure of what atoms over inputs allow, or None if they allow nothing."""
    width = np.diff(atoms.matrix.indptr)
    if ((width == 0) & np.where(atoms.strict, atoms.limit <= 0, atoms.limit < -ROUNDING)).any():
        return None
    low, high, inner_low, inner_high = _bounds(atoms[np.flatnonzero(width == 1)])
    if (low - high > ROUNDING * np.abs(low)).any() or ((low == high) & (inner_low > inner_high)).any():
        return None
    low, high = np.minimum(low, high), np.maximum(low, high)

    general = atoms[np.flatnonzero(width > 1)]
    matrix, limit = general.matrix, general.limit
    basis, offset, dependent = sparse.eye_array(len(low), format="csr"), np.zeros(len(low)), np.zeros(len(low), bool)
    if pairs := find_equalities(matrix, limit):
        paired, first = np.ravel(pairs), np.array(pairs)[:, 0]
        if general.strict[paired].any() or not (solved := solve_equalities(matrix[first], limit[first], low, high)):
            return None
        rest, own = np.setdiff1d(np.arange(len(limit)), paired), basis
        basis, offset, dependent = solved
        above, below = (np.flatnonzero(dependent & np.isfinite(bound)) for bound in (high, low))
        matrix = sparse.vstack([matrix[rest], own[above], -own[below]], format="csr")
        limit = np.concatenate([limit[rest], high[above], -low[below]])
        limit = limit - matrix @ offset + ROUNDING * (abs(limit) + abs(matrix) @ abs(offset))
        matrix = matrix @ basis
        low, high = np.where(dependent, 0, low), np.where(dependent, 0, high)
    if len(limit) and not _tighten(matrix, limit, low, high):
        return None
    for side, bound in (("lower", low), ("upper", high)):
        if np.isinf(bound).any():
            raise SpecError(f"{name(int(np.isinf(bound).argmax()))} has no {side} bound")
    if not (np.maximum(-low, high) < 1e300).all():
        raise SpecError(f"the bounds of {name(int(np.maximum(-low, high).argmax()))} are too large")

    basis, free = sparse.csc_array(basis), np.flatnonzero(low < high)
    free = free[np.argsort(np.diff(basis.indptr)[free] > 1, kind="stable")]
    spread = sparse.csc_array(((high - low)[free], free, np.arange(len(free) + 1)), shape=(len(low), len(free)))
    matrix, limit = sparse.csr_array(matrix @ spread), limit - matrix @ low
    binding = np.flatnonzero((np.diff(matrix.indptr) > 0) & (matrix.maximum(0).sum(axis=1) > limit))
    return Region(offset + basis @ low, basis @ spread, matrix[binding], limit[binding], inner_low, inner_high)


def _bounds(atoms: Atoms) -> list[np.ndarray]:
    """The tightest lower and upper bounds that atoms of one variable give, and the same with strict ones moved in."""
    index, weight = atoms.matrix.indices, atoms.matrix.data
    with np.errstate(over="ignore"):
        value = atoms.limit / weight
    inner = np.where(atoms.strict, np.nextafter(value, -np.inf * weight), value)
    bounds = []
    for values in (value, inner):
        low, high = np.full(atoms.matrix.shape[1], -np.inf), np.full(atoms.matrix.shape[1], np.inf)
        np.maximum.at(low, index[weight < 0], values[weight < 0])
        np.minimum.at(high, index[weight > 0], values[weight > 0])
        bounds += [low, high]
    return bounds


def _tighten(matrix: sparse.csr_array, limit: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Fill in, by LPs, the missing bounds that constraints imply. False if the constraints cannot be met."""
    from scipy.optimize import linprog  # slow to import, and boxes do without

    used = np.unique(matrix.indices)
    if not len(used):
        return bool((limit >= 0).all())
    scale = abs(matrix).max(axis=1).toarray().ravel()
    scale[scale == 0] = 1
    rows = sparse.diags_array(1 / scale) @ matrix[:, used]
    # What the solver would misread is loosened first, so that it finds no set smaller than it is.
    tiny = abs(rows)
    tiny.data[tiny.data >= _LP_TINY] = 0
    tiny.eliminate_zeros()
    limit = (limit / scale + tiny @ np.maximum(-low, high)[used]).clip(min=-_LP_HUGE)
    rows, limit = rows[np.isfinite(limit)], limit[np.isfinite(limit)]
    box = np.column_stack([low[used].clip(max=_LP_HUGE), high[used].clip(min=-_LP_HUGE)])
    if linprog(np.zeros(len(used)), rows, limit, bounds=box).status == 2:
        return False
    for sign, bound in ((1, low), (-1, high)):
        for i in used[np.isinf(bound[used])]:
            if not (best := linprog(sign * (used == i), rows, limit, bounds=box)).success:
                return True
            bound[i] = sign * (best.fun - _LP_MARGIN * (1 + abs(best.fun)))
    return True
