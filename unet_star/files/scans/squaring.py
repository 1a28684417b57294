"""From a tilted or unevenly spaced volume to one on an even grid with perpendicular axes."""

from dataclasses import replace

import numpy as np
import scipy

from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.volume import ScanVolume, UnevenSlices, VoxelGrid

_ROUNDED_COSINES = 0.015  # what directions with two decimals can be off square; a tilt of 1° is more
_EXACT = 1e-6


def is_square(grid: VoxelGrid) -> bool:
    """Whether the slices are evenly spaced, and only rounding keeps the axes from being perpendicular."""
    return not (grid.uneven or _is_tilted(grid))


def mended(grid: VoxelGrid) -> VoxelGrid:
    """The grid with exactly perpendicular axes, if its directions were only rounded. The voxels stay as they are."""
    if _skew(grid) < _EXACT or _is_tilted(grid):
        return grid
    return replace(grid, steps=_nearest_square(grid))


def squared(volume: ScanVolume, name: str, labels: bool) -> ScanVolume:
    """The volume on an even, square grid. `labels` are never interpolated."""
    if volume.grid.uneven:
        volume = _evened(volume, volume.grid.uneven, name, labels)
    if not _is_tilted(volume.grid):
        return replace(volume, grid=mended(volume.grid))
    degrees = np.degrees(np.arcsin(_skew(volume.grid)))
    note = f"is tilted by {degrees:.1f}°, and was resampled to square axes, on which results are given"
    return _unsheared(volume, name, labels).noting(note)


def _skew(grid: VoxelGrid) -> float:
    """The largest cosine of the angle between two axes."""
    return float(np.abs(grid.cosines.T @ grid.cosines - np.eye(3)).max())


def _nearest_square(grid: VoxelGrid) -> np.ndarray:
    left, _, right = np.linalg.svd(grid.cosines)
    return left @ right * grid.spacing


def _is_tilted(grid: VoxelGrid) -> bool:
    largest_move = np.linalg.norm(np.abs(_nearest_square(grid) - grid.steps) @ grid.last_index)
    return bool(_skew(grid) >= _ROUNDED_COSINES and largest_move >= grid.spacing.min() / 4)


def _evened(volume: ScanVolume, uneven: UnevenSlices, name: str, labels: bool) -> ScanVolume:
    """The volume with slices at its finest gap throughout."""
    grid = volume.grid
    slices = volume.voxels
    count = int(uneven.places[-1] / uneven.finest + 1.01)
    check_size(count * slices[:, 0].size, name)
    places = np.interp(uneven.finest * np.arange(count), uneven.places, range(len(uneven.places)))
    voxels = np.empty((len(slices), count, *slices.shape[2:]), slices.dtype if labels else np.float32)
    for z, place in enumerate(np.round(places, 0 if labels else 6)):
        below = slices[:, int(np.floor(place))].astype(np.float32)
        voxels[:, z] = below + place % 1 * (slices[:, int(np.ceil(place))] - below)
    mean_gap = grid.upright_spacing[2]
    gaps = mean_gap * np.diff(uneven.places)
    note = (
        f"has slices {gaps.min():.3g} to {gaps.max():.3g} mm apart, and was resampled to "
        f"{mean_gap * uneven.finest:.3g} mm, on which results are given"
    )
    even = VoxelGrid(voxels.shape[1:], grid.steps * [1, 1, uneven.finest], grid.origin)
    return replace(volume, voxels=voxels, grid=even).noting(note)


def _unsheared(volume: ScanVolume, name: str, labels: bool) -> ScanVolume:
    """The volume on square axes. Each slice stays in its own plane, and the grid widens to hold them all."""
    grid = volume.grid
    axes, shear = np.linalg.qr(grid.steps)
    steps = axes * np.diag(shear)
    moves = (shear / np.diag(shear)[:, None] - np.eye(3)) * grid.last_index  # of the far corners, in voxels
    low = np.round(moves.clip(max=0).sum(1))
    high = np.round(moves.clip(min=0).sum(1)) + grid.last_index
    shape = tuple(int(length) for length in (high - low + 1)[::-1])
    check_size(int(np.prod(shape, dtype=float)) * len(volume.voxels), name)
    back = np.linalg.solve(grid.steps, steps)
    voxels = [
        scipy.ndimage.affine_transform(
            channel,
            back[::-1, ::-1],
            (back @ low)[::-1],
            shape,
            channel.dtype if labels else np.float32,
            order=0 if labels else 1,
            mode="grid-constant",
            cval=0 if labels else float(channel.min()),
        )
        for channel in volume.voxels
    ]
    return replace(volume, voxels=np.stack(voxels), grid=VoxelGrid(shape, steps, grid.origin + steps @ low))
