"""Torch's normalisations, exported with their means taken one axis at a time.

onnxruntime's kernels add a whole group in float32, and on 64³ voxels err a thousand times as much as torch does. A
chain of short sums is as good as torch. `lowering.patterns` reads it back as one layer, with a slack to match.
"""

from collections.abc import Callable, Iterator, Sequence
from math import isqrt, prod
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

LONGEST_SUM = 1024  # terms; a sum of this many errs no more than a convolution's does, so it keeps its kernel


class ShortSums(TorchFunctionMode):
    """While it is active, InstanceNorm, GroupNorm and LayerNorm of large groups are spelt out in short sums."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), named: Any = None
    ) -> Any:
        return _SPELT_OUT.get(function, function)(*arguments, **(named or {}))


def _instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats or prod(_lengths(x)[2:]) <= LONGEST_SUM:
        return functional.instance_norm(x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return _scaled(_standardised(x, 2, eps, weight), None, _per_channel(bias, x))


def _group_norm(
    x: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    batch, channels, *space = lengths = _lengths(x)
    if channels // num_groups * prod(space) <= LONGEST_SUM:
        return functional.group_norm(x, num_groups, weight, bias, eps)
    grouped = x.reshape(batch, num_groups, channels // num_groups, *space)
    return _scaled(_standardised(grouped, 2, eps).reshape(lengths), _per_channel(weight, x), _per_channel(bias, x))


def _layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    first = x.ndim - len(normalized_shape)
    if prod(_lengths(x)[first:]) <= LONGEST_SUM:
        return functional.layer_norm(x, normalized_shape, weight, bias, eps)
    return _scaled(_standardised(x, first, eps), weight, bias)


_SPELT_OUT: dict[Callable[..., Any], Callable[..., Tensor]] = {
    functional.instance_norm: _instance_norm,
    functional.group_norm: _group_norm,
    functional.layer_norm: _layer_norm,
}


def _standardised(x: Tensor, first: int, eps: float, weight: Tensor | None = None) -> Tensor:
    """`x` with zero mean and unit variance over the axes from `first` on, times an optional weight for each channel.

    The means are taken one short axis at a time.
    """
    lengths = _lengths(x)
    short = [*lengths[:first], *(factor for length in lengths[first:] for factor in _factors(length))]
    if short != lengths:
        return _standardised(x.reshape(short), first, eps, weight).reshape(lengths)

    def mean(terms: Tensor) -> Tensor:
        for axis in reversed(range(first, len(lengths))):
            terms = terms.mean(axis, keepdim=True) if lengths[axis] > 1 else terms
        return terms

    centred = x - mean(x)
    variance = mean(centred * centred) + eps
    # onnxruntime fuses `1 / root * weight` itself, and loses the weight if the export shares it with an equal one.
    weight = _per_channel(weight, x)
    return centred * (variance.rsqrt() if weight is None else weight / variance.sqrt())


def _factors(length: int) -> Iterator[int]:
    """Lengths whose product is this one, each within `LONGEST_SUM` unless it is prime."""
    divisor = next(n for n in range(isqrt(length), 0, -1) if length % n == 0)
    if length <= LONGEST_SUM or divisor == 1:
        yield length
    else:
        yield from _factors(divisor)
        yield from _factors(length // divisor)


def _scaled(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _per_channel(values: Tensor | None, x: Tensor) -> Tensor | None:
    return None if values is None else values.reshape(-1, *[1] * (x.ndim - 2))


def _lengths(x: Tensor) -> list[int]:
    """The shape of `x` as Python integers. Under tracing, a shape holds tensors."""
    return [int(length) for length in x.shape]
