"""Vector norms, and the normalisations that divide by one. Each is spelt out in products, sums and a root."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto

from onnx_ops.building.builder import Builder
from onnx_ops.building.registry import choose, operator
from onnx_ops.building.variable import Variable
from onnx_ops.errors import Refusal
from onnx_ops.layers import Elementary
from onnx_ops.operators.activations import absolute
from onnx_ops.operators.arithmetic import divide, multiply, root
from onnx_ops.operators.pooling import summed, without_axes
from onnx_ops.operators.shapes import given_axes
from onnx_ops.operators.windows import Ints


@operator("ReduceL1", "ReduceL2", "ReduceSumSquare")
def reduce_norm(
    b: Builder,
    x: Variable,
    which: np.ndarray | None = None,
    *,
    axes: Ints = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Variable:
    """Over constant axes. ReduceL2 is enclosed where the norm stays above zero."""
    reduced = given_axes(which, axes, x.ndim)
    if noop_with_empty_axes and not reduced:  # releases of onnxruntime disagree on what this gives
        raise Refusal("noop_with_empty_axes=1 without axes is not supported")
    reduced = reduced or tuple(range(x.ndim))
    if b.node.op_type == "ReduceSumSquare":
        y = summed(b, multiply(b, x, x), reduced)
    else:
        y = _norm(b, x, reduced, 1 if b.node.op_type == "ReduceL1" else 2)
    return y if keepdims else without_axes(b, y, reduced)


@operator("LpNormalization")
def lp_normalisation(b: Builder, x: Variable, *, axis: int = -1, p: int = 2) -> Variable:
    """Enclosed, where the norm stays above zero."""
    choose("p", p, 1, 2)
    return divide(b, x, _norm(b, x, [normalize_axis_index(axis, x.ndim)], p))


@operator("RMSNormalization")
def rms_normalisation(
    b: Builder, x: Variable, scale: np.ndarray, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Variable:
    """Enclosed, over any trailing axes."""
    choose("stash_type", stash_type, TensorProto.DOUBLE, *([TensorProto.FLOAT] if b.precision is np.float32 else []))
    axes = range(normalize_axis_index(axis, x.ndim), x.ndim)
    mean_square = b.affine(summed(b, multiply(b, x, x), axes, is_mean=True), 1.0, epsilon)
    return multiply(b, x, b.apply(Elementary("power", -0.5), mean_square), scale)


def _norm(b: Builder, x: Variable, axes: Sequence[int], order: int) -> Variable:
    return summed(b, absolute(b, x), axes) if order == 1 else root(b, summed(b, multiply(b, x, x), axes))
