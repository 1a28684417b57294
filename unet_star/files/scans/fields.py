"""The file that `field file=F` names, on the grid that is perturbed."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import scipy

from unet_star.errors import InputError
from unet_star.files.scans import itk
from unet_star.files.scans.arrays import read_array
from unet_star.files.scans.formats import read_volume
from unet_star.files.scans.placement import Placement
from unet_star.files.scans.sources import name_of
from unet_star.files.scans.squaring import squared


def read_field(name: str, placement: Placement | None = None, average: int = 1) -> np.ndarray:
    """A `.npy` as it is. A scan takes the image's own way to the grid, but for the window, and is 0 outside itself."""
    if (path := Path(name).expanduser()).suffix.lower() == ".npy":
        return read_array(path)
    shown = name_of(path, "the field")
    scan = squared(read_volume(path, role="the field"), shown, labels=False).as_itk()
    if not placement:
        raise InputError(f"{shown} is placed by its geometry, and the image is an array without one; give a .npy field")
    count = scan.GetNumberOfComponentsPerPixel()
    parts = [itk.VectorIndexSelectionCast(scan, channel) for channel in range(count)] if count > 1 else [scan]
    if not _on_scan(parts[0] == parts[0], placement).any():
        raise InputError(f"{shown} lies wholly outside the image; is it in the same patient coordinates?")
    volumes = (scipy.ndimage.uniform_filter(_on_scan(part, placement), average) for part in parts)
    return np.stack([placement.to_model(volume, 0, smooth=True) for volume in volumes])


def _on_scan(part: itk.Image, placement: Placement) -> np.ndarray:
    grid = placement.origin, placement.scan_spacing[::-1], placement.direction
    moved = itk.Resample(part, placement.scan_size[::-1], itk.Transform(), itk.sitkLinear, *grid, 0.0, itk.sitkFloat32)
    return itk.GetArrayFromImage(moved)
