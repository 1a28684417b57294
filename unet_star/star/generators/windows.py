"""Copies between windows that lie at different places: the indexing that the kernels share.

Places are planned in numpy, on the host. Where all windows move alike, a copy is a slice. Otherwise it is one gather or
scatter, whose index all channels share.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from unet_star import tuning
from unet_star.star.generators.block import Block

Triple = tuple[int, ...]  # one number for each of z, y and x

ONES = (1, 1, 1)
OUTSIDE = -(2**40)  # an offset that leaves any sum of offsets negative


def upload(array: np.ndarray, beside: Tensor) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if beside.is_cpu else tensor.to(beside.device, non_blocking=True)


def batch_size(count: int, entries: int, like: Tensor) -> int:
    """The size of even batches of `count` items, each with so many `entries` of temporaries, that fit the cache."""
    most = tuning.KERNEL_BYTES["cpu" if like.is_cpu else "cuda"] // (entries * like.element_size())
    return max(count, 1) if count <= most else math.ceil(count / math.ceil(count / max(most, 1)))


def batches(count: int, entries: int, like: Tensor) -> list[slice]:
    size = batch_size(count, entries, like)
    return [slice(start, start + size) for start in range(0, count, size)]


def is_uniform(places: np.ndarray) -> bool:
    """Whether all rows of `places` are equal."""
    return len(places) == 1 or places.tobytes() == places[0].tobytes() * len(places)


def positions(origins: np.ndarray, size: Triple, lengths: Triple, beside: Tensor) -> Tensor:
    """The flat position of each voxel of each window in a volume with these `lengths`, as `[n, 1, voxels]`."""
    _, height, width = lengths
    z, y, x = map(_steps, size, (height * width, width, 1))
    corners = origins.dot((height * width, width, 1))[:, None, None]
    return upload(corners, beside) + upload(((z[:, None] + y)[:, :, None] + x).ravel(), beside)


@lru_cache(tuning.KEPT_INDICES)
def _steps(count: int, step: int) -> np.ndarray:
    return np.arange(count) * step


def under(tensors: Tensor, block: Block) -> Tensor:
    """The parts of `tensors`, `[..., channel, z, y, x]`, under each window: `[..., n or 1, channel, d, h, w]`."""
    size, lengths = block.size, block.shape[1:]
    if size == lengths:
        return tensors.unsqueeze(-5)
    if is_uniform(block.origins):
        return tensors[overlap(tuple(block.origins[0].tolist()), size, lengths)[1]].unsqueeze(-5)
    is_new = np.append(True, (block.origins[1:] != block.origins[:-1]).any(1))  # neighbours often share a place
    is_shared = 2 * np.count_nonzero(is_new) <= len(block)
    origins = block.origins[is_new] if is_shared else block.origins
    shape = *tensors.shape[:-4], len(origins), block.shape[0]
    index = positions(origins, size, lengths, tensors).expand(*shape, -1)
    parts = tensors.flatten(-3).unsqueeze(-3).expand(*shape, -1).gather(-1, index).view(*shape, *size)
    return parts.index_select(-5, upload(is_new.cumsum() - 1, tensors)) if is_shared else parts


def scaled_values(block: Block) -> Tensor:
    """The block's values times its pending scale. Without one they are not copied."""
    return block.values if block.scale is None else block.values * under(block.scale, block)


@lru_cache(tuning.KEPT_INDICES)
def overlap(start: Triple, size: Triple, lengths: Triple) -> tuple[tuple, tuple]:
    """Where a box of `size` at `start` meets a volume with these `lengths`: as an index into each of the two."""
    in_box, in_volume = [], []
    for first, count, length in zip(start, size, lengths, strict=True):
        low = max(first, 0)
        high = max(min(first + count, length), low)
        in_box.append(slice(low - first, high - first))
        in_volume.append(slice(low, high))
    return (..., *in_box), (..., *in_volume)


@lru_cache(tuning.KEPT_INDICES)
def axis_offsets(cells: int, cell_stride: int, phases: int = 1, phase_stride: int = 0) -> np.ndarray:
    """The offset in memory of each voxel along one axis, with `OUTSIDE` before the first and after the last."""
    return np.array(
        [OUTSIDE, *(q * cell_stride + r * phase_stride for q in range(cells) for r in range(phases)), OUTSIDE]
    )


class Crop:
    """Copies a box of `size` out of each window, at its own `start`, with zeros where the box lies outside.

    It serves sources of the layout of `like`. These may be split into phases: a window's voxel `q * spread + r` is then
    `source[n, (channel, *r), *q]`. The box's voxels lie `step` apart.
    Zeros may come from a product with a mask, so an overflow may turn them into NaN.
    """

    def __init__(
        self, like: Tensor, start: np.ndarray, size: Triple, spread: Triple = ONES, step: Triple = ONES
    ) -> None:
        _, rows, *cells = like.shape
        is_shared = is_uniform(start)
        self.index = self.mask = None
        if is_shared and spread == step == ONES:
            self.in_box, self.in_window = overlap(tuple(start[0].tolist()), size, tuple(cells))
            self.is_inside = all(part.stop - part.start == n for part, n in zip(self.in_box[1:], size, strict=True))
            return
        start = start[:1] if is_shared else start
        per_window, per_row, *per_cell = like.stride()
        per_phase = per_row * spread[1] * spread[2], per_row * spread[2], per_row
        axes = list(map(axis_offsets, cells, per_cell, spread, per_phase))
        firsts = start.T[:, :, None] + 1
        z, y, x = [axes[a].take(firsts[a] + _steps(size[a], step[a]), mode="clip") for a in range(3)]
        index = (z[:, :, None] + (y[:, :, None] + x[:, None]).reshape(len(start), 1, -1)).reshape(len(start), 1, -1)
        if index.min() < 0:
            is_inside = index >= 0
            index *= is_inside
            self.mask = upload(is_inside.astype(np.float32), like)
        self.index = upload(index, like)
        self.flat_shape = rows // math.prod(spread), 1 + sum(int(offsets[-2]) for offsets in axes)
        self.flat_strides = per_window, per_phase[0] * spread[0], 1

    def copy(self, source: Tensor, out: Tensor, part: slice = slice(None)) -> Tensor:
        """Fill the contiguous `out` with the boxes of the windows `part`, which `source` holds."""
        if self.index is None:
            if self.is_inside:
                return out.copy_(source[self.in_window])
            out.zero_()[self.in_box] = source[self.in_window]
            return out
        index, mask, count = self.index, self.mask, out.shape[0]
        if count < index.shape[0]:
            index, mask = index[part], None if mask is None else mask[part]
        flat = out.flatten(2)
        source = source.as_strided((count, *self.flat_shape), self.flat_strides)
        torch.gather(source, 2, index.expand_as(flat), out=flat)
        if mask is not None:
            flat.mul_(mask)
        return out


def cropped(values: Tensor, start: np.ndarray, size: Triple, step: Triple = ONES) -> Tensor:
    """A copy of a box of `size` from each window at its own `start`, with zeros where the box lies outside."""
    return Crop(values, start, size, step=step).copy(values, values.new_empty((*values.shape[:2], *size)))


def add_at(target: Tensor, values: Tensor, start: np.ndarray) -> None:
    """Add each window of `values` to that of `target` in place, at its own `start`. What lies outside is dropped."""
    size, lengths = values.shape[2:], target.shape[2:]
    if is_uniform(start):
        in_values, in_target = overlap(tuple(start[0].tolist()), size, lengths)
        target[in_target].add_(values[in_values])
    elif start.min() >= 0 and (start + size <= lengths).all():
        flat = values.flatten(2)
        target.flatten(2).scatter_add_(2, positions(start, size, lengths, values).expand_as(flat), flat)
    else:
        target += cropped(values, -start, lengths)
