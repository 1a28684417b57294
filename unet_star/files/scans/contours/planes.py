"""How the parallel planes of a DICOM mask lie among a scan's slices."""

import numpy as np

from unet_star.files.scans.volume import VoxelGrid

ON_SLICE = 0.2  # of the gap between slices: how far a plane may be from one and still be that slice


def indices_of(points: np.ndarray, grid: VoxelGrid) -> np.ndarray:
    """`[point, 3]`: the fractional indices (x, y, z) of points in mm, among slices that may be uneven."""
    indices = np.linalg.solve(grid.steps, (points - grid.origin).T).T
    if grid.uneven:
        places = grid.uneven.places
        inside = indices[:, 2].clip(places[0], places[-1])
        indices[:, 2] += np.interp(inside, places, range(len(places))) - inside
    return indices


def are_slices(places: np.ndarray) -> bool:
    """Whether all these fractional slice indices are whole numbers, within ON_SLICE."""
    return bool(np.abs(places - np.rint(places)).max() <= ON_SLICE)


def least_gap(places: np.ndarray, same: float) -> float:
    """The least distance between two places that are more than `same` apart; 0 if there are no such two."""
    gaps = np.diff(np.sort(places))
    return float(gaps[gaps > same].min()) if (gaps > same).any() else 0.0
