"""Where each voxel is read from as a motion's parameters run through a box, and how far that is from linear."""

import itertools
from collections.abc import Sequence

import numpy as np

from specs.geometry.canvas import Canvas
from specs.geometry.maps import MapFamily, chain_bounds, chain_matrices

GRAZE = 1e-12  # voxels; a cell entered by no more is left out. Zero is only looser; `rounding.MESH_SHARE` covers it


def centred_voxels(shape: Sequence[int]) -> np.ndarray:
    """Each voxel's homogeneous coordinates `(z, y, x, 1)`, counted from the image's centre, as `[4, voxels]`."""
    centred = np.indices(shape).reshape(3, -1) - (np.array(shape)[:, None] - 1) / 2
    return np.concatenate([centred, np.ones_like(centred[:1])])


def sources(matrices: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    """The index coordinates that each of the `voxels` is read from under each matrix, as `[3, matrices, voxels]`."""
    rows = matrices[:, :3].transpose(1, 0, 2).copy()
    rows[..., 3] -= voxels[:3, :1]  # the first voxel has index 0
    return (rows.reshape(-1, 4) @ voxels).reshape(3, len(matrices), -1)


class SourcePaths:
    """The paths along which the voxels' source positions move, as a motion's parameters run through a box.

    `places` holds each source at the mesh's nodes. Throughout the box it stays between `nearest` and `farthest`.
    """

    def __init__(self, maps: Sequence[MapFamily], knots: Sequence[np.ndarray], voxels: np.ndarray) -> None:
        self.voxels = voxels
        self.matrices = chain_matrices(maps, knots)
        self.bounds = bounds = chain_bounds(maps, knots)
        self.places = sources(self.matrices, voxels)
        # Each is [parameters, 3, voxels], for one step between knots.
        slope, slope_radius = bounds.slope.centre[:, :3] @ voxels, bounds.slope.radius[:, :3] @ abs(voxels)
        self.stride = abs(slope) + slope_radius  # how far a source moves
        self.sag = bounds.bend.magnitude[:, :3] @ abs(voxels) / 8  # how far its path is from the chord
        # A path passes its ends by no more than its sag, and only by as much as it can turn back.
        overshoot = np.minimum(self.sag, (slope_radius - abs(slope)).clip(0)).sum(0)
        self.nearest, self.farthest = self.places.min(1) - overshoot, self.places.max(1) + overshoot

    def corners(self, canvas: Canvas) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest corner, each `[3, voxels]`, of the interpolation cells that each source visits."""
        first, last = np.floor(canvas.clamp(self.nearest) + GRAZE), np.ceil(canvas.clamp(self.farthest) - GRAZE)
        return first.astype(np.intp), last.astype(np.intp)

    def voxel_errors(self, canvas: Canvas, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper bounds `[channel, which]` on the error of interpolating some moved voxels between the nodes.

        The interpolation is the mean of the image at a random source: that of a corner of the mesh's cell, drawn one
        parameter at a time. By the Efron-Stein inequality, its standard deviation along an axis is at most half the
        root of the summed squared strides. Going from the mean source to the random one an axis at a time:
        - The mean source is within the sag of the true one, which costs the image's steepest slope.
        - Along one axis the image is linear but for a ReLU at each whole number, weighted by the second difference.
          A ReLU's mean exceeds its value at the mean by at most half the deviation, and by at most the depth to which
          the source passes it.
        - Each pair of axes costs the product of their deviations times the largest mixed difference.
        """
        first, last = (corner.take(which, 1) for corner in self.corners(canvas))
        stride, sag = self.stride.take(which, 2), self.sag.take(which, 2).sum(0)
        deviation = np.sqrt((stride**2).sum(0)) / 2

        def largest(*along: int) -> np.ndarray:
            least, most = canvas.extremes(first, last, along)
            return np.maximum(most, -least)

        above = np.zeros((canvas.padded.shape[1], len(which)))
        for axis in canvas.axes:
            above += sag[axis] * largest(axis)
        for one, other in itertools.combinations(canvas.axes, 2):
            above += deviation[one] * deviation[other] * largest(one, other)
        below = -above
        depth = np.minimum(self.farthest.take(which, 1) - (first + 1), last - 1 - self.nearest.take(which, 1))
        crossings = np.minimum(np.floor(stride.sum(0)) + 1, (last - first - 1).clip(0))
        cost = crossings * np.minimum(deviation / 2, depth)
        for axis in canvas.axes:
            concave, convex = canvas.extremes(first, last, (axis, axis))
            below -= cost[axis] * convex.clip(0)
            above -= cost[axis] * concave.clip(max=0)
        return below, above

    def feature_errors(self, axes: Sequence[int]) -> dict[tuple[tuple[int, ...], tuple[int, ...]], float]:
        """Bounds on the interpolation error of products of the matrix's entries, keyed by the entries' (rows, columns).

        Entries are counted from their values at the first node. The bound is an eighth of the second derivative along
        each parameter, by the product rule.
        """
        bounds = self.bounds
        errors = {}
        entry = abs(bounds.value.centre - self.matrices[0]) + bounds.value.radius
        entry_slope, entry_bend = bounds.slope.magnitude, bounds.bend.magnitude
        for count in range(1, len(axes) + 1):
            for rows in itertools.combinations(axes, count):
                for columns in itertools.product(*(np.flatnonzero(entry[row]).tolist() for row in rows)):
                    value = 1.0
                    slope = np.zeros(1)
                    bend = np.zeros(1)
                    for at in zip(rows, columns, strict=True):
                        bend = bend * entry[at] + 2 * slope * entry_slope[:, *at] + value * entry_bend[:, *at]
                        slope = slope * entry[at] + value * entry_slope[:, *at]
                        value *= entry[at]
                    if bend.any():
                        errors[rows, columns] = bend.sum() / 8
        return errors

    def shared_errors(self, canvas: Canvas, which: np.ndarray) -> np.ndarray:
        """Error generators `[errors, channel, which]` that are shared by the voxels whose source stays in one cell.

        Such a voxel is exactly a polynomial in the matrix's entries, whose coefficients are the cell's derivatives
        times the voxel's coordinates. So its error is the same sum of the errors of those products, which every voxel
        shares. Each image of the canvas gets its own errors, as the point's image is some average of them.
        """
        cells = self.corners(canvas)[0].take(which, 1)
        start = self.places[:, 0].take(which, 1)
        errors = self.feature_errors(canvas.axes)
        voxels = self.voxels.take(which, 1)
        derivatives = {rows: canvas.read(start, cells, rows) for rows in {rows for rows, _ in errors}}
        fields = [
            error * voxels[list(columns)].prod(0) * derivatives[rows] for (rows, columns), error in errors.items()
        ]
        return np.array(fields).reshape(len(fields) * len(canvas.padded), canvas.padded.shape[1], len(which))
