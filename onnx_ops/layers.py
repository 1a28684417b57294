"""The few layer kinds that every ONNX operator lowers to.

Every tensor is `[channel, z, y, x]`, with no batch axis: an image is `[C, 1, H, W]` and a vector `[N, 1, 1, 1]`.
Weights are float64, so that folding constants loses nothing. A layer's output shape is its node's.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

Shape = tuple[int, int, int, int]
Triple = tuple[int, int, int]
CurveName = Literal["sigmoid", "tanh", "elu", "gelu", "gelu_tanh", "silu"]


@dataclass(frozen=True, eq=False)
class Conv:
    """`y[o] = bias + sum_k weight[k] x[o * stride + k * dilation - pad]`, where `x` is 0 outside."""

    weight: np.ndarray  # [out, in / groups, kz, ky, kx]
    bias: np.ndarray  # [out]
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    pad: Triple = (0, 0, 0)  # before each axis; the output shape implies what follows it
    groups: int = 1


@dataclass(frozen=True, eq=False)
class ConvTranspose:
    """`y[i * stride + k * dilation - pad] += weight[k] x[i]`, plus `bias` on the whole output."""

    weight: np.ndarray  # [in, out / groups, kz, ky, kx]
    bias: np.ndarray  # [out]
    stride: Triple = (1, 1, 1)
    dilation: Triple = (1, 1, 1)
    pad: Triple = (0, 0, 0)  # may be negative
    groups: int = 1


@dataclass(frozen=True, eq=False)
class Dense:
    """A matrix on the flattened input."""

    weight: np.ndarray  # [output size, input size], both in C order
    bias: np.ndarray  # [output size]


@dataclass(frozen=True, eq=False)
class Affine:
    """`y = scale * x + shift`; both have four axes and broadcast to the input's shape."""

    scale: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True, eq=False)
class Resample:
    """`y[o] = sum_t weight[o, t] x[index[o, t]]` along one axis: slices, pads, resizes and averages."""

    axis: int  # 0 is the channel axis
    index: np.ndarray  # [output length, taps], always inside the input
    weight: np.ndarray  # [output length, taps]
    step: Fraction | None = None  # how far the taps move for each output, if one pattern repeats along the axis
    terms: int = 0  # the terms of the runtime's single sum, if this layer ends a pool that is lowered an axis at a time
    is_cubic: bool = False  # the runtime works the weights out, by polynomials that cancel


@dataclass(frozen=True, eq=False)
class Reindex:
    """`y.flat[i] = x.flat[source[i]]`, or a plain reshape. It keeps no locality, so it is the last resort."""

    source: np.ndarray | None = None  # [output size]


@dataclass(frozen=True, eq=False)
class Add:
    """The sum of two tensors of one shape."""


@dataclass(frozen=True, eq=False)
class Concat:
    """Any number of tensors, joined along one axis."""

    axis: int = 0


@dataclass(frozen=True, eq=False)
class Relu:
    """`y = x` above zero and `leak * x` below. With the linear kinds it also makes Clip, Abs, Max and MaxPool."""

    leak: np.ndarray | None = None  # four axes, broadcasts to the input's shape; any real value


@dataclass(frozen=True, eq=False)
class Curve:
    """A smooth activation."""

    name: CurveName
    alpha: float = 1.0  # ELU's


@dataclass(frozen=True, eq=False)
class Elementary:
    """`exp(x)`, `log(x)` or `x^exponent`. The exponent is -1 or no whole number, so none has an inflection."""

    name: Literal["exp", "log", "power"]
    exponent: float = 1.0


@dataclass(frozen=True, eq=False)
class Wave:
    """The sine or the cosine."""

    name: Literal["sin", "cos"]


@dataclass(frozen=True, eq=False)
class Staircase:
    """A function that is constant between its jumps. `round` takes a half to the even side."""

    name: Literal["floor", "ceil", "round", "sign"]


@dataclass(frozen=True, eq=False)
class Product:
    """The elementwise product of two tensors of one shape."""


@dataclass(frozen=True, eq=False)
class MatMul:
    """The matrix products of two tensors: `[batch, 1, m, k]` times `[batch, 1, k, n]`."""


@dataclass(frozen=True, eq=False)
class Softmax:
    """The softmax along the middle axis of the tensor seen as `[-1, length, inner]`."""

    length: int
    inner: int


@dataclass(frozen=True, eq=False)
class Normalise:
    """`(x - mean) / sqrt(variance + epsilon)` over all voxels of each of `groups` runs of channels."""

    groups: int
    epsilon: float
    one_pass: bool = True  # the runtime may take the variance as `mean(x²) - mean(x)²`, which cancels
    sums: tuple[int, ...] = ()  # the lengths of the runtime's successive sums, if it does not add a group in one


@dataclass(frozen=True, eq=False)
class Rounded:
    """The identity, on values that the deployed program goes on to sum in float16. See `proto/half_sums.py`."""

    roundings: tuple[tuple[np.ndarray, ...], ...]  # factors along z, y and x, whose products add up to `counts`
    underflows: float  # how many results may be rounded to a multiple of the least float16
    stretch: float  # no float16 value exceeds the largest entry times this

    def counts(self) -> np.ndarray:
        """How often each voxel is rounded, broadcasting to `[z, y, x]`."""
        return sum((np.einsum("z,y,x->zyx", *factors) for factors in self.roundings), np.zeros((1, 1, 1)))


Linear = Conv | ConvTranspose | Dense | Affine | Resample | Reindex
Smooth = Curve | Elementary | Wave | Staircase | Product | MatMul | Softmax | Normalise
Layer = Linear | Add | Concat | Relu | Rounded | Smooth
