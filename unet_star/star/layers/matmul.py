"""The matrix product of two tensors, as in attention."""

from dataclasses import replace

import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import MatMul, Shape
from unet_star import rounding, tuning
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.layers.add import add
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, mapped, transform


@transform.register
def _transform(layer: MatMul, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Enclose the matrix product of two stars by its linearisation at the anchors, plus a bound on the rest.

    `(a + dx)(b + dy) = ab + dx b + a dy + dx dy`. The last term is at most the product of the radii. It is also at most
    `|LᵀM|` where a row of `dx` lies in the ellipsoid `L u` and a column of `dy` in `M w`, for unit vectors `u` and `w`.
    With many generators that is far less, since no member is at a corner of all its entries.
    """
    first, second = stars
    walk.magnitudes(first)
    walk.magnitudes(second)
    a, b = first.anchor.to(first.dtype), second.anchor.to(second.dtype)
    anchor = first.anchor @ second.anchor
    left = None if first.remainder is None else first.remainder @ second.anchor.abs()
    right = None if second.remainder is None else first.anchor.abs() @ second.remainder
    tangent = add(
        mapped(first, lambda dx: torch.einsum("gbzmk,bzkn->gbzmn", dx, b), anchor, left),
        mapped(second, lambda dy: torch.einsum("bzmk,gbzkn->gbzmn", a, dy), torch.zeros_like(anchor), right),
    )
    error = first.radius @ second.radius
    if error.numel() * a.shape[3] ** 2 <= tuning.ELLIPSOID_ENTRIES:
        joint = _ellipsoids(first, 3).mT[:, :, :, None] @ _ellipsoids(second, 2)[:, :, None]
        error = error.fmin(_spectral_bound(joint).to(error))
    out = walk.with_errors(tangent, error)
    if not (first.drift and second.drift):
        return out
    return replace(out, drift=_drift(first.drift.within(first.radius), second.drift.within(second.radius), out.anchor))


def _ellipsoids(star: TensorStar, axis: int) -> Tensor:
    """An ellipsoid around each vector along `axis`: `L` such that its deviation is `L u` with `|u| <= 1`.

    In any direction `d`, `sum |d·g| <= sqrt(sum |g|) sqrt(sum (d·g)² / |g|)` over its generators (Cauchy and Schwarz).
    """
    box = (torch.zeros_like(star.anchor) if star.remainder is None else star.remainder).movedim(axis, 3).double()
    shape = box.diag_embed()
    total = box.sum(3)

    def measure(block: Block) -> None:
        vectors = kernels.dense(block).movedim((0, axis + 1), (3, 4)).double().contiguous()  # [.., generator, entry]
        lengths = vectors.norm(dim=4, keepdim=True)
        shape.add_(vectors.mT @ (vectors / lengths).nan_to_num_(0, 0, 0))
        total.add_(lengths.sum((3, 4)))

    star.each_block(measure)
    size = total[..., None, None]
    unit = (shape / size).nan_to_num_(0, 0, 0)  # its trace is 1, and a little more on its diagonal covers its rounding
    unit.diagonal(dim1=3, dim2=4).add_(rounding.SUM_ULPS * torch.finfo(torch.float32).eps)
    return torch.linalg.cholesky(unit) * size


def _spectral_bound(matrices: Tensor) -> Tensor:
    """An upper bound on each matrix's spectral norm: the 16-norm of its singular values."""
    size = torch.linalg.matrix_norm(matrices)
    unit = (matrices / size[..., None, None]).nan_to_num_(0, 0, 0)
    return torch.linalg.matrix_norm(torch.linalg.matrix_power(unit @ unit.mT, 4)).pow(1 / 8) * size


def _drift(first: Drift, second: Drift, anchor: Tensor) -> Drift:
    """The rounding error of a matrix product.

    The factors' errors add up in full, as they may be one tensor. No partial sum exceeds the product of the magnitudes.
    """
    one, other = (factor.extent() + factor.slack() for factor in (first, second))
    first.check(size := one @ other)
    left, right = _passed(first, 3, other), _passed(second, 2, one)
    deviation = left.maximum(_aligned(first, 3, second)) + right.maximum(_aligned(second, 2, first))
    deviation += rounding.UNDERFLOW
    variance = deviation.square_().addcmul_(size, size, value=rounding.roundings(one.shape[3], 1.0))
    radius = first.radius() @ other + one @ second.radius()
    return Drift(variance, anchor, lambda: radius, first.precision)


def _passed(drift: Drift, axis: int, other: Tensor) -> Tensor:
    """The standard deviation that one factor's rounding errors add to the product, whose sums run along its `axis`.

    Entries that may be equal, as those of equal tokens, share their errors; so do a Softmax's outputs, which have one
    sign, and what a cancellation left. With at most `n` in a group, the variance is at most `n` times the sum of all.
    """
    anchor, radius, variance = (part.movedim(axis, 3) for part in (drift.anchor, drift.radius(), drift.variance))
    other = other.movedim(axis, 3)
    ordered = anchor.sort(3).values.contiguous()
    span = 2 * (radius + drift.slack().movedim(axis, 3)).amax(3, keepdim=True)
    near = torch.searchsorted(ordered, ordered + span, right=True) - torch.arange(anchor.shape[3], device=anchor.device)
    limit = drift.shared_from(drift.extent().movedim(axis, 3).amax(3, keepdim=True))
    is_shared = (ordered[..., :1] >= -span) | (variance.amax(3, keepdim=True) > limit)
    group = near.amax(3, keepdim=True).masked_fill(is_shared, anchor.shape[3])
    return (variance.sqrt() @ other).fmin((group * variance @ other.square()).sqrt()).movedim(3, axis)


def _aligned(drift: Drift, axis: int, other: Drift) -> Tensor:
    """The deviation that one factor's errors add to the product if each has its entry's sign.

    That is so where all entries are multiples of one rounded number.
    """
    deviation = drift.variance.sqrt().movedim(axis, 3)
    sign = drift.anchor.sign().movedim(axis, 3)
    anchor, radius = (part.to(deviation).movedim(axis, 3) for part in (other.anchor, other.radius()))
    return (((deviation * sign.to(deviation)) @ anchor).abs() + deviation @ radius).movedim(3, axis)


@rules.value.register
def _value(layer: MatMul, inputs: list[Tensor], shape: Shape) -> Tensor:
    return inputs[0] @ inputs[1]


@rules.reached.register
def _reached(layer: MatMul, touched: list[Tensor], shape: Shape) -> Tensor:
    return touched[0].any(3, keepdim=True) | touched[1].any(2, keepdim=True)


@rules.gains.register
def _gains(layer: MatMul, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [float(other.abs().mean()) * inputs[0].shape[3] for other in reversed(inputs)]
