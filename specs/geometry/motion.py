"""The stage that moves an image: a chain of maps, and one interpolation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from specs.errors import SpecError
from specs.geometry.canvas import Canvas
from specs.geometry.maps import MapFamily, Shift, chain_matrices
from specs.geometry.mesh import Knob, Mesh, Stage
from specs.geometry.source_paths import GRAZE, SourcePaths, centred_voxels, sources
from specs.input_set import VARIES

SLAB = 2**16  # voxels that are interpolated at once
SHARED_COST = 8  # a shared error is worth having if it saves this many variables of single voxels
SHARED_BUDGET = 2**25  # numbers in all shared errors together


class Motion(Stage):
    """The stage that resamples an image under a chain of affine maps."""

    def __init__(self, maps: Sequence[MapFamily], shape: tuple[int, ...], channels: slice, fill: float) -> None:
        self.maps = tuple(maps)
        self.shape = shape
        self.channels = channels
        self.fill = fill
        self.parameters = len(maps)
        moving = [one for one in maps if one.extent]
        self.axes = [axis for axis in range(3) if any(one.basis[:, axis].any() for one in moving)]
        self._only_shifts = len(moving) == len(self.axes) and all(isinstance(one, Shift) for one in moving)
        bends = 0.0 if self._only_shifts else 1.0
        self.knobs = [Knob(bends, one.kinks(), urgency=8.0) if one.extent else None for one in maps]

    @cached_property
    def _voxels(self) -> np.ndarray:
        return centred_voxels(self.shape[1:])

    def apply(self, image: np.ndarray, point: np.ndarray) -> np.ndarray:
        canvas = Canvas(image[self.channels], self.axes, self.fill)
        for slab, places in self._sources(point):
            image[self.channels, slab] = canvas.read(places).reshape(image[self.channels, slab].shape)
        return image

    def extend(self, mesh: Mesh, low: np.ndarray, high: np.ndarray, knots: Sequence[np.ndarray]) -> Mesh:
        """The mesh after this motion, with a new axis for each of its parameters.

        Interpolation is linear in the image, with weights of at least 0. So the result is the same average of the moved
        nodes, and an earlier error lies between its moved bounds.
        """
        moving = np.zeros(self.shape, bool)
        moving[self.channels] = True
        mesh = mesh.absorb(moving)
        paths = SourcePaths(self.maps, knots, self._voxels)
        exact = self._only_shifts and not any(map(_passes_whole_number, self.maps, knots))
        new = self._move(mesh.values[:, self.channels], self.fill, paths, exact, share=True)
        if mesh.below.any() or mesh.above.any():
            old = self._move(np.stack([mesh.below, mesh.above])[:, self.channels], 0.0, paths, exact, share=False)
            least, most = old.values.min(0) + old.below, old.values.max(0) + old.above
            new = replace(new, below=new.below + least.clip(max=0), above=new.above + most.clip(0))
        if moving.all():
            return replace(new, parameters=(*mesh.parameters, *knots))
        values = mesh.values.repeat(len(paths.matrices), 0)
        shared = np.zeros((len(new.shared), *self.shape))
        values[:, self.channels], shared[:, self.channels] = new.values, new.shared
        mesh.below[self.channels], mesh.above[self.channels] = new.below, new.above
        return Mesh(values, (*mesh.parameters, *knots), np.concatenate([mesh.shared, shared]), mesh.below, mesh.above)

    def expected_labels(self, labels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The labels moved with the anatomy, with `VARIES` where they may differ within the box from `low` to `high`.

        Beyond the image is background. The labels stay if only one of several channels moves.
        """
        if labels.size == 1 or self.channels != slice(0, self.shape[0]):
            return labels
        if labels.shape != self.shape[1:]:
            raise SpecError(f"motion needs an output of the image's size, {self.shape[1:]}; this one is {labels.shape}")
        canvas = Canvas(labels.astype(np.int16)[None, None], self.axes, 0)
        if (low == high).all():
            return np.concatenate([canvas.nearest(places) for _, places in self._sources(low)], -1).reshape(
                labels.shape
            )
        paths = SourcePaths(self.maps, [np.unique(ends) for ends in zip(low, high, strict=True)], self._voxels)
        nearest, farthest = paths.nearest, paths.farthest
        least, most = canvas.extremes(*(np.floor(canvas.clamp(at) + 0.5).astype(np.intp) for at in (nearest, farthest)))
        return np.where(least == most, least, VARIES).reshape(labels.shape)

    def _sources(self, point: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each slab of slices, and the places that its voxels are read from for the parameters `point`.

        The places of a whole scan would take 100 bytes a voxel and more.
        """
        matrices = chain_matrices(self.maps, list(point[:, None]))
        depth, *plane = self.shape[1:]
        if (thickness := max(SLAB // math.prod(plane), 1)) >= depth:
            yield slice(None), sources(matrices, self._voxels)[:, 0]
            return
        for start in range(0, depth, thickness):
            voxels = centred_voxels((count := min(thickness, depth - start), *plane))
            voxels[0] += start - (depth - count) / 2
            places = sources(matrices, voxels)[:, 0]
            places[0] += start  # they were counted from the slab's first voxel
            yield slice(start, start + count), places

    def _move(self, images: np.ndarray, fill: float, paths: SourcePaths, exact: bool, share: bool) -> Mesh:
        """A mesh of `images`, `[images, channel, z, y, x]`, each moved to every node, with errors for any average.

        With `exact` there is no error. With `share`, voxels that stay in one cell may share their error variables.
        """
        canvas = Canvas(images, self.axes, fill)
        shape = images.shape[1:]
        first, last = paths.corners(canvas)
        least, most = canvas.extremes(first, last)
        changes = (most - least).max(0) > 0
        (active,) = changes.nonzero()
        values = np.empty((len(images), len(paths.matrices), *least.shape))
        values[:] = least
        values[..., active] = canvas.read(paths.places.take(active, 2)).swapaxes(1, 2)
        below, above = np.zeros((2, *least.shape))
        shared = np.zeros((0, *least.shape))
        if not exact:
            (smooth,) = (changes & (last - first <= 1).all(0) & share).nonzero()
            count = len(paths.feature_errors(self.axes)) * len(images)
            if SHARED_COST * count < len(smooth) * len(least) and count * least.size <= SHARED_BUDGET:
                shared = np.zeros((count, *least.shape))
                shared[..., smooth] = paths.shared_errors(canvas, smooth)
                changes[smooth] = False
            (rough,) = changes.nonzero()
            below[:, rough], above[:, rough] = paths.voxel_errors(canvas, rough)
            # A value and its interpolation both lie within the range of the voxels that they are read from.
            below, above = np.maximum(below, least - most), np.minimum(above, most - least)
        return Mesh(
            values.reshape(-1, *shape), (), shared.reshape(-1, *shape), below.reshape(shape), above.reshape(shape)
        )


def _passes_whole_number(shift: MapFamily, knots: np.ndarray) -> bool:
    """Whether a translation passes a whole number of voxels between two knots. If none does, the mesh is exact."""
    voxels = shift.value(knots)
    return bool((np.floor(voxels[:-1] + GRAZE) + 1 < voxels[1:] - GRAZE).any())
