"""Boxes of voxels in an image."""

import math

import numpy as np

Shape = tuple[int, int, int, int]
Window = tuple[slice, slice, slice]  # z, y, x; each has a start and a stop inside the image


def whole(shape: Shape) -> Window:
    z, y, x = (slice(0, length) for length in shape[1:])
    return z, y, x


def shape_of(channels: int, window: Window) -> Shape:
    z, y, x = (axis.stop - axis.start for axis in window)
    return channels, z, y, x


def common(one: Window, other: Window) -> Window | None:
    """The intersection of two windows, or None if it is empty."""
    z, y, x = (slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return (z, y, x) if all(axis.start < axis.stop for axis in (z, y, x)) else None


def seen_from(window: Window, frame: Window) -> Window:
    """The window in the coordinates of `frame`, whose first voxel is then at 0."""
    z, y, x = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(window, frame, strict=True))
    return z, y, x


def bounding(values: np.ndarray) -> Window | None:
    """The bounding box of the non-zero voxels of `[channel, z, y, x]`, or None if all are zero."""
    places = [np.flatnonzero(values.any(others)) for others in ((0, 2, 3), (0, 1, 3), (0, 1, 2))]
    if not len(places[0]):
        return None
    z, y, x = (slice(int(at[0]), int(at[-1]) + 1) for at in places)
    return z, y, x


def is_dense(index: np.ndarray, shape: Shape) -> bool:
    """Whether `index` covers so much of the image that a look-up table is smaller than the positions' coordinates."""
    return 4 * len(index) > math.prod(shape)


def relocate(index: np.ndarray, shape: Shape, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """Flat positions in the image as flat positions in a window (0 if outside), and which of them are inside."""
    if is_dense(index, shape):
        table = np.zeros(shape, np.int64)
        part = shape_of(shape[0], window)
        table[:, *window] = np.arange(1, math.prod(part) + 1).reshape(part)
        flat = table.reshape(-1)[index]
        inside = flat > 0
        return np.subtract(flat, inside, out=flat), inside
    channel, *place = np.unravel_index(index, shape)
    inside = np.ones(len(index), bool)
    flat = channel
    for at, axis in zip(place, window, strict=True):
        inside &= (axis.start <= at) & (at < axis.stop)
        flat = flat * (axis.stop - axis.start) + at - axis.start
    return flat * inside, inside
