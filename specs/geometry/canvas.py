"""Reading an image between its voxels and beyond its border."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import scipy

BORDER = 2  # voxels of fill: one takes part in the interpolation, and the next shows the kink there
PROBES = 4  # the most look-ups along one axis that finding a window's extremes takes


class Canvas:
    """Images `[..., z, y, x]`, padded with `fill` along the axes that move, for reading between and beyond voxels.

    A place is `[3, ...]`, in the voxel indices of the bare image. Along the other axes it is a whole number.
    """

    def __init__(self, images: np.ndarray, axes: Sequence[int], fill: float) -> None:
        self.axes = tuple(axes)
        self._border = [BORDER * (axis in axes) for axis in range(3)]
        self._size = np.array(images.shape[-3:]) + 2 * np.array(self._border)
        self.padded = np.full((*images.shape[:-3], *self._size), fill, images.dtype)
        z, y, x = (slice(b, n - b) for b, n in zip(self._border, self._size, strict=True))
        self.padded[..., z, y, x] = images

    def clamp(self, places: np.ndarray) -> np.ndarray:
        """The places moved onto the padded canvas where they lie beyond it. They read the same values."""
        return np.stack([at.clip(-b, n - 1 - b) for at, b, n in zip(places, self._border, self._size, strict=True)])

    def nearest(self, places: np.ndarray) -> np.ndarray:
        z, y, x = np.floor(self.clamp(places) + 0.5).astype(np.intp) + np.array(self._border)[:, None]
        return self.padded[..., z, y, x]

    def read(self, places: np.ndarray, cells: np.ndarray | None = None, along: Collection[int] = ()) -> np.ndarray:
        """Interpolate the images multilinearly at `places`, or take the mixed derivative `along` some axes.

        `cells` fixes the cell whose polynomial each place uses; by default it is the one that the place lies in.
        """
        strides = self._size[1] * self._size[2], self._size[2], 1
        corner = np.zeros(places.shape[1:])
        shares = {}
        for axis, (border, size) in enumerate(zip(self._border, self._size, strict=True)):
            at = cell = places[axis]
            if axis in self.axes:
                at = at.clip(-border, size - 1 - border)
                cell = np.minimum(np.floor(at) if cells is None else cells[axis], size - 2 - border)
                shares[axis] = at - cell
            corner += (cell + border) * strides[axis]
        index = corner.astype(np.intp)
        flat = self.padded.reshape(*self.padded.shape[:-3], -1)

        def blend(axes: tuple[int, ...], offset: int) -> np.ndarray:
            if not axes:
                return flat[..., offset:].take(index, -1)
            near, far = blend(axes[1:], offset), blend(axes[1:], offset + strides[axes[0]])
            far -= near
            if axes[0] not in along:
                far *= shares[axes[0]]
                far += near
            return far

        return blend(self.axes, 0)

    def extremes(self, first: np.ndarray, last: np.ndarray, along: Sequence[int] = ()) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper bounds `[channel, windows]` on the voxels in each window from `first` to `last`.

        With `along`, they bound the finite differences along those axes.

        The images are `[nodes, channel, z, y, x]`, and the bounds hold for every node. A window that is too short to
        have such a difference gets 0.
        """
        table = self.padded
        for axis in along:
            table = np.diff(table, axis=2 + axis)
        border = np.array(self._border)[:, None]
        first, last = first + border, last + border - np.bincount(np.array(along, int), minlength=3)[:, None]
        least, most = np.zeros((2, table.shape[1], first.shape[1]), table.dtype)
        (found,) = (first <= last).all(0).nonzero()
        if len(found):
            bounds = _window_extremes(table.min(0), table.max(0), first.take(found, 1), last.take(found, 1))
            least[:, found], most[:, found] = bounds
        return least, most


def _window_extremes(
    lower: np.ndarray, upper: np.ndarray, first: np.ndarray, last: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A bound below `lower` and one above `upper` in each window from `first` to `last`, as `[channel, windows]`.

    Long windows are read in blocks, which may reach past their end: that only widens the bounds.
    """
    longest = (last - first).max(1) + 1
    block = -(-longest // PROBES)
    if block.max() > 1:
        forwards = {"size": (1, *block), "origin": (0, *-(block // 2)), "mode": "nearest"}
        lower, upper = scipy.ndimage.minimum_filter(lower, **forwards), scipy.ndimage.maximum_filter(upper, **forwards)
    strides = lower.shape[2] * lower.shape[3], lower.shape[3], 1
    probes = [
        [np.minimum(start + offset, np.maximum(start, end - size + 1)) * stride for offset in range(0, length, size)]
        for start, end, length, size, stride in zip(first, last, longest, block, strides, strict=True)
    ]
    index = np.array([z + y + x for z, y, x in itertools.product(*probes)])
    return lower.reshape(len(lower), -1).take(index, 1).min(1), upper.reshape(len(upper), -1).take(index, 1).max(1)
