"""Layers with several inputs. Their stars share one predicate, so equal variables mean equal values."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from onnx_ops.layers import Shape
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.chunks import Chunk
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, plus, scaled


def add(first: TensorStar, second: TensorStar) -> TensorStar:
    """Exact: anchors add, and so do the generators of each variable."""
    chunks = first.chunks | second.chunks
    for key in first.chunks.keys() & second.chunks.keys():
        chunks[key] = _sum(first.chunks[key], second.chunks[key])
    remainder = plus(first.remainder, second.remainder)
    return replace(first, anchor=first.anchor + second.anchor, chunks=chunks, remainder=remainder)


def concat(stars: list[TensorStar], axis: int, shape: Shape) -> TensorStar:
    """Exact: each part's generators, with zeros where the other parts lie, are added."""
    chunks: dict[int, Chunk] = {}
    offset = 0
    for star in stars:
        for key, chunk in star.chunks.items():
            moved = chunk.then(partial(_embedded, axis=axis, offset=offset, shape=shape), fresh=axis == 0)
            chunks[key] = _sum(chunks[key], moved) if key in chunks else moved
        offset += star.shape[axis]
    remainder = None
    if any(star.remainder is not None for star in stars):
        remainder = torch.cat([torch.zeros_like(s.anchor) if s.remainder is None else s.remainder for s in stars], axis)
    return replace(stars[0], anchor=torch.cat([s.anchor for s in stars], axis), chunks=chunks, remainder=remainder)


def renamed(star: TensorStar, variables: int) -> TensorStar:
    """The same set over a copy of its first `variables`. Sound and looser: the copy may take the original's values."""
    offset = star.predicate.add_renamed(variables)

    def rename(block: Block) -> Block:
        return replace(block, variables=block.variables + offset)

    return replace(star, chunks={key + offset: chunk.then(rename) for key, chunk in star.chunks.items()})


def product(first: TensorStar, second: TensorStar, walk: Walk) -> TensorStar:
    """`(a + dx)(b + dy) = ab + b dx + a dy + dx dy`, and the last term is at most the product of the radii."""
    walk.magnitudes(first)
    walk.magnitudes(second)
    anchor = first.anchor * second.anchor
    tangent = add(scaled(first, second.anchor, anchor), scaled(second, first.anchor, torch.zeros_like(anchor)))
    return walk.with_errors(tangent, first.radius * second.radius)


def _sum(first: Chunk, second: Chunk) -> Chunk:
    def rule(one: Block, other: Block) -> Block:
        if other.values.numel() > one.values.numel():
            return kernels.add(other, one, second.disposable)
        return kernels.add(one, other, first.disposable)

    return first.joined([second], rule)


def _embedded(block: Block, axis: int, offset: int, shape: Shape) -> Block:
    values = kernels.unscaled(block).values
    if axis:
        return Block(block.variables, block.origins + offset * (np.arange(1, 4) == axis), values, shape)
    wide = values.new_zeros((len(block), shape[0], *block.size))
    wide[:, offset : offset + block.shape[0]] = values
    return Block(block.variables, block.origins, wide, shape)
