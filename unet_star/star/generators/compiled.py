"""The window kernels of `portable.py`, compiled."""

import ctypes
import math

import numpy as np
import torch
from torch import Tensor

from unet_star import tuning
from unet_star.native import call, record
from unet_star.star.generators.block import Block
from unet_star.star.generators.stencil import Stencil


def convolve(block: Block, out: Block, stencil: Stencil, cells: np.ndarray) -> None:
    values = block.values
    across_channels = _suits_channels(block, out, stencil, cells.tolist())
    if (across_channels, values.dtype) not in stencil.prepared:
        stencil.prepared[across_channels, values.dtype] = (_for_channels if across_channels else _for_rows)(
            stencil, values
        )
    name = "convolve_channels" if across_channels else "convolve_rows"
    call(name, values, _windows(block), _windows(out), stencil.prepared[across_channels, values.dtype][0], cells)


def add_magnitudes(block: Block, radius: Tensor) -> Tensor:
    alive = torch.zeros(len(block), dtype=torch.bool)
    call("add_magnitudes", block.values, _windows(block), radius, alive)
    return alive


def add_into(out: Block, block: Block, slots: np.ndarray) -> None:
    call("add_into", block.values, _windows(out), _windows(block), slots)


def read_rows(block: Block, neurons: np.ndarray, rows: Tensor) -> None:
    call("read_rows", block.values, _windows(block), block.variables, neurons, len(neurons), rows, rows.shape[1])


def multiply(block: Block, matrix: Tensor) -> Tensor:
    out = matrix.new_empty((len(block), matrix.shape[1]))
    call("multiply", block.values, _windows(block), matrix, out, matrix.shape[1])
    return out


def cross_lines(block: Block, lines: Tensor) -> tuple[Tensor, Tensor]:
    out, sums = torch.empty_like(block.values), torch.empty((2, len(block)), dtype=torch.float64)
    call("cross_lines", block.values, _windows(block), lines, out, sums)
    return out, sums


def _windows(block: Block) -> ctypes.Array[ctypes.c_int64]:
    assert block.scale is None or block.scale.dtype == block.values.dtype
    return record(block.values, block.origins, block.scale, *block.values.shape, *map(int, block.shape[1:]))


def _suits_channels(block: Block, out: Block, stencil: Stencil, cells: list[int]) -> bool:
    """Compares the multiplications of the two kernels: one pads windows, and the other pads channels."""
    (_, inputs, *size), outputs, lanes = block.values.shape, out.shape[0], 64 // block.values.element_size()
    entries = inputs * math.prod(size) + (outputs + lanes) * math.prod(out.size)
    if 2 * outputs <= lanes or entries > tuning.CACHED_ENTRIES or stencil.density < 0.1:
        return False
    pitch = cells[2] + (stencil.span[2] - 1) // stencil.step[2]
    along_rows = cells[0] * min(-(-cells[1] * pitch // lanes), cells[1] * -(-cells[2] // lanes)) * outputs
    meetings = min(math.prod(size) / math.prod(stencil.step.tolist()), math.prod(cells))
    return meetings * -(-outputs // lanes) * (1.1 + 6 / inputs) < along_rows


def _for_channels(stencil: Stencil, like: Tensor) -> tuple[ctypes.Array, object]:
    weight = stencil.weight.transpose(0, 1, 2, 5, 6, 7, 4, 3)
    taps = np.argwhere(weight.any((6, 7)))
    weights = torch.from_numpy(weight[tuple(taps.T)]).to(like)
    weights = torch.nn.functional.pad(weights, (0, -weights.shape[2] % (64 // like.element_size()))).contiguous()
    taps = np.ascontiguousarray(np.c_[taps[:, :3], taps[:, 3:] * stencil.dilation + stencil.first])
    geometry = np.append(stencil.step, stencil.spread).tolist()
    return record(taps, weights, len(taps), weights.shape[2], *geometry), (taps, weights)


def _for_rows(stencil: Stencil, like: Tensor) -> tuple[ctypes.Array, object]:
    if "panels" not in stencil.prepared:
        stencil.prepared["panels"] = _panels(stencil)
    panels, taps, weights = stencil.prepared["panels"]
    weights = torch.from_numpy(weights).to(like)
    geometry = np.concatenate([stencil.step, stencil.spread, stencil.first, stencil.span]).tolist()
    return record(panels, taps, weights, len(panels), len(taps), *geometry), weights


def _panels(stencil: Stencil) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    panels, taps, weights = [], [], []
    first_tap = first_weight = 0
    channels = stencil.weight.shape[3]
    count = -(-channels // tuning.PANEL_CHANNELS)
    edges = [channels * i // count for i in range(count + 1)]
    every_tap = np.indices(stencil.weight.shape[4:]).reshape(4, -1).T * np.array([1, *stencil.dilation])
    for phase in np.ndindex(stencil.weight.shape[:3]):
        matrix = stencil.weight[phase].reshape(channels, -1)
        for start, stop in zip(edges, edges[1:], strict=False):
            used = np.flatnonzero(matrix[start:stop].any(0))
            panels.append((start, stop - start, *phase, first_tap, len(used), first_weight))
            taps.append(used)
            weights.append(matrix[start:stop, used].T.ravel())
            first_tap, first_weight = first_tap + len(used), first_weight + len(weights[-1])
    return np.array(panels, np.int64), np.ascontiguousarray(every_tap[np.concatenate(taps)]), np.concatenate(weights)
