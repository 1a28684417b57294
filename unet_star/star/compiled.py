"""The window kernels of `portable.py`, through `native/windows.cpp`."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from unet_star.native import call, record
from unet_star.star.block import Block
from unet_star.star.stencil import Stencil

PANEL_CHANNELS = 6  # as many as the registers hold


def convolve(block: Block, out: Block, stencil: Stencil, cells: np.ndarray) -> None:
    if "panels" not in stencil.prepared:
        stencil.prepared["panels"] = _panels(stencil)
    dtype = block.values.dtype
    if dtype not in stencil.prepared:
        panels, taps, weights = stencil.prepared["panels"]
        weights = torch.from_numpy(weights).to(dtype)
        geometry = np.concatenate([stencil.step, stencil.spread, stencil.first, stencil.span]).tolist()
        stencil.prepared[dtype] = record(panels, taps, weights, len(panels), len(taps), *geometry), weights
    call("convolve", block.values, _windows(block), _windows(out), stencil.prepared[dtype][0], cells)


def add_magnitudes(block: Block, radius: Tensor) -> Tensor:
    alive = torch.zeros(len(block), dtype=torch.bool)
    call("add_magnitudes", block.values, _windows(block), radius, alive)
    return alive


def add_into(out: Block, block: Block, slots: np.ndarray) -> None:
    call("add_into", block.values, _windows(out), _windows(block), slots)


def read_rows(block: Block, neurons: np.ndarray, rows: Tensor) -> None:
    call("read_rows", block.values, _windows(block), block.variables, neurons, len(neurons), rows, rows.shape[1])


def _windows(block: Block) -> ctypes.Array[ctypes.c_int64]:
    assert block.scale is None or block.scale.dtype == block.values.dtype
    return record(block.values, block.origins, block.scale, *block.values.shape, *map(int, block.shape[1:]))


def _panels(stencil: Stencil) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    panels, taps, weights = [], [], []
    first_tap = first_weight = 0
    channels = stencil.weight.shape[3]
    count = -(-channels // PANEL_CHANNELS)
    edges = [channels * i // count for i in range(count + 1)]
    every_tap = np.indices(stencil.weight.shape[4:]).reshape(4, -1).T * np.array([1, *stencil.dilation])
    for phase in np.ndindex(stencil.weight.shape[:3]):
        matrix = stencil.weight[phase].reshape(channels, -1)
        for start, stop in zip(edges, edges[1:], strict=False):
            used = matrix[start:stop].any(0).nonzero()[0]
            panels.append((start, stop - start, *phase, first_tap, len(used), first_weight))
            taps.append(used)
            weights.append(matrix[start:stop, used].T.ravel())
            first_tap, first_weight = first_tap + len(used), first_weight + len(weights[-1])
    return np.array(panels, np.int64), np.ascontiguousarray(every_tap[np.concatenate(taps)]), np.concatenate(weights)
