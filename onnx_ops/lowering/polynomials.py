"""A few ONNX nodes as a polynomial, so that a formula is recognised however an exporter has bracketed it."""

from collections.abc import Mapping
from functools import reduce

import numpy as np
from onnx import NodeProto

from onnx_ops.lowering.registry import attributes_of, kind_of
from onnx_ops.lowering.variable import Dims, Value
from onnx_ops.operators.shapes import FLOATS, given_axes

Monomial = tuple[int, ...]  # the exponents of x, mean(x), mean(x^2) and one more tensor, the gate
Polynomial = dict[Monomial, np.ndarray]  # coefficients broadcast to x
ONE, X, MEAN, MEAN_SQUARE, GATE = (0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)

MEANS = ("ReduceMean", "GlobalAveragePool")
TRANSPARENT = ("Identity", "Cast", "Expand")
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal", *TRANSPARENT, *MEANS)
DEEPEST, MOST_TERMS = 12, 16  # past any known formula


class NoMatch(Exception):
    pass


class Expansion:
    """Writes tensors in terms of `x` and `gate`. All means must be over the same axes, which `axes` then holds."""

    def __init__(self, producers: Mapping[str, NodeProto], values: Mapping[str, Value], x: str, gate: str) -> None:
        self.producers, self.values, self.shape = producers, values, values[x].shape
        self.axes: Dims | None = None
        self._known: dict[str, Polynomial] = {x: {X: np.array(1.0)}, gate: {GATE: np.array(1.0)}}

    def of(self, name: str, depth: int = 0) -> Polynomial:
        if name not in self._known:
            value, node = self.values[name], self.producers.get(name)
            if isinstance(value, np.ndarray):
                terms: Polynomial = {ONE: value.astype(np.float64)}
            elif node is not None and kind_of(node) in ARITHMETIC and depth < DEEPEST:
                terms = self._of_node(node, depth + 1)
            else:
                raise NoMatch
            if len(terms) > MOST_TERMS:
                raise NoMatch
            self._known[name] = {monomial: factor for monomial, factor in terms.items() if factor.any()}
        return self._known[name]

    def _of_node(self, node: NodeProto, depth: int) -> Polynomial:
        kind, first = node.op_type, self.of(node.input[0], depth)
        if kind == "Cast" and attributes_of(node)["to"] not in FLOATS:
            raise NoMatch
        match kind:
            case "Add":
                return _plus(first, self.of(node.input[1], depth))
            case "Sub":
                return _plus(first, _negated(self.of(node.input[1], depth)))
            case "Mul":
                return _times(first, self.of(node.input[1], depth))
            case "Div":
                return _times(first, _inverse(self.of(node.input[1], depth)))
            case "Neg":
                return _negated(first)
            case "Reciprocal":
                return _inverse(first)
            case "Pow":
                exponent = scalar(self.values[node.input[1]])
                if exponent not in (-1, 1, 2, 3):
                    raise NoMatch
                return _inverse(first) if exponent < 0 else reduce(_times, [first] * int(exponent))
        return self._mean(node, first) if kind in MEANS else first

    def _mean(self, node: NodeProto, terms: Polynomial) -> Polynomial:
        """Means are constant along their axes, so only the powers of x change."""
        attributes, rank = attributes_of(node), len(self.shape)
        which = self.values.get(node.input[1]) if len(node.input) > 1 else None
        if self.values[node.input[0]].shape != self.shape or not isinstance(which, np.ndarray | None):
            raise NoMatch
        axes = given_axes(which, attributes.get("axes"), rank) if node.op_type == "ReduceMean" else range(2, rank)
        if not (axes and attributes.get("keepdims", 1)) or self.axes not in (None, tuple(sorted(axes))):
            raise NoMatch
        self.axes = tuple(sorted(axes))
        if any(power not in (0, 1, 2) or gate for power, _, _, gate in terms):
            raise NoMatch
        means = ({product((0, *m[1:]), (ONE, MEAN, MEAN_SQUARE)[m[0]]): np.array(scalar(f))} for m, f in terms.items())
        return reduce(_plus, means, {})


def product(*monomials: Monomial) -> Monomial:
    return tuple(map(sum, zip(*monomials, strict=True)))


def scalar(value: Value) -> float:
    if not isinstance(value, np.ndarray) or not value.size or (value != value.flat[0]).any():
        raise NoMatch
    return float(value.flat[0])


def _plus(a: Polynomial, b: Polynomial) -> Polynomial:
    return {monomial: np.asarray(a.get(monomial, 0.0) + b.get(monomial, 0.0)) for monomial in a.keys() | b.keys()}


def _negated(a: Polynomial) -> Polynomial:
    return {monomial: np.asarray(-factor) for monomial, factor in a.items()}


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return reduce(_plus, ({product(m, n): f * g} for m, f in a.items() for n, g in b.items()), {})


def _inverse(a: Polynomial) -> Polynomial:
    """Of a constant or a power of the gate. A cancelled x could hide a division by zero."""
    if len(a) != 1 or any(next(iter(a))[:3]):
        raise NoMatch
    return {tuple(-power for power in monomial): np.asarray(1 / factor) for monomial, factor in a.items()}
