"""Where the model's voxels lie in a scan, and resampling in both directions.

Everything is computed on the scan turned to the model's axes, so the order in which a file stores them cannot matter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike

from unet_star.files.scans import itk
from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.preprocessing import Preprocessing


def orientation_of(scan: itk.Image) -> str:
    """Where the array's z, y and x grow towards, such as SAR."""
    return itk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(scan.GetDirection())[::-1]


def turned(scan: itk.Image, axes: str) -> itk.Image:
    """The same voxels at the same places in the patient, with their axes permuted and flipped."""
    return scan if axes in ("stored", orientation_of(scan)) else itk.DICOMOrient(scan, axes[::-1])


@dataclass(frozen=True)
class Placement:
    """The model's voxel `i` is centred on index `start + i * step` of the turned scan. Triples are (z, y, x)."""

    start: tuple[float, ...]
    step: tuple[float, ...]
    size: tuple[int, ...]
    fill: float  # outside the scan, in its units
    axes: str  # of the model's grid
    stored_axes: str  # of the file
    scan_size: tuple[int, ...]
    scan_spacing: tuple[float, ...]
    origin: tuple[float, ...]  # of the turned scan, as ITK states it
    direction: tuple[float, ...]

    @classmethod
    def plan(cls, scan: itk.Image, stored_axes: str, steps: Preprocessing, mask: np.ndarray | None) -> Placement:
        """Lay the model's grid over a turned scan."""
        extent, spacing = np.array(scan.GetSize()[::-1]), scan.GetSpacing()[::-1]
        start, step, size = laid_over(extent, spacing, steps, mask)
        lowest = steps.clip[0] if steps.clip else float(itk.GetArrayViewFromImage(scan).min())
        return cls(
            start=tuple(start.tolist()),
            step=tuple(step.tolist()),
            size=tuple(map(int, size)),
            fill=lowest if steps.fill is None else steps.fill,
            axes=orientation_of(scan),
            stored_axes=stored_axes,
            scan_size=tuple(extent.tolist()),
            scan_spacing=spacing,
            origin=scan.GetOrigin(),
            direction=scan.GetDirection(),
        )

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(round(step * round(mm, 4), 4) for step, mm in zip(self.step, self.scan_spacing, strict=True))

    def to_model(self, volume: np.ndarray, fill: float, smooth: bool) -> np.ndarray:
        """A volume of the turned scan on the model's grid, trilinearly or from the nearest voxel."""
        places = [a + np.arange(n) * step for a, step, n in zip(self.start, self.step, self.size, strict=True)]
        if not smooth or set(self.step) == {1}:
            return _nearest(volume, places, fill)
        moved = scipy.ndimage.affine_transform(
            volume, self.step, self.start, self.size, np.float32, order=1, mode="nearest"
        )
        return _fill_outside(moved, places, volume.shape, fill)

    def to_scan(self, channels: np.ndarray, fill: float = 0) -> itk.Image:
        """`[channel, z, y, x]` values on the model's grid as an image with the file's own geometry."""
        places = [(np.arange(n) - a) / step for a, step, n in zip(self.start, self.step, self.scan_size, strict=True)]
        parts = [itk.GetImageFromArray(_nearest(volume, places, fill), isVector=False) for volume in channels]
        scan = parts[0] if len(parts) == 1 else itk.Compose(parts)
        scan.SetSpacing(self.scan_spacing[::-1])
        scan.SetOrigin(self.origin)
        scan.SetDirection(self.direction)
        return turned(scan, self.stored_axes)


def laid_over(
    lengths: ArrayLike, spacing: ArrayLike, steps: Preprocessing, mask: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start, step and size of a grid about the centre of a turned scan."""
    extent, spacing = np.array(lengths), np.array(spacing)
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


def _nearest(volume: np.ndarray, places: list[np.ndarray], fill: float) -> np.ndarray:
    index = [np.floor(at + 0.5).astype(int).clip(0, n - 1) for at, n in zip(places, volume.shape, strict=True)]
    return _fill_outside(volume[np.ix_(*index)], places, volume.shape, fill)


def _fill_outside(values: np.ndarray, places: list[np.ndarray], extent: tuple[int, ...], fill: float) -> np.ndarray:
    for axis, (at, length) in enumerate(zip(places, extent, strict=True)):
        np.moveaxis(values, axis, 0)[(at < -0.5) | (at >= length - 0.5)] = fill
    return values
