"""InstanceNorm and GroupNorm."""

from dataclasses import replace

import torch
from torch import Tensor

from onnx_ops.layers import Normalise
from unet_star.star import kernels
from unet_star.star.block import Block
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk


def normalise_value(x: Tensor, layer: Normalise) -> Tensor:
    groups = x.view(layer.groups, -1)
    centred = groups - groups.mean(1, keepdim=True)
    return (centred * (centred.square().mean(1, keepdim=True) + layer.epsilon).rsqrt()).view(x.shape)


def normalise(star: TensorStar, layer: Normalise, walk: Walk) -> TensorStar:
    """Each generator goes through the exact derivative, and the second-order terms are enclosed.

    Write a group as `a + d` with the means taken out, `y0 = s0 a` for its normalised anchor, and `u = s0 d`. Then
    `y = (y0 + u)(1 + t)` with `1 + t = (1 + 2m + q)^(-1/2)`, `m = mean(y0 u)` and `q = mean(u²)`. By convexity,
    `t + m` lies between `-q/2` and its value at the ends of the range of `2m + q`: one variable for each group.
    What is left is `t u`, at most `|t|` times the radius of `u`.
    """
    walk.magnitudes(star)
    groups = star.anchor.view(layer.groups, -1)
    scale = (groups.var(1, correction=0, keepdim=True) + layer.epsilon).rsqrt()
    anchor = (groups - groups.mean(1, keepdim=True)) * scale
    factor, direction = scale.to(star.dtype), anchor.to(star.dtype)
    mean_radius, m_radius = torch.zeros_like(scale), torch.zeros_like(scale)

    def moments(block: Block) -> tuple[Tensor, Tensor, Tensor]:
        """`s0 g` as `[n, groups, entries]`, its mean, and its `m`."""
        u = kernels.dense(block).view(len(block), layer.groups, -1) * factor
        return u, u.mean(2, keepdim=True), torch.einsum("nge,ge->ng", u, direction)[..., None] / u.shape[2]

    def measure(block: Block) -> None:
        _, mean, m = moments(block)
        mean_radius.add_(mean.abs().sum(0))
        m_radius.add_(m.abs().sum(0))

    def derivative(block: Block) -> Block:
        u, mean, m = moments(block)
        return Block.whole(u.sub_(mean).addcmul_(m, direction, value=-1).view(-1, *star.shape), block.variables)

    star.each_block(measure)
    remainder = None
    if star.remainder is not None:
        box = star.remainder.view_as(groups) * scale
        box_mean, box_m = box.mean(1, keepdim=True), (box * anchor.abs()).mean(1, keepdim=True)
        remainder = (box + box_mean + box_m * anchor.abs()).view(star.shape)
        mean_radius, m_radius = mean_radius + box_mean, m_radius + box_m
    u_radius = star.radius.view_as(groups) * scale
    q = u_radius.square().mean(1, keepdim=True)  # taking out the mean only shortens a vector
    ends = torch.stack([(-2 * m_radius).maximum(layer.epsilon * scale.square() - 1), 2 * m_radius + q])
    t_ends = (1 + ends).rsqrt() - 1
    least, most = -q / 2, (t_ends + ends / 2).amax(0)
    chunks = {key: chunk.then(derivative, fresh=True) for key, chunk in star.chunks.items()}
    stretches = torch.diag((most - least)[:, 0] / 2)[..., None].to(direction) * direction
    chunks |= walk.born(Block.whole(stretches.view(-1, *star.shape), star.predicate.add_free(layer.groups)))
    out = replace(star, anchor=(anchor * (1 + (least + most) / 2)).view(star.shape), chunks=chunks, remainder=remainder)
    return walk.with_errors(out, (t_ends.abs().amax(0) * (u_radius + mean_radius)).view(star.shape))
