"""Convolutions in one to three dimensions."""

from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from onnx_ops.building.builder import Builder
from onnx_ops.building.registry import choose, operator
from onnx_ops.building.variable import Dims, Variable, four
from onnx_ops.errors import Refusal, SizeError
from onnx_ops.layers import Add, Conv, ConvTranspose, Triple
from onnx_ops.operators.activations import fused_activation
from onnx_ops.operators.windows import Ints, KernelWindow, leading_half, windows

BATCH_ORDER = (1, 0, 2, 3)


@operator("Conv")
def conv(
    b: Builder,
    x: Variable,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Variable:
    """In 1 to 3 dimensions, with constant weights."""
    x, homes = _operand(b, x, weight, kernel_shape, weight.shape[1] * group)
    axes = windows(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    layer = _layer(Conv, weight, bias, len(weight), axes, [axis.before for axis in axes], group, homes)
    return _output(b, layer, x, homes, [axis.count() for axis in axes])


@operator("ConvTranspose")
def conv_transpose(
    b: Builder,
    x: Variable,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Variable:
    """In 1 to 3 dimensions, with constant weights."""
    x, homes = _operand(b, x, weight, kernel_shape, len(weight))
    axes = windows(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    before, lengths = [], []
    for i, (axis, extra) in enumerate(zip(axes, output_padding or [0] * len(axes), strict=True)):
        full = (axis.length - 1) * axis.stride + axis.span + extra
        if output_shape or auto_pad.startswith("SAME"):
            lengths.append(output_shape[i - len(axes)] if output_shape else min(axis.length * axis.stride, full))
            before.append(leading_half(max(full - lengths[-1], 0), auto_pad))
        else:
            lengths.append(full - axis.before - axis.after)
            before.append(axis.before)
    layer = _layer(ConvTranspose, weight, bias, weight.shape[1] * group, axes, before, group, homes)
    return _output(b, layer, x, homes, lengths)


@operator("com.microsoft.FusedConv")
def fused_conv(
    b: Builder,
    x: Variable,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    residual: Variable | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Variable:
    """Conv, an optional sum and an activation, as onnxruntime's optimiser saves them."""
    y = conv(
        b,
        x,
        weight,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return fused_activation(b, b.combine(Add(), y, residual) if residual else y, activation, activation_params)


def _operand(b: Builder, x: Variable, weight: np.ndarray, kernel_shape: Ints, channels: int) -> tuple[Variable, Dims]:
    """A convolution's input in a layout that it can read, and for each spatial axis which of the stored z, y and x it
    is."""
    choose("kernel_shape", kernel_shape, None, list(weight.shape[2:]))
    homes: Dims | None
    if x.ndim == 4 and x.shape[0] > 1:  # a batch of 2D images is a volume, of which the kernel sees one slice
        x = b.arrange(x, BATCH_ORDER, (x.shape[1], x.shape[0], *x.shape[2:]))
        homes = (1, 2)
    elif not (homes := _homes(x)):
        x, homes = b.image(x), tuple(range(5 - x.ndim, 3))
    if x.shape[1] != channels:
        raise SizeError(f"it takes {channels} channel{'s' if channels > 1 else ''}, not {x.shape[1]}")
    return x, homes


def _homes(x: Variable) -> Dims | None:
    """Which of the stored z, y and x each spatial axis of an image is; None if it must be rearranged first.

    A transposed image stays as it is stored, and the kernel is turned instead: a Reindex would lose all locality.
    """
    if not 3 <= x.ndim <= 5 or x.shape[0] != 1:
        return None
    for spatial in range(2, x.ndim), [axis for axis in x.order if axis >= 2]:
        for places in reversed(list(combinations(range(3), x.ndim - 2))):
            homes = tuple(places[spatial.index(axis)] for axis in range(2, x.ndim))
            if x.lies_in((0, 1, *spatial)) and x.stored == (x.shape[1], *_triple(x.shape[2:], homes, 1)):
                return homes
    return None


def _output(b: Builder, layer: Conv | ConvTranspose, x: Variable, homes: Dims, lengths: Sequence[int]) -> Variable:
    if x.shape[0] > 1:
        stored = four((len(layer.bias), x.shape[0], *lengths))
        return Variable(b.add(layer, [x], stored), stored, (x.shape[0], len(layer.bias), *lengths), BATCH_ORDER)
    stored = four((len(layer.bias), *_triple(lengths, homes, 1)))
    order = (0, 1, *(np.argsort(homes) + 2).tolist())
    return Variable(b.add(layer, [x], stored), stored, (1, len(layer.bias), *lengths), order)


def _layer(
    kind: type[Conv] | type[ConvTranspose],
    weight: np.ndarray,
    bias: np.ndarray | None,
    channels: int,
    axes: Sequence[KernelWindow],
    before: Sequence[int],
    groups: int,
    homes: Dims,
) -> Conv | ConvTranspose:
    if len(weight) % groups:
        raise Refusal(f"group={groups} does not divide its channels")
    turned = weight.transpose(0, 1, *np.argsort(homes) + 2).astype(np.float64, order="C")
    return kind(
        turned.reshape(*weight.shape[:2], *_triple(weight.shape[2:], homes, 1)),
        np.zeros(channels) if bias is None else bias.astype(np.float64).reshape(channels),
        _triple((axis.stride for axis in axes), homes, 1),
        _triple((axis.dilation for axis in axes), homes, 1),
        _triple(before, homes, 0),
        groups,
    )


def _triple(values: Iterable[int], homes: Dims, fill: int) -> Triple:
    placed = dict(zip(homes, values, strict=True))
    return placed.get(0, fill), placed.get(1, fill), placed.get(2, fill)
