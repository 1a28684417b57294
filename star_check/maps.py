"""Linear maps on windows of `[channel, z, y, x]` tensors, and the one allowance for rounding."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Array = np.ndarray
TINY, HUGE = 1e-200, 1e50  # the first is more than all underflow, while no magnitude passes the second
CORNER = np.zeros(4, int)


class Rejected(Exception):
    """A claim is not confirmed, or lies outside the checker's scope."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Rejected(otherwise)


def gamma(terms: int) -> float:
    """A float64 sum of products, in any order, errs by at most this share of their magnitudes (Higham 2002, 3.1)."""
    return (terms + 8) * 1.2e-16  # the spare ones cover a weight that was itself rounded, and the steps around the sum


class Window(NamedTuple):
    """A tensor that is zero outside a box."""

    values: Array
    origin: Array = CORNER

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.origin.tolist(), self.values.shape, strict=True))

    def within(self, start: Array, stop: Array | Sequence[int]) -> "Window":
        start = np.maximum(start, self.origin)
        return Window(self.values[tuple(map(slice, start - self.origin, np.maximum(stop - self.origin, 0)))], start)

    def dense(self, shape: Array | Sequence[int], start: Array = CORNER) -> Array:
        out = np.zeros(shape)
        part = self.within(start, start + shape)
        out[Window(part.values, part.origin - start).box] = part.values
        return out


Start = tuple[Array, Array, dict[int, Window]]  # the centre of a box, its error, and a generator for each parameter


class Map(NamedTuple):
    apply: Callable[[Array, Window], Window]  # linear in both; with `abs(weight)` it bounds magnitudes
    weight: Array
    terms: int = 1  # the most additions that one product goes through


class Node(NamedTuple):
    """`bias` plus a map of each source; or the ReLU of its one source. Node 0 is the input."""

    dims: tuple[int, ...]  # as ONNX has them, with a batch of 1
    terms: list[tuple[int, Map]]
    bias: Any = 0.0
    is_relu: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (prod(self.dims), 1, 1, 1) if len(self.dims) < 3 else (self.dims[1], *(1, 1, *self.dims[2:])[-3:])

    def axis(self, of_dims: int) -> int:
        """The axis of `shape` that one of `dims` became."""
        return of_dims + 4 - len(self.dims) if of_dims > 1 else 0

    def spread(self, constant: Any) -> Array:
        return np.broadcast_to(np.asarray(constant, float), self.dims).reshape(self.shape)

    def linear(self, tensors: dict[int, Window], absolute: bool = False) -> Window:
        """The sum of the maps of those sources that are given. With `absolute`, it bounds magnitudes."""
        parts = [m.apply(abs(m.weight) if absolute else m.weight, tensors[at]) for at, m in self.terms if at in tensors]
        parts = [part for whole in parts if (part := whole.within(CORNER, self.shape)).values.size]
        if len(parts) < 2:
            return parts[0] if parts else Window(np.zeros((0, 0, 0, 0)))
        start = np.min([part.origin for part in parts], 0)
        out = np.zeros(np.max([part.origin + part.values.shape for part in parts], 0) - start)
        for part in parts:
            out[Window(part.values, part.origin - start).box] += part.values
        return Window(out, start)

    def dense(self, tensors: dict[int, Array], absolute: bool = False) -> Array:
        return self.linear({at: Window(tensors[at]) for at, _ in self.terms}, absolute).dense(self.shape)


def points(flat: Array, values: Array, shape: Sequence[int]) -> list[Window]:
    places = np.transpose(np.unravel_index(flat, shape))
    return [Window(value, place) for value, place in zip(values.reshape(-1, 1, 1, 1, 1), places, strict=True)]


def moved(offset: Array = CORNER) -> Map:
    return Map(lambda _, x: Window(x.values, x.origin + offset), np.ones(()))


def permuted(axes: Array) -> Map:
    return Map(lambda _, x: Window(x.values.transpose(axes), x.origin[axes]), np.ones(()))


def scaled(factors: Array) -> Map:
    return Map(lambda weight, x: Window(x.values * weight[x.box], x.origin), factors)


def matrix_of(index: Array, weight: Array | float, length: int) -> Array:
    """The matrix of `[outputs, taps]` positions and weights. A tap beyond an end reads that end."""
    matrix = np.zeros((len(index), length))
    np.add.at(matrix, (np.arange(len(index))[:, None], index.clip(0, length - 1).astype(int)), weight)
    return matrix


def along(axis: int, matrix: Array) -> Map:
    def apply(weight: Array, x: Window) -> Window:
        columns = weight[:, x.box[axis]]
        rows = np.flatnonzero(columns.any(1))
        first, last = rows[[0, -1]] if len(rows) else (0, -1)
        values = np.moveaxis(np.tensordot(columns[first : last + 1], x.values, (1, axis)), 0, axis)
        return Window(values, np.where(np.arange(4) == axis, first, x.origin))

    return Map(apply, matrix, int(np.count_nonzero(matrix, 1).max()))


def _three(values: Array, fill: int) -> Array:
    return np.array([fill, fill, *values][-3:])  # for z, y and x


def convolution(kernel: Array, stride: Array, dilation: Array, pad: Array, size: Array) -> Map:
    stride, dilation, pad, size = _three(stride, 1), _three(dilation, 1), _three(pad, 0), _three(size, 1)
    span = (np.array(kernel.shape[2:]) - 1) * dilation

    def apply(weight: Array, x: Window) -> Window:
        first = np.maximum(-((span - pad - x.origin[1:]) // stride), 0)
        count = np.minimum((x.origin[1:] + x.values.shape[1:] - 1 + pad) // stride + 1, size) - first
        if count.min() <= 0:
            return Window(np.zeros((0, 0, 0, 0)))
        corner = np.array([x.origin[0], *first * stride - pad])
        read = x.dense([len(x.values), *(count - 1) * stride + span + 1], corner)
        return Window(_correlate(read, weight[:, x.box[0]], stride, dilation, count), np.array([0, *first]))

    return Map(apply, kernel, kernel[0, :, 0].size + kernel.shape[2])


def _correlate(x: Array, kernel: Array, stride: Array, dilation: Array, count: Array) -> Array:
    """A convolution without padding, as one matrix product for each of the kernel's planes."""
    span = (np.array(kernel.shape[2:]) - 1) * dilation
    planes = sliding_window_view(x, span[1:] + 1, (2, 3)).transpose(1, 0, 4, 5, 2, 3)  # [z, channel, ky, kx, y, x]
    planes = planes[:, :, :: dilation[1], :: dilation[2], :: stride[1], :: stride[2]]
    taps = np.moveaxis(kernel, 2, 0).reshape(kernel.shape[2], len(kernel), -1)
    out = np.zeros((len(kernel), *count))
    slab = max(2**22 // planes[0].size, 4)  # output planes at a time, to limit the memory
    for z in range(0, count[0], slab):
        part = out[:, z : z + slab]
        columns = planes[z * stride[0] : (z + slab - 1) * stride[0] + span[0] + 1]
        columns = columns.reshape(len(columns), taps.shape[2], -1)
        for at, tap in enumerate(taps):
            part += (tap @ columns[at * dilation[0] :: stride[0]][: part.shape[1]]).swapaxes(0, 1).reshape(part.shape)
    return out


def transposed(kernel: Array, stride: Array, dilation: Array, pad: Array) -> Map:
    stride, dilation, pad = _three(stride, 1), _three(dilation, 1), _three(pad, 0)

    def apply(weight: Array, x: Window) -> Window:
        reach = (np.array(x.values.shape[1:]) - 1) * stride + 1
        out = np.zeros((weight.shape[1], *reach + (np.array(weight.shape[2:]) - 1) * dilation))
        for tap in np.ndindex(weight.shape[2:]):
            places = map(slice, tap * dilation, tap * dilation + reach, stride)
            out[:, *places] += np.tensordot(weight[x.box[0], :, *tap], x.values, (0, 0))
        return Window(out, np.array([0, *x.origin[1:] * stride - pad]))

    return Map(apply, kernel, len(kernel) + kernel[0, 0].size)
