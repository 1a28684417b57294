"""InstanceNorm and GroupNorm."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Normalise, Shape
from unet_star import rounding
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.chunks import Chunk
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, transform


@transform.register
def _transform(layer: Normalise, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Enclose a normalisation: each generator goes through the exact derivative, and second-order terms are bounded.

    In a group, let `y` be the normalised anchor, `s` its scale and `u` the deviation times `s`. The output is
    `(y + u - mean(u))(1 + t)`, where `1 + t = (1 + 2m + q)^(-1/2)`, `m = mean(y u)` and `0 <= q <= mean(u²)`. To first
    order `t = -m`; by convexity `t + m` lies between `-q/2` and its largest value at the ends of the range of `2m + q`.
    That leaves `y (t + m)`, `t mean(u)`, `t u`, and the old remainder's part in `m` and the mean. Each is a sum of
    fixed tensors times numbers of known size: the terms that matter get a variable, and the rest join the remainder.
    """
    (star,) = stars
    walk.magnitudes(star)
    y, scale = standardised(star.anchor, layer)  # [groups, entries], [groups, 1]
    factor, direction = scale.to(star.dtype), y.to(star.dtype)
    mean_radius, m_radius = torch.zeros_like(scale), torch.zeros_like(scale)
    sizes: list[tuple[np.ndarray, Tensor]] = []

    probes = torch.stack([factor.expand_as(y), factor * direction], 1) / y.shape[1]

    def moments(block: Block) -> tuple[Tensor, ...]:
        """The block's generators as `[n, groups, entries]`, and each one's part in `mean(u)` and in `m`."""
        generators = kernels.dense(block).view(len(block), layer.groups, -1)
        return generators, *(probes @ generators.permute(1, 2, 0)).permute(2, 0, 1).split(1, 2)

    def measure(block: Block) -> None:
        generators, mean, m = moments(block)
        mean_radius.add_(mean.abs().sum(0))
        m_radius.add_(m.abs().sum(0))
        sizes.append((block.variables, generators.abs().mean(2) * factor.T))

    def derivative(block: Block) -> Block:
        generators, mean, m = moments(block)
        moved = (generators * factor).sub_(mean).addcmul_(m, direction, value=-1)
        return Block.whole(moved.view(-1, *star.shape), block.variables)

    u_radius = star.radius.view_as(y) * scale
    star.each_block(measure)
    remainder = torch.zeros_like(y) if star.remainder is None else star.remainder.view_as(y) * scale
    box_mean, box_m = remainder.mean(1, keepdim=True), (remainder * y.abs()).mean(1, keepdim=True)
    mean_radius, m_radius = mean_radius + box_mean, m_radius + box_m
    q = u_radius.square().mean(1, keepdim=True)
    ends = torch.stack([(-2 * m_radius).maximum(layer.epsilon * scale.square() - 1), 2 * m_radius + q]).double()
    t_ends = (1 + ends).rsqrt() - 1
    least, most = -q / 2, (t_ends + ends / 2).amax(0).to(q)
    t = t_ends.abs().amax(0).to(q)

    products = _products(star, sizes, t, (t * scale).to(factor), walk)
    covered = replace(star, chunks=products, remainder=None).radius.view_as(y)
    remainder += (t * u_radius - covered).clamp(min=0)
    chunks = {key: chunk.then(derivative, fresh=True) for key, chunk in star.chunks.items()} | products
    for error in (y * ((most - least) / 2 + box_m), (t * mean_radius + box_mean).expand_as(y)):
        groups = walk.worth_variables(error.abs().mean(1) / layer.groups)
        variables = star.predicate.add_free(len(groups))
        chunks |= walk.born_from(variables, star, partial(_of_groups, error.to(factor), groups, variables, star.shape))
        remainder += error.abs().index_fill(0, groups, 0)
    anchor = (y * (1 + (least + most) / 2)).view(star.shape)
    drift = None
    if star.drift:
        radius = (u_radius + mean_radius) * (1 + t) + y.abs() * (t + (least + most).abs() / 2)
        drift = normalise_drift(star.drift.within(star.radius), layer, anchor, radius, scale * (1 + t))
    out = replace(star, anchor=anchor, chunks=chunks, remainder=remainder.view(star.shape), drift=drift)
    means = [float(size.mean(1).sum()) for _, size in sizes]
    return walk.without_faint(out, dict(zip(star.chunks, means, strict=True)))


def normalise_drift(
    drift: Drift, layer: Normalise, anchor: Tensor, radius: Tensor, scale: Tensor, own_sums: tuple[int, ...] = ()
) -> Drift:
    """The rounding error after a normalisation, whose output is within `radius` of `anchor`.

    Incoming errors are multiplied by the largest `scale`. The mean and the variance are long sums, whose terms may well
    be equal. The mean's error is relative to the mean magnitude. The variance's is relative to itself, or to the mean
    square if it is taken in one pass, and half of it reaches each output.

    The slack counts each variance twice, for the runtime and for our own pass. If that pass adds in shorter
    `own_sums`, the mean of both counts.
    """
    extent = drift.extent().view_as(radius)
    scale, radius = scale.to(drift.variance), radius.to(drift.variance)
    drift.check(extent, 4 * extent.shape[1] * float(extent.max()))
    size = anchor.view_as(radius).to(radius).abs() + radius
    count = sum_roundings(layer, extent.shape[1])
    count = (count + min(count, sum_roundings(replace(layer, sums=own_sums), extent.shape[1]))) / 2
    squares = extent.mul_(scale).square_()
    mean_square = squares.mean(1, keepdim=True)
    passed = drift.variance.view_as(size) * scale**2
    size = size.square_()
    # Each entry's error also reaches all others, through the mean and the variance.
    passed += (passed.mean(1, keepdim=True) + size * (passed * size).mean(1, keepdim=True)) / size.shape[1]
    of_variance = size.mul_(scale_variance(layer, mean_square))
    variance = of_variance.add_(mean_square).mul_(count).add_(squares).add_(passed)
    radius = radius.view_as(anchor)
    allowance = rounding.allowance_after(drift.allowance, count, float(variance.mean()))
    return Drift(
        variance.view_as(anchor), anchor, lambda: radius, drift.precision, is_rounding_pending=True, allowance=allowance
    )


def scale_variance(layer: Normalise, mean_square: Tensor) -> Tensor:
    """The relative rounding variance of each group's scale, in units of `sum_roundings`.

    `mean_square` is that of the group's entries times the scale.
    """
    return (1 + 3 * mean_square).square() / 4 if layer.one_pass else torch.full_like(mean_square, 1 / 4)


def sum_roundings(layer: Normalise, entries: int) -> float:
    """The variance that the runtime's sums add to the mean of so many `entries`, for each unit of its mean square."""
    in_one = rounding.roundings(entries, 1.0)
    in_turn = rounding.SHARED_MEAN * sum(rounding.roundings(terms, 1.0) for terms in layer.sums)
    return (min(in_one, in_turn) if layer.sums else in_one) / 3


def _products(
    star: TensorStar, sizes: list[tuple[np.ndarray, Tensor]], t: Tensor, factor: Tensor, walk: Walk
) -> dict[int, Chunk]:
    """New generators for the terms `t u`: one for each pair of a generator and a group that is large enough."""
    if not sizes:
        return {}
    chosen = walk.worth_variables((torch.cat([size for _, size in sizes]) * t.T / len(t)).flatten())
    position, group = np.divmod(chosen.numpy(force=True), len(t))
    variables = star.predicate.add_free(len(chosen))
    chunks = dict[int, Chunk]()
    start = 0
    for chunk, (own, _) in zip(star.chunks.values(), sizes, strict=True):
        here = (start <= position) & (position < start + len(own))
        make = partial(_restricted, chunk, factor, own[position[here] - start], group[here], variables[here])
        chunks |= walk.born_from(variables[here], star, make)
        start += len(own)
    return chunks


def _restricted(
    chunk: Chunk, factor: Tensor, sources: np.ndarray, groups: np.ndarray, variables: np.ndarray, part: slice
) -> Block:
    block = chunk.get({})
    block = kernels.unscaled(block.take(np.searchsorted(block.variables, sources[part])))
    values = block.values.view(len(block), len(factor), -1) * torch.diag(factor[:, 0])[groups[part], :, None]
    return replace(block, variables=variables[part], values=values.view_as(block.values))


def _of_groups(error: Tensor, groups: Tensor, variables: np.ndarray, shape: Shape, part: slice) -> Block:
    only = torch.nn.functional.one_hot(groups[part], len(error)).to(error)
    return Block.whole((only[..., None] * error).view(-1, *shape), variables[part])


def standardised(x: Tensor, layer: Normalise) -> tuple[Tensor, Tensor]:
    """The normalised groups, `[groups, entries]`, and the scale of each."""
    groups = x.reshape(layer.groups, -1)
    centred = groups - groups.mean(1, keepdim=True)
    scale = (centred.square().mean(1, keepdim=True) + layer.epsilon).rsqrt()
    return centred * scale, scale


@rules.value.register
def _value(layer: Normalise, inputs: list[Tensor], shape: Shape) -> Tensor:
    return standardised(inputs[0], layer)[0].view(shape)


@rules.reached.register
def _reached(layer: Normalise, touched: list[Tensor], shape: Shape) -> Tensor:
    return touched[0].any().expand(shape)


@rules.gains.register
def _gains(layer: Normalise, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [float(standardised(inputs[0], layer)[1].mean())]
