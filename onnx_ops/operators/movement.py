"""Operators that select, repeat or join values."""

from fractions import Fraction

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onnx_ops.building.builder import Builder, broadcast, within_limit
from onnx_ops.building.registry import choose, operator
from onnx_ops.building.variable import Value, Variable, replaced
from onnx_ops.errors import SizeError
from onnx_ops.operators.shapes import given_axes
from onnx_ops.operators.windows import Ints


@operator("Concat")
def concat(b: Builder, *parts: Value, axis: int) -> Variable:
    """Of tensors and constants, along any axis."""
    first = next(part for part in parts if isinstance(part, Variable))
    axis = normalize_axis_index(axis, first.ndim)
    parts = tuple(part for part in parts if part.size)
    if len({replaced(part.shape, axis, 0) for part in parts}) > 1:
        raise SizeError(f"it cannot join the shapes {' and '.join(str(list(part.shape)) for part in parts)}")

    def as_variable(constant: np.ndarray) -> Variable:
        return b.affine(b.resample(first, axis, np.zeros(constant.shape[axis]), 0.0), 1.0, constant)

    return b.concat([part if isinstance(part, Variable) else as_variable(part) for part in parts], axis)


@operator("Slice")
def slice_(
    b: Builder,
    x: Variable,
    start: np.ndarray | None = None,
    end: np.ndarray | None = None,
    which: np.ndarray | None = None,
    step: np.ndarray | None = None,
    *,
    starts: Ints = None,
    ends: Ints = None,
    axes: Ints = None,
) -> Variable:
    """With constant bounds and any step."""
    firsts, lasts = list(starts or ()) if start is None else start.tolist(), ends or () if end is None else end.tolist()
    steps = [1] * len(firsts) if step is None else step.tolist()
    for axis, first, last, stride in zip(
        given_axes(which, axes, x.ndim) or range(len(firsts)), firsts, lasts, steps, strict=True
    ):
        index = np.arange(x.shape[axis])[max(first, -x.shape[axis]) : last : stride]
        x = b.resample(x, axis, index, step=Fraction(stride) if stride > 0 else None)
    return x


@operator("Split")
def split(
    b: Builder, x: Variable, sizes: np.ndarray | None = None, *, axis: int = 0, split: Ints = None, num_outputs: int = 0
) -> list[Value]:
    """Into parts of constant sizes."""
    axis = normalize_axis_index(axis, x.ndim)
    count = len(b.node.output)
    lengths = split or [-(-x.shape[axis] // count)] * count if sizes is None else sizes.tolist()
    return [b.resample(x, axis, run) for run in np.split(np.arange(x.shape[axis]), np.cumsum(lengths)[:-1])]


@operator("Gather")
def gather(b: Builder, x: Variable, indices: np.ndarray, *, axis: int = 0) -> Variable:
    """With constant indices."""
    axis = normalize_axis_index(axis, x.ndim)
    picked = b.resample(x, axis, np.arange(x.shape[axis])[indices.ravel()])
    return b.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("Pad")
def pad(
    b: Builder,
    x: Variable,
    widths: np.ndarray | None = None,
    fill: np.ndarray | None = None,
    axes: np.ndarray | None = None,
    *,
    mode: str = "constant",
    pads: Ints = None,
    value: float = 0.0,
) -> Variable:
    """In every mode. A negative width crops."""
    choose("mode", mode, "constant", "edge", "reflect", "wrap")
    value = value if fill is None or not fill.size else fill.item()
    befores, afters = np.reshape(pads or () if widths is None else widths, (2, -1)).tolist()
    for axis, before, after in zip(given_axes(axes, None, x.ndim) or range(x.ndim), befores, afters, strict=True):
        kept = np.arange(max(-before, 0), x.shape[axis] - max(-after, 0))
        if not len(kept):
            raise SizeError("it crops its whole input")
        added = within_limit(max(before, 0)), within_limit(max(after, 0))
        index = np.pad(kept, added, "edge" if mode == "constant" else mode)  # type: ignore[call-overload]
        weight = np.pad(np.ones(len(kept)), added, constant_values=mode != "constant")
        x = b.resample(x, axis, index, weight, None if mode == "wrap" else Fraction(1))
        x = b.shift_along(x, axis, np.where(weight, 0.0, value))
    return x


@operator("Expand")
def expand(b: Builder, x: Variable, shape: np.ndarray) -> Variable:
    """To a constant shape."""
    return b.expand(x, broadcast(x.shape, tuple(shape.tolist())))


@operator("Tile")
def tile(b: Builder, x: Variable, repeats: np.ndarray) -> Variable:
    """A constant number of times."""
    for axis, count in enumerate(repeats.tolist()):
        if x.shape[axis] == 1:
            x = b.expand(x, replaced(x.shape, axis, count))
        else:
            within_limit(x.shape[axis] * (count - 1))
            x = b.resample(x, axis, np.tile(np.arange(x.shape[axis]), count))
    return x


@operator("DepthToSpace")
def depth_to_space(b: Builder, x: Variable, *, blocksize: int, mode: str = "DCR") -> Variable:
    """A rearrangement."""
    choose("mode", mode, "DCR", "CRD")
    batch, channels, height, width = x.shape
    channels //= blocksize**2
    if mode == "DCR":
        x = b.reshape(x, (batch, blocksize, blocksize, channels, height, width)).transposed((0, 3, 4, 1, 5, 2))
    else:
        x = b.reshape(x, (batch, channels, blocksize, blocksize, height, width)).transposed((0, 1, 4, 2, 5, 3))
    return b.reshape(x, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(b: Builder, x: Variable, *, blocksize: int) -> Variable:
    """A rearrangement."""
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = b.reshape(x, (batch, channels, height, blocksize, width, blocksize)).transposed((0, 3, 5, 1, 2, 4))
    return b.reshape(x, (batch, channels * blocksize**2, height, width))
