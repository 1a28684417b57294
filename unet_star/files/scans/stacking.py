"""From parallel slices, each with a position, to a volume."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from unet_star.errors import InputError
from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.volume import Volume

SAME_PLACE = 1e-3  # mm
_ROUNDING = 0.1  # mm; some scanners store positions with one decimal
_HOLE = 1.5  # a gap this many times the usual one has lost a slice


class Stack:
    """Where slices lie. It is checked before any pixel is read."""

    def __init__(
        self, positions: np.ndarray, plane: np.ndarray, numbers: np.ndarray, stated: list[float], name: str
    ) -> None:
        """`plane` has a pixel's steps along x and y as its columns. `stated` are the headers' ideas of the gap."""
        normal = np.cross(*plane.T)
        normal /= np.linalg.norm(normal)
        self.order = np.argsort(positions @ normal)
        self.plane, self.name, positions = plane, name, positions[self.order]
        self.heights = positions @ normal
        gaps = np.diff(self.heights)
        if gaps.min() < SAME_PLACE:
            at = self.heights[gaps.argmin()]
            raise InputError(f"{name} has two slices at {at:g} mm; keep one phase or echo, without copies")
        self.even, gap, first = _even_gap(self.heights, stated)
        if not self.even:
            gap, first = _usual_gaps(self.heights, numbers[self.order], name).min(), self.heights[0]
        self.count = len(positions) if self.even else int((self.heights[-1] - first) / gap + 1.01)
        sideways = positions - np.outer(self.heights, normal)
        drift, start = np.polyfit(self.heights - first, sideways, 1)
        pixel = np.linalg.norm(plane, axis=0).min()
        if np.abs(start + np.outer(self.heights - first, drift) - sideways).max() > max(pixel / 2, _ROUNDING):
            raise InputError(f"{name} has slices that are shifted against each other, and not by a tilt")
        if np.linalg.norm(drift) * np.ptp(self.heights) < pixel / 2:
            drift, start = 0, sideways.mean(0)
        self.gap, self.step, self.origin = gap, (normal + drift) * gap, start + first * normal

    def volume(self, slices: np.ndarray, labels: bool) -> Volume:
        """`slices` is `[channel, z, y, x]`, in this stack's `order`."""
        steps = np.column_stack([self.plane, self.step])
        if self.even:
            return Volume(slices, steps, self.origin)
        check_size(self.count * slices[:, 0].size, self.name)
        places = np.interp(self.heights[0] + self.gap * np.arange(self.count), self.heights, range(len(self.heights)))
        voxels = np.empty((len(slices), self.count, *slices.shape[2:]), np.float32)
        for z, place in enumerate(np.round(places, 0 if labels else 6)):
            below, above = slices[:, int(np.floor(place))], slices[:, int(np.ceil(place))]
            voxels[:, z] = below + place % 1 * (above - below)
        gaps = np.diff(self.heights)
        note = f"has slices {gaps.min():.3g} to {gaps.max():.3g} mm apart, and was resampled to {self.gap:.3g} mm"
        return Volume(voxels, steps, self.origin, (f"{note}, on which results are given",))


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
    """The gap that holds around each place. A protocol keeps one for three slices or more; a lost slice does not.

    `numbers` are the slices' instance numbers, which betray a loss of several slices in a row of wider gaps.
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
