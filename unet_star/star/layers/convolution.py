"""Convolutions and transposed convolutions."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Conv, ConvTranspose, Shape
from unet_star.graph.rewrite import UpThenConv
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.generators.convolution import convolve
from unet_star.star.generators.stencil import stencil_of
from unet_star.star.layers.linear import (
    LinearMap,
    Reweigh,
    anchor_and_drift,
    build,
    constant,
    reweighed,
    transposed,
)


@build.register
def _build(layer: Conv | ConvTranspose, source: Shape, shape: Shape) -> LinearMap:
    stencil = stencil_of(layer)
    bias = constant(layer.bias[:, None, None, None]) if layer.bias.any() else None
    return LinearMap(
        lambda block: convolve(block, stencil, shape),
        bias,
        push_into=lambda block, window: convolve(block, stencil, shape, window),
        windows=lambda block: stencil.windows(block, shape),
    )


@transposed.register
def _transposed(layer: Conv | ConvTranspose, source: Shape) -> Conv | ConvTranspose:
    kind = ConvTranspose if isinstance(layer, Conv) else Conv
    return kind(layer.weight, np.zeros(source[0]), layer.stride, layer.dilation, layer.pad, layer.groups)


@reweighed.register
def _reweighed(layer: Conv | ConvTranspose, change: Reweigh) -> Conv | ConvTranspose:
    return replace(layer, weight=change(layer.weight))


@rules.value.register
def _fused_value(layer: UpThenConv, inputs: list[Tensor], shape: Shape) -> Tensor:
    return rules.value(layer.conv, [rules.value(layer.up, inputs, layer.middle)], shape)


@anchor_and_drift.register
def _in_two_steps(layer: UpThenConv, node: Node, anchor: Tensor, drift: Drift | None) -> tuple[Tensor, Drift | None]:
    """The anchor and drift of a fused layer, through its upsampling and then its convolution, as in the runtime."""
    up = replace(node, layer=layer.up, shape=layer.middle, folded=layer.up_arithmetic)
    return anchor_and_drift(layer.conv, replace(node, layer=layer.conv), *anchor_and_drift(layer.up, up, anchor, drift))
