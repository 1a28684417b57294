"""Arithmetic on blocks, by the compiled kernels where they apply and by torch elsewhere."""

from collections.abc import Sequence
from functools import reduce
from types import ModuleType

import numpy as np
from torch import Tensor

from onnx_ops.layers import Shape
from unet_star import native, tuning
from unet_star.star.generators import compiled, portable
from unet_star.star.generators.block import Block, Window, fit_windows
from unet_star.star.generators.stencil import Stencil


def _kernels(block: Block) -> ModuleType:
    return compiled if native.serves(block.values) else portable


def convolve(
    block: Block, stencil: Stencil, shape: Shape, window: Window | None = None, wanted: np.ndarray | None = None
) -> Block:
    """The whole image, or only its part in `window`. At voxels that a mask says are not `wanted`, it may be zero."""
    origins, size = window = window or stencil.windows(block, shape)
    out = Block(block.variables, origins, block.values.new_empty((len(block), shape[0], *size)), shape)
    _kernels(block).convolve(block, out, stencil, stencil.cells(window), wanted)
    return out


def add_magnitudes(block: Block, radius: Tensor) -> Tensor:
    """Add the absolute values to a float64 `radius`, and tell which generators are not zero."""
    return _kernels(block).add_magnitudes(unscaled(block), radius)


def read_rows(block: Block, neurons: np.ndarray, rows: Tensor) -> None:
    _kernels(block).read_rows(unscaled(block), neurons, rows)


def unscaled(block: Block) -> Block:
    """The same generators, with the pending scale multiplied in."""
    return block if block.scale is None else placed(block, block.variables, block.origins, block.size)


def dense(block: Block) -> Tensor:
    """`[n, channel, z, y, x]`, which may share memory with the block."""
    if block.is_dense:
        return block.values if block.scale is None else block.values * block.scale
    return placed(block, block.variables, np.zeros_like(block.origins), block.shape[1:]).values


def multiply(block: Block, matrix: Tensor) -> Tensor:
    """Each generator, as a flat row, times a contiguous `[entries, outputs]`."""
    if native.serves(block.values) and tuning.SMALL_WINDOW * block.values[0].numel() < len(matrix):
        return compiled.multiply(block, matrix)
    return dense(block).flatten(1) @ matrix


def placed(block: Block, variables: np.ndarray, origins: np.ndarray, size: Sequence[int]) -> Block:
    """A copy in other windows, with zero generators for any further variables."""
    out = Block(variables, origins, block.values.new_zeros((len(variables), block.shape[0], *size)), block.shape)
    _kernels(block).add_into(out, block, np.searchsorted(variables, block.variables))
    return out


def common_windows(blocks: Sequence[Block]) -> tuple[np.ndarray, np.ndarray, Sequence[int]]:
    """Variables, origins and size of the smallest block that can hold all of these."""
    variables = reduce(np.union1d, (block.variables for block in blocks))
    lengths = np.array(blocks[0].shape[1:])
    start, stop = np.tile(lengths, (len(variables), 1)), np.zeros((len(variables), 3), np.int64)
    for block in blocks:
        slots = np.searchsorted(variables, block.variables)
        start[slots] = np.minimum(start[slots], block.origins)
        stop[slots] = np.maximum(stop[slots], block.origins + block.size)
    return variables, *fit_windows(start, stop, lengths)


def add(host: Block, guest: Block, overwrite: bool = False) -> Block:
    """The sum. With `overwrite`, nothing else reads `host`, so the sum may take its place."""
    variables, origins, size = common_windows([host, guest])
    holds_guest = len(variables) == len(host) and tuple(size) == host.size and (origins == host.origins).all()
    if not (overwrite and holds_guest and host.scale is None):
        host = placed(host, variables, origins, size)
    _kernels(host).add_into(host, guest, np.searchsorted(variables, guest.variables))
    return host


def cut(block: Block, window: Window) -> Block:
    """The block's part in `window`."""
    is_same = tuple(window[1]) == block.size and (window[0] == block.origins).all()
    return unscaled(block) if is_same else placed(block, block.variables, *window)


def cross_lines(block: Block, lines: Tensor) -> tuple[Tensor, Tensor]:
    return _kernels(block).cross_lines(unscaled(block), lines)
