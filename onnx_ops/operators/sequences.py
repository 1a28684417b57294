"""Lists of tensors, as torch exports `hstack`, `unbind` and `split`. Their lengths are known at each input size."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onnx_ops.building.builder import Builder
from onnx_ops.building.registry import operator
from onnx_ops.building.variable import Value, Variable
from onnx_ops.errors import Refusal
from onnx_ops.operators.movement import concat

LONGEST_SEQUENCE = 4096


@operator("SequenceConstruct", "SequenceEmpty")
def construct(b: Builder, *items: Value, dtype: int = 1) -> tuple:
    """Of tensors and constants."""
    return items


@operator("SequenceAt")
def item(b: Builder, sequence: tuple, position: np.ndarray) -> Value:
    """At a constant position."""
    return sequence[position.item()]


@operator("SequenceInsert")
def insert(b: Builder, sequence: tuple, tensor: Value, position: np.ndarray | None = None) -> tuple:
    """At a constant position."""
    at = len(sequence) if position is None else position.item()
    return (*sequence[:at], tensor, *sequence[at:])


@operator("SequenceErase")
def erase(b: Builder, sequence: tuple, position: np.ndarray | None = None) -> tuple:
    """At a constant position."""
    at = range(len(sequence))[-1 if position is None else position.item()]
    return sequence[:at] + sequence[at + 1 :]


@operator("SequenceLength")
def length(b: Builder, sequence: tuple) -> np.ndarray:
    """A constant at each input size."""
    return np.array(len(sequence), np.int64)


@operator("SplitToSequence")
def split(b: Builder, x: Value, sizes: np.ndarray | None = None, *, axis: int = 0, keepdims: int = 1) -> tuple:
    """Into parts of constant sizes."""
    axis = normalize_axis_index(axis, x.ndim)
    step = 1 if sizes is None else int(sizes.flat[0])
    edges = np.cumsum(sizes)[:-1] if sizes is not None and sizes.ndim else np.arange(step, x.shape[axis], step)
    if len(edges) >= LONGEST_SEQUENCE:
        raise Refusal(f"it makes more than the limit of {LONGEST_SEQUENCE} tensors")
    runs = np.split(np.arange(x.shape[axis]), edges)
    parts = [b.resample(x, axis, run) if isinstance(x, Variable) else x.take(run, axis) for run in runs]
    if sizes is None and not keepdims:
        return tuple(_reshaped(b, part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts)
    return tuple(parts)


@operator("ConcatFromSequence")
def join(b: Builder, sequence: tuple, *, axis: int, new_axis: int = 0) -> Value:
    """A Concat, also along a new axis."""
    if new_axis:
        axis = normalize_axis_index(axis, sequence[0].ndim + 1)
        sequence = tuple(_reshaped(b, part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in sequence)
    varies = any(isinstance(part, Variable) for part in sequence)
    return concat(b, *sequence, axis=axis) if varies else np.concatenate(sequence, axis)


def _reshaped(b: Builder, x: Value, shape: tuple[int, ...]) -> Value:
    return b.reshape(x, shape) if isinstance(x, Variable) else x.reshape(shape)
