"""For each linear kind: its map on a block, its transpose, and how a window grows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, singledispatch

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Affine, Conv, ConvTranspose, Dense, Linear, Normalise, Reindex, Resample, Shape
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block, Window, fit_windows
from unet_star.star.generators.stencil import stencil_of

SHORT_RUN = 16  # entries that lie side by side behind a resampled axis

Push = Callable[[Block], Block]
Constant = Callable[[torch.dtype, torch.device], Tensor]


@dataclass(frozen=True)
class LinearMap:
    push: Push
    bias: Constant | None = None  # broadcasts to the output
    fresh: bool = True  # `push` allocates its result
    push_into: Callable[[Block, Window], Block] | None = None  # computes only a part, where that saves work
    windows: Callable[[Block], Window] | None = None  # those that `push` would fill


class _Scatter(Reindex):
    """The transpose of a Reindex: `y.flat[source[i]] += x.flat[i]`."""


def window_size(node: Node, size: tuple[int, ...], source: Shape, backward: bool = False) -> tuple[int, ...]:
    """About how large a window becomes in passing a node. It only plans memory."""
    layer, (before, after) = node.layer, (node.shape, source) if backward else (source, node.shape)
    if isinstance(layer, Conv | ConvTranspose):
        widens = isinstance(layer, ConvTranspose) != backward
        axes = zip(size, layer.weight.shape[2:], layer.dilation, layer.stride, strict=True)
        size = tuple((n - 1) * s + (k - 1) * d + 1 if widens else (n - 1 + (k - 1) * d) // s + 1 for n, k, d, s in axes)
    elif isinstance(layer, Resample):
        taps, ratio = layer.index.shape[1], after[layer.axis] / before[layer.axis]
        size = tuple(math.ceil((n + taps - 1) * ratio) if a + 1 == layer.axis else n for a, n in enumerate(size))
    return after[1:] if isinstance(layer, Dense | Reindex | Normalise) else tuple(map(min, size, after[1:]))


def with_absolute_weights(layer: Linear) -> Linear:
    if isinstance(layer, Affine):
        return replace(layer, scale=np.abs(layer.scale))
    return layer if isinstance(layer, Reindex) else replace(layer, weight=np.abs(layer.weight))


def transposed(layer: Linear, source: Shape) -> Linear:
    match layer:
        case Conv() | ConvTranspose():
            kind = ConvTranspose if isinstance(layer, Conv) else Conv
            return kind(layer.weight, np.zeros(source[0]), layer.stride, layer.dilation, layer.pad, layer.groups)
        case Dense():
            return Dense(layer.weight.T, np.zeros(layer.weight.shape[1]))
        case Resample():
            return _resample_transposed(layer.axis, layer.index, layer.weight, source[layer.axis])
        case Reindex() if layer.source is not None:
            return _Scatter(layer.source)
        case _:
            return layer


def _resample_transposed(axis: int, index: np.ndarray, weight: np.ndarray, length: int) -> Resample:
    """The transpose of a Resample with `length` inputs."""
    source, tap = np.nonzero(weight)
    order = np.argsort(index[source, tap], kind="stable")
    source, tap = source[order], tap[order]
    target = index[source, tap]
    place = np.arange(len(target)) - np.searchsorted(target, target)
    indices, weights = np.zeros((2, length, place.max(initial=0) + 1))
    indices[target, place], weights[target, place] = source, weight[source, tap]
    return Resample(axis, indices.astype(np.int64), weights)


def _constant(array: np.ndarray) -> Constant:
    return cache(lambda dtype, device: torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=device))


@singledispatch
def build(layer: Linear, source: Shape, shape: Shape) -> LinearMap:
    raise TypeError(f"no rule for {type(layer).__name__}")


@build.register
def _convolution(layer: Conv | ConvTranspose, source: Shape, shape: Shape) -> LinearMap:
    stencil = stencil_of(layer)
    bias = _constant(layer.bias[:, None, None, None]) if layer.bias.any() else None
    return LinearMap(
        lambda block: kernels.convolve(block, stencil, shape),
        bias,
        push_into=lambda block, window: kernels.convolve(block, stencil, shape, window),
        windows=lambda block: stencil.windows(block, shape),
    )


@build.register
def _dense(layer: Dense, source: Shape, shape: Shape) -> LinearMap:
    matrix = _constant(layer.weight.T)

    def push(block: Block) -> Block:
        values = kernels.multiply(block, matrix(block.values.dtype, block.values.device))
        return Block.whole(values.view(-1, *shape), block.variables)

    return LinearMap(push, _constant(layer.bias.reshape(shape)))


@build.register
def _affine(layer: Affine, source: Shape, shape: Shape) -> LinearMap:
    scale = _constant(layer.scale)

    def push(block: Block) -> Block:
        factor = scale(block.values.dtype, block.values.device)
        if factor[0].numel() == 1:
            return replace(block, values=block.values * factor)
        return kernels.unscaled(block.scaled(factor.expand(shape).contiguous()))

    return LinearMap(push, _constant(layer.shift))


@build.register
def _reindex(layer: Reindex, source: Shape, shape: Shape) -> LinearMap:
    order = None if layer.source is None else _constant(layer.source)
    scatters = isinstance(layer, _Scatter)

    def push(block: Block) -> Block:
        flat = kernels.dense(block).flatten(1)
        if order and scatters:
            flat = flat.new_zeros((len(flat), math.prod(shape))).index_add_(1, order(torch.int64, flat.device), flat)
        elif order:
            flat = flat[:, order(torch.int64, flat.device)]
        return Block.whole(flat.reshape(-1, *shape), block.variables)

    return LinearMap(push, fresh=False)


@build.register
def _resample(layer: Resample, source: Shape, shape: Shape) -> LinearMap:
    if layer.axis == 0:
        return LinearMap(_mix_channels(layer, shape))
    axis, outputs = layer.axis - 1, np.arange(shape[layer.axis])[:, None]
    matrix = np.zeros((shape[layer.axis], source[layer.axis]))
    np.add.at(matrix, (outputs, layer.index), layer.weight)
    for offset in np.unique(np.subtract(*matrix.nonzero()))[:1].tolist():
        if np.array_equal(matrix, np.eye(*matrix.shape, -offset)):
            return LinearMap(partial(_shifted, offset * (np.arange(3) == axis), shape))
    first = np.where(matrix != 0, outputs, len(matrix)).min(0)  # of the outputs that each input feeds
    last = np.where(matrix != 0, outputs, -1).max(0)
    weight = _constant(matrix)

    def push(block: Block) -> Block:
        values = kernels.unscaled(block).values
        inputs = block.origins[:, axis, None] + np.arange(block.size[axis])
        start, stop = block.origins.copy(), block.origins + block.size
        start[:, axis], stop[:, axis] = first[inputs].min(1), last[inputs].max(1) + 1
        origins, size = fit_windows(start, stop, np.array(shape[1:]))
        targets = origins[:, axis, None] + np.arange(size[axis])
        local = weight(values.dtype, values.device)[targets[:, :, None], inputs[:, None]]  # [n, out, in]
        lines = values.view(len(block), -1, block.size[axis], math.prod(size[axis + 1 :]))
        if (run := lines.shape[3]) > SHORT_RUN:
            mixed = local[:, None] @ lines
        else:  # one matrix for each generator, though mostly zeros, beats very many tiny ones
            wide = local[:, :, None, :, None] * torch.eye(run).to(local)[:, None]
            mixed = lines.flatten(2) @ wide.flatten(3).flatten(1, 2).mT
        return Block(block.variables, origins, mixed.reshape(len(block), shape[0], *size).contiguous(), shape)

    return LinearMap(push)


def _shifted(offset: np.ndarray, shape: Shape, block: Block) -> Block:
    """Zero padding or cropping, which only moves windows."""
    moved = replace(kernels.unscaled(block), origins=block.origins + offset, shape=shape)
    window = fit_windows(moved.origins, moved.origins + block.size, np.array(shape[1:]))
    return kernels.placed(moved, block.variables, *window)


def _mix_channels(layer: Resample, shape: Shape) -> Push:
    index, weight = _constant(layer.index.T), _constant(layer.weight.T[..., None, None, None])

    def push(block: Block) -> Block:
        values = kernels.unscaled(block).values
        mixed = values.new_zeros((len(block), shape[0], *block.size))
        for at, factor in zip(index(torch.int64, values.device), weight(values.dtype, values.device), strict=True):
            mixed.addcmul_(values.index_select(1, at), factor)
        return Block(block.variables, block.origins, mixed, shape)

    return push
