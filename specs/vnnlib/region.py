"""The inputs that one case of a property allows, as an input set."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from specs.input_set import Enclosure, Fields, InputSet, Voxels
from specs.vnnlib.atoms import Atoms
from unet_star import rounding


@dataclass(frozen=True, eq=False)
class Region:
    """One case's inputs, in the property's order: `offset + generators @ p` with `p` in `[0, 1]` and `matrix @ p <=
    limit`."""

    offset: np.ndarray  # [inputs]
    generators: sparse.csc_array  # [inputs, parameters]; those that move one input alone come first
    matrix: sparse.csr_array  # [constraints, parameters]
    limit: np.ndarray
    flat: np.ndarray  # [constraints], those that are a side of an equality
    residual: np.ndarray  # [parameters], those that stand for an equality's residual
    middle: np.ndarray  # [parameters], a guess at a point well inside the constraints
    low: np.ndarray  # [inputs], the stated bounds, with strict ones moved inside; may be infinite
    high: np.ndarray
    equalities: Atoms  # over the inputs
    tolerance: np.ndarray  # [inputs], the residuals that have no parameter

    def point(self, parameters: np.ndarray) -> np.ndarray:
        return self.offset + self.generators @ parameters

    def hull(self) -> tuple[np.ndarray, np.ndarray]:
        ones = np.ones(self.generators.shape[1])
        return self.offset + self.generators.minimum(0) @ ones, self.offset + self.generators.maximum(0) @ ones

    def towards(self, parameters: np.ndarray) -> np.ndarray:
        """The given parameters if they meet the constraints, or else a point just inside them on the line from the
        middle."""
        rise, room = self.matrix @ (parameters - self.middle), self.limit - self.matrix @ self.middle
        if not (past := rise > np.maximum(room, 0)).any():
            return parameters
        return self.middle + 0.999 * max((room[past] / rise[past]).min(), 0) * (parameters - self.middle)

    def shrunk(self, margin: float) -> "Region":
        """The region with its constraints moved in by the share `margin` of their range, so that a witness survives
        rounding."""
        return replace(self, limit=self.limit - margin * ~self.flat * abs(self.matrix).sum(axis=1))

    def witnesses(self, parameters: np.ndarray, precision: type[np.floating]) -> Iterator[np.ndarray]:
        """Yield candidate input vectors for a point's parameters, the one most likely to pass a replay first.

        Rounding to the model's precision may leave the bounds, so such a value steps back inside. Where the bounds hold
        no such value, or rounding breaks a constraint, the float64 value is stated, and the reader's cast rounds it.
        """
        exact = np.clip(self.point(np.where(self.residual, 0.5, parameters)), self.low, self.high)
        with np.errstate(over="ignore"):
            near = exact.astype(precision)
        near = np.where(near < self.low, np.nextafter(near, precision(np.inf)), near)
        near = np.where(near > self.high, np.nextafter(near, precision(-np.inf)), near)
        yield np.where((self.low <= near) & (near <= self.high), near, exact)
        yield exact
        if self.flat.any():
            yield self._on_equalities(exact)

    def _on_equalities(self, inputs: np.ndarray) -> np.ndarray:
        """A point nearby that meets the equalities, by least squares. An input moves less the nearer its bounds are."""
        from scipy.sparse.linalg import lsqr

        matrix, limit = self.equalities.matrix, self.equalities.limit
        for _ in range(3):
            freedom = np.sqrt(np.minimum(inputs - self.low, self.high - inputs).clip(0, 1))
            step = lsqr(matrix @ sparse.diags_array(freedom), limit - matrix @ inputs, atol=0, btol=0, iter_lim=50)[0]
            inputs = np.clip(inputs + freedom * step, self.low, self.high)
        return inputs


class RegionSet(InputSet):
    """A region laid out as a network's input: input `i` lies at flat position `order[i]`."""

    def __init__(self, region: Region, shape: tuple[int, int, int, int], order: np.ndarray) -> None:
        self.region = region
        self.shape = shape
        self.order = order
        self.parameters = region.generators.shape[1]
        self._alone = int((np.diff(region.generators.indptr) == 1).sum())

    def lay_out(self, inputs: np.ndarray) -> np.ndarray:
        image = np.zeros(self.shape)
        image.reshape(-1)[self.order] = inputs
        return image

    def realise(self, point: np.ndarray) -> np.ndarray:
        return self.lay_out(self.region.point(point))

    def enclose(self, low: np.ndarray, high: np.ndarray) -> Enclosure:
        region = self.region
        alone = self._alone
        middle = (low + high) / 2
        half = (high - low) / 2 + self._tolerance
        terms: list[Voxels | Fields] = []
        if alone:
            index = region.generators.indices[:alone]
            span = region.generators.data[:alone]
            terms.append(Voxels(self.order[index], span * half[:alone]))
        if alone < self.parameters:
            terms.append(Fields(self._fields * half[alone:].reshape(-1, 1, 1, 1, 1)))
        box = Enclosure(self.realise(middle), tuple(terms), tolerance=self.lay_out(region.tolerance))
        if not len(region.limit):
            return box
        matrix = sparse.csr_array(region.matrix @ sparse.diags_array(half))
        return replace(box, matrix=matrix, limit=self._limit - region.matrix @ middle)

    @cached_property
    def _tolerance(self) -> np.ndarray:
        """How far the rounding of a box's middle, and of the anchor there, can move each parameter."""
        generators = self.region.generators
        sizes = np.ones(self.parameters)
        sizes[: self._alone] += abs(
            self.region.offset[generators.indices[: self._alone]] / generators.data[: self._alone]
        )
        return rounding.sum_room(0, sizes)

    @cached_property
    def _limit(self) -> np.ndarray:
        """The constraints' limits, widened for the rounding of moving them to any box's middle."""
        sizes = abs(self.region.matrix)
        limit = self.region.limit
        return (
            limit + sizes @ self._tolerance + rounding.sum_room(np.diff(sizes.indptr), abs(limit) + sizes.sum(axis=1))
        )

    @cached_property
    def _fields(self) -> np.ndarray:
        entries = sparse.coo_array(self.region.generators[:, self._alone :])
        fields = np.zeros((entries.shape[1], *self.shape))
        fields.reshape(len(fields), -1)[entries.col, self.order[entries.row]] = entries.data
        return fields
