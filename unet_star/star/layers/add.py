"""The sum of two tensors. Their stars share one predicate, so equal variables mean equal values."""

from dataclasses import replace
from functools import cache

from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Add, Shape
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.chunks import Chunk
from unet_star.star.passes import is_bottleneck
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, plus, transform


@transform.register
def _transform(layer: Add, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    first, second = stars
    out = add(first, second)
    if out.remainder is not None and is_bottleneck(node):  # a box grows with each layer, and generators do not
        out = walk.with_errors(replace(out, remainder=None), out.remainder)
    return replace(
        out, drift=sum_drift(first.drift, second.drift, out.anchor) if first.drift and second.drift else None
    )


def add(first: TensorStar, second: TensorStar) -> TensorStar:
    """The exact sum of two stars over one predicate: the anchors add, and so do the generators of each variable."""
    chunks = first.chunks | second.chunks
    for key in first.chunks.keys() & second.chunks.keys():
        chunks[key] = summed(first.chunks[key], second.chunks[key])
    remainder = plus(first.remainder, second.remainder)
    return replace(first, anchor=first.anchor + second.anchor, chunks=chunks, remainder=remainder)


def summed(first: Chunk, second: Chunk) -> Chunk:
    def rule(one: Block, other: Block) -> Block:
        if other.values.numel() > one.values.numel():
            return kernels.add(other, one, second.disposable)
        return kernels.add(one, other, first.disposable)

    return first.joined([second], rule)


def sum_drift(first: Drift, second: Drift, anchor: Tensor) -> Drift:
    one, other = first.radius, second.radius
    variance = first.settled().variance + second.settled().variance
    if (shared := first.shared(first.extent())) is not None and (too := second.shared(second.extent())) is not None:
        variance.addcmul_(shared, too, value=2)
    return Drift(variance, anchor, cache(lambda: one() + other()), first.precision, is_rounding_pending=True)


@rules.value.register
def _value(layer: Add, inputs: list[Tensor], shape: Shape) -> Tensor:
    return inputs[0] + inputs[1]


@rules.reached.register
def _reached(layer: Add, touched: list[Tensor], shape: Shape) -> Tensor:
    return touched[0] | touched[1]


@rules.gains.register
def _gains(layer: Add, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [1, 1]
