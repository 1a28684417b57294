"""Matrix products."""

import re
from math import prod

import numpy as np

from onnx_ops.building.builder import Builder, broadcast
from onnx_ops.building.registry import operator
from onnx_ops.building.variable import Value, Variable, image_shape, replaced
from onnx_ops.errors import Refusal, SizeError
from onnx_ops.layers import Conv, Dense, MatMul
from onnx_ops.operators.activations import fused_activation
from onnx_ops.operators.arithmetic import add


@operator("MatMul")
def matmul(b: Builder, left: Value, right: Value) -> Variable:
    """Exact with one constant matrix, on either side. The product of two tensors, as in attention, is enclosed."""
    if isinstance(left, Variable) and isinstance(right, np.ndarray):
        x = left
        constant = right
        axis = left.ndim - 1
        matrix = _matrix(right).T if right.ndim > 1 else right[None]
    elif isinstance(right, Variable) and isinstance(left, np.ndarray):
        x = right
        constant = left
        axis = max(right.ndim - 2, 0)
        matrix = _matrix(left) if left.ndim > 1 else left[None]
    else:
        assert isinstance(left, Variable) and isinstance(right, Variable)
        return _of_two(b, left, right)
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
    """Exact with one constant matrix, on either side. The product of two tensors, as in attention, is enclosed."""
    if transBatchA or transBatchB:
        raise Refusal("transposed batches are not supported")
    y = b.affine(matmul(b, _swapped(left) if transA else left, _swapped(right) if transB else right), alpha)
    if bias is not None:
        y = add(b, y, b.affine(bias, beta) if isinstance(bias, Variable) else beta * bias.astype(np.float64))
    return fused_activation(b, y, activation, [p for p in (activation_alpha, activation_beta) if p is not None])


@operator("Einsum")
def einsum(b: Builder, left: Value, right: Value, *, equation: str) -> Variable:
    """Of two operands, where it is a matrix product: with `->`, and without `...` or a diagonal."""
    if not (found := re.fullmatch(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]*)", equation.replace(" ", ""))):
        raise Refusal(f"equation={equation} is not supported")
    one, other, result = found.groups()
    batch, summed = ([a for a in one if a in other and (a in result) == kept] for kept in (True, False))
    rows, columns = [a for a in one if a not in other], [a for a in other if a not in one]
    lengths = dict(zip(one + other, left.shape + right.shape, strict=True))
    is_plain = len(set(one)) == left.ndim and len(set(other)) == right.ndim
    if not is_plain or sorted(result) != sorted(batch + rows + columns):
        raise Refusal(f"equation={equation} is not supported")
    if left.shape != tuple(lengths[a] for a in one):
        raise Refusal("its operands must not broadcast")

    def matrices(x: Value, names: str, *groups: list[str]) -> Value:
        order = [names.index(a) for group in groups for a in group]
        shape = [prod(lengths[a] for a in group) for group in groups]
        return b.reshape(x.transposed(order), shape) if isinstance(x, Variable) else x.transpose(order).reshape(shape)

    y = matmul(b, matrices(left, one, batch, rows, summed), matrices(right, other, batch, summed, columns))
    made = batch + rows + columns
    return b.reshape(y, [lengths[a] for a in made]).transposed([made.index(a) for a in result])


def _of_two(b: Builder, left: Variable, right: Variable) -> Variable:
    first = left if left.ndim > 1 else b.reshape(left, (1, left.size))
    second = right if right.ndim > 1 else b.reshape(right, (right.size, 1))
    if first.shape[-1] != second.shape[-2]:
        raise SizeError(f"it cannot multiply the shapes {list(left.shape)} and {list(right.shape)}")
    batch = broadcast(first.shape[:-2], second.shape[:-2])
    factors = [
        b.arrange(b.expand(x, batch + x.shape[-2:]), range(len(batch) + 2), (prod(batch), 1, *x.shape[-2:]))
        for x in (first, second)
    ]
    stored = (prod(batch), 1, first.shape[-2], second.shape[-1])
    shape = batch + first.shape[-2:-1] * (left.ndim > 1) + second.shape[-1:] * (right.ndim > 1)
    return Variable(b.add(MatMul(), factors, stored), stored, shape, tuple(range(len(shape))))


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
    is_image = x.ndim in (4, 5) and x.shape[0] == 1 and x.stored == image_shape(x.shape[1], x.shape[2:])
    if x.home(axis) != 0 and not is_image:  # tokens: with their features as channels, this is a convolution
        x = b.arrange(x, (axis, *(a for a in x.order if a != axis)), (columns, 1, 1, x.size // columns))
    x, home = b.along(x, axis)
    if home == 0:
        return b.resized(Conv(matrix[:, :, None, None, None], np.zeros(rows)), [x], axis, home, rows)
    index = np.argsort(matrix == 0, axis=1, kind="stable")  # the taps first, as an interpolation has only a few
    return b.resample(x, axis, index, np.take_along_axis(matrix, index, axis=1))
