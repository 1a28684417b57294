"""Steps along one axis, each as an `[output, input]` matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from unet_star.errors import InputError

LONGEST = 2**13  # voxels along an axis
NEGLIGIBLE = 1e-10  # a spline's weights never end; all those below this add up to far less than one float32 rounding
_PADDINGS: dict[str, Any] = {"replicate": "edge", "circular": "wrap"} | {
    name: name for name in ("edge", "wrap", "reflect", "symmetric")
}


def checked_length(length: int) -> int:
    if not 0 < length <= LONGEST:
        raise InputError(f"an axis would have {length:,} voxels; a pipeline takes from 1 to {LONGEST:,}")
    return int(length)


def run(length: int, start: int, count: int, padding: str = "constant") -> np.ndarray:
    """A crop or a padding: `count` voxels from `start`. Those outside are 0, or as NumPy or torch would pad them."""
    index = start + np.arange(checked_length(count))
    before, after = max(-start, 0), max(start + count - length, 0)
    if padding != "constant" and (before or after):
        if padding not in _PADDINGS:
            raise InputError(f"the padding mode {padding!r} is not supported")
        kept = np.arange(max(start, 0), min(start + count, length))
        index = np.pad(kept, (before, after), _PADDINGS[padding])
    return (index[:, None] == np.arange(length)).astype(float)


def centred_run(length: int, count: int, padding: str = "constant") -> np.ndarray:
    """As MONAI crops and pads about the centre."""
    return run(length, length // 2 - count // 2 if count < length else -((count - length) // 2), count, padding)


def sampled(length: int, positions: np.ndarray, order: int) -> np.ndarray:
    """SciPy's spline of that order at these positions, with the edge repeated."""
    checked_length(len(positions))
    return _of(lambda line: scipy.ndimage.map_coordinates(line, [positions], order=order, mode="nearest"), length)


def zoomed(length: int, count: int, order: int) -> np.ndarray:
    """scikit-image's `resize`, before it clips: both grids span the same extent."""
    zoom = checked_length(count) / length
    if count == length:
        return np.eye(length)
    return _of(lambda line: scipy.ndimage.zoom(line, zoom, order=order, mode="nearest", grid_mode=True), length)


def _of(function: Callable[[np.ndarray], np.ndarray], length: int) -> np.ndarray:
    matrix = np.stack([function(line) for line in np.eye(checked_length(length))], axis=1)
    return np.where(np.abs(matrix) < NEGLIGIBLE, 0, matrix)


def only_selects(matrix: np.ndarray) -> bool:
    return bool(np.isin(matrix, (0, 1)).all() and matrix.sum(1).max() <= 1)
