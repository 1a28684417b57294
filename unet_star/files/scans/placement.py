"""Where the model's voxels lie in a scan, and resampling in both directions.

Everything is computed on the scan turned to the model's axes, so the order in which a file stores them cannot matter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy
from numpy.typing import ArrayLike

from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.squaring import is_square
from unet_star.files.scans.volume import NiftiFields, ScanVolume, VoxelGrid, turned, turning

OUTSIDE = -1  # the index of a voxel that lies outside the other grid


@dataclass(frozen=True)
class Placement:
    """Where the model's grid lies in a scan that is turned to the model's axes.

    The model's voxel `i` is centred on index `start + i * step` of the turned scan. Triples are (z, y, x).
    """

    start: tuple[float, ...]
    step: tuple[float, ...]
    size: tuple[int, ...]
    fill: float  # the value of voxels outside the scan, in its units
    axes: str  # of the model's grid
    stored_axes: str  # of the file
    scan_size: tuple[int, ...]
    scan_spacing: tuple[float, ...]
    origin: tuple[float, ...]  # of the turned scan, as ITK states it
    direction: tuple[float, ...]  # its columns have length 1, and are not perpendicular if a tilt was kept
    nifti: NiftiFields | None = None  # the file's own qform and sform, which results carry
    is_square: bool = True  # False if a tilt or uneven slices were kept: lengths in mm are then not exact

    @classmethod
    def plan(cls, scan: ScanVolume, axes: str, steps: Preprocessing, mask: np.ndarray | None) -> Placement:
        """Lay the model's grid over a scan, once that is turned to `axes`. The mask is turned already."""
        grid = scan.grid.turned(axes)
        start, step, size = laid_over(grid.shape, grid.spacing[::-1], steps, mask)
        lowest = steps.clip[0] if steps.clip else float(scan.voxels.min())
        return cls(
            start=tuple(start.tolist()),
            step=tuple(step.tolist()),
            size=tuple(map(int, size)),
            fill=lowest if steps.fill is None else steps.fill,
            axes=axes,
            stored_axes=scan.grid.axes,
            scan_size=grid.shape,
            scan_spacing=tuple(grid.spacing[::-1].tolist()),
            origin=tuple(grid.origin.tolist()),
            direction=tuple(grid.cosines.ravel().tolist()),
            nifti=scan.grid.nifti,
            is_square=is_square(scan.grid),
        )

    @property
    def spacing(self) -> tuple[float, ...]:
        """The model grid's spacing in mm. Across tilted slices it is the distance of their planes, so the product is a
        volume."""
        lengths = self.scan_spacing
        if not self.is_square:
            upright = self.file_grid.upright_spacing[::-1]
            lengths = tuple(upright[turning(self.stored_axes, self.axes)[0]].tolist())
        return tuple(round(step * round(mm, 4), 4) for step, mm in zip(self.step, lengths, strict=True))

    @property
    def file_grid(self) -> VoxelGrid:
        """The scan's grid with its axes in the file's order."""
        steps = np.reshape(self.direction, (3, 3)) * self.scan_spacing[::-1]
        grid = VoxelGrid(tuple(self.scan_size), steps, np.array(self.origin))
        return replace(grid.turned(self.stored_axes), nifti=self.nifti)

    def scan_places(self) -> list[np.ndarray]:
        """For each axis, where the turned scan's voxels lie among the model's indices."""
        return [(np.arange(n) - a) / step for a, step, n in zip(self.start, self.step, self.scan_size, strict=True)]

    def nearest(self) -> list[np.ndarray]:
        """For each axis and each index of the turned scan, the model's nearest index, or `OUTSIDE` its grid."""
        return _nearest_indices(self.scan_places(), self.size)

    def to_model(self, volume: np.ndarray, fill: float, smooth: bool) -> np.ndarray:
        """Resample a volume from the turned scan to the model's grid: trilinearly if `smooth`, else by the nearest. It
        may be a view."""
        places = [a + np.arange(n) * step for a, step, n in zip(self.start, self.step, self.size, strict=True)]
        nearest = _nearest_indices(places, volume.shape)
        if not smooth or set(self.step) == {1}:
            return _taken(volume, nearest, fill)
        moved = scipy.ndimage.affine_transform(
            volume, self.step, self.start, self.size, np.float32, order=1, mode="nearest"
        )
        return _fill_outside(moved, nearest, fill)

    def to_turned(self, volume: np.ndarray, fill: float) -> np.ndarray:
        """Resample a volume from the model's grid to the turned scan's, by the nearest voxel. It may be a view."""
        return _taken(volume, self.nearest(), fill)

    def in_file_order(self, channels: np.ndarray) -> ScanVolume:
        """A `ScanVolume` with the file's own axes and geometry, from `[channel, z, y, x]` values of the turned scan."""
        return ScanVolume(turned(channels, self.axes, self.stored_axes), self.file_grid)


def laid_over(
    lengths: ArrayLike, spacing: ArrayLike, steps: Preprocessing, mask: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start, step and size of a grid about the centre of a turned scan."""
    extent = np.array(lengths)
    spacing = np.array(spacing)
    # Formats keep the spacing to different precisions, which must not reach the voxels.
    step = np.round(np.round(steps.spacing or spacing, 4) / np.round(spacing, 4), 9)
    size = np.array(steps.size or np.maximum(1, np.round(extent / step)))
    check_size(math.prod(map(int, size)), "the resampled scan")
    centre = (extent - 1) / 2
    if mask is not None and steps.centre_on_mask and mask.any():
        chosen = [axis in steps.centre_on_mask for axis in "zyx"]
        centre = np.where(chosen, np.mean(np.nonzero(mask), axis=1), centre)
    start = centre - (size - 1) / 2 * step
    return np.where(step == 1, np.floor(start), start), step, size.astype(int)  # a plain crop interpolates nothing


def _nearest_indices(places: list[np.ndarray], extent: tuple[int, ...]) -> list[np.ndarray]:
    return [
        np.where((at < -0.5) | (at >= length - 0.5), OUTSIDE, np.floor(at + 0.5).clip(0, length - 1)).astype(int)
        for at, length in zip(places, extent, strict=True)
    ]


def _taken(volume: np.ndarray, indices: list[np.ndarray], fill: float) -> np.ndarray:
    """The voxels of `[..., z, y, x]` at those indices. A plain crop is a view."""
    for axis in -1, -2, -3:
        index = indices[axis]
        if index[0] != OUTSIDE and (np.diff(index) == 1).all():
            volume = np.split(volume, [index[0], index[-1] + 1], axis)[1]
        else:
            volume = volume.take(index, axis)
    return _fill_outside(volume, indices, fill)


def _fill_outside(values: np.ndarray, indices: list[np.ndarray], fill: float) -> np.ndarray:
    for axis, index in enumerate(indices, -3):
        if (index == OUTSIDE).any():
            np.moveaxis(values, axis, 0)[index == OUTSIDE] = fill
    return values
