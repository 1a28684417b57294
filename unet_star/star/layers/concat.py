"""Tensors joined along one axis."""

import math
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import (
    Concat,
    Shape,
)
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.chunks import Chunk
from unet_star.star.layers.add import summed
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, transform


@transform.register
def _transform(layer: Concat, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Concatenate stars exactly: each part's generators are padded with zeros where the other parts lie, and added."""
    chunks: dict[int, Chunk] = {}
    axis = layer.axis
    shape = node.shape
    offset = 0
    for star in stars:
        for key, chunk in star.chunks.items():
            moved = chunk.then(partial(_embedded, axis=axis, offset=offset, shape=shape), fresh=axis == 0)
            chunks[key] = summed(chunks[key], moved) if key in chunks else moved
        offset += star.shape[axis]
    remainder = None
    if any(star.remainder is not None for star in stars):
        remainder = torch.cat([torch.zeros_like(s.anchor) if s.remainder is None else s.remainder for s in stars], axis)
    anchor = torch.cat([s.anchor for s in stars], axis)
    drifts = [s.drift for s in stars if s.drift]
    drift = joined_drift(drifts, axis, anchor) if drifts else None
    return replace(stars[0], anchor=anchor, chunks=chunks, remainder=remainder, drift=drift)


def joined_drift(parts: list[Drift], axis: int, anchor: Tensor) -> Drift:
    radii = [part.radius for part in parts]
    variance = torch.cat([part.variance for part in parts], axis)
    radius = cache(lambda: torch.cat([one() for one in radii], axis))
    return Drift(variance, anchor, radius, parts[0].precision, any(part.is_rounding_pending for part in parts))


def renamed(star: TensorStar, variables: int) -> TensorStar:
    """The star over a fresh, independent copy of its first `variables`.

    This is sound and looser, since the copy may take the original's values.
    """
    offset = star.predicate.add_renamed(variables)

    def rename(block: Block) -> Block:
        return replace(block, variables=block.variables + offset)

    return replace(star, chunks={key + offset: chunk.then(rename) for key, chunk in star.chunks.items()})


def _embedded(block: Block, axis: int, offset: int, shape: Shape) -> Block:
    values = kernels.unscaled(block).values
    if axis:
        return Block(block.variables, block.origins + offset * (np.arange(1, 4) == axis), values, shape)
    wide = values.new_zeros((len(block), shape[0], *block.size))
    wide[:, offset : offset + block.shape[0]] = values
    return Block(block.variables, block.origins, wide, shape)


@rules.value.register
def _value(layer: Concat, inputs: list[Tensor], shape: Shape) -> Tensor:
    return torch.cat(inputs, layer.axis)


@rules.reached.register
def _reached(layer: Concat, touched: list[Tensor], shape: Shape) -> Tensor:
    return torch.cat(touched, layer.axis)


@rules.gains.register
def _gains(layer: Concat, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [part.numel() / math.prod(shape) for part in inputs]
