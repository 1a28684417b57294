"""The window kernels in batched torch: for CUDA, and for a CPU without the compiled ones."""

import numpy as np
import torch
from torch import Tensor

from unet_star.star.generators.block import Block
from unet_star.star.generators.stencil import Stencil


def convolve(block: Block, out: Block, stencil: Stencil, cells: np.ndarray, wanted: np.ndarray | None) -> None:
    """Fill the windows of `out` with `block` convolved by the stencil. This version ignores the mask `wanted`."""
    values, spread = block.values, stencil.spread
    key = (values.dtype, values.device)
    if key not in stencil.prepared:
        stencil.prepared[key] = torch.tensor(stencil.weight).flatten(0, 3).to(values)
    cell = out.origins // spread
    start = cell * stencil.step + stencil.first - block.origins
    patch = _cut(_scaled(block), start, (cells - 1) * stencil.step + stencil.span)
    phases = torch.conv3d(patch, stencil.prepared[key], None, stencil.step.tolist(), 0, stencil.dilation.tolist())
    woven = phases.unflatten(1, (*spread.tolist(), -1)).permute(0, 4, 5, 1, 6, 2, 7, 3)
    woven = woven.reshape(len(block), -1, *(cells * spread).tolist())
    out.values.copy_(_cut(woven, out.origins - cell * spread, np.array(out.size)))


def add_magnitudes(block: Block, radius: Tensor) -> Tensor:
    """Add an unscaled block's absolute values to `radius` in place, and return a mask of the non-zero generators."""
    magnitudes = block.values.abs()
    if block.is_dense:
        radius += magnitudes.sum(0, dtype=radius.dtype)
    else:
        spots = _positions(block).flatten()
        radius.flatten(1).index_add_(1, spots, magnitudes.transpose(0, 1).flatten(1).to(radius.dtype))
    return magnitudes.flatten(1).amax(1) != 0


def add_into(out: Block, block: Block, slots: np.ndarray) -> None:
    """Add generator `i` of `block` to generator `slots[i]` of `out`, in place, where their windows overlap."""
    moved = _cut(_scaled(block), out.origins[slots] - block.origins, np.array(out.size))
    out.values.index_add_(0, _upload(slots, moved), moved)


def read_rows(block: Block, neurons: np.ndarray, rows: Tensor) -> None:
    """Write each generator's values at the `[m, 4]` `neurons` into its variable's column of `rows`.

    No scale is applied.
    """
    at, size = _upload(neurons, rows), _upload(np.array(block.size), rows)
    local = at[:, None, 1:] - _upload(block.origins, rows)
    inside = ((local >= 0) & (local < size)).all(2)
    z, y, x = (local * inside[..., None]).unbind(2)
    entries = block.values[torch.arange(len(block), device=rows.device), at[:, :1], z, y, x]
    rows[:, _upload(block.variables, rows)] = torch.where(inside, entries, 0)


def _upload(array: np.ndarray, beside: Tensor) -> Tensor:
    return torch.from_numpy(array).to(beside.device, non_blocking=True)


def _positions(block: Block) -> Tensor:
    """The flat position, within one channel of the tensor, of each entry of each window, as `[n, d, h, w]`."""
    _, _, height, width = block.shape
    z, y, x = np.indices(block.size, sparse=True)
    corners = _upload(block.origins @ np.array([height * width, width, 1]), block.values)
    return corners[:, None, None, None] + _upload((z * height + y) * width + x, block.values)


def cross_lines(block: Block, lines: Tensor) -> tuple[Tensor, Tensor]:
    """Pull a block of rows back through a ReLU's bounding `lines`, which all rows share: see `through_lines`."""
    return through_lines(block.values, under(lines, block))


def through_lines(values: Tensor, lines: Tensor) -> tuple[Tensor, Tensor]:
    """Pull rows of weights, `values`, back through the lines that bound a ReLU.

    `lines` holds a slope and a height for positive weights, then both for negative ones. Returns the weights times
    their slopes, and `[2, rows]`: the sum of weights times heights, and the sum of those terms' magnitudes.
    """
    up, down = values.relu(), values.clamp(max=0)
    heights = (up * lines[1]).addcmul_(down, lines[3]).flatten(1)
    return up.mul_(lines[0]).addcmul_(down, lines[2]), torch.stack([heights.sum(1), heights.abs_().sum(1)])


def under(tensors: Tensor, block: Block) -> Tensor:
    """The parts of `tensors`, `[k, channel, z, y, x]`, under each window: `[k, n or 1, channel, d, h, w]`."""
    if block.is_dense:
        return tensors[:, None]
    for axis, size in enumerate(block.size):
        tensors = tensors.unfold(2 + axis, size, 1)
    places, which = np.unique(np.ravel_multi_index(tuple(block.origins.T), block.shape[1:]), return_inverse=True)
    z, y, x = np.unravel_index(places, block.shape[1:])
    return (
        tensors[:, :, z, y, x].transpose(1, 2).contiguous().index_select(1, torch.tensor(which, device=tensors.device))
    )


def _scaled(block: Block) -> Tensor:
    if block.scale is None:
        return block.values
    if block.is_dense:
        return block.values * block.scale
    return block.values * block.scale.flatten(1)[:, _positions(block)].transpose(0, 1)


def _cut(values: Tensor, start: np.ndarray, size: np.ndarray) -> Tensor:
    """Crop a box of `size` from each window at its own `start`, with zeros where the box lies outside the window."""
    low, high = start.min(0), start.max(0) + size
    before, after = np.maximum(-low, 0), np.maximum(high - values.shape[2:], 0)
    if before.any() or after.any():
        values = torch.nn.functional.pad(values, np.stack([before, after], 1)[::-1].flatten().tolist())
    start = start + before
    if (start == start[0]).all():
        return values[:, :, *(slice(a, a + n) for a, n in zip(start[0], size, strict=True))]
    for axis in range(3):
        values = values.unfold(2 + axis, int(size[axis]), 1)
    z, y, x = _upload(start, values).unbind(1)
    return values[torch.arange(len(values), device=values.device), :, z, y, x]
