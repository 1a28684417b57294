"""Affine maps of space with one parameter each, and bounds on a chain of them.

A matrix is 4 x 4 and takes a voxel's `(z, y, x, 1)`, counted from the image's centre, to the place that it is read
from. That is the inverse of the motion, although the parameters are those of the forward motion.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

Interval = tuple[float, float]
FARTHEST_KINK = 16  # voxels; kinks only guide where to cut, so any may be left out


@dataclass(frozen=True, eq=False)
class MapFamily(ABC):
    """Affine maps with one parameter: the matrix `I + sum_i w_i(v) basis[i]`, for `v` within `extent` of 0."""

    extent: float
    basis: np.ndarray  # [weights, 4, 4]

    @abstractmethod
    def weights(self, values: np.ndarray) -> np.ndarray:
        """The weights `w_i(v)` of the basis matrices for each of the `values`, as `[values, weights]`."""

    @abstractmethod
    def weight_ranges(self, low: float, high: float) -> list[list[Interval]]:
        """The ranges of the weights between two values, then of their first and of their second derivatives."""

    def value(self, parameter: np.ndarray) -> np.ndarray:
        return self.extent * (2 * parameter - 1)

    def kinks(self) -> tuple[float, ...]:
        """The parameters at which every voxel passes from one interpolation cell to the next."""
        return (0.5,)

    def matrices(self, parameters: np.ndarray) -> np.ndarray:
        return np.eye(4) + (self.weights(self.value(parameters)) @ self.basis.reshape(-1, 16)).reshape(-1, 4, 4)


class Slide(MapFamily):
    """A shear or a translation."""

    def weights(self, values: np.ndarray) -> np.ndarray:
        return -values[:, None]

    def weight_ranges(self, low: float, high: float) -> list[list[Interval]]:
        return [[(-high, -low)], [(-1, -1)], [(0, 0)]]


class Shift(Slide):
    """A translation along one axis, in voxels."""

    def kinks(self) -> tuple[float, ...]:
        whole = min(math.ceil(self.extent) - 1, FARTHEST_KINK)
        return tuple(0.5 + voxels / (2 * self.extent) for voxels in range(-whole, whole + 1))


class Zoom(MapFamily):
    """Magnification by `1 + v`."""

    def weights(self, values: np.ndarray) -> np.ndarray:
        return 1 / (1 + values[:, None]) - 1

    def weight_ranges(self, low: float, high: float) -> list[list[Interval]]:
        least, most = 1 / (1 + high), 1 / (1 + low)
        return [[(least - 1, most - 1)], [(-(most**2), -(least**2))], [(2 * least**3, 2 * most**3)]]


class Turn(MapFamily):
    """Rotation by `v` radians. The weights are `cos v - 1` and `sin v`."""

    def weights(self, values: np.ndarray) -> np.ndarray:
        return np.stack([np.cos(values) - 1, np.sin(values)], 1)

    def weight_ranges(self, low: float, high: float) -> list[list[Interval]]:
        sin, cos, minus_sin, minus_cos = (_sin_range(low + k * math.pi / 2, high + k * math.pi / 2) for k in range(4))
        return [[(cos[0] - 1, cos[1] - 1), sin], [minus_sin, cos], [minus_cos, minus_sin]]


def _sin_range(low: float, high: float) -> Interval:
    def passes(angle: float) -> bool:
        return angle + math.tau * math.ceil((low - angle) / math.tau) <= high

    ends = math.sin(low), math.sin(high)
    return -1 if passes(-math.pi / 2) else min(ends), 1 if passes(math.pi / 2) else max(ends)


@dataclass(frozen=True, eq=False)
class IntervalMatrix:
    """An interval matrix: every matrix that is within `radius` of `centre`, entry by entry."""

    centre: np.ndarray
    radius: np.ndarray

    def __matmul__(self, other: "IntervalMatrix") -> "IntervalMatrix":
        return IntervalMatrix(
            self.centre @ other.centre, self.radius @ other.magnitude + abs(self.centre) @ other.radius
        )

    @property
    def magnitude(self) -> np.ndarray:
        return abs(self.centre) + self.radius


@dataclass(frozen=True, eq=False)
class ChainBounds:
    """Interval bounds on a product of maps' matrices, and on its derivatives, throughout a box of parameters."""

    value: IntervalMatrix  # [4, 4]
    slope: IntervalMatrix  # [parameters, 4, 4], each derivative times the widest step between that parameter's knots
    bend: IntervalMatrix  # [parameters, 4, 4], each second derivative times the square of that step


def chain_matrices(maps: Sequence[MapFamily], knots: Sequence[np.ndarray]) -> np.ndarray:
    """The maps' product at each node of the grid of their `knots`, as `[nodes, 4, 4]` in C order.

    The first map moves the image first.
    """
    product = np.eye(4)[None]
    for one, parameters in zip(maps, knots, strict=True):
        product = (product[:, None] @ one.matrices(parameters)).reshape(-1, 4, 4)
    return product


def chain_bounds(maps: Sequence[MapFamily], knots: Sequence[np.ndarray]) -> ChainBounds:
    """Bounds on the maps' product and its first two derivatives, over the box that their `knots` span.

    They are sound by interval arithmetic: each parameter is in one factor, so a derivative replaces just that factor.
    """
    count = len(maps)
    factors = []
    for j, (one, parameters) in enumerate(zip(maps, knots, strict=True)):
        values = one.value(parameters)
        step = np.diff(values).max(initial=0)
        ranges = np.array(one.weight_ranges(values[0], values[-1])) * (step ** np.arange(3))[:, None, None]
        order = np.zeros(1 + 2 * count, int)  # of this factor's derivative in the value, each slope and each bend
        order[[1 + j, 1 + count + j]] = 1, 2
        basis = one.basis.reshape(-1, 16)
        centre, radius = (ranges.mean(2) @ basis).reshape(3, 4, 4), np.ptp(ranges, axis=2) / 2 @ abs(basis)
        centre[0] += np.eye(4)
        factors.append(IntervalMatrix(centre[order], radius.reshape(3, 4, 4)[order]))
    chain = reduce(IntervalMatrix.__matmul__, factors)
    parts = 0, slice(1, 1 + count), slice(1 + count, None)
    return ChainBounds(*(IntervalMatrix(chain.centre[part], chain.radius[part]) for part in parts))
