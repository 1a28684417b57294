"""One form for convolutions and transposed convolutions, so that one kernel serves both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_ops.layers import Conv, ConvTranspose, Shape
from unet_star.star.generators.block import Block, Window, fit_windows


@dataclass(frozen=True, eq=False)
class Stencil:
    """A convolution or a transposed convolution, in one polyphase form.

    Along each axis, the output of cell `q` and phase `r` is
    `y[q * spread + r - shift] = sum_k weight[(:, r), :, k] x[q * step + first + k * dilation]`, and either the step or
    the spread is 1.
    """

    weight: np.ndarray  # [(out, rz, ry, rx), in, kz, ky, kx]
    step: tuple[int, ...]
    spread: tuple[int, ...]
    dilation: tuple[int, ...]
    first: np.ndarray
    shift: np.ndarray
    reach: tuple[np.ndarray, np.ndarray]  # input `i` meets output `o` only if `o * step - i * spread` is in this range
    _prepared: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def span(self) -> tuple[int, ...]:
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.weight.shape[2:], self.dilation, strict=True))

    @cached_property
    def is_pointwise(self) -> bool:
        return self.span == self.step == (1, 1, 1)

    def tensor(self, like: Tensor) -> Tensor:
        """The weight, with the type and device of `like`."""
        if (key := (like.dtype, like.device)) not in self._prepared:
            self._prepared[key] = _converted(self.weight, like)
        return self._prepared[key]

    def matrices(self, like: Tensor, count: int) -> tuple[Tensor, ...]:
        """The weight as `count` matrices `[outputs, (kz, ky, kx, in)]`, among which the taps along y are shared out."""
        if (key := (like.dtype, like.device, count)) not in self._prepared:
            outputs, inputs, depth, _, width = self.weight.shape
            parts = self.weight.reshape(outputs, inputs, depth, count, -1, width).transpose(3, 0, 2, 4, 5, 1)
            self._prepared[key] = _converted(parts, like).flatten(2).unbind()
        return self._prepared[key]

    def support(self, size: Sequence[int]) -> tuple[int, ...]:
        """How many `places` along each axis have an output that reads a window of this `size`."""
        return tuple((n + span - 1) * spread for n, span, spread in zip(size, self.span, self.spread, strict=True))

    def toeplitz(self, like: Tensor) -> Tensor:
        """The matrix `[(in, *size), (out, *support)]` that maps windows such as `like` to the outputs at all places."""
        if (key := (like.dtype, like.device, like.shape[2:])) not in self._prepared:
            size, weight = like.shape[2:], self.tensor(like).unflatten(0, (-1, *self.spread))
            cells = [n + span - 1 for n, span in zip(size, self.span, strict=True)]
            # An input's response is the mirrored kernel, moved by the input's position.
            response = like.new_zeros(
                (*weight.shape[:5], *(n + extent - 1 for n, extent in zip(size, cells, strict=True)))
            )
            taps = (
                slice(n - 1, n - 1 + span, gap) for n, span, gap in zip(size, self.span, self.dilation, strict=True)
            )
            response[:, :, :, :, :, *taps] = weight.flip(5, 6, 7)
            for axis, extent in enumerate(cells, 5):
                response = response.unfold(axis, extent, 1)
            matrix = response.permute(4, 5, 6, 7, 0, 8, 1, 9, 2, 10, 3).flip(1, 2, 3)
            self._prepared[key] = matrix.reshape(math.prod(like.shape[1:]), -1)
        return self._prepared[key]

    def places(self, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Where windows at the origins `outputs` start in those at `inputs`, on the finer of the two grids."""
        step, spread, offset = self._grids
        return outputs * step - inputs * spread + offset

    @cached_property
    def _grids(self) -> tuple[np.ndarray, ...]:
        return np.array(self.step), np.array(self.spread), self.shift * self.step + self.first * self.spread

    def windows(self, block: Block, shape: Shape) -> Window:
        """The output windows, in a tensor of this `shape`, outside which the convolved generators are zero."""
        if block.is_dense:
            return block.origins, shape[1:]
        first = block.origins * self.spread
        start = -((-first - self.reach[0]) // self.step)
        stop = (first + ((np.array(block.size) - 1) * self.spread + self.reach[1])) // self.step + 1
        return fit_windows(start, stop, np.array(shape[1:]))


def _converted(array: np.ndarray, like: Tensor) -> Tensor:
    """A contiguous copy of the array, with the type and device of `like`."""
    dtype = np.float32 if like.dtype == torch.float32 else np.float64
    return torch.from_numpy(array.astype(dtype, order="C")).to(like.device)


def ungrouped(weight: np.ndarray, groups: int) -> np.ndarray:
    """A grouped convolution's kernel as an equivalent block-diagonal kernel of one group."""
    if groups == 1:
        return weight
    rows, columns = len(weight) // groups, weight.shape[1]
    full = np.zeros((len(weight), columns * groups, *weight.shape[2:]))
    for g in range(groups):
        full[g * rows : (g + 1) * rows, g * columns : (g + 1) * columns] = weight[g * rows : (g + 1) * rows]
    return full


def stencil_of(layer: Conv | ConvTranspose) -> Stencil:
    weight = ungrouped(layer.weight, layer.groups)
    stride, dilation = tuple(map(int, layer.stride)), tuple(map(int, layer.dilation))
    pad, ones = np.array(layer.pad), (1, 1, 1)
    extent = (np.array(weight.shape[2:]) - 1) * dilation
    if isinstance(layer, Conv):
        return Stencil(weight, stride, ones, dilation, first=-pad, shift=0 * pad, reach=(pad - extent, pad))
    last = extent // stride
    phases = np.zeros((weight.shape[1], *stride, len(weight), *(last + 1)))
    cell, phase = np.divmod(np.indices(weight.shape[2:]).reshape(3, -1).T * dilation, stride)
    phases[:, *phase.T, :, *(last - cell).T] = weight.reshape(*weight.shape[:2], -1).T
    return Stencil(
        phases.reshape(-1, *phases.shape[4:]), ones, stride, ones, -last, shift=pad, reach=(-pad, extent - pad)
    )
