"""Elementwise arithmetic, with broadcasting."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from onnx_ops.building.builder import Builder, broadcast
from onnx_ops.building.registry import operator
from onnx_ops.building.variable import Value, Variable
from onnx_ops.errors import Refusal
from onnx_ops.layers import Add, Elementary, Product, Staircase, Wave
from onnx_ops.operators.activations import at_least, at_most

HIGHEST_POWER = 64
STAIRCASES = {
    "Floor": Staircase("floor"),
    "Ceil": Staircase("ceil"),
    "Round": Staircase("round"),
    "Sign": Staircase("sign"),
}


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
    """Exact by a constant. By a tensor it is enclosed, where that stays clear of zero."""
    if isinstance(denominator, Variable):
        return multiply(b, numerator, reciprocal(b, denominator))
    if not denominator.all():
        raise Refusal("it divides by zero")
    return multiply(b, numerator, np.asarray(1 / denominator.astype(np.float64)))


@operator("Mean")
def mean(b: Builder, *terms: Value) -> Variable:
    """Of tensors and constants."""
    return b.affine(add(b, *terms), 1 / len(terms))


@operator("Pow")
def power(b: Builder, base: Value, exponent: Value) -> Variable:
    """With one constant exponent, or of positive constants. Whole powers are products."""
    if isinstance(exponent, Variable):
        if isinstance(base, Variable) or not (base > 0).all():
            raise Refusal("its base must be positive and constant if its exponent is not constant")
        return b.apply(Elementary("exp"), b.affine(exponent, np.log(base.astype(np.float64))))
    assert isinstance(base, Variable)
    if len(np.unique(exponent)) != 1 or not 0 < abs(value := float(exponent.flat[0])) <= HIGHEST_POWER:
        raise Refusal(f"it needs one exponent other than 0, of at most {HIGHEST_POWER} in size")
    x = b.expand(base, broadcast(base.shape, exponent.shape))
    if not value.is_integer():
        return b.apply(Elementary("power", value), x)
    y = x = x if value > 0 else reciprocal(b, x)
    for bit in f"{abs(int(value)):b}"[1:]:
        y = multiply(b, y, y, *[x] * int(bit))
    return y


@operator("Sqrt")
def root(b: Builder, x: Variable) -> Variable:
    """Enclosed, where its input stays above zero."""
    return b.apply(Elementary("power", 0.5), x)


@operator("Reciprocal")
def reciprocal(b: Builder, x: Variable) -> Variable:
    """Enclosed, where its input stays clear of zero."""
    return b.apply(Elementary("power", -1.0), x)


@operator("Exp", "Log")
def exp_or_log(b: Builder, x: Variable) -> Variable:
    """Enclosed; a logarithm where its input stays above zero."""
    return b.apply(Elementary("exp" if b.node.op_type == "Exp" else "log"), x)


@operator("Sin", "Cos")
def wave(b: Builder, x: Variable) -> Variable:
    """Enclosed."""
    return b.apply(Wave("sin" if b.node.op_type == "Sin" else "cos"), x)


@operator("Floor", "Ceil", "Round", "Sign")
def staircase(b: Builder, x: Variable) -> Variable:
    """Constant where its input stays clear of a jump, and else anywhere between its values at the ends."""
    return b.apply(STAIRCASES[b.node.op_type], x)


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
    """Reduce operands by a commutative operation: first the tensors with each other, and then with each constant."""
    x = reduce(with_variable, [value for value in values if isinstance(value, Variable)])
    return reduce(with_constant, [value for value in values if not isinstance(value, Variable)], x)
