"""Reshapes, and any other movement of entries."""

import math

import torch

from onnx_ops.layers import (
    Reindex,
    Shape,
)
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.layers.linear import (
    LinearMap,
    Reweigh,
    build,
    constant,
    reweighed,
    transposed,
)


class _Scatter(Reindex):
    """The transpose of a Reindex: `y.flat[source[i]] += x.flat[i]`."""


@build.register
def _build(layer: Reindex, source: Shape, shape: Shape) -> LinearMap:
    order = None if layer.source is None else constant(layer.source)
    scatters = isinstance(layer, _Scatter)

    def push(block: Block) -> Block:
        flat = kernels.dense(block).flatten(1)
        if order and scatters:
            flat = flat.new_zeros((len(flat), math.prod(shape))).index_add_(1, order(torch.int64, flat.device), flat)
        elif order:
            flat = flat[:, order(torch.int64, flat.device)]
        return Block.whole(flat.reshape(-1, *shape), block.variables)

    return LinearMap(push, fresh=False)


@transposed.register
def _transposed(layer: Reindex, source: Shape) -> Reindex:
    return layer if layer.source is None else _Scatter(layer.source)


@reweighed.register
def _reweighed(layer: Reindex, change: Reweigh) -> Reindex:
    return layer
