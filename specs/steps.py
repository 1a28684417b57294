"""The two ways in which one perturbation changes intensities. Both are affine in the image and in their parameters."""

import math
from dataclasses import dataclass, replace

import numpy as np

from specs.input_set import Fields, Voxels

Shape = tuple[int, int, int, int]
Window = tuple[slice, slice, slice]  # z, y, x; each has a start and a stop inside the image


@dataclass(frozen=True, eq=False)
class VoxelStep:
    """Set or shift some voxels by `base`, then let each parameter move one of them by up to its `span`."""

    shape: Shape
    touched: np.ndarray  # distinct flat positions
    base: float
    index: np.ndarray  # [parameters], flat positions
    span: np.ndarray  # [parameters]
    overwrites: bool

    @property
    def parameters(self) -> int:
        return len(self.index)

    @property
    def overwritten(self) -> np.ndarray:
        """The flat positions at which the result does not depend on what came before."""
        return self.touched if self.overwrites else self.touched[:0]

    def apply(self, image: np.ndarray, point: np.ndarray) -> None:
        """Perturb a contiguous float64 image in place."""
        flat = image.reshape(-1)
        flat[self.touched] = self.base if self.overwrites else flat[self.touched] + self.base
        np.add.at(flat, self.index, self.span * point)

    def change(self, erased: np.ndarray) -> Voxels:
        """What each parameter adds from 0 to 1, except at the flat positions that later steps overwrite."""
        return Voxels(self.index, np.where(np.isin(self.index, erased), 0.0, self.span))

    def support(self) -> Window | None:
        if not len(self.touched):
            return None
        if _is_dense(self.touched, self.shape):
            is_touched = np.zeros(self.shape, bool)
            is_touched.reshape(-1)[self.touched] = True
            places = [np.flatnonzero(is_touched.any(others)) for others in ((0, 2, 3), (0, 1, 3), (0, 1, 2))]
        else:
            places = list(np.unravel_index(self.touched, self.shape)[1:])
        z, y, x = (slice(int(at.min()), int(at.max()) + 1) for at in places)
        return z, y, x

    def crop(self, window: Window) -> "VoxelStep":
        touched, kept = _relocate(self.touched, self.shape, window)
        is_same = np.array_equal(self.index, self.touched)
        index, inside = (touched, kept) if is_same else _relocate(self.index, self.shape, window)
        shape = _shape_of(self.shape[0], window)
        return replace(self, shape=shape, touched=touched[kept], index=index, span=self.span * inside)


@dataclass(frozen=True, eq=False)
class FieldStep:
    """Add `t * pattern` inside a window, for one `t` from `low` to `high`."""

    shape: Shape
    window: Window
    pattern: np.ndarray  # float64 [channel, z, y, x] over the window; an axis of length 1 repeats
    low: float
    high: float

    parameters = 1
    overwritten = np.zeros(0, np.int64)

    def apply(self, image: np.ndarray, point: np.ndarray) -> None:
        image[:, *self.window] += (self.low + point[0] * (self.high - self.low)) * self.pattern

    def change(self, erased: np.ndarray) -> Fields:
        values = np.empty((1, *_shape_of(self.shape[0], self.window)))
        values[0] = (self.high - self.low) * self.pattern
        index, inside = _relocate(erased, self.shape, self.window)
        values.reshape(-1)[index[inside]] = 0
        z, y, x = (axis.start for axis in self.window)
        return Fields(values, (z, y, x))

    def support(self) -> Window | None:
        return self.window if (self.low or self.high) and self.pattern.any() else None

    def crop(self, window: Window) -> "FieldStep":
        shape = _shape_of(self.shape[0], window)
        shared = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self.window, window, strict=True)]
        if any(start >= stop for start, stop in shared):
            return replace(self, shape=shape, window=(slice(0, 1),) * 3, pattern=np.zeros((1, 1, 1, 1)))

        def seen_from(frame: Window) -> Window:
            z, y, x = (slice(a - axis.start, b - axis.start) for (a, b), axis in zip(shared, frame, strict=True))
            return z, y, x

        whole = np.broadcast_to(self.pattern, _shape_of(self.shape[0], self.window))
        return replace(self, shape=shape, window=seen_from(window), pattern=whole[:, *seen_from(self.window)])


Step = VoxelStep | FieldStep


def _shape_of(channels: int, window: Window) -> Shape:
    z, y, x = (axis.stop - axis.start for axis in window)
    return channels, z, y, x


def _is_dense(index: np.ndarray, shape: Shape) -> bool:
    """Whether a table of the whole image is smaller than the coordinates of these positions."""
    return 4 * len(index) > math.prod(shape)


def _relocate(index: np.ndarray, shape: Shape, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Flat positions in the image as flat positions in a window (0 if outside), and which of them are inside."""
    if _is_dense(index, shape):
        table, part = np.zeros(shape, np.int64), _shape_of(shape[0], window)
        table[:, *window] = np.arange(1, math.prod(part) + 1).reshape(part)
        flat = table.reshape(-1)[index]
        inside = flat > 0
        return np.subtract(flat, inside, out=flat), inside
    channel, *place = np.unravel_index(index, shape)
    inside, flat = np.ones(len(index), bool), channel
    for at, axis in zip(place, window, strict=True):
        inside &= (axis.start <= at) & (at < axis.stop)
        flat = flat * (axis.stop - axis.start) + at - axis.start
    return flat * inside, inside
