"""One form for convolutions and transposed convolutions, so that one kernel serves both."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from onnx_ops.footprint import footprint
from onnx_ops.layers import Conv, ConvTranspose, Shape
from unet_star.star.generators.block import Block, Window, fit_windows


@dataclass(frozen=True, eq=False)
class Stencil:
    """A convolution or a transposed convolution, in one polyphase form.

    Along each axis, `y[q * spread + r] = sum_k weight[r, :, :, k] x[q * step + first + k * dilation]`.
    """

    weight: np.ndarray  # [rz, ry, rx, out, in, kz, ky, kx]
    step: np.ndarray
    first: np.ndarray
    dilation: np.ndarray
    reach: tuple[np.ndarray, np.ndarray]  # input `i` meets output `o` only if `o * step - i * spread` is in this range
    prepared: dict[Any, Any] = field(default_factory=dict)  # the weights as each kernel wants them

    @cached_property
    def spread(self) -> np.ndarray:
        return np.array(self.weight.shape[:3])

    @cached_property
    def span(self) -> np.ndarray:
        return (np.array(self.weight.shape[5:]) - 1) * self.dilation + 1

    @cached_property
    def density(self) -> float:
        return np.count_nonzero(self.weight) / self.weight.size

    def windows(self, block: Block, shape: Shape) -> Window:
        """The output windows, in a tensor of this `shape`, outside which the convolved generators are zero."""
        if block.is_dense:
            return block.origins, shape[1:]
        first = block.origins * self.spread
        start = -((-first - self.reach[0]) // self.step)
        stop = (first + ((np.array(block.size) - 1) * self.spread + self.reach[1])) // self.step + 1
        return fit_windows(start, stop, np.array(shape[1:]))

    def cells(self, window: Window) -> np.ndarray:
        """Along each axis, how many values of the output's cell index `q` are needed to cover any of the windows."""
        if self.weight.shape[:3] == (1, 1, 1):
            return np.array(window[1])
        return ((window[0] % self.spread).max(0) + window[1] - 1) // self.spread + 1


def ungrouped(weight: np.ndarray, groups: int) -> np.ndarray:
    """A grouped convolution's kernel as an equivalent block-diagonal kernel of one group."""
    if groups == 1:
        return weight
    rows, columns = len(weight) // groups, weight.shape[1]
    full = np.zeros((len(weight), columns * groups, *weight.shape[2:]))
    for g in range(groups):
        full[g * rows : (g + 1) * rows, g * columns : (g + 1) * columns] = weight[g * rows : (g + 1) * rows]
    return full


def stencil_of(layer: Conv | ConvTranspose, source: Shape, shape: Shape) -> Stencil:
    low, high = np.array([along.ends for axis in (1, 2, 3) if (along := footprint(layer, axis, source, shape))]).T
    weight = ungrouped(layer.weight, layer.groups)
    stride, dilation, pad = np.array(layer.stride), np.array(layer.dilation), np.array(layer.pad)
    extent = (np.array(weight.shape[2:]) - 1) * dilation
    if isinstance(layer, Conv):
        return Stencil(weight[None, None, None], stride, -pad, dilation, (-high, -low))
    first, last = -((extent - pad) // stride), -(-pad // stride)
    phases = np.zeros((*stride, weight.shape[1], len(weight), *(last - first + 1)))
    cell, phase = np.divmod(np.indices(weight.shape[2:]).reshape(3, -1).T * dilation - pad, stride)
    phases[*phase.T, :, :, *(-cell - first).T] = weight.reshape(*weight.shape[:2], -1).T
    ones = np.ones(3, np.int64)
    return Stencil(phases, ones, first, ones, (-high, -low))
