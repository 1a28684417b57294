"""A torch U-Net that computes its convolutions and normalisations slab by slab, with the channels last in memory.

A slab stays in the processor's cache, and a skip connection is never copied to be joined. The slabs depend on the
tensor's size alone, and each is computed by one thread, so the result is the same for any number of threads.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from unet_star.files.pipelines import matrices
from unet_star.study.segmenter.cores import ParallelMap

SLAB = 2**21  # values in one slab
SMALL_KERNEL = 2**16  # the most weights of a convolution whose rearranged copy is cached
NARROW = 8  # so few output channels fill only half a vector register, so two voxels are computed at once
_map: ContextVar[ParallelMap] = ContextVar("map", default=map)
_LAST = torch.channels_last_3d
_OTHER_LAYERS = (nn.BatchNorm3d, nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.Dropout, nn.Dropout3d, nn.Identity, nn.AvgPool3d)


def in_slabs(network: nn.Module) -> nn.Module:
    """A copy of the network that computes slab by slab, on the same weights; or the network itself if a layer is
    unsupported."""
    layers = [layer for layer in network.modules() if not any(layer.children())]
    if not (torch.backends.mkldnn.is_available() and all(map(_is_known, layers))):
        return network
    weights = {id(weight): weight for weight in (*network.parameters(), *network.buffers())}
    network = copy.deepcopy(network, weights)
    for parent in list(network.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) in _REPLACED:
                setattr(parent, name, _REPLACED[type(layer)](layer))
    for block in network.modules():
        if isinstance(block, nn.Sequential):
            _fuse(block)
    if type(decoder := getattr(network, "decoder", None)).__name__ == "UNetDecoder":
        network.decoder = _Decoder(decoder)
    return network


@contextmanager
def slabs_run_by(parallel_map: ParallelMap) -> Iterator[None]:
    """A context in which the calling thread's networks compute their slabs through the map function `parallel_map`."""
    before = _map.set(parallel_map)
    try:
        yield
    finally:
        _map.reset(before)


def _is_known(layer: Any) -> bool:
    if type(layer) is nn.Conv3d:
        return layer.padding_mode == "zeros" and not isinstance(layer.padding, str) and layer.dilation == (1, 1, 1)
    if type(layer) is nn.InstanceNorm3d:
        return not layer.track_running_stats
    return type(layer) in (nn.ConvTranspose3d, *_OTHER_LAYERS)


def _fuse(block: nn.Sequential) -> None:
    """Make each InstanceNorm after a convolution work in place, and merge any following LeakyReLU into it.

    That is safe, since nothing else reads a convolution's output in a sequence.
    """
    for place in range(1, len(block)):
        if isinstance(block[place - 1], _Convolution) and isinstance(norm := block[place], _InstanceNorm):
            norm.in_place = True
            if place + 1 < len(block) and type(following := block[place + 1]) is nn.LeakyReLU:
                norm.slope = following.negative_slope
                block[place + 1] = nn.Identity()


def _empty(batch: int, channels: int, *size: int) -> Tensor:
    """An uninitialised channels-last tensor. NumPy allocates it, since its huge pages spare most page faults."""
    return torch.from_numpy(np.empty((batch, *size, channels), np.float32)).permute(0, 4, 1, 2, 3)


def _by_slab(compute: Callable[[slice], Tensor], shape: tuple[int, ...], slabs: list[slice]) -> Tensor:
    if len(slabs) == 1:
        return compute(slabs[0])
    whole = _empty(*shape)

    def fill(planes: slice) -> None:
        whole[:, :, planes] = compute(planes)

    list(_map.get()(fill, slabs))
    return whole


class _Convolution(nn.Module):
    """A Conv3d computed slab by slab. It also takes a pair of tensors, which stands for their channels concatenated."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.settings = (layer,)  # in a tuple, so that it is not a child to be replaced
        self._ready: dict[tuple[Any, ...], tuple[list[Tensor], Tensor | None]] = {}

    def _kernels(self, is_paired: bool, channels: tuple[int, ...]) -> tuple[list[Tensor], Tensor | None]:
        """The weights for each part of the input, and the bias. Only small ones are cached: large ones would double the
        memory."""
        (layer,) = self.settings
        if (key := (is_paired, channels)) in self._ready:
            return self._ready[key]
        weight, bias = _paired(layer) if is_paired else (layer.weight, layer.bias)
        weights = weight.split(channels, 1) if len(channels) > 1 else [weight]
        kernels = [one.to(memory_format=_LAST) for one in weights], bias
        if weight.numel() <= SMALL_KERNEL:
            self._ready[key] = kernels
        return kernels

    def forward(self, x: Tensor | tuple[Tensor, ...]) -> Tensor:
        (layer,) = self.settings
        parts = x if isinstance(x, tuple) else (x,)
        batch, _, *size = parts[0].shape
        axes = zip(size, layer.padding, layer.kernel_size, layer.stride, strict=True)
        shape = batch, layer.out_channels, *((n + 2 * pad - kernel) // stride + 1 for n, pad, kernel, stride in axes)
        slabs = matrices.slabs(shape[2], max(math.prod(shape), parts[0].numel()), SLAB)
        is_paired = layer.out_channels <= NARROW and layer.stride[2] == layer.groups == 1 and shape[4] % 2 == 0
        weights, bias = self._kernels(is_paired, tuple(part.shape[1] for part in parts))
        stride = (*layer.stride[:2], 2) if is_paired else layer.stride
        padding = layer.padding if len(slabs) == 1 else (0, *layer.padding[1:])

        def planes_for(part: Tensor, planes: slice) -> Tensor:
            if len(slabs) == 1:
                return part
            start = planes.start * stride[0] - layer.padding[0]
            stop = (planes.stop - 1) * stride[0] - layer.padding[0] + layer.kernel_size[0]
            beyond = max(-start, 0), max(stop - size[0], 0)
            slab = part[:, :, max(start, 0) : stop]
            return functional.pad(slab, (0, 0, 0, 0, *beyond)) if any(beyond) else slab

        def compute(planes: slice) -> Tensor:
            total, *others = (
                torch.mkldnn_convolution(planes_for(part, planes), own, shift, padding, stride, (1, 1, 1), layer.groups)
                for part, own, shift in zip(parts, weights, (bias, None), strict=False)
            )
            for other in others:
                total += other
            return total.permute(0, 2, 3, 4, 1).reshape(batch, -1, *shape[3:], shape[1]).permute(0, 4, 1, 2, 3)

        return _by_slab(compute, shape, slabs)


def _paired(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a convolution that computes two neighbouring voxels at once, as twice the output
    channels."""
    weight = torch.cat([functional.pad(layer.weight, (0, 1)), functional.pad(layer.weight, (1, 0))])
    return weight, None if layer.bias is None else layer.bias.repeat(2)


class _Upsampling(nn.Module):
    """A transposed convolution. If its kernels do not overlap, it is one matrix product for each voxel."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.settings = (layer,)
        weight = layer.weight.permute(2, 3, 4, 1, 0).reshape(-1, layer.in_channels, 1, 1, 1)
        self._weight = weight.contiguous().to(memory_format=_LAST)
        self._bias = None if layer.bias is None else layer.bias.repeat(math.prod(layer.kernel_size))

    def forward(self, x: Tensor) -> Tensor:
        (layer,) = self.settings
        if layer.kernel_size != layer.stride or any((*layer.padding, *layer.output_padding)) or layer.groups > 1:
            return layer(x)
        batch, _, depth, height, width = x.shape
        deep, high, wide = layer.stride
        out = layer.out_channels
        whole = _empty(batch, out, depth * deep, height * high, width * wide)
        blocks = whole.permute(0, 2, 3, 4, 1).view(batch, depth, deep, height, high, width, wide * out)

        def fill(planes: slice) -> None:
            values = torch.mkldnn_convolution(
                x[:, :, planes], self._weight, self._bias, (0, 0, 0), (1, 1, 1), (1, 1, 1), 1
            )
            values = values.permute(0, 2, 3, 4, 1).reshape(batch, -1, height, width, deep, high, wide * out)
            blocks[:, planes] = values.permute(0, 1, 4, 2, 5, 3, 6)

        list(_map.get()(fill, matrices.slabs(depth, whole.numel(), SLAB)))
        return whole


class _InstanceNorm(nn.Module):
    """InstanceNorm computed slab by slab. Each slab's moments are summed in float32, and then combined in float64."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.settings = (layer,)
        self.in_place = False
        self.slope: float | None = None  # the negative slope of a LeakyReLU that is merged into this layer

    def forward(self, x: Tensor) -> Tensor:
        (layer,) = self.settings
        batch, channels, depth, height, width = x.shape
        rows = x.permute(0, 2, 3, 4, 1).contiguous().view(batch, depth * height, width * channels)
        slabs = [slice(part.start * height, part.stop * height) for part in matrices.slabs(depth, x.numel(), SLAB)]

        def moments(slab: slice) -> tuple[np.ndarray, np.ndarray]:
            part = rows[:, slab]
            mean = part.sum(1, keepdim=True).div_(part.shape[1])
            return mean.numpy(), (part - mean).square_().sum(1, keepdim=True).numpy()

        found = np.array(list(_map.get()(moments, slabs)), float)
        means, squares = found.reshape(-1, 2, batch, width, channels).swapaxes(0, 1)
        counts = np.array([slab.stop - slab.start for slab in slabs]).reshape(-1, 1, 1, 1)
        voxels = depth * height * width
        mean = (counts * means).sum((0, 2), keepdims=True) / voxels
        variance = (squares + counts * (means - mean) ** 2).sum((0, 2), keepdims=True) / voxels
        scale = (1 if layer.weight is None else layer.weight.numpy()) / np.sqrt(variance + layer.eps)
        shift = (0 if layer.bias is None else layer.bias.numpy()) - mean * scale
        factors = np.array([scale, shift], np.float32).repeat(width, 3).reshape(2, batch, 1, -1)
        scale, shift = torch.from_numpy(factors)
        result = rows if self.in_place else torch.empty_like(rows)

        def apply(slab: slice) -> None:
            torch.addcmul(shift, rows[:, slab], scale, out=result[:, slab])
            if self.slope is not None:
                functional.leaky_relu_(result[:, slab], self.slope)

        list(_map.get()(apply, slabs))
        return result.view(batch, depth, height, width, channels).permute(0, 4, 1, 2, 3)


class _Decoder(nn.Module):
    """nnU-Net's decoder without deep supervision, which frees each tensor once it is used."""

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, skips: list[Tensor]) -> Tensor:
        x: Any = skips.pop()
        for upsampling, stage in zip(self.decoder.transpconvs, self.decoder.stages, strict=True):
            x = upsampling(x), skips.pop()
            for block in stage.convs:
                x = block(x)
        return self.decoder.seg_layers[-1](x)


_REPLACED = {nn.Conv3d: _Convolution, nn.ConvTranspose3d: _Upsampling, nn.InstanceNorm3d: _InstanceNorm}
