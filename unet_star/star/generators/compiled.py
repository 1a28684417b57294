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


def convolve(block: Block, out: Block, stencil: Stencil, cells: np.ndarray, wanted: np.ndarray | None) -> None:
    values = block.values
    across_channels = _suits_channels(block, out, stencil, cells.tolist())
    if (across_channels, values.dtype) not in stencil.prepared:
        stencil.prepared[across_channels, values.dtype] = (_for_channels if across_channels else _for_rows)(
            stencil, values
        )
    operands = _windows(block), _windows(out), stencil.prepared[across_channels, values.dtype][0]
    if across_channels:
        call("convolve_channels", values, *operands)
    else:
        assert wanted is None or (wanted.shape, wanted.dtype) == (out.shape[1:], bool)
        call("convolve_rows", values, *operands, cells, None if wanted is None else torch.from_numpy(wanted))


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
    """Whether the kernel that is vectorised across channels needs fewer multiplications than the one along rows."""
    _, inputs, *size = block.values.shape
    outputs = out.shape[0]
    lanes = 64 // block.values.element_size()  # of one SIMD register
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
    """A stencil packed for the row kernel: a table of panels, the taps that each panel uses, and their weights.

    A panel is a run of output channels of one phase.
    """
    *phases, channels = stencil.weight.shape[:4]
    count = -(-channels // tuning.PANEL_CHANNELS)
    edges = channels * np.arange(count + 1) // count
    matrix = stencil.weight.reshape(math.prod(phases), channels, -1)
    width = -(-channels // count)
    members = edges[:-1, None] + np.arange(width)  # [panels, width]; a narrow panel has one too many
    is_own = members < edges[1:, None]
    weights = (matrix[:, members.clip(max=channels - 1)] * is_own[..., None]).swapaxes(2, 3)  # [phase, panel, tap, own]
    is_used = weights.any(3)
    taps = is_used.sum(2).ravel()
    sizes = np.tile(np.diff(edges), len(matrix))
    phase = np.indices(phases).reshape(3, -1).repeat(count, 1)
    columns = np.tile(edges[:-1], len(matrix)), sizes, *phase, taps.cumsum() - taps, taps
    panels = np.stack([*columns, (taps * sizes).cumsum() - taps * sizes], 1)
    every_tap = np.indices(stencil.weight.shape[4:]).reshape(4, -1).T * np.array([1, *stencil.dilation])
    return panels, np.ascontiguousarray(every_tap[is_used.nonzero()[2]]), weights[is_used[..., None] & is_own[:, None]]
