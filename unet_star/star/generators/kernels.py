"""Sums, products and lookups on blocks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from unet_star import native, tuning
from unet_star.star.generators.block import Block, Window, fit_windows
from unet_star.star.generators.windows import (
    add_at,
    axis_offsets,
    batches,
    is_uniform,
    positions,
    scaled_values,
    under,
    upload,
)


def add_magnitudes(block: Block, radius: Tensor) -> Tensor:
    """Add the generators' absolute values to the float64 `radius` in place, and return a mask of the non-zero ones."""
    values = scaled_values(block).contiguous()
    alive = values.new_zeros(len(block), dtype=torch.bool)
    if native.serves(values):
        windows = native.record(values, block.origins, *values.shape, *map(int, block.shape[1:]))
        native.call("add_magnitudes", values, windows, radius, alive)
        return alive
    for part in batches(len(block), 2 * math.prod(values.shape[1:]), values):
        magnitudes = values[part].abs()
        alive[part] = magnitudes.flatten(1).sum(1) != 0
        if is_uniform(block.origins):
            under(radius, block).add_(magnitudes.sum(0, dtype=radius.dtype))
        else:
            voxels = positions(block.origins[part], block.size, block.shape[1:], values).view(-1)
            terms = magnitudes.transpose(0, 1).to(radius.dtype, memory_format=torch.contiguous_format)
            radius.view(block.shape[0], -1).index_add_(1, voxels, terms.flatten(1))
    return alive


def read_rows(block: Block, neurons: np.ndarray, rows: Tensor) -> None:
    """Write each generator's values at the `[m, 4]` `neurons` into its variable's column of `rows`."""
    values = scaled_values(block).contiguous()
    count, channels, depth, height, width = values.shape
    first, last = int(block.variables[0]), int(block.variables[-1])
    columns = slice(first, last + 1) if last - first + 1 == count else upload(block.variables, rows)
    steps = depth * height * width, height * width, width, 1
    if block.is_dense:
        rows[:, columns] = values.flatten(1).index_select(1, upload(neurons @ steps, rows)).T
        return
    # What each coordinate adds to the flat index of each generator's entry.
    local = np.arange(1, max(block.shape[1:]) + 1)[:, None] - block.origins.T[:, None]
    tables = [np.arange(0, values.numel(), steps[0]).reshape(count, channels).T]
    tables += [axis_offsets(block.size[axis], steps[axis + 1]).take(local[axis], mode="clip") for axis in range(3)]
    for part in batches(len(neurons), 4 * count, values):
        offsets = tables[0][neurons[part, 0]]
        for axis in 1, 2, 3:
            offsets += tables[axis].take(neurons[part, axis], 0)
        index = upload(offsets, rows)
        entries = torch.ge(index, 0, out=values.new_empty(offsets.shape))
        rows[part, columns] = entries.mul_(values.take(index.clamp_(min=0)))


def unscaled(block: Block) -> Block:
    """The same generators, with the block's pending `scale` multiplied into their values."""
    return block if block.scale is None else replace(block, values=scaled_values(block).contiguous(), scale=None)


def dense(block: Block) -> Tensor:
    """The generators as a dense `[n, channel, z, y, x]`, which may share memory with the block."""
    if block.is_dense:
        return scaled_values(block)
    return placed(block, block.variables, np.zeros_like(block.origins), block.shape[1:]).values


def multiply(block: Block, matrix: Tensor) -> Tensor:
    """The product `[n, outputs]` of the flattened generators and a contiguous `matrix`, `[entries, outputs]`."""
    if tuning.SMALL_WINDOW * math.prod(block.values.shape[1:]) >= len(matrix):
        return dense(block).flatten(1) @ matrix
    channels = torch.arange(0, len(matrix), math.prod(block.shape[1:]), device=matrix.device)
    entries = positions(block.origins, block.size, block.shape[1:], matrix) + channels[:, None]
    factors = scaled_values(block).flatten(1)
    return torch.nn.functional.embedding_bag(entries.flatten(1), matrix, mode="sum", per_sample_weights=factors)


def placed(block: Block, variables: np.ndarray, origins: np.ndarray, size: Sequence[int]) -> Block:
    """A copy of the block in windows with these `origins` and `size`, with zeros for any further `variables`."""
    out = Block(variables, origins, block.values.new_zeros((len(variables), block.shape[0], *size)), block.shape)
    _add_into(out, block)
    return out


def _add_into(host: Block, guest: Block) -> None:
    """Add each generator of `guest` to that of its variable in `host`, in place, where their windows overlap."""
    slots = np.searchsorted(host.variables, guest.variables)
    start = guest.origins - host.origins[slots]
    for part in batches(len(guest), math.prod(guest.values.shape[1:]), guest.values):
        values, own = scaled_values(guest.take(part)), slots[part]
        if own[-1] - own[0] + 1 == len(own):
            add_at(host.values[own[0] : own[-1] + 1], values, start[part])
        else:
            index = upload(own, values)
            sums = host.values.index_select(0, index)
            add_at(sums, values, start[part])
            host.values.index_copy_(0, index, sums)


def common_windows(blocks: Sequence[Block]) -> tuple[np.ndarray, np.ndarray, Sequence[int]]:
    """The variables, origins and window size of the smallest block that can hold each of these blocks."""
    variables = reduce(np.union1d, (block.variables for block in blocks))
    lengths = np.array(blocks[0].shape[1:])
    start, stop = np.tile(lengths, (len(variables), 1)), np.zeros((len(variables), 3), np.int64)
    for block in blocks:
        slots = np.searchsorted(variables, block.variables)
        start[slots] = np.minimum(start[slots], block.origins)
        stop[slots] = np.maximum(stop[slots], block.origins + block.size)
    return variables, *fit_windows(start, stop, lengths)


def add(host: Block, guest: Block, overwrite: bool = False) -> Block:
    """The sum of two blocks, variable by variable. With `overwrite`, the result may reuse the memory of `host`."""
    variables, origins, size = common_windows([host, guest])
    holds_guest = len(variables) == len(host) and tuple(size) == host.size and (origins == host.origins).all()
    if not (overwrite and holds_guest and host.scale is None):
        host = placed(host, variables, origins, size)
    _add_into(host, guest)
    return host


def cut(block: Block, window: Window) -> Block:
    """The block's generators cropped or zero-padded to these windows."""
    is_same = tuple(window[1]) == block.size and (window[0] == block.origins).all()
    return unscaled(block) if is_same else placed(block, block.variables, *window)


def cross_lines(block: Block, lines: Tensor) -> tuple[Tensor, Tensor]:
    """Pull a block of rows back through a ReLU's bounding `lines`, which all rows share: see `through_lines`."""
    out, sums = torch.empty_like(block.values), block.values.new_empty((2, len(block)))
    for part in batches(len(block), len(lines) * math.prod(block.values.shape[1:]), out):
        rows = block.take(part)
        out[part], sums[:, part] = through_lines(scaled_values(rows), under(lines, rows))
    return out, sums


def through_lines(values: Tensor, lines: Tensor) -> tuple[Tensor, Tensor]:
    """Pull rows of weights, `values`, back through the lines that bound a ReLU.

    `lines` holds a slope and a height for positive weights, then both for negative ones. Returns the weights times
    their slopes, and `[2, rows]`: the sum of weights times heights, and the sum of those terms' magnitudes.
    """
    up, down = values.relu(), values.clamp(max=0)
    heights = (up * lines[1]).addcmul_(down, lines[3]).flatten(1)
    return up.mul_(lines[0]).addcmul_(down, lines[2]), torch.stack([heights.sum(1), heights.abs_().sum(1)])
