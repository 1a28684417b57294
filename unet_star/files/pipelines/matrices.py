"""Steps along one axis, each as an `[output, input]` matrix."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import scipy

from unet_star.errors import InputError

Matrices = Sequence[np.ndarray]  # one for each of three axes
SLAB = 2**22  # values that are resampled at once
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
    """The matrix that crops or pads an axis to `count` voxels from `start`. Those outside are 0, or as `padding`
    says."""
    index = start + np.arange(checked_length(count))
    before, after = max(-start, 0), max(start + count - length, 0)
    if padding != "constant" and (before or after):
        if padding not in _PADDINGS:
            raise InputError(f"the padding mode {padding!r} is not supported")
        kept = np.arange(max(start, 0), min(start + count, length))
        index = np.pad(kept, (before, after), _PADDINGS[padding])
    return (index[:, None] == np.arange(length)).astype(float)


def centred_run(length: int, count: int, padding: str = "constant") -> np.ndarray:
    """The matrix that crops or pads an axis to `count` voxels about its centre, as MONAI does."""
    return run(length, length // 2 - count // 2 if count < length else -((count - length) // 2), count, padding)


def sampled(length: int, positions: np.ndarray, order: int) -> np.ndarray:
    """The matrix that samples an axis at `positions` with SciPy's spline of this order, with the edge repeated."""
    checked_length(len(positions))
    return _sampled(length, tuple(positions.tolist()), order)


@lru_cache(32)
def _sampled(length: int, positions: tuple[float, ...], order: int) -> np.ndarray:
    return _of(lambda line: scipy.ndimage.map_coordinates(line, [positions], order=order, mode="nearest"), length)


@lru_cache(32)
def zoomed(length: int, count: int, order: int) -> np.ndarray:
    """The matrix that resizes an axis to `count` voxels over the same extent, as scikit-image's `resize` does before it
    clips."""
    zoom = checked_length(count) / length
    if count == length:
        return np.eye(length)
    return _of(lambda line: scipy.ndimage.zoom(line, zoom, order=order, mode="nearest", grid_mode=True), length)


@lru_cache(32)
def interpolated(length: int, count: int, mode: str, corners: bool | None = None) -> np.ndarray:
    """The matrix that resizes an axis to `count` voxels, as torch's `interpolate` does."""
    import torch

    impulses = torch.eye(checked_length(length))[None]
    answers = torch.nn.functional.interpolate(impulses, checked_length(count), mode=mode, align_corners=corners)
    return answers[0].T.double().numpy()


def _of(function: Callable[[np.ndarray], np.ndarray], length: int) -> np.ndarray:
    matrix = np.stack([function(line) for line in np.eye(checked_length(length))], axis=1)
    return np.where(np.abs(matrix) < NEGLIGIBLE, 0, matrix)


def only_selects(matrix: np.ndarray) -> bool:
    return bool(np.isin(matrix, (0, 1)).all() and matrix.sum(1).max() <= 1)


def support(matrix: np.ndarray) -> slice:
    """The slice from a matrix's first to its last column with a nonzero weight; the first column if it has none."""
    used = np.flatnonzero(matrix.any(0))
    return slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)


def slabs(length: int, values: int, most: int = SLAB) -> list[slice]:
    """Cut an axis of this length into slices that each hold about `most` of an array's `values`."""
    planes = math.ceil(length / math.ceil(values / most))
    return [slice(start, min(start + planes, length)) for start in range(0, length, planes)]


def applied(steps: Matrices, values: np.ndarray, precision: type = np.float64, result: type = np.float32) -> np.ndarray:
    """Apply a matrix along each spatial axis of `[channel, z, y, x]` values, summing in `precision`. Crops and flips
    are views.

    Sparse products sum in one fixed order, so an output depends on no voxel outside its own weights, to the last bit.
    """
    sparse = {}
    for axis, matrix in enumerate(steps, 1):
        used = support(matrix)
        values = values[(slice(None),) * axis + (used,)]
        if np.array_equal(matrix[::-1, used], np.eye(len(matrix))):
            values = np.flip(values, axis)
        elif not np.array_equal(matrix[:, used], np.eye(len(matrix))):
            sparse[axis] = scipy.sparse.csr_array(matrix[:, used].astype(precision))
    if not sparse:
        return values.astype(result, copy=False)
    resampled: np.ndarray = np.empty((len(values), *map(len, steps)), result)
    for rows in slabs(len(steps[0]), max(values[0].size, resampled[0].size)):
        planes = rows
        own = dict(sparse)
        if 1 in sparse:
            planes = support(first := sparse[1][rows].toarray())
            own[1] = scipy.sparse.csr_array(first[:, planes])
        for channel, target in zip(values, resampled, strict=True):
            target[rows] = _in_turn(own, channel[planes].astype(precision, copy=False))
    return resampled


def _in_turn(sparse: dict[int, Any], volume: np.ndarray) -> np.ndarray:
    """Apply each axis's sparse matrix to a volume, in an order that spares the largest arrays a transposition."""
    for axis in sorted(sparse, key=lambda axis: axis if sparse[axis].shape[0] <= sparse[axis].shape[1] else 7 - axis):
        lines = np.moveaxis(volume, axis - 1, 0)
        volume = np.moveaxis((sparse[axis] @ lines.reshape(len(lines), -1)).reshape(-1, *lines.shape[1:]), 0, axis - 1)
    return volume
