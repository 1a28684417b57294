"""The rules that all linear layer kinds share. Each kind gives a map on blocks, a transpose, and a reweighted copy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, singledispatch
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from onnx_ops.arithmetic import weight_rows
from onnx_ops.graph import Node
from onnx_ops.layers import ConvTranspose, Linear, Resample, Shape
from unet_star import rounding
from unet_star.star import rules
from unet_star.star.averaging import shared_weights
from unet_star.star.drift import Drift
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block, Window
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, transform

Push = Callable[[Block], Block]
Constant = Callable[[torch.dtype, torch.device], Tensor]
Reweigh = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class LinearMap:
    """A linear layer's action on blocks of generators."""

    push: Push
    bias: Constant | None = None  # broadcasts to the output
    fresh: bool = True  # `push` allocates its result
    push_into: Callable[[Block, Window], Block] | None = None  # computes only these windows
    windows: Callable[[Block], Window] | None = None  # those that `push` would fill


@singledispatch
def build(layer: Linear, source: Shape, shape: Shape) -> LinearMap:
    rules.refuse(layer)


@singledispatch
def transposed(layer: Linear, source: Shape) -> Linear:
    rules.refuse(layer)


@singledispatch
def reweighed(layer: Linear, change: Reweigh) -> Linear:
    rules.refuse(layer)


def constant(array: np.ndarray) -> Constant:
    return cache(lambda dtype, device: torch.tensor(np.ascontiguousarray(array), dtype=dtype, device=device))


@transform.register
def _transform(layer: Linear, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Map a star through a linear layer, exactly: the anchor with the bias, and every generator without.

    The generators are right only in the focus. The remainder is a box, and the map with absolute weights takes a box to
    one around its image.
    """
    (star,) = stars
    shape = node.shape
    rule = _map_of(layer, star.shape, shape)
    push = partial(_push_within, walk, walk.tensor, rule, shape) if rule.windows else rule.push
    chunks = {key: chunk.then(push, rule.fresh) for key, chunk in star.chunks.items()}
    remainder = None if star.remainder is None else spread(star.remainder, layer, shape)
    anchor, drift = anchor_and_drift(layer, node, star.anchor, star.drift)
    return replace(star, anchor=anchor, chunks=chunks, remainder=remainder, drift=drift)


def _push_within(walk: Walk, tensor: int, rule: LinearMap, shape: Shape, block: Block) -> Block:
    """Map a block through the layer, computing only what lies in the tensor's current focus.

    The focus only shrinks, so a block that is recomputed later may hold less than it first did.
    """
    if not (focus := walk.focus.get(tensor)):
        return rule.push(block)
    assert rule.windows and rule.push_into
    meeting, window = focus.clip(rule.windows(block))
    if not len(meeting):  # a block is never empty, so one generator stays, as a zero
        return Block(block.variables[:1], block.origins[:1] * 0, block.values.new_zeros((1, shape[0], 1, 1, 1)), shape)
    return rule.push_into(block if len(meeting) == len(block) else block.take(meeting), window)


@singledispatch
def anchor_and_drift(layer: Linear, node: Node, anchor: Tensor, drift: Drift | None) -> tuple[Tensor, Drift | None]:
    """The anchor after a linear layer, and the drift after it if one is given.

    The variances of incoming errors add up by the squared weights. Each step of a sum adds an error relative to its
    partial sum. A partial sum has a part of random sign, whose square is about the sum of its terms' squares, and a
    part that grows evenly towards the output. That is the anchor plus the deviation from it, whose square is at most
    `terms` times the sum of its terms' squares (Cauchy and Schwarz).
    """
    out = rules.value(layer, [anchor], node.shape)
    if drift is None:
        return out, None
    sums = _sums_of(layer)
    arithmetic = node.arithmetic
    radius = drift.radius
    out_radius = cache(lambda: spread(radius(), layer, node.shape))
    if not arithmetic.terms:
        return out, replace(
            drift, variance=_mapped(drift.variance, layer, node.shape, _squared), anchor=out, radius=out_radius
        )
    extent = drift.extent()
    count = rounding.roundings(arithmetic.terms, sums.repeats)
    drift.check(extent, arithmetic.stretch)
    passed = torch.zeros_like(extent) if isinstance(layer, Resample) else drift.variance
    inner = passed.addcmul(extent, extent, value=count * (0.5 + rounding.SORTED_TERMS * sums.order))
    inner.addcmul_(radius(), radius(), value=count * arithmetic.terms / 3)
    variance = _mapped(inner, layer, node.shape, _squared)
    size = out.to(inner)
    if isinstance(layer, Resample):  # where an image is flat, neighbours have one error, which no average shrinks
        variance += spread(drift.variance.sqrt(), layer, node.shape).square_()
        if layer.is_cubic:
            variance += _mapped(extent.square(), layer, node.shape, np.ones_like) * rounding.CUBIC_WEIGHTS**2
    else:
        if sums.shared:
            variance += spread(drift.settled().variance, sums.shared, node.shape)
        if (shared := drift.shared(extent)) is not None:
            variance = variance.maximum(_mapped(shared, layer, node.shape, np.positive).square_())
    floor = rounding.underflow(arithmetic.stretch)
    fixed = count * rounding.FOLDED_CONSTANTS * arithmetic.constants + floor * floor
    variance.addcmul_(size, size, value=count / 3).add_(torch.from_numpy(fixed).to(variance))
    return out, Drift(variance, out, out_radius, drift.precision, allowance=drift.allowance)


@dataclass(frozen=True)
class _Sums:
    """The properties of a linear layer's sums that decide their rounding error."""

    repeats: float  # the share of one output's weights that equal another
    order: float  # the mean square of the weights' own partial sums, over the sum of their squares
    shared: Linear | None  # if some of its sums average: the layer with the weights of `shared_weights`


def _sums_of(layer: Linear) -> _Sums:
    if layer not in _sums:
        rows = weight_rows(layer)
        rows = rows / np.abs(rows).max(1, keepdims=True).clip(min=np.finfo(float).tiny)
        order = np.square(rows.cumsum(1)).mean(1) / np.square(rows).sum(1).clip(min=1)
        sizes = np.sort(np.abs(rows).astype(np.float32), 1)
        used = np.count_nonzero(sizes, axis=1).clip(min=1)
        repeats = np.count_nonzero((sizes[:, 1:] == sizes[:, :-1]) & (sizes[:, 1:] > 0), axis=1) / (used - 1).clip(
            min=1
        )
        is_pool = getattr(layer, "terms", 0) > 0
        extra = shared_weights(layer)
        shared = None if extra is None else reweighed(layer, lambda _: extra)
        _sums[layer] = _Sums(1.0 if is_pool else float(repeats.max()), float(order.max()), shared)
    return _sums[layer]


@rules.value.register
def _value(layer: Linear, inputs: list[Tensor], shape: Shape) -> Tensor:
    rule = _map_of(layer, (block := Block.whole(inputs[0][None])).shape, shape)
    value = kernels.dense(rule.push(block))[0]
    return value if rule.bias is None else value.add_(rule.bias(value.dtype, value.device))


@rules.reached.register
def _reached(layer: Linear, touched: list[Tensor], shape: Shape) -> Tensor:
    return _mapped(touched[0].float(), layer, shape, _used) != 0


@rules.gains.register
def _gains(layer: Linear, inputs: list[Tensor], shape: Shape) -> list[float]:
    phases = math.prod(layer.stride) if isinstance(layer, ConvTranspose) else 1
    return [float(np.abs(weight_rows(layer)).sum(1).mean()) / phases]


def spread(radius: Tensor, layer: Linear, shape: Shape) -> Tensor:
    """How far each output of a linear layer can move when each input moves by at most `radius`."""
    return _mapped(radius, layer, shape, np.abs)


def reached_by_any_weight(touched: Tensor, layer: Linear, shape: Shape) -> Tensor:
    """A mask of the outputs that have a weight on some input in the mask `touched`, even if that weight is zero."""
    return _mapped(touched.float(), layer, shape, np.ones_like) != 0


def push_into(block: Block, layer: Linear, shape: Shape, window: Window) -> Block:
    """The block mapped through a linear layer without its bias, computed only in these windows."""
    rule = _map_of(layer, block.shape, shape)
    return rule.push_into(block, window) if rule.push_into else kernels.cut(rule.push(block), window)


def pull(block: Block, layer: Linear, source: Shape) -> Block:
    """Pull rows over a linear layer's output back to rows over its input, by the layer's transpose."""
    known = _transposes.setdefault(layer, {})
    if source not in known:
        known[source] = build(transposed(layer, source), block.shape, source)
    return known[source].push(block)


def _squared(weight: np.ndarray) -> np.ndarray:
    return np.square(weight).clip(min=np.finfo(np.float32).tiny) * (weight != 0)


def _used(weight: np.ndarray) -> np.ndarray:
    return 1.0 * (weight != 0)


def _mapped(tensor: Tensor, layer: Linear, shape: Shape, change: Reweigh) -> Tensor:
    block = Block.whole(tensor[None])
    return kernels.dense(_map_of(layer, block.shape, shape, change).push(block))[0]


_sums: WeakKeyDictionary[Linear, _Sums] = WeakKeyDictionary()
_transposes: WeakKeyDictionary[Linear, dict[Shape, LinearMap]] = WeakKeyDictionary()
_maps: WeakKeyDictionary[Linear, dict[tuple[Shape, Shape, Reweigh | None], LinearMap]] = WeakKeyDictionary()


def forget_kernels() -> None:
    """Free the weights that were prepared for each layer's kernels. They are prepared again when they are needed."""
    _maps.clear()
    _transposes.clear()


def _map_of(layer: Linear, source: Shape, shape: Shape, change: Reweigh | None = None) -> LinearMap:
    known = _maps.setdefault(layer, {})
    if (source, shape, change) not in known:
        known[source, shape, change] = build(reweighed(layer, change) if change else layer, source, shape)
    return known[source, shape, change]
