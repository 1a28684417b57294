"""Weighted sums along one axis: slices, pads, resizes and averages."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from onnx_ops.layers import (
    Resample,
    Shape,
)
from unet_star import tuning
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block, fit_windows
from unet_star.star.layers.linear import (
    LinearMap,
    Push,
    Reweigh,
    build,
    constant,
    reweighed,
    transposed,
)


@build.register
def _build(layer: Resample, source: Shape, shape: Shape) -> LinearMap:
    if layer.axis == 0:
        return LinearMap(_mix_channels(layer, shape))
    axis = layer.axis - 1
    outputs = np.arange(shape[layer.axis])[:, None]
    matrix = np.zeros((shape[layer.axis], source[layer.axis]))
    np.add.at(matrix, (outputs, layer.index), layer.weight)
    for offset in np.unique(np.subtract(*matrix.nonzero()))[:1].tolist():
        if np.array_equal(matrix, np.eye(*matrix.shape, -offset)):
            return LinearMap(partial(_shifted, offset * (np.arange(3) == axis), shape))
    first = np.where(matrix != 0, outputs, len(matrix)).min(0)  # the first output that each input feeds
    last = np.where(matrix != 0, outputs, -1).max(0)
    weight = constant(matrix)

    def push(block: Block) -> Block:
        values = kernels.unscaled(block).values
        inputs = block.origins[:, axis, None] + np.arange(block.size[axis])
        start, stop = block.origins.copy(), block.origins + block.size
        start[:, axis] = first[inputs].min(1)
        stop[:, axis] = last[inputs].max(1) + 1
        origins, size = fit_windows(start, stop, np.array(shape[1:]))
        targets = origins[:, axis, None] + np.arange(size[axis])
        local = weight(values.dtype, values.device)[targets[:, :, None], inputs[:, None]]  # [n, out, in]
        lines = values.view(len(block), -1, block.size[axis], math.prod(size[axis + 1 :]))
        if (run := lines.shape[3]) > tuning.SHORT_RUN:
            mixed = local[:, None] @ lines
        else:  # one matrix for each generator, though mostly zeros, beats very many tiny ones
            wide = local[:, :, None, :, None] * torch.eye(run).to(local)[:, None]
            mixed = lines.flatten(2) @ wide.flatten(3).flatten(1, 2).mT
        return Block(block.variables, origins, mixed.reshape(len(block), shape[0], *size).contiguous(), shape)

    return LinearMap(push)


def _shifted(offset: np.ndarray, shape: Shape, block: Block) -> Block:
    """The block moved by `offset` into a tensor of this `shape`, as zero padding or cropping does."""
    moved = replace(kernels.unscaled(block), origins=block.origins + offset, shape=shape)
    window = fit_windows(moved.origins, moved.origins + block.size, np.array(shape[1:]))
    return kernels.placed(moved, block.variables, *window)


def _mix_channels(layer: Resample, shape: Shape) -> Push:
    index, weight = constant(layer.index.T), constant(layer.weight.T[..., None, None, None])

    def push(block: Block) -> Block:
        values = kernels.unscaled(block).values
        mixed = values.new_zeros((len(block), shape[0], *block.size))
        for at, factor in zip(index(torch.int64, values.device), weight(values.dtype, values.device), strict=True):
            mixed.addcmul_(values.index_select(1, at), factor)
        return Block(block.variables, block.origins, mixed, shape)

    return push


@transposed.register
def _transposed(layer: Resample, source: Shape) -> Resample:
    output, tap = np.nonzero(layer.weight)
    order = np.argsort(layer.index[output, tap], kind="stable")
    output, tap = output[order], tap[order]
    target = layer.index[output, tap]
    place = np.arange(len(target)) - np.searchsorted(target, target)
    indices, weights = np.zeros((2, source[layer.axis], place.max(initial=0) + 1))
    indices[target, place] = output
    weights[target, place] = layer.weight[output, tap]
    return Resample(layer.axis, indices.astype(np.int64), weights)


@reweighed.register
def _reweighed(layer: Resample, change: Reweigh) -> Resample:
    return replace(layer, weight=change(layer.weight))
