"""Linear layers. Each is exact: it maps the anchor with its bias and every generator without."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, singledispatch
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from onnx_ops.layers import Affine, Conv, ConvTranspose, Dense, Linear, Reindex, Resample, Shape
from unet_star.star import kernels
from unet_star.star.block import Block, fit_windows
from unet_star.star.simplify import UpThenConv
from unet_star.star.stencil import stencil_of
from unet_star.star.tensor_star import TensorStar

Push = Callable[[Block], Block]
Constant = Callable[[torch.dtype, torch.device], Tensor]


@dataclass(frozen=True)
class LinearMap:
    push: Push
    bias: Constant | None = None  # broadcasts to the output
    fresh: bool = True  # `push` allocates its result


def linear(star: TensorStar, layer: Linear, shape: Shape) -> TensorStar:
    """The remainder is a box, and the map with absolute weights takes a box to one around its image."""
    rule = _map_of(layer, star.shape, shape, absolute=False)
    chunks = {key: chunk.then(rule.push, rule.fresh) for key, chunk in star.chunks.items()}
    remainder = None if star.remainder is None else spread(star.remainder, layer, shape)
    return replace(star, anchor=apply(star.anchor, layer, shape), chunks=chunks, remainder=remainder)


def apply(tensor: Tensor, layer: Linear, shape: Shape) -> Tensor:
    """The layer's value on one tensor."""
    if isinstance(layer, UpThenConv):
        return apply(apply(tensor, layer.up, layer.middle), layer.conv, shape)
    block = Block.whole(tensor[None])
    rule = _map_of(layer, block.shape, shape, absolute=False)
    value = kernels.dense(rule.push(block))[0]
    return value if rule.bias is None else value.add_(rule.bias(value.dtype, value.device))


def spread(radius: Tensor, layer: Linear, shape: Shape) -> Tensor:
    """How far each output can move when each input moves by at most `radius`."""
    block = Block.whole(radius[None])
    return kernels.dense(_map_of(layer, block.shape, shape, absolute=True).push(block))[0]


_maps: WeakKeyDictionary[Linear, dict[tuple[Shape, Shape, bool], LinearMap]] = WeakKeyDictionary()


def _map_of(layer: Linear, source: Shape, shape: Shape, absolute: bool) -> LinearMap:
    known = _maps.setdefault(layer, {})
    if (source, shape, absolute) not in known:
        known[source, shape, absolute] = _build(_absolute(layer) if absolute else layer, source, shape)
    return known[source, shape, absolute]


def _absolute(layer: Linear) -> Linear:
    if isinstance(layer, Affine):
        return replace(layer, scale=np.abs(layer.scale))
    return layer if isinstance(layer, Reindex) else replace(layer, weight=np.abs(layer.weight))


def _constant(array: np.ndarray) -> Constant:
    return cache(lambda dtype, device: torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=device))


@singledispatch
def _build(layer: Linear, source: Shape, shape: Shape) -> LinearMap:
    raise TypeError(f"no rule for {type(layer).__name__}")


@_build.register
def _convolution(layer: Conv | ConvTranspose, source: Shape, shape: Shape) -> LinearMap:
    stencil = stencil_of(layer)
    bias = _constant(layer.bias[:, None, None, None]) if layer.bias.any() else None
    return LinearMap(lambda block: kernels.convolve(block, stencil, shape), bias)


@_build.register
def _dense(layer: Dense, source: Shape, shape: Shape) -> LinearMap:
    weight = _constant(layer.weight)

    def push(block: Block) -> Block:
        flat = kernels.dense(block).flatten(1)
        return Block.whole((flat @ weight(flat.dtype, flat.device).T).view(-1, *shape), block.variables)

    return LinearMap(push, _constant(layer.bias.reshape(shape)))


@_build.register
def _affine(layer: Affine, source: Shape, shape: Shape) -> LinearMap:
    scale = _constant(layer.scale)

    def push(block: Block) -> Block:
        factor = scale(block.values.dtype, block.values.device)
        if factor[0].numel() == 1:
            return replace(block, values=block.values * factor)
        return kernels.unscaled(block.scaled(factor.expand(shape).contiguous()))

    return LinearMap(push, _constant(layer.shift))


@_build.register
def _reindex(layer: Reindex, source: Shape, shape: Shape) -> LinearMap:
    order = None if layer.source is None else _constant(layer.source)

    def push(block: Block) -> Block:
        flat = kernels.dense(block).flatten(1)
        moved = flat if order is None else flat[:, order(torch.int64, flat.device)]
        return Block.whole(moved.reshape(-1, *shape), block.variables)

    return LinearMap(push, fresh=False)


@_build.register
def _resample(layer: Resample, source: Shape, shape: Shape) -> LinearMap:
    if layer.axis == 0:
        return LinearMap(_mix_channels(layer, shape))
    axis, outputs = layer.axis - 1, np.arange(shape[layer.axis])[:, None]
    matrix = np.zeros((shape[layer.axis], source[layer.axis]))
    np.add.at(matrix, (outputs, layer.index), layer.weight)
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
        mixed = lines[..., 0] @ local.mT if lines.shape[3] == 1 else local[:, None] @ lines
        return Block(block.variables, origins, mixed.reshape(len(block), shape[0], *size).contiguous(), shape)

    return LinearMap(push)


def _mix_channels(layer: Resample, shape: Shape) -> Push:
    index, weight = _constant(layer.index.T), _constant(layer.weight.T[..., None, None, None])

    def push(block: Block) -> Block:
        values = kernels.unscaled(block).values
        mixed = values.new_zeros((len(block), shape[0], *block.size))
        for at, factor in zip(index(torch.int64, values.device), weight(values.dtype, values.device), strict=True):
            mixed.addcmul_(values.index_select(1, at), factor)
        return Block(block.variables, block.origins, mixed, shape)

    return push
