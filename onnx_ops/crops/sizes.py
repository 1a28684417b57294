"""The input sizes that a model with dynamic axes can take."""

from collections.abc import Callable, Sequence

import numpy as np

from onnx_ops.building.variable import four, replaced
from onnx_ops.layers import Shape

FARTHEST = 128  # the most voxels by which a suggested size differs from the one that was asked for


def nearest_size(shape: Shape, free: Sequence[int], fits: Callable[[Shape], bool]) -> Shape | None:
    """The image shape nearest to `shape` that `fits`, changed only along the `free` axes. None if none is found.

    Of two lengths that are equally near it takes the larger, which crops nothing.
    """
    # Padded U-Nets take multiples of a power of two. Others need a search, which cubes keep to one dimension.
    multiples = [-(-np.array(shape) // 2**power) * 2**power for power in range(1, 8)]
    cubes = [np.full(4, max(shape[1:]) + extra) for extra in range(FARTHEST)]
    starts = dict.fromkeys(four(np.where(np.isin(range(4), free), lengths, shape)) for lengths in multiples + cubes)
    if not (best := next(filter(fits, starts), None)):
        return None
    for axis in free:
        nearby = [shape[axis] + sign * distance for distance in range(FARTHEST) for sign in (1, -1)]
        sizes = [four(replaced(best, axis, length)) for length in dict.fromkeys(nearby) if length > 0]
        best = next((size for size in sizes if fits(size)), best)
    return best
