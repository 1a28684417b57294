"""Operators that change no value."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from onnx import TensorProto

from onnx_ops.building.builder import Builder
from onnx_ops.building.registry import operator
from onnx_ops.building.variable import Value, Variable
from onnx_ops.errors import Refusal, SizeError
from onnx_ops.graph import INPUT
from onnx_ops.operators.windows import Ints

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
LARGEST_LABEL: dict[int, int] = {
    TensorProto.INT8: 127,
    TensorProto.UINT8: 255,
    TensorProto.INT16: 2**15 - 1,
    TensorProto.UINT16: 2**16 - 1,
}


@operator("Identity")
def identity(b: Builder, x: Variable) -> Variable:
    """Dropped."""
    return x


@operator("Dropout")
def dropout(
    b: Builder,
    x: Variable,
    rate: np.ndarray | None = None,
    training_mode: np.ndarray | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> Variable:
    """Dropped, unless it is in training mode."""
    if training_mode is not None and training_mode.any():
        raise Refusal("it is in training mode, and so random")
    return x


@operator("Cast")
def cast(b: Builder, x: Variable, *, to: int, saturate: int = 1, round_mode: str = "up") -> Variable:
    """To float32 or float64. The labels of a final ArgMax may become any integer type that holds them."""
    if to in FLOATS:
        return x
    if x.tensor != INPUT and (step := b.steps[x.tensor]).origin.op_type == "ArgMax" and step.inputs[0] != INPUT:
        classes = prod(b.steps[step.inputs[0]].shape) // x.size
        if to in (TensorProto.INT32, TensorProto.INT64) or classes - 1 <= LARGEST_LABEL.get(to, -1):
            return x
    raise Refusal(f"a cast to {TensorProto.DataType.Name(to).lower()} is not supported")


@operator("CastLike")
def cast_like(b: Builder, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    """To float32 or float64."""
    if isinstance(like, np.ndarray) and like.dtype not in (np.float32, np.float64):
        raise Refusal(f"a cast to {like.dtype} is not supported")
    return x if isinstance(x, Variable) else x.astype(b.precision)


@operator("Shape")
def shape_of(b: Builder, x: Variable, *, start: int = 0, end: int | None = None) -> np.ndarray:
    """A constant at each input size."""
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(b: Builder, x: Variable) -> np.ndarray:
    """A constant at each input size."""
    return np.array(x.size, np.int64)


@operator("Transpose")
def transpose(b: Builder, x: Variable, *, perm: Ints = None) -> Variable:
    """Free, if each convolution still finds its channels first."""
    return x.transposed(normalize_axis_tuple(perm or range(x.ndim)[::-1], x.ndim))


@operator("Reshape")
def reshape(b: Builder, x: Variable, shape: np.ndarray, *, allowzero: int = 0) -> Variable:
    """Free, if each convolution still finds its axes."""
    lengths = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(shape.tolist())]
    return b.reshape(x, [x.size // -prod(lengths) if n == -1 else n for n in lengths])


@operator("Flatten")
def flatten(b: Builder, x: Variable, *, axis: int = 1) -> Variable:
    """A reshape."""
    return b.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(b: Builder, x: Variable, which: np.ndarray | None = None, *, axes: Ints = None) -> Variable:
    """A reshape."""
    gone = given_axes(which, axes, x.ndim) or [axis for axis, length in enumerate(x.shape) if length == 1]
    if any(x.shape[axis] != 1 for axis in gone):
        raise SizeError(f"it cannot remove the axes {list(gone)} of the shape {list(x.shape)}")
    return b.reshape(x, [length for axis, length in enumerate(x.shape) if axis not in gone])


@operator("Unsqueeze")
def unsqueeze(b: Builder, x: Variable, which: np.ndarray | None = None, *, axes: Sequence[int] = ()) -> Variable:
    """A reshape."""
    rank = x.ndim + (len(axes) if which is None else which.size)
    new = given_axes(which, axes, rank)
    old = iter(x.shape)
    return b.reshape(x, [1 if axis in new else next(old) for axis in range(rank)])


def given_axes(as_input: np.ndarray | None, as_attribute: Ints, rank: int) -> tuple[int, ...]:
    """An operator's axes, counted from 0, from its input in newer opsets or else its attribute in older ones."""
    return normalize_axis_tuple(as_attribute or () if as_input is None else as_input.ravel().tolist(), rank)
