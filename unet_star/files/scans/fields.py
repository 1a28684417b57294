"""The file that `field file=F` names, on the grid that is perturbed."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import scipy

from unet_star.errors import InputError
from unet_star.files.scans import itk
from unet_star.files.scans.arrays import read_array
from unet_star.files.scans.formats import read_volume
from unet_star.files.scans.overlay import Underlay
from unet_star.files.scans.placement import Placement
from unet_star.files.scans.sources import name_of
from unet_star.files.scans.squaring import squared
from unet_star.files.scans.volume import turned


def read_field(
    name: str, placement: Placement | None = None, average: int = 1, underlay: Underlay | None = None
) -> np.ndarray:
    """Read a perturbation's field: a `.npy` as it is, or a scan resampled to the model's grid as the image is.

    A scan gets no intensity window, and is 0 outside itself.
    """
    if (path := Path(name).expanduser()).suffix.lower() == ".npy":
        return read_array(path)
    shown = name_of(path, "the field")
    field = read_volume(path, role="the field")
    if not placement:
        raise InputError(f"{shown} is placed by its geometry, and the image is an array without one; give a .npy field")
    underlay = underlay or Underlay(placement.file_grid, None, placement.axes)
    stored = underlay.on_stored(field, shown)
    if stored and not underlay.square:
        channels = turned(stored.voxels, placement.stored_axes, placement.axes).astype(np.float32)
    else:
        channels = _resampled(squared(stored or field, shown, labels=False).as_itk(), placement, shown)
    volumes = (scipy.ndimage.uniform_filter(channel, average) for channel in channels)
    return np.stack([placement.to_model(volume, 0, smooth=True) for volume in volumes])


def _resampled(field: itk.Image, placement: Placement, name: str) -> np.ndarray:
    count = field.GetNumberOfComponentsPerPixel()
    parts = [itk.VectorIndexSelectionCast(field, channel) for channel in range(count)] if count > 1 else [field]
    if not _on_scan(parts[0] == parts[0], placement).any():
        raise InputError(f"{name} lies wholly outside the image; is it in the same patient coordinates?")
    return np.stack([_on_scan(part, placement) for part in parts])


def _on_scan(part: itk.Image, placement: Placement) -> np.ndarray:
    grid = placement.origin, placement.scan_spacing[::-1], placement.direction
    moved = itk.Resample(part, placement.scan_size[::-1], itk.Transform(), itk.sitkLinear, *grid, 0.0, itk.sitkFloat32)
    return itk.GetArrayFromImage(moved)
