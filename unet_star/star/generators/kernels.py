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
    """Convolve each generator with the stencil, giving a block over a tensor of this `shape`.

    With a `window`, only that part is computed. Voxels outside the mask `wanted` may be left at zero.
    """
    origins, size = window = window or stencil.windows(block, shape)
    out = Block(block.variables, origins, block.values.new_empty((len(block), shape[0], *size)), shape)
    _kernels(block).convolve(block, out, stencil, stencil.cells(window), wanted)
    return out


def add_magnitudes(block: Block, radius: Tensor) -> Tensor:
    """Add the generators' absolute values to the float64 `radius` in place, and return a mask of the non-zero ones."""
    return _kernels(block).add_magnitudes(unscaled(block), radius)


def read_rows(block: Block, neurons: np.ndarray, rows: Tensor) -> None:
    _kernels(block).read_rows(unscaled(block), neurons, rows)


def unscaled(block: Block) -> Block:
    """The same generators, with the block's pending `scale` multiplied into their values."""
    return block if block.scale is None else placed(block, block.variables, block.origins, block.size)


def dense(block: Block) -> Tensor:
    """The generators as a dense `[n, channel, z, y, x]`, which may share memory with the block."""
    if block.is_dense:
        return block.values if block.scale is None else block.values * block.scale
    return placed(block, block.variables, np.zeros_like(block.origins), block.shape[1:]).values


def multiply(block: Block, matrix: Tensor) -> Tensor:
    """The product `[n, outputs]` of the flattened generators and a contiguous `matrix`, `[entries, outputs]`."""
    if native.serves(block.values) and tuning.SMALL_WINDOW * block.values[0].numel() < len(matrix):
        return compiled.multiply(block, matrix)
    return dense(block).flatten(1) @ matrix


def placed(block: Block, variables: np.ndarray, origins: np.ndarray, size: Sequence[int]) -> Block:
    """A copy of the block in windows with these `origins` and `size`, with zeros for any further `variables`."""
    out = Block(variables, origins, block.values.new_zeros((len(variables), block.shape[0], *size)), block.shape)
    _kernels(block).add_into(out, block, np.searchsorted(variables, block.variables))
    return out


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
    _kernels(host).add_into(host, guest, np.searchsorted(variables, guest.variables))
    return host


def cut(block: Block, window: Window) -> Block:
    """The block's generators cropped or zero-padded to these windows."""
    is_same = tuple(window[1]) == block.size and (window[0] == block.origins).all()
    return unscaled(block) if is_same else placed(block, block.variables, *window)


def cross_lines(block: Block, lines: Tensor) -> tuple[Tensor, Tensor]:
    return _kernels(block).cross_lines(unscaled(block), lines)
