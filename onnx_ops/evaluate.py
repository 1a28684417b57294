"""What each layer kind computes, in plain torch: any dtype or device, and differentiable."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnx_ops import layers
from onnx_ops.graph import INPUT, Graph
from onnx_ops.layers import Layer, Shape


def evaluate(graph: Graph, x: Tensor) -> Tensor:
    """The graph's output for `x`, which is `[batch, channel, z, y, x]`."""
    for x in trace(graph, x):  # noqa: B007, B020
        pass
    return x


def trace(graph: Graph, x: Tensor) -> Iterator[Tensor]:
    """Yield each node's output for the batch `x`, in order. A tensor is kept only until its last reader has run."""
    last_reader = {tensor: i for i, node in enumerate(graph.nodes) for tensor in node.inputs}
    tensors = {INPUT: x}
    for i, node in enumerate(graph.nodes):
        tensors[i] = apply_layer(node.layer, [tensors[tensor] for tensor in node.inputs], node.shape)
        tensors = {tensor: value for tensor, value in tensors.items() if tensor == i or last_reader[tensor] > i}
        yield tensors[i]


def apply_layer(layer: Layer, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
    """One layer's output, `[batch, *shape]`, for its batched inputs."""
    x = inputs[0]
    match layer:
        case layers.Conv():
            return _conv(layer, x, shape)
        case layers.ConvTranspose():
            return _conv_transpose(layer, x, shape)
        case layers.Dense(weight, bias):
            return functional.linear(x.flatten(1), _like(x, weight), _like(x, bias)).reshape(len(x), *shape)
        case layers.Affine(scale, shift):
            return torch.addcmul(_like(x, shift), _like(x, scale), x)
        case layers.Resample():
            return _resample(layer, x)
        case layers.Reindex(source):
            return (x if source is None else x.flatten(1)[:, torch.tensor(source)]).reshape(len(x), *shape)
        case layers.Rounded():
            return x
        case layers.Add():
            return x + inputs[1]
        case layers.Product():
            return x * inputs[1]
        case layers.MatMul():
            return x @ inputs[1]
        case layers.Softmax(length, inner):
            return x.reshape(-1, length, inner).softmax(1).reshape(x.shape)
        case layers.Elementary(name, exponent):
            return x.pow(exponent) if name == "power" else getattr(x, name)()
        case layers.Wave(name):
            return getattr(x, name)()
        case layers.Staircase():
            return _staircase(layer, x)
        case layers.Concat(axis):
            return torch.cat(list(inputs), axis + 1)
        case layers.Relu(leak):
            return x.relu() if leak is None else torch.where(x > 0, x, _like(x, leak) * x)
        case layers.Curve():
            return _curve(layer, x)
        case layers.Normalise(groups, epsilon):
            runs = x.reshape(len(x), groups, -1)
            return functional.layer_norm(runs, runs.shape[2:], eps=epsilon).reshape(x.shape)


def _like(x: Tensor, array: np.ndarray) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=x.dtype, device=x.device)


def zero_padded(x: Tensor, before: np.ndarray, after: np.ndarray) -> Tensor:
    """`x` with that many zeros before and after each spatial axis. A negative width crops."""
    widths = np.stack([before, after], axis=1)[::-1].ravel()
    for part in (widths.clip(min=0), widths.clip(max=0)):
        x = functional.pad(x, part.tolist()) if part.any() else x
    return x


def _conv(layer: layers.Conv, x: Tensor, shape: Shape) -> Tensor:
    span = (np.array(layer.weight.shape[2:]) - 1) * layer.dilation + 1
    before = np.array(layer.pad)
    after = (np.array(shape[1:]) - 1) * layer.stride + span - before - x.shape[2:]
    if not ((before >= 0) & (after <= before) & (before - after < layer.stride)).all():
        x = zero_padded(x, before, after)
        before = before * 0
    weight, bias = _like(x, layer.weight), _like(x, layer.bias)
    return functional.conv3d(x, weight, bias, layer.stride, before.tolist(), layer.dilation, layer.groups)


def _conv_transpose(layer: layers.ConvTranspose, x: Tensor, shape: Shape) -> Tensor:
    full = functional.conv_transpose3d(
        x, _like(x, layer.weight), None, layer.stride, 0, 0, layer.groups, layer.dilation
    )
    pad = np.array(layer.pad)
    return zero_padded(full, -pad, shape[1:] + pad - full.shape[2:]) + _like(x, layer.bias).reshape(-1, 1, 1, 1)


def _resample(layer: layers.Resample, x: Tensor) -> Tensor:
    index = torch.tensor(layer.index, device=x.device)
    weight = _like(x, layer.weight).reshape(*index.shape, *[1] * (3 - layer.axis))
    total = x.index_select(layer.axis + 1, index[:, 0]) * weight[:, 0]
    for tap in range(1, index.shape[1]):
        total = torch.addcmul(total, x.index_select(layer.axis + 1, index[:, tap]), weight[:, tap])
    return total


def _staircase(layer: layers.Staircase, x: Tensor) -> Tensor:
    """Floor, ceil, round or sign of `x`, with the gradient of a ramp through the jumps for an attack to follow."""
    value = getattr(x.detach(), layer.name)()
    if not x.requires_grad:
        return value
    ramp = x
    if layer.name == "sign":
        ramp = (x / (x.detach().abs().mean((1, 2, 3, 4), keepdim=True) + 1e-30)).tanh()
    return value + (ramp - ramp.detach())


def _curve(layer: layers.Curve, x: Tensor) -> Tensor:
    match layer.name:
        case "sigmoid":
            return x.sigmoid()
        case "tanh":
            return x.tanh()
        case "elu":
            return functional.elu(x, layer.alpha)
        case "gelu":
            return functional.gelu(x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "silu":
            return functional.silu(x)
