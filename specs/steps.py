"""The ways in which one perturbation changes intensities. Each is affine in the image, and in its parameters."""

from dataclasses import dataclass, replace

import numpy as np

from specs.filter_step import FilterStep
from specs.input_set import Fields, Voxels
from specs.windows import Shape, Window, bounding, common, is_dense, relocate, seen_from, shape_of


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

    def change(self, image: np.ndarray, half: np.ndarray) -> Voxels:
        """The generators of this step: what each parameter adds to its voxel over the share `half` of its range."""
        return Voxels(self.index, self.span * half)

    def moves(self, channels: slice) -> bool:
        """Whether a parameter may have an effect on these channels."""
        size = int(np.prod(self.shape[1:]))
        return bool(self.span[(channels.start * size <= self.index) & (self.index < channels.stop * size)].any())

    def moving(self) -> np.ndarray:
        return self.span != 0

    def support(self) -> Window | None:
        if not len(self.touched):
            return None
        if is_dense(self.touched, self.shape):
            is_touched = np.zeros(self.shape, bool)
            is_touched.reshape(-1)[self.touched] = True
            return bounding(is_touched)
        z, y, x = (slice(int(at.min()), int(at.max()) + 1) for at in np.unravel_index(self.touched, self.shape)[1:])
        return z, y, x

    def crop(self, window: Window) -> "VoxelStep":
        touched, kept = relocate(self.touched, self.shape, window)
        is_same = np.array_equal(self.index, self.touched)
        index, inside = (touched, kept) if is_same else relocate(self.index, self.shape, window)
        shape = shape_of(self.shape[0], window)
        return replace(self, shape=shape, touched=touched[kept], index=index, span=self.span * inside)


@dataclass(frozen=True, eq=False)
class FieldStep:
    """Add `t * pattern` inside a window, for one `t` from `low` to `high`."""

    shape: Shape
    window: Window
    pattern: np.ndarray  # [channel, z, y, x] over the window, of any real type; an axis of length 1 repeats
    low: float
    high: float

    parameters = 1

    @property
    def is_uniform(self) -> bool:
        """Whether it adds the same to all voxels of a channel."""
        return self.pattern[0].size == 1 and shape_of(self.shape[0], self.window) == self.shape

    def apply(self, image: np.ndarray, point: np.ndarray) -> None:
        image[:, *self.window] += self._times(self.low + point[0] * (self.high - self.low))

    def change(self, image: np.ndarray, half: np.ndarray) -> Fields:
        values = np.empty((1, *shape_of(self.shape[0], self.window)))
        values[0] = self._times((self.high - self.low) * half[0])
        z, y, x = (axis.start for axis in self.window)
        return Fields(values, (z, y, x))

    def moves(self, channels: slice) -> bool:
        return self.low < self.high and bool(self.pattern[channels if len(self.pattern) > 1 else 0].any())

    def moving(self) -> np.ndarray:
        return np.array([self.moves(slice(None))])

    def support(self) -> Window | None:
        return self.window if (self.low or self.high) and self.pattern.any() else None

    def crop(self, window: Window) -> "FieldStep":
        shape = shape_of(self.shape[0], window)
        if not (shared := common(self.window, window)):
            return replace(self, shape=shape, window=(slice(0, 1),) * 3, pattern=np.zeros((1, 1, 1, 1)))
        spans = zip(seen_from(shared, self.window), self.pattern.shape[1:], strict=True)
        pattern = self.pattern[:, *(span if length > 1 else slice(None) for span, length in spans)]
        return replace(self, shape=shape, window=seen_from(shared, window), pattern=pattern)

    def trimmed(self) -> "FieldStep":
        """The same step with its window shrunk to the pattern's non-zero part, which keeps its generator small."""
        if not (box := bounding(self.pattern)):
            return self
        z, y, x = (
            slice(outer.start + span.start, outer.start + span.stop) if length > 1 else outer
            for outer, span, length in zip(self.window, box, self.pattern.shape[1:], strict=True)
        )
        return replace(self, window=(z, y, x), pattern=self.pattern[:, *box])

    def _times(self, factor: float) -> np.ndarray:
        return np.multiply(factor, self.pattern, dtype=np.float64)


ArtefactStep = VoxelStep | FieldStep | FilterStep
