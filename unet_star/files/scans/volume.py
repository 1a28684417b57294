"""Voxels as a file places them in the patient, and the square grid that everything else works on."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy

from unet_star.errors import InputError
from unet_star.files.scans import itk
from unet_star.files.scans.arrays import check_size

_ROUNDED_COSINES = 0.015  # what directions with two decimals can be off square; a tilt of 1° is more
_EXACT = 1e-6


@dataclass(frozen=True, eq=False)
class Volume:
    voxels: np.ndarray  # [channel, z, y, x]
    steps: np.ndarray  # its columns are one voxel along x, y and z, in mm towards Left, Posterior and Superior
    origin: np.ndarray  # the centre of the first voxel
    notes: tuple[str, ...] = ()  # what the reader had to decide or change, each to follow the file's name

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.steps, axis=0)

    def noting(self, note: str) -> Volume:
        return replace(self, notes=(*self.notes, note))

    def as_itk(self) -> itk.Image:
        several = len(self.voxels) > 1
        voxels = np.moveaxis(self.voxels, 0, -1) if several else self.voxels[0]
        scan = itk.GetImageFromArray(np.ascontiguousarray(voxels, voxels.dtype.newbyteorder("=")), isVector=several)
        scan.SetSpacing(self.spacing.tolist())
        scan.SetOrigin(self.origin.tolist())
        scan.SetDirection((self.steps / self.spacing).ravel().tolist())
        return scan


def is_grid(steps: np.ndarray) -> bool:
    """Whether three steps span a volume."""
    return bool(np.isfinite(steps).all() and abs(np.linalg.det(steps)) > 0.1 * np.linalg.norm(steps, axis=0).prod())


def squared(volume: Volume, name: str, labels: bool) -> Volume:
    """On perpendicular axes. Directions that were only rounded are mended, and a real shear is resampled."""
    if not (is_grid(volume.steps) and np.isfinite(volume.origin).all()):
        raise InputError(f"{name} has a spacing or directions that span no volume")
    cosines = volume.steps / volume.spacing
    skew = np.abs(cosines.T @ cosines - np.eye(3)).max()
    if skew < _EXACT:
        return volume
    left, _, right = np.linalg.svd(cosines)
    mended = replace(volume, steps=left @ right * volume.spacing)
    error = np.linalg.norm(np.abs(mended.steps - volume.steps) @ _last_index(volume))
    if error < volume.spacing.min() / 4:
        return mended
    if skew < _ROUNDED_COSINES:
        return mended.noting(
            f"has axes that are not quite square. Its voxels are kept, and move by {error:.2g} mm at most"
        )
    return _unsheared(volume, name, labels).noting(
        f"is tilted by {np.degrees(np.arcsin(skew)):.1f}°, and was resampled to square axes, on which results are given"
    )


def _last_index(volume: Volume) -> np.ndarray:
    return np.array(volume.voxels.shape[:0:-1]) - 1


def _unsheared(volume: Volume, name: str, labels: bool) -> Volume:
    """Each slice stays in its own plane, and the grid widens to hold them all."""
    axes, shear = np.linalg.qr(volume.steps)
    steps = axes * np.diag(shear)
    moves = (shear / np.diag(shear)[:, None] - np.eye(3)) * _last_index(volume)  # of the far corners, in voxels
    low, high = np.round(moves.clip(max=0).sum(1)), np.round(moves.clip(min=0).sum(1)) + _last_index(volume)
    size = (high - low + 1).astype(int)[::-1]
    check_size(int(size.prod()) * len(volume.voxels), name)
    back = np.linalg.solve(volume.steps, steps)
    voxels = [
        scipy.ndimage.affine_transform(
            channel,
            back[::-1, ::-1],
            (back @ low)[::-1],
            tuple(size),
            channel.dtype if labels else np.float32,
            order=0 if labels else 1,
            mode="grid-constant",
            cval=0 if labels else float(channel.min()),
        )
        for channel in volume.voxels
    ]
    return replace(volume, voxels=np.stack(voxels), steps=steps, origin=volume.origin + steps @ low)
