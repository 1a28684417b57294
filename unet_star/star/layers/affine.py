"""A scale and a shift for each entry."""

from dataclasses import replace

from onnx_ops.layers import Affine, Shape
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.layers.linear import LinearMap, Reweigh, build, constant, reweighed, transposed


@build.register
def _build(layer: Affine, source: Shape, shape: Shape) -> LinearMap:
    scale = constant(layer.scale)

    def push(block: Block) -> Block:
        factor = scale(block.values.dtype, block.values.device)
        if factor[0].numel() == 1:
            return replace(block, values=block.values * factor)
        return kernels.unscaled(block.scaled(factor.expand(shape).contiguous()))

    return LinearMap(push, constant(layer.shift))


@transposed.register
def _transposed(layer: Affine, source: Shape) -> Affine:
    return layer


@reweighed.register
def _reweighed(layer: Affine, change: Reweigh) -> Affine:
    return replace(layer, scale=change(layer.scale))
