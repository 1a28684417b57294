"""Linear layers on dense batches, with their weights prepared once.

All tensors of this package are `[batch, channel, z, y, x]`, and lie in memory with the channels last, where oneDNN's
convolutions need no copy.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnx_ops.evaluate import zero_padded
from onnx_ops.layers import Affine, Conv, ConvTranspose, Linear, Resample, Shape
from unet_star.graph.rewrite import UpThenConv
from unet_star.star import rules
from unet_star.star.generators.block import Block
from unet_star.star.generators.kernels import dense
from unet_star.star.layers.linear import build, transposed

TensorMap = Callable[[Tensor], Tensor]


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last_3d)


def flat(tensor: Tensor) -> Tensor:
    """A flat view `[batch, entries]` of a channels-last tensor, in the order of memory."""
    return tensor.permute(0, 2, 3, 4, 1).view(len(tensor), -1)


class Kernel:
    """A linear layer for dense batches: `push` applies its matrix, `pull` the transpose, and `value` adds the bias.

    `source` and `shape` are its input's and output's shapes. `like` gives the type and the device.
    """

    def __init__(self, layer: Linear, source: Shape, shape: Shape, like: Tensor) -> None:
        self.layer = layer
        self.source = source
        self.shape = shape
        self.like = like
        self.overwrites = not isinstance(layer, Conv | ConvTranspose | Resample)  # whether it works in place

    @cached_property
    def push(self) -> TensorMap:
        return _prepared(self.layer, self.source, self.shape, self.like)

    @cached_property
    def pull(self) -> TensorMap:
        return _prepared(transposed(self.layer, self.source), self.shape, self.source, self.like)

    def value(self, x: Tensor) -> Tensor:
        out = self.push(x)
        return out if self._constant is None else out.add_(self._constant)

    @cached_property
    def _constant(self) -> Tensor | None:
        """The layer's output for a zero input, with length 1 along the axes where it repeats; None if it is zero."""
        if isinstance(self.layer, Conv | ConvTranspose) and not isinstance(self.layer, UpThenConv):
            constant = _tensor(self.layer.bias, self.like).view(1, -1, 1, 1, 1)
        else:
            constant = rules.value(self.layer, [self.like.new_zeros(self.source)], self.shape)[None]
        for axis in 2, 3, 4:
            if (constant == constant.narrow(axis, 0, 1)).all():
                constant = constant.narrow(axis, 0, 1)
        return constant.clone(memory_format=torch.channels_last_3d) if constant.any() else None


def _prepared(layer: Linear, source: Shape, shape: Shape, like: Tensor) -> TensorMap:
    """A function that applies the linear layer, without its constant, to a batch."""
    match layer:
        case Conv():
            return _convolution(layer, source, shape, like)
        case ConvTranspose():
            return _transposed_convolution(layer, source, shape, like)
        case Affine():
            scale = channels_last(_tensor(layer.scale[None], like))
            return lambda x: x.mul_(scale)
        case Resample() if layer.axis:
            return _resampling(layer, source, shape, like)
    push = build(layer, source, shape).push
    return lambda x: dense(push(Block.whole(x.contiguous())))


def _tensor(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=like.dtype, device=like.device)


def _suits_onednn(like: Tensor) -> bool:
    return like.is_cpu and like.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def _convolution(layer: Conv, source: Shape, shape: Shape, like: Tensor) -> TensorMap:
    span = (np.array(layer.weight.shape[2:]) - 1) * layer.dilation + 1
    before = np.array(layer.pad)
    after = (np.array(shape[1:]) - 1) * layer.stride + span - before - source[1:]
    if not ((before >= 0) & (after <= before) & (before - after < layer.stride)).all():
        unpadded = Conv(layer.weight, layer.bias, layer.stride, layer.dilation, groups=layer.groups)
        depth, height, width = (before + source[1:] + after).tolist()
        inner = _convolution(unpadded, (source[0], depth, height, width), shape, like)
        return lambda x: inner(channels_last(zero_padded(x, before, after)))
    weight = _tensor(layer.weight, like)
    if not _suits_onednn(like):
        return lambda x: functional.conv3d(x, weight, None, layer.stride, layer.pad, layer.dilation, layer.groups)
    geometry = list(layer.pad), list(layer.stride), list(layer.dilation), layer.groups
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, [1, *source])
    return lambda x: torch.ops.mkldnn._convolution_pointwise(x, packed, None, *geometry, "none", [], "")


def _transposed_convolution(layer: ConvTranspose, source: Shape, shape: Shape, like: Tensor) -> TensorMap:
    span = (np.array(layer.weight.shape[2:]) - 1) * layer.dilation
    before = np.array(layer.pad)
    if tuple(layer.stride) == (1, 1, 1):  # a plain convolution with the weights mirrored
        grouped = layer.weight.reshape(layer.groups, -1, *layer.weight.shape[1:]).swapaxes(1, 2)
        mirrored = grouped.reshape(-1, *grouped.shape[2:])[..., ::-1, ::-1, ::-1]
        pad = tuple((span - before).tolist())
        return _convolution(
            Conv(mirrored, layer.bias, (1, 1, 1), layer.dilation, pad, layer.groups), source, shape, like
        )
    after = (np.array(source[1:]) - 1) * layer.stride + span + 1 - before - shape[1:]  # entries cropped at the end
    cut = before.clip(0, np.maximum(after + layer.stride - 1, 0))
    cut = np.minimum(cut, span)
    extra = (cut - after).clip(0, np.array(layer.stride) - 1)
    weight = channels_last(_tensor(layer.weight, like))

    def push(x: Tensor) -> Tensor:
        geometry = layer.stride, cut.tolist(), extra.tolist(), layer.groups, layer.dilation
        return zero_padded(functional.conv_transpose3d(x, weight, None, *geometry), cut - before, cut - extra - after)

    return push


def _resampling(layer: Resample, source: Shape, shape: Shape, like: Tensor) -> TensorMap:
    """A function that resamples along one axis, by weighted sums of runs of memory in one `embedding_bag`."""
    lines = math.prod(source[1 : layer.axis])
    run = math.prod(source[layer.axis + 1 :]) * source[0]
    length = source[layer.axis]
    index = torch.tensor(layer.index, device=like.device)
    weight = _tensor(layer.weight, like)
    bags: dict[int, tuple[Tensor, Tensor]] = {}

    def push(x: Tensor) -> Tensor:
        if len(x) not in bags:
            starts = torch.arange(len(x) * lines, device=like.device)[:, None, None] * length
            bags[len(x)] = (starts + index).flatten(0, 1).int(), weight.repeat(len(starts), 1)
        rows, factors = bags[len(x)]
        sums = functional.embedding_bag(rows, flat(x).view(-1, run), mode="sum", per_sample_weights=factors)
        return sums.view(len(x), *shape[1:], shape[0]).permute(0, 4, 1, 2, 3)

    return push
