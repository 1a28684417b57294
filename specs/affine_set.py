"""A clean image under a sequence of intensity steps."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from specs.input_set import Enclosure, Fields, InputSet, Voxels
from specs.steps import FieldStep, Step, Window


class AffineSet(InputSet):
    """Each step is affine, so their composition is, and its enclosures are exact.

    A parameter whose voxel a later step overwrites keeps its place and has no effect.
    """

    is_local = True

    def __init__(self, image: np.ndarray, steps: Sequence[Step]) -> None:
        self.image = image  # in its own dtype, since a float64 copy of 512³ voxels takes 1 GB
        self.steps = tuple(steps)
        self.shape = image.shape
        self.parameters = sum(step.parameters for step in steps)

    def realise(self, point: np.ndarray) -> np.ndarray:
        image = np.array(self.image, np.float64, order="C")
        for step, own in zip(self.steps, self._by_step(point), strict=True):
            step.apply(image, own)
        return image

    def enclose(self, low: np.ndarray, high: np.ndarray) -> Enclosure:
        terms = tuple(
            Voxels(change.index, change.radius * half)
            if isinstance(change, Voxels)
            else Fields(change.values * half[0], change.origin)
            for change, half in zip(self._changes, self._by_step((high - low) / 2), strict=True)
            if len(half)
        )
        return Enclosure(self.realise((low + high) / 2), terms)

    def support(self) -> Window | None:
        """The bounding box of the voxels that can differ from the clean image."""
        windows = [window for step in self.steps if (window := step.support())]
        if not windows:
            return None
        z, y, x = (slice(min(a.start for a in axis), max(a.stop for a in axis)) for axis in zip(*windows, strict=True))
        return z, y, x

    def crop(self, window: Window) -> "AffineSet":
        """The same parameters on the image cut to a window. A variable outside it gets position 0 and radius 0."""
        z, y, x = (slice(*axis.indices(size)[:2]) for axis, size in zip(window, self.shape[1:], strict=True))
        return AffineSet(self.image[:, z, y, x], [step.crop((z, y, x)) for step in self.steps])

    def cleanest(self) -> float:
        (step,) = (step for step in self.steps if step.parameters)
        if isinstance(step, FieldStep):
            start, span = step.low, step.high - step.low
        else:
            start, span = step.base - step.overwrites * float(self.image.flat[step.index[0]]), float(step.span[0])
        return min(max(-start / span, 0.0), 1.0) if span else 0.0

    def moving(self) -> np.ndarray:
        """Which parameters have any effect."""
        parts = [one.radius != 0 if isinstance(one, Voxels) else [one.values.any()] for one in self._changes]
        return np.concatenate([np.zeros(0, bool), *parts])

    @cached_property
    def _changes(self) -> list[Voxels | Fields]:
        changes, erased = [], np.zeros(0, np.int64)
        for step in reversed(self.steps):
            changes.append(step.change(erased))
            erased = np.concatenate([erased, step.overwritten])
        return changes[::-1]

    def _by_step(self, values: np.ndarray) -> Iterator[np.ndarray]:
        if len(values) != self.parameters:
            raise ValueError(f"the set has {self.parameters} parameters, not {len(values)}")
        start = 0
        for step in self.steps:
            yield values[start : start + step.parameters]
            start += step.parameters
