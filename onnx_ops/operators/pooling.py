"""Pools and reductions. Each is done one axis at a time."""

from collections.abc import Sequence
from fractions import Fraction
from math import prod

import numpy as np

from onnx_ops.building.builder import Builder, within_limit
from onnx_ops.building.registry import operator
from onnx_ops.building.variable import Variable
from onnx_ops.errors import Refusal
from onnx_ops.layers import Add, Relu
from onnx_ops.operators.shapes import given_axes
from onnx_ops.operators.windows import Ints, KernelWindow, pool_windows


@operator("MaxPool")
def max_pool(
    b: Builder,
    x: Variable,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Variable:
    """One ReLU for each pair, axis by axis. Its indices are not supported."""
    for axis, window in enumerate(pool_windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad), start=2):
        index, inside = _taps(window, ceil_mode)
        first = np.where(inside, index, window.length).min(axis=1, keepdims=True)
        last = np.where(inside, index, -1).max(axis=1, keepdims=True)
        x = _largest(b, x, axis, index.clip(first, last), Fraction(window.stride))  # a repeated tap changes no maximum
    return x


@operator("AveragePool")
def average_pool(
    b: Builder,
    x: Variable,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Variable:
    """Exact."""
    start = x
    along = pool_windows(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    for axis, window in reversed(list(enumerate(along, start=2))):
        index, inside = _taps(window, ceil_mode)
        counted = index < window.length + window.after if count_include_pad else inside
        weight = inside / counted.sum(axis=1, keepdims=True)
        x = b.resample(x, axis, index.clip(0, window.length - 1), weight, Fraction(window.stride))
    return b.as_one_sum(x, start, prod(kernel_shape))


@operator("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, x: Variable) -> Variable:
    """A reduction over the spatial axes."""
    return reduce(b, x, axes=range(2, x.ndim))


@operator("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
def reduce(
    b: Builder,
    x: Variable,
    which: np.ndarray | None = None,
    *,
    axes: Ints = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Variable:
    """Over constant axes. A maximum or minimum takes one ReLU for each pair."""
    kind = b.node.op_type
    reduced = given_axes(which, axes, x.ndim) or (() if noop_with_empty_axes else range(x.ndim))
    if "Max" in kind or "Min" in kind:
        sign = -1.0 if "Min" in kind else 1.0
        x = b.affine(x, sign)
        for axis in sorted(reduced, reverse=True):
            x = _largest(b, x, axis, np.arange(x.shape[axis])[None], None)
        x = b.affine(x, sign)
    else:
        x = summed(b, x, reduced, is_mean="Sum" not in kind)
    return x if keepdims else without_axes(b, x, reduced)


def summed(b: Builder, x: Variable, axes: Sequence[int], is_mean: bool = False) -> Variable:
    """The sum or the mean over some axes, which keep a length of 1."""
    start = x
    for axis in sorted(axes, reverse=True):  # the last step then sees the runtime's partial sums
        x = b.resample(x, axis, np.arange(x.shape[axis])[None], 1 / x.shape[axis] if is_mean else 1.0)
    return b.as_one_sum(x, start, start.size // x.size)


def without_axes(b: Builder, x: Variable, axes: Sequence[int]) -> Variable:
    return b.reshape(x, [length for axis, length in enumerate(x.shape) if axis not in axes])


def _taps(window: KernelWindow, ceil_mode: int) -> tuple[np.ndarray, np.ndarray]:
    """The `[windows, kernel]` input positions that a pool reads along one axis, and which of them lie inside the
    input."""
    within_limit(window.count(ceil_mode) * window.kernel)
    starts = np.arange(window.count(ceil_mode)) * window.stride - window.before
    index = starts[:, None] + np.arange(window.kernel) * window.dilation
    inside = (index >= 0) & (index < window.length)
    if not inside.any(axis=1).all():
        raise Refusal("one of its windows holds nothing but padding")
    return index, inside


def _largest(b: Builder, x: Variable, axis: int, index: np.ndarray, step: Fraction | None) -> Variable:
    """The largest of each row's taps, by a knockout in which each round is `max(p, q) = p + relu(q - p)`."""
    while index.shape[1] > 1:
        pairs = np.pad(index, ((0, 0), (0, index.shape[1] % 2)), "edge").reshape(-1, 2)
        winners = len(pairs) // len(index)
        pace = step and step / winners
        gain = b.apply(Relu(), b.resample(x, axis, pairs, np.array([-1.0, 1.0]), pace))
        x = b.combine(Add(), b.resample(x, axis, pairs[:, 0], step=pace), gain)
        index = np.arange(len(pairs)).reshape(-1, winners)
        step = step and Fraction(winners)
    return b.resample(x, axis, index, step=step)
