"""Results and inputs of the model as files in the scan's own geometry."""

from pathlib import Path

import numpy as np

from unet_star.files.scans.formats import write_volume
from unet_star.files.scans.placement import Placement
from unet_star.files.scans.subject import Subject
from unet_star.files.scans.volume import ScanVolume, VoxelGrid


def write_on_scan(volume: np.ndarray, subject: Subject, path: Path, fill: float = 0) -> None:
    """Write `[z, y, x]` or `[channel, z, y, x]` values of the model's grid, from the nearest voxel.

    The scan's voxels outside that grid get `fill`. Verdicts and envelopes need more care: see `claims`.
    """
    placement = subject.placement
    if placement:
        write_turned(placement.to_turned(volume, fill), placement, path)
    else:
        grid = VoxelGrid(volume.shape[-3:], np.diag((subject.spacing or (1.0, 1.0, 1.0))[::-1]), np.zeros(3))
        write_volume(ScanVolume(_as_channels(volume), grid), path)


def write_turned(volume: np.ndarray, placement: Placement, path: Path) -> None:
    """Write values that lie on the turned scan's grid. A NIfTI file gets the scan's own qform and sform."""
    write_volume(placement.in_file_order(_as_channels(volume)), path)


def write_image(image: np.ndarray, subject: Subject, path: Path) -> None:
    """Write an input of the model: as it is to a `.npy`, and else as a scan in the scan's units."""
    if path.suffix == ".npy":
        np.save(path, image)
    else:
        write_on_scan(subject.in_scan_units(image), subject, path, subject.placement.fill if subject.placement else 0)


def _as_channels(volume: np.ndarray) -> np.ndarray:
    volume = volume.view(np.uint8) if volume.dtype == bool else volume
    return volume if volume.ndim == 4 else volume[None]
