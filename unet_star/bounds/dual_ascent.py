"""Many LPs over one predicate at once, by ascent on their duals."""

import ctypes
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from star_check.crossings import SHARPNESSES
from unet_star import native, rounding
from unet_star.bounds.lagrangian import Bound, Dual, Multipliers
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.clock import Clock
from unet_star.star.predicate import Crossings, Rows

TILE = 8


def minimise(
    net: Relaxation,
    domains: Domains,
    goals: Rows,
    steps: int,
    clock: Clock,
    start: Multipliers | None = None,
    rate: float = 0.4,
) -> Bound:
    """Lower bounds on the largest row of each goal `goals[d, r, :]` on domain `d`, by dual ascent.

    The ascent stops early once the bounds are positive.
    """
    clock.check()
    if native.serves(goals.weights):
        bound = _compiled(net, domains, goals, steps, rate, start, detailed=True)
        return replace(bound, value=_finite(bound.value), last=_finite(bound.last))
    dual = Dual(net, domains, goals, start)
    best, last = _ascend(dual, steps, rate, clock)
    dual.forward()
    return Bound(best, last, dual.cost, dual.point, dual.inputs, dual.multipliers)


def lower_bounds(net: Relaxation, domains: Domains, goals: Rows, steps: int | None, clock: Clock) -> Tensor:
    """Only the lower bounds of `minimise`, as `[domains, goals]`, with the larger step size that suits a few steps.

    If `steps` is None there is no ascent. The bound is then the best under a few fixed choices of α, which `star_check`
    tries too, so that a certificate need not store them.
    """

    def values(steps: int, start: Multipliers | None) -> Tensor:
        clock.check()
        if not native.serves(goals.weights):
            return _ascend(Dual(net, domains, goals, start), steps, 0.7, clock)[0]
        return _finite(_compiled(net, domains, goals, steps, 0.7, start, detailed=False).value)

    if steps is not None:
        return values(steps, None)
    assert not net.predicate.halfspaces, "the fixed lines have no multipliers for halfspaces"
    return torch.stack([values(0, None if k == 1 else _sharpened(domains, goals, k)) for k in SHARPNESSES]).amax(0)


def _ascend(dual: Dual, steps: int, rate: float, clock: Clock) -> tuple[Tensor, Tensor]:
    """Take up to `steps` steps, each of which gives a valid bound. Return the best bounds, and the last."""
    best = last = _finite(dual.backward())
    for step in range(steps):
        clock.check()
        if (best > 0).all():
            break
        dual.forward()
        dual.ascend(rate * (1 - 0.9 * step / steps))
        last = _finite(dual.backward())
        best = best.maximum(last)
    return best, last


def _sharpened(domains: Domains, goals: Rows, sharpness: float) -> Multipliers:
    """Multipliers for one-row goals, whose α are the chords' slopes moved away from 1/2 by the factor `sharpness`."""
    *batch, _, width = goals.weights.shape
    chord = (domains.upper / (domains.upper - domains.lower))[:width].nan_to_num(0).clamp(0, 1)
    slopes = (0.5 + sharpness * (chord - 0.5)).clamp(0, 1)
    zero = chord.new_zeros((1, *batch))
    splits = zero.expand(0 if domains.side is None else width, *batch)
    return Multipliers(slopes[..., None].expand(width, *batch), splits, zero[:0], zero + 1)


def _finite(bounds: Tensor) -> Tensor:
    """The bounds with NaN and infinities replaced by minus infinity, since an overflow proves nothing."""
    return bounds.nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def _compiled(
    net: Relaxation, domains: Domains, goals: Rows, steps: int, rate: float, start: Multipliers | None, detailed: bool
) -> Bound:
    weights = goals.weights.contiguous()
    *batch, conjuncts, width = weights.shape
    ranges = [None if t is None else t[:width].contiguous() for t in (domains.lower, domains.upper, domains.side)]
    assert len(domains) == batch[0] and domains.lower.dtype == net.slope.dtype == weights.dtype
    heights = [width] * 4 + [
        0 if domains.side is None else width,
        len(net.predicate.halfspaces.limit) if net.predicate.halfspaces else 0,
        conjuncts,
    ]
    state = [weights.new_empty((height * detailed, *batch)) for height in heights]
    if start:
        state[3:] = [tensor.clone(memory_format=torch.contiguous_format) for tensor in start.tensors()]
    offsets = (goals.anchor - goals.noise).double().contiguous()
    best, last = offsets.new_empty((2, *batch))
    sizes = (*batch, conjuncts, width, steps, start is not None, round(1000 * rate), rounding.SUM_ULPS)
    job = native.record(*sizes, *ranges, weights, offsets, best, last, *(t if t.numel() else None for t in state))
    native.call("minimise", weights, _network(net), job)
    return Bound(best, last, state[0], state[1], state[2], Multipliers(*state[3:]))


_networks: WeakKeyDictionary[Relaxation, tuple[ctypes.Array, object]] = WeakKeyDictionary()
_tiles: WeakKeyDictionary[Crossings, tuple[Tensor, Tensor, Tensor]] = WeakKeyDictionary()


def _network(net: Relaxation) -> ctypes.Array:
    if net not in _networks:
        blocks, cuts = net.predicate.crossings, net.predicate.halfspaces
        layers = native.record(
            *(field for block in blocks for field in (block.start, len(block.lower), *_tiled(block)))
        )
        halfspaces: list[native.Field] = [0, None, None, None, None, None]
        if cuts:
            places = (np.array(array, np.int64) for array in (cuts.matrix.indptr, cuts.matrix.indices))
            halfspaces = [
                len(cuts.limit),
                *places,
                *(torch.tensor(a).to(net.slope) for a in (cuts.matrix.data, cuts.limit, cuts.projection.data)),
            ]
        columns = net.anchor, net.noise, net.slope, net.inverse_gap
        _networks[net] = native.record(layers, len(blocks), *columns, *halfspaces), (layers, halfspaces)
    return _networks[net][0]


def _tiled(block: Crossings) -> tuple[Tensor, Tensor, Tensor]:
    """A layer's weights as block-sparse tiles: where each band of rows starts, each tile's column, and the tiles.

    Neurons far apart do not interact, so in a large predicate most tiles are zero.
    """
    if block not in _tiles:
        rows, columns = block.inputs.weights.shape
        padded = torch.nn.functional.pad(block.inputs.weights, (0, -columns % TILE, 0, -rows % TILE))
        bands = padded.view(-1, TILE, padded.shape[1])
        used = bands.abs().amax(1).view(len(bands), -1, TILE).amax(2) != 0
        first = torch.nn.functional.pad(used.sum(1).cumsum(0), (1, 0))
        tiles = bands.view(len(bands), TILE, -1, TILE).transpose(1, 2)[used]
        _tiles[block] = first, TILE * used.nonzero()[:, 1].contiguous(), tiles.contiguous()
    return _tiles[block]
