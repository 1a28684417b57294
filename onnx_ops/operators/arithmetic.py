"""Elementwise arithmetic, with broadcasting."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from onnx_ops.errors import Refusal
from onnx_ops.layers import Add, Product
from onnx_ops.lowering.builder import Blocked, Builder
from onnx_ops.lowering.registry import operator
from onnx_ops.lowering.variable import Value, Variable
from onnx_ops.operators.activations import at_least, at_most

ONLY_IN_NORMALISATION = Blocked("it is supported only as part of an instance or group normalisation")
HIGHEST_POWER = 4


@operator("Add", "Sum")
def add(b: Builder, *terms: Value) -> Variable:
    """Of tensors and constants."""
    return _fold(terms, lambda x, y: b.combine(Add(), x, y), lambda x, constant: b.affine(x, 1.0, constant))


@operator("Sub")
def subtract(b: Builder, first: Value, second: Value) -> Variable:
    """Of tensors and constants."""
    return add(b, first, negate(b, second) if isinstance(second, Variable) else -second)


@operator("Neg")
def negate(b: Builder, x: Variable) -> Variable:
    """Exact."""
    return b.affine(x, -1.0)


@operator("Mul")
def multiply(b: Builder, *factors: Value) -> Variable:
    """Exact by a constant. The product of two tensors, as in an attention gate, is enclosed."""
    return _fold(factors, lambda x, y: b.combine(Product(), x, y), b.affine)


@operator("Div")
def divide(b: Builder, numerator: Value, denominator: Value) -> Variable:
    """By a constant, or as part of a normalisation."""
    if isinstance(denominator, Variable):
        return multiply(b, numerator, b.apply(Blocked("it divides by a value that depends on the input"), denominator))
    if not denominator.all():
        raise Refusal("it divides by zero")
    return multiply(b, numerator, np.asarray(1 / denominator.astype(np.float64)))


@operator("Mean")
def mean(b: Builder, *terms: Value) -> Variable:
    """Of tensors and constants."""
    return b.affine(add(b, *terms), 1 / len(terms))


@operator("Pow")
def power(b: Builder, x: Variable, exponent: np.ndarray) -> Variable:
    """The powers 1 to 4 as products, or as part of a normalisation."""
    if exponent.size != 1 or exponent.ndim > x.ndim or exponent.item() not in range(1, HIGHEST_POWER + 1):
        return b.apply(Blocked(f"only the exponents 1 to {HIGHEST_POWER} are supported"), x)
    return multiply(b, *[x] * int(exponent.item()))


@operator("Sqrt", "Reciprocal")
def root(b: Builder, x: Variable) -> Variable:
    """Only as part of a normalisation."""
    return b.apply(ONLY_IN_NORMALISATION, x)


@operator("Max")
def maximum(b: Builder, *values: Value) -> Variable:
    """One ReLU for each pair: max(a, b) = a + relu(b - a)."""
    return _fold(values, b.maximum, lambda x, constant: at_least(b, x, constant))


@operator("Min")
def minimum(b: Builder, *values: Value) -> Variable:
    """One ReLU for each pair."""

    def of_two(x: Variable, y: Variable) -> Variable:
        return negate(b, b.maximum(negate(b, x), negate(b, y)))

    return _fold(values, of_two, lambda x, constant: at_most(b, x, constant))


def _fold(
    values: tuple[Value, ...],
    with_variable: Callable[[Variable, Variable], Variable],
    with_constant: Callable[[Variable, np.ndarray], Variable],
) -> Variable:
    """A commutative operation over its operands."""
    x = reduce(with_variable, [value for value in values if isinstance(value, Variable)])
    return reduce(with_constant, [value for value in values if not isinstance(value, Variable)], x)
