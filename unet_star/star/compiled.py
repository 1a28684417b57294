"""The window kernels of `portable.py`, through `windows.cpp`."""

import ctypes
import importlib.util
from ctypes import byref, c_int64, c_void_p

import numpy as np
import torch
from torch import Tensor

from unet_star.star.block import Block
from unet_star.star.stencil import Stencil

PANEL_CHANNELS = 6  # as many as the registers hold
VECTOR_BYTES = 64  # the widest instruction set to use

_built = importlib.util.find_spec("unet_star.star._windows")
LIBRARY = ctypes.CDLL(_built.origin) if _built else None


def convolve(block: Block, out: Block, stencil: Stencil, cells: np.ndarray) -> None:
    dtype = block.values.dtype
    if dtype not in stencil.prepared:
        arrays = _panels(stencil, np.float32 if dtype == torch.float32 else np.float64)
        geometry = np.concatenate([stencil.step, stencil.spread, stencil.first, stencil.span]).tolist()
        fields = (*(array.ctypes.data for array in arrays), len(arrays[0]), len(arrays[1]), *geometry)
        stencil.prepared[dtype] = ((c_int64 * 17)(*fields), arrays)
    _call("convolve", block, _windows(block), _windows(out), byref(stencil.prepared[dtype][0]), _address(cells))


def add_magnitudes(block: Block, radius: Tensor) -> Tensor:
    alive = torch.zeros(len(block), dtype=torch.bool)
    _call("add_magnitudes", block, _windows(block), c_void_p(radius.data_ptr()), c_void_p(alive.data_ptr()))
    return alive


def add_into(out: Block, block: Block, slots: np.ndarray) -> None:
    _call("add_into", block, _windows(out), _windows(block), _address(slots))


def read_rows(block: Block, neurons: np.ndarray, rows: Tensor) -> None:
    where = (_address(block.variables), _address(neurons), c_int64(len(neurons)))
    _call("read_rows", block, _windows(block), *where, c_void_p(rows.data_ptr()), c_int64(rows.stride(0)))


def _call(name: str, block: Block, *arguments: object) -> None:
    machine = (c_int64 * 2)(torch.get_num_threads(), VECTOR_BYTES)
    getattr(LIBRARY, f"{name}{8 * block.values.element_size()}")(machine, *arguments)


def _address(array: np.ndarray) -> c_void_p:
    assert array.dtype == np.int64 and array.flags.c_contiguous
    return c_void_p(array.ctypes.data)


def _windows(block: Block) -> ctypes.Array[c_int64]:
    values, scale = block.values, block.scale
    assert values.is_contiguous() and (scale is None or (scale.is_contiguous() and scale.dtype == values.dtype))
    pointers = (values.data_ptr(), _address(block.origins).value, 0 if scale is None else scale.data_ptr())
    return (c_int64 * 11)(*pointers, *values.shape, *block.shape[1:])


def _panels(stencil: Stencil, dtype: type) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    panels, taps, weights = [], [], []
    first_tap = first_weight = 0
    channels = stencil.weight.shape[3]
    count = -(-channels // PANEL_CHANNELS)
    edges = [channels * i // count for i in range(count + 1)]
    every_tap = np.indices(stencil.weight.shape[4:]).reshape(4, -1).T * np.array([1, *stencil.dilation])
    for phase in np.ndindex(stencil.weight.shape[:3]):
        matrix = stencil.weight[phase].reshape(channels, -1)
        for start, stop in zip(edges, edges[1:], strict=False):
            used = np.flatnonzero(matrix[start:stop].any(0))
            panels.append((start, stop - start, *phase, first_tap, len(used), first_weight))
            taps.append(every_tap[used])
            weights.append(matrix[start:stop, used].T.ravel())
            first_tap, first_weight = first_tap + len(used), first_weight + len(weights[-1])
    return np.array(panels, np.int64), np.ascontiguousarray(np.concatenate(taps)), np.concatenate(weights).astype(dtype)
