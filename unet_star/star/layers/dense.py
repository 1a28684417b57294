"""A matrix on the flattened tensor."""

from dataclasses import replace

import numpy as np

from onnx_ops.layers import Dense, Shape
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.layers.linear import LinearMap, Reweigh, build, constant, reweighed, transposed


@build.register
def _build(layer: Dense, source: Shape, shape: Shape) -> LinearMap:
    matrix = constant(layer.weight.T)

    def push(block: Block) -> Block:
        weights = matrix(block.values.dtype, block.values.device)
        flat = block.values.flatten(1)
        if block.is_dense and block.scale is None and flat.count_nonzero() <= len(block):
            generator, neuron = flat.nonzero().unbind(1)  # each input of a flat box picks its own row
            values = flat.new_zeros((len(block), weights.shape[1]))
            values.index_add_(0, generator, weights[neuron] * flat[generator, neuron, None])
        else:
            values = kernels.multiply(block, weights)
        return Block.whole(values.view(-1, *shape), block.variables)

    return LinearMap(push, constant(layer.bias.reshape(shape)))


@transposed.register
def _transposed(layer: Dense, source: Shape) -> Dense:
    return Dense(layer.weight.T, np.zeros(layer.weight.shape[1]))


@reweighed.register
def _reweighed(layer: Dense, change: Reweigh) -> Dense:
    return replace(layer, weight=change(layer.weight))
