"""Products with a constant matrix."""

import numpy as np

from onnx_ops.errors import Refusal, SizeError
from onnx_ops.layers import Conv, Dense
from onnx_ops.lowering.builder import Builder
from onnx_ops.lowering.registry import operator
from onnx_ops.lowering.variable import Value, Variable, replaced
from onnx_ops.operators.activations import fused_activation
from onnx_ops.operators.arithmetic import add


@operator("MatMul")
def matmul(b: Builder, left: Value, right: Value) -> Variable:
    """With one constant matrix, on either side."""
    if isinstance(left, Variable) and isinstance(right, np.ndarray):
        x, constant, axis = left, right, left.ndim - 1
        matrix = _matrix(right).T if right.ndim > 1 else right[None]
    elif isinstance(right, Variable) and isinstance(left, np.ndarray):
        x, constant, axis = right, left, max(right.ndim - 2, 0)
        matrix = _matrix(left) if left.ndim > 1 else left[None]
    else:
        raise Refusal("one of its factors must be a constant")
    y = _along(b, x, axis, np.ascontiguousarray(matrix, np.float64))
    if constant.ndim == 1:
        return b.reshape(y, y.shape[:axis] + y.shape[axis + 1 :])
    return b.reshape(y, (1,) * (constant.ndim - max(x.ndim, 2)) + y.shape)


@operator("Gemm", "com.microsoft.FusedGemm", "com.microsoft.FusedMatMul")
def gemm(
    b: Builder,
    left: Value,
    right: Value,
    bias: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> Variable:
    """With one constant matrix, on either side."""
    if transBatchA or transBatchB:
        raise Refusal("transposed batches are not supported")
    y = b.affine(matmul(b, _swapped(left) if transA else left, _swapped(right) if transB else right), alpha)
    if bias is not None:
        y = add(b, y, b.affine(bias, beta) if isinstance(bias, Variable) else beta * bias.astype(np.float64))
    return fused_activation(b, y, activation, [p for p in (activation_alpha, activation_beta) if p is not None])


def _matrix(constant: np.ndarray) -> np.ndarray:
    if any(length != 1 for length in constant.shape[:-2]):
        raise Refusal("a batch of constant matrices is not supported")
    return constant.reshape(constant.shape[-2:])


def _swapped(x: Value) -> Value:
    permutation = (*range(x.ndim - 2), *reversed(range(x.ndim)[-2:]))
    return x.transposed(permutation) if isinstance(x, Variable) else x.transpose(permutation)


def _along(b: Builder, x: Variable, axis: int, matrix: np.ndarray) -> Variable:
    """`matrix` times every line of `x` along one axis."""
    rows, columns = matrix.shape
    if x.shape[axis] != columns:
        raise SizeError(f"it takes {columns} values, not {x.shape[axis]}")
    if x.size == columns:
        stored = (rows, 1, 1, 1)
        return Variable(
            b.add(Dense(matrix, np.zeros(rows)), [x], stored), stored, replaced(x.shape, axis, rows), x.order
        )
    x, home = b.along(x, axis)
    if home == 0:
        return b.resized(Conv(matrix[:, :, None, None, None], np.zeros(rows)), [x], axis, home, rows)
    return b.resample(x, axis, np.tile(np.arange(columns), (rows, 1)), matrix)
