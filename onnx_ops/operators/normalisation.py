"""Normalisations, by stored statistics or by the tensor's own."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onnx_ops.building.builder import Builder
from onnx_ops.building.registry import choose, operator
from onnx_ops.building.variable import Variable
from onnx_ops.errors import Refusal, SizeError
from onnx_ops.layers import Normalise


@operator("BatchNormalization")
def batch_norm(
    b: Builder,
    x: Variable,
    scale: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Variable:
    """In inference mode. It is folded into a convolution beside it where that is exact."""
    choose("spatial", spatial, 1)
    if training_mode or any(b.node.output[1:]):
        raise Refusal("it is in training mode; export the model after eval()")
    gain = scale / np.sqrt(variance.astype(np.float64) + epsilon)
    # In two steps, which are folded again, since `bias - mean * gain` may cancel and so hide the runtime's rounding.
    return _per_channel(b, _per_channel(b, x, gain, -mean * gain), np.ones_like(gain), bias)


@operator("InstanceNormalization")
def instance_norm(b: Builder, x: Variable, scale: np.ndarray, bias: np.ndarray, *, epsilon: float = 1e-5) -> Variable:
    """Also between the two reshapes that make it a GroupNorm."""
    return _per_channel(b, normalise(b, x, range(2, x.ndim), epsilon, one_pass=False), scale, bias)


@operator("GroupNormalization")
def group_norm(
    b: Builder,
    x: Variable,
    scale: np.ndarray,
    bias: np.ndarray,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    """With a scale for each channel or for each group."""
    grouped = b.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = b.reshape(normalise(b, grouped, range(2, grouped.ndim), epsilon), x.shape)
    return _per_channel(b, y, scale.repeat(x.shape[1] // len(scale)), bias.repeat(x.shape[1] // len(bias)))


@operator("LayerNormalization")
def layer_norm(
    b: Builder,
    x: Variable,
    scale: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Variable:
    """Over any trailing axes."""
    y = normalise(b, x, range(normalize_axis_index(axis, x.ndim), x.ndim), epsilon)
    return b.affine(y, scale, 0.0 if bias is None else bias)


def normalise(
    b: Builder, x: Variable, axes: Sequence[int], epsilon: float, one_pass: bool = True, sums: tuple[int, ...] = ()
) -> Variable:
    """Normalise a tensor to zero mean and unit variance over these ONNX axes. `one_pass` and `sums` are as in
    `Normalise`."""
    if not epsilon > 0:
        raise Refusal(f"epsilon={epsilon} is not positive")
    kept = [axis for axis in x.order if axis not in axes]
    order = kept + [axis for axis in x.order if axis in axes]
    groups = prod(x.shape[axis] for axis in kept)
    layer = Normalise(groups, epsilon, one_pass, sums)
    if x.lies_in(order) and x.stored[0] % groups == 0:
        return b.apply(layer, x)
    runs = b.arrange(x, order, (groups, 1, 1, x.size // groups))
    return b.arrange(b.apply(layer, runs), x.order, x.stored)


def _per_channel(b: Builder, x: Variable, scale: np.ndarray, shift: np.ndarray) -> Variable:
    if not scale.shape == shift.shape == (x.shape[1],):
        raise SizeError(f"it takes {scale.size} channels, not {x.shape[1]}")
    shape = (-1, *[1] * (x.ndim - 2))
    return b.affine(x, scale.reshape(shape), shift.reshape(shape))
