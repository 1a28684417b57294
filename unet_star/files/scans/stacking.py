"""From parallel slices, each with a position, to a grid."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from unet_star.errors import InputError
from unet_star.files.scans.volume import UnevenSlices, VoxelGrid, as_affine, without_tilt

SAME_PLACE = 1e-3  # mm
_ROUNDING = 0.1  # mm; some scanners store positions with one decimal
_HOLE = 1.5  # a gap of this many times the usual one means that a slice is missing


class SliceStack:
    """Sorts parallel slices by position, and derives their grid. It is checked before any pixel is read."""

    def __init__(
        self, positions: np.ndarray, plane: np.ndarray, numbers: np.ndarray, stated: list[float], name: str
    ) -> None:
        """Sort the slices, and refuse duplicate, missing or shifted ones.

        `plane` has a pixel's steps along x and y as its columns. `stated` are the slice gaps that the headers give.
        """
        normal = np.cross(*plane.T)
        normal /= np.linalg.norm(normal)
        self.order = np.argsort(positions @ normal)
        positions = positions[self.order]
        heights = positions @ normal
        gaps = np.diff(heights)
        if gaps.min() < SAME_PLACE:
            at = heights[gaps.argmin()]
            raise InputError(f"{name} has two slices at {at:g} mm; keep one phase or echo, without copies")
        is_even, gap, first = _even_gap(heights, stated)
        self.uneven = None
        if not is_even:
            gap = gaps.mean()
            first = heights[0]
            finest = _usual_gaps(heights, numbers[self.order], name).min()
            self.uneven = UnevenSlices((heights - first) / gap, finest / gap)
        sideways = positions - np.outer(heights, normal)
        drift, start = np.polyfit(heights - first, sideways, 1)
        pixel = np.linalg.norm(plane, axis=0).min()
        if np.abs(start + np.outer(heights - first, drift) - sideways).max() > max(pixel / 2, _ROUNDING):
            raise InputError(f"{name} has slices that are shifted against each other, and not by a tilt")
        if np.linalg.norm(drift) * np.ptp(heights) < pixel / 2:
            drift = 0
            start = sideways.mean(0)
        self.steps = np.column_stack([plane, (normal + drift) * gap])
        self.origin = start + first * normal

    def grid(self, rows: int, columns: int) -> VoxelGrid:
        """The grid of the slices in this stack's `order`."""
        as_itk_reads = as_affine(without_tilt(self.steps), self.origin)
        return VoxelGrid((len(self.order), rows, columns), self.steps, self.origin, (as_itk_reads,), uneven=self.uneven)


def _even_gap(heights: np.ndarray, stated: list[float]) -> tuple[bool, float, float]:
    """Whether only rounding keeps the heights from being evenly spaced, with the gap and the first height."""
    index = np.arange(len(heights))
    gap, first = np.polyfit(index, heights, 1)
    allowed = max(min(_ROUNDING, gap / 5), gap / 40)
    misfit = np.abs(first + gap * index - heights).max()
    for exact in stated if misfit > SAME_PLACE else ():
        if np.ptp(heights - exact * index) <= min(_ROUNDING, gap / 3) + SAME_PLACE:
            return True, exact, float(np.mean(heights - exact * index))
    return bool(misfit <= allowed), round(gap, 9), round(first, 9)


def _usual_gaps(heights: np.ndarray, numbers: np.ndarray, name: str) -> np.ndarray:
    """The usual gap around each run of slices. Refuses a series with a slice missing.

    A scanner keeps a gap for three slices or more, and a lost slice does not. `numbers` are the slices' instance
    numbers, which betray a loss of several slices in a row of wider gaps.
    """
    gaps = np.diff(heights)
    run = min(3, len(gaps))
    least = sliding_window_view(gaps, run).min(1)
    around = sliding_window_view(np.pad(least, run - 1), run).max(1)
    counted = np.diff(numbers) * np.sign(numbers[-1] - numbers[0])
    skipped = (counted > counted.min()) & (gaps > _HOLE * gaps.min()) & (counted.min() > 0)
    if (holes := np.flatnonzero((gaps > _HOLE * around + SAME_PLACE) | skipped)).size:
        at = holes[0]
        raise InputError(
            f"{name} has a slice missing between {heights[at]:g} and {heights[at + 1]:g} mm; "
            f"others are {gaps.min():.4g} mm apart"
        )
    # One short gap where two blocks meet should not make the whole grid fine.
    most = sliding_window_view(gaps, run).max(1)
    return np.minimum(most, np.median(gaps))
