"""Linear layers. Each is exact: it maps the anchor with its bias and every generator without."""

from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor

from onnx_ops.layers import Linear, Shape
from unet_star.graph.rewrite import UpThenConv
from unet_star.star.focus import Focus
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block, Window
from unet_star.star.linear_maps import LinearMap, build, transposed, with_absolute_weights
from unet_star.star.tensor_star import TensorStar


def linear(star: TensorStar, layer: Linear, shape: Shape, focus: Focus | None = None) -> TensorStar:
    """The remainder is a box, and the map with absolute weights takes a box to one around its image.

    Given a `focus`, the generators are right only there.
    """
    rule = _map_of(layer, star.shape, shape, absolute=False)
    push = partial(_push_within, focus, rule, shape) if focus and rule.windows else rule.push
    chunks = {key: chunk.then(push, rule.fresh) for key, chunk in star.chunks.items()}
    remainder = None if star.remainder is None else spread(star.remainder, layer, shape)
    return replace(star, anchor=apply(star.anchor, layer, shape), chunks=chunks, remainder=remainder)


def _push_within(focus: Focus, rule: LinearMap, shape: Shape, block: Block) -> Block:
    assert rule.windows and rule.push_into
    meeting, window = focus.clip(rule.windows(block))
    if not len(meeting):  # a block is never empty, so one generator stays, as a zero
        return Block(block.variables[:1], block.origins[:1] * 0, block.values.new_zeros((1, shape[0], 1, 1, 1)), shape)
    return rule.push_into(block if len(meeting) == len(block) else block.take(meeting), window)


def apply(tensor: Tensor, layer: Linear, shape: Shape) -> Tensor:
    """The layer's value on one tensor."""
    if isinstance(layer, UpThenConv):
        return apply(apply(tensor, layer.up, layer.middle), layer.conv, shape)
    block = Block.whole(tensor[None])
    rule = _map_of(layer, block.shape, shape, absolute=False)
    value = kernels.dense(rule.push(block))[0]
    return value if rule.bias is None else value.add_(rule.bias(value.dtype, value.device))


def spread(radius: Tensor, layer: Linear, shape: Shape) -> Tensor:
    """How far each output can move when each input moves by at most `radius`."""
    block = Block.whole(radius[None])
    return kernels.dense(_map_of(layer, block.shape, shape, absolute=True).push(block))[0]


def push_into(block: Block, layer: Linear, shape: Shape, window: Window) -> Block:
    """A part of the block's image, without the bias."""
    rule = _map_of(layer, block.shape, shape, absolute=False)
    return rule.push_into(block, window) if rule.push_into else kernels.cut(rule.push(block), window)


def pull(block: Block, layer: Linear, source: Shape) -> Block:
    """Rows over the layer's output as rows over its input."""
    known = _transposes.setdefault(layer, {})
    if source not in known:
        known[source] = build(transposed(layer, source), block.shape, source)
    return known[source].push(block)


_transposes: WeakKeyDictionary[Linear, dict[Shape, LinearMap]] = WeakKeyDictionary()
_maps: WeakKeyDictionary[Linear, dict[tuple[Shape, Shape, bool], LinearMap]] = WeakKeyDictionary()


def _map_of(layer: Linear, source: Shape, shape: Shape, absolute: bool) -> LinearMap:
    known = _maps.setdefault(layer, {})
    if (source, shape, absolute) not in known:
        known[source, shape, absolute] = build(with_absolute_weights(layer) if absolute else layer, source, shape)
    return known[source, shape, absolute]
