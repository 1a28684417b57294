"""Normalisations and activations that an exporter has spelt out in arithmetic."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import isclose, pi, sqrt

import numpy as np
from onnx import NodeProto

from onnx_ops.building.builder import Builder
from onnx_ops.building.variable import Value, Variable
from onnx_ops.layers import Curve, CurveName
from onnx_ops.lowering.polynomials import (
    ARITHMETIC,
    DEEPEST,
    GATE,
    MEAN,
    MEAN_SQUARE,
    MOST_STRETCH,
    ONE,
    Expansion,
    Monomial,
    NoMatch,
    Polynomial,
    X,
    product,
    scalar,
)
from onnx_ops.operators.normalisation import normalise
from onnx_ops.proto.nodes import kind_of

ROUNDING = 2e-7  # how far a float32 constant may be from the number that it stands for
GELU_CUBIC = 0.044715


class Patterns:
    """Replaces a normalisation, GELU or SiLU that is spelt out over several nodes by one layer."""

    def __init__(self, builder: Builder, producers: Mapping[str, NodeProto], values: Mapping[str, Value]) -> None:
        self.builder = builder
        self.producers = producers
        self.values = values
        self._recognised: set[str] = set()

    def recognise(self, node: NodeProto) -> Variable | None:
        """If this lowered node completes a known formula, emit one layer for it and return its output; else None.

        The spelt-out steps then lead to no output, and are dropped.
        """
        joins_two = sum(isinstance(self.values.get(name), Variable) for name in node.input) == 2
        if not (joins_two and kind_of(node) in ("Add", "Sub", "Mul", "Div")):
            return None
        output = node.output[0]
        for name in self._upstream(output):
            gate = self.producers.get(name)
            if gate is None or kind_of(gate) not in ("Sqrt", "Pow", "Erf", "Tanh", "Sigmoid"):
                continue
            for candidate in self._upstream(gate.input[0]):
                x = self.values[candidate]
                if isinstance(x, Variable) and x.shape == self.values[output].shape:
                    with suppress(NoMatch):
                        result = self._match(x, gate, Expansion(self.producers, self.values, candidate, name), output)
                        self._recognised.add(output)
                        return result
        return None

    def _upstream(self, start: str) -> Iterator[str]:
        """The names of the variables from which arithmetic nodes make `start`, nearest first."""
        names = [start]
        for _ in range(DEEPEST):
            yield from names
            nodes = [self.producers[n] for n in names if n in self.producers and n not in self._recognised]
            operands = [name for node in nodes if kind_of(node) in ARITHMETIC for name in node.input]
            names = [name for name in dict.fromkeys(operands) if isinstance(self.values.get(name), Variable)]

    def _match(self, x: Variable, gate: NodeProto, expansion: Expansion, output: str) -> Variable:
        """Emit the normalisation or activation of `x` that `output` equals, or raise `NoMatch`.

        `gate` is the formula's one node that is not arithmetic: a root, Erf, Tanh or Sigmoid.
        """
        inner, outer = expansion.of(gate.input[0]), expansion.of(output)
        if gate.op_type not in ("Sqrt", "Pow"):
            return self._activation(x, gate.op_type, inner, outer)
        exponent = 0.5 if gate.op_type == "Sqrt" else scalar(self.values[gate.input[1]])
        if abs(exponent) != 0.5 or not expansion.axes:
            raise NoMatch
        # The gate is (gain * variance + floor)^exponent, and the output is scale * (x - mean) / root + shift.
        gain, opposite, floor = map(scalar, _factors(inner, MEAN_SQUARE, product(MEAN, MEAN), ONE))
        over_root = (0, 0, 0, -1 if exponent > 0 else 1)
        outer = dict(outer)
        shift = outer.pop(ONE, 0.0)
        scale, mean_scale = _factors(outer, product(X, over_root), product(MEAN, over_root))
        if not (gain > 0 and floor > 0 and isclose(gain, -opposite, rel_tol=1e-14) and (scale == -mean_scale).all()):
            raise NoMatch
        if min(floor, gain) < MOST_STRETCH**-3:  # the runtime's variance could underflow
            raise NoMatch
        sums = max(expansion.sums, key=max)
        # onnxruntime may fuse a formula with single means into its LayerNorm kernel, but not one with chains of them.
        one_pass = not expansion.is_centred or min(map(len, expansion.sums)) == 1
        y = normalise(self.builder, x, expansion.axes, floor / gain, one_pass, sums)
        return self.builder.affine(y, scale / sqrt(gain), shift)

    def _activation(self, x: Variable, gate: str, inner: Polynomial, outer: Polynomial) -> Variable:
        """Emit `scale * x * p(rate * x)`, where `v * p(v)` is GELU or SiLU, or raise `NoMatch`.

        `inner` is the gate's input and `outer` the formula's output, both as polynomials.
        """
        name: CurveName
        if gate == "Sigmoid":
            name = "silu"
            rate = scalar(*_factors(inner, X))
            scale = _factors(outer, product(X, GATE))[0]
        else:
            half, other_half = _factors(outer, X, product(X, GATE))
            if (half != other_half).any():
                raise NoMatch
            if gate == "Erf":
                name = "gelu"
                rate = scalar(*_factors(inner, X)) * sqrt(2)
                scale = 2 * half
            else:
                linear, cubic = map(scalar, _factors(inner, X, product(X, X, X)))
                name = "gelu_tanh"
                rate = linear / sqrt(2 / pi)
                scale = 2 * half
                if not isclose(cubic / linear, GELU_CUBIC * rate**2, rel_tol=ROUNDING):
                    raise NoMatch
        if self.builder.precision is np.float32 and isclose(rate, 1, rel_tol=ROUNDING):
            rate = 1.0
        return self.builder.affine(self.builder.apply(Curve(name), self.builder.affine(x, rate)), scale / rate)


def _factors(terms: Polynomial, *monomials: Monomial) -> list[np.ndarray]:
    """The coefficients of these monomials. It raises `NoMatch` unless the polynomial has exactly those terms."""
    if terms.keys() != set(monomials):
        raise NoMatch
    return [terms[monomial] for monomial in monomials]
