"""A few ONNX nodes as a polynomial, so that a formula is recognised however an exporter has bracketed it."""

from collections.abc import Mapping
from functools import reduce
from math import prod

import numpy as np
from onnx import NodeProto

from onnx_ops.building.variable import Dims, Value
from onnx_ops.operators.shapes import FLOATS, given_axes
from onnx_ops.proto.nodes import attributes_of, kind_of

Monomial = tuple[int, ...]  # the exponents of x, mean(x), mean(x^2) and one more tensor, the gate
Polynomial = dict[Monomial, np.ndarray]  # coefficients broadcast to x
ONE, X, MEAN, MEAN_SQUARE, GATE = (0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)

MEANS = ("ReduceMean", "GlobalAveragePool")
TRANSPARENT = ("Identity", "Cast", "Expand")
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Reciprocal", *TRANSPARENT, *MEANS)
# Limits on a formula's depth and terms, which no known one reaches.
DEEPEST = 14
MOST_TERMS = 16
MOST_STRETCH = 1e9  # the largest product of a formula's constant factors; more could undo an underflow or an overflow


class NoMatch(Exception):
    """The nodes are not the formula that was tried."""


class Expansion:
    """Writes ONNX tensors as polynomials in `x`, its mean, its mean square and one more tensor, the `gate`.

    All means must be over the same axes, which `axes` then holds.

    The layer that stands for a formula rounds as its usual spellings do. So a spelling in which like terms cancel is
    no match: the runtime would keep the rounding of the large terms, which the polynomial no longer shows.
    """

    def __init__(self, producers: Mapping[str, NodeProto], values: Mapping[str, Value], x: str, gate: str) -> None:
        self.producers = producers
        self.values = values
        self.shape = values[x].shape
        self.axes: Dims | None = None
        self.sums: set[Dims] = set()  # for each mean, the lengths of the sums that the runtime takes in turn
        self.is_centred = True  # each mean of squares is of values whose mean was taken off first
        self._stretch = 1.0
        self._known: dict[str, Polynomial] = {x: {X: np.array(1.0)}, gate: {GATE: np.array(1.0)}}

    def of(self, name: str, depth: int = 0) -> Polynomial:
        """The named tensor as a polynomial, or `NoMatch` if it is none."""
        if name not in self._known:
            value = self.values[name]
            node = self.producers.get(name)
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
        if node.op_type in MEANS:
            return self._mean(node, depth)
        kind = node.op_type
        first = self.of(node.input[0], depth)
        if kind == "Cast" and attributes_of(node)["to"] not in FLOATS:
            raise NoMatch
        match kind:
            case "Add":
                return _plus(first, self.of(node.input[1], depth))
            case "Sub":
                return _plus(first, _negated(self.of(node.input[1], depth)))
            case "Mul":
                return self._product(first, self.of(node.input[1], depth))
            case "Div":
                return self._product(first, _inverse(self.of(node.input[1], depth)))
            case "Neg":
                return _negated(first)
            case "Reciprocal":
                return _inverse(first)
            case "Pow":
                exponent = scalar(self.values[node.input[1]])
                if exponent not in (-1, 1, 2, 3):
                    raise NoMatch
                return _inverse(first) if exponent < 0 else reduce(self._product, [first] * int(exponent))
        return first

    def _product(self, a: Polynomial, b: Polynomial) -> Polynomial:
        for constant in (terms[ONE] for terms in (a, b) if ONE in terms):
            self._stretch *= max(1.0, float(np.abs(constant).max()))
        if not self._stretch <= MOST_STRETCH:
            raise NoMatch
        return reduce(_plus, ({product(m, n): f * g} for m, f in a.items() for n, g in b.items()), {})

    def _mean(self, node: NodeProto, depth: int) -> Polynomial:
        """The polynomial of a mean, or of a chain of means over other axes each.

        A mean is constant along its axes, so averaging changes only the powers of x.
        """
        steps = [self._reduced_axes(node)]
        while self.values[node.input[0]].shape != self.shape:
            if (inner := self.producers.get(node.input[0])) is None or kind_of(inner) not in MEANS:
                raise NoMatch
            steps.append(self._reduced_axes(node := inner))
        axes = tuple(sorted(axis for step in steps for axis in step))
        if len(set(axes)) < len(axes) or self.axes not in (None, axes):
            raise NoMatch
        self.axes = axes
        self.sums.add(tuple(prod(self.shape[axis] for axis in step) for step in steps))
        terms = self.of(node.input[0], depth)
        if any(power not in (0, 1, 2) or gate for power, _, _, gate in terms):
            raise NoMatch
        self.is_centred &= product(X, X) not in terms or self._squares_centred(node.input[0])
        means: dict[Monomial, list[float]] = {}
        for monomial, factor in terms.items():
            averaged = product((0, *monomial[1:]), (ONE, MEAN, MEAN_SQUARE)[monomial[0]])
            means.setdefault(averaged, []).append(scalar(factor))
        # A variance holds -2 mean² + mean², and no formula cancels more than that.
        if any(sum(map(abs, factors)) > 4 * abs(sum(factors)) for factors in means.values()):
            raise NoMatch
        return {monomial: np.array(sum(factors)) for monomial, factors in means.items()}

    def _reduced_axes(self, node: NodeProto) -> Dims:
        attributes = attributes_of(node)
        rank = len(self.shape)
        which = self.values.get(node.input[1]) if len(node.input) > 1 else None
        if self.values[node.input[0]].ndim != rank or not isinstance(which, np.ndarray | None):
            raise NoMatch
        axes = given_axes(which, attributes.get("axes"), rank) if node.op_type == "ReduceMean" else range(2, rank)
        if not (axes and attributes.get("keepdims", 1)):
            raise NoMatch
        return tuple(axes)

    def _squares_centred(self, name: str) -> bool:
        """Whether this tensor is `x - mean(x)` times itself."""
        node = self.producers.get(name)
        if node is None or not (node.op_type == "Pow" or (node.op_type == "Mul" and len(set(node.input)) == 1)):
            return False
        base = self._known[node.input[0]]
        return base.keys() == {X, MEAN} and bool((base[X] == -base[MEAN]).all())


def product(*monomials: Monomial) -> Monomial:
    """The product of monomials, which adds their exponents."""
    return tuple(map(sum, zip(*monomials, strict=True)))


def scalar(value: Value) -> float:
    """The one number that a constant holds in all its entries, or `NoMatch`."""
    if not isinstance(value, np.ndarray) or not value.size or (value != value.flat[0]).any():
        raise NoMatch
    return float(value.flat[0])


def _plus(a: Polynomial, b: Polynomial) -> Polynomial:
    """The sum of two polynomials. It raises `NoMatch` if like terms have opposite signs, and so would cancel."""
    if any((a[monomial] * b[monomial] < 0).any() for monomial in a.keys() & b.keys()):
        raise NoMatch
    return {monomial: np.asarray(a.get(monomial, 0.0) + b.get(monomial, 0.0)) for monomial in a.keys() | b.keys()}


def _negated(a: Polynomial) -> Polynomial:
    return {monomial: np.asarray(-factor) for monomial, factor in a.items()}


def _inverse(a: Polynomial) -> Polynomial:
    """The reciprocal of a constant or of a power of the gate.

    Anything else raises `NoMatch`, since an x that cancels could hide a division by zero.
    """
    if len(a) != 1 or any(next(iter(a))[:3]):
        raise NoMatch
    return {tuple(-power for power in monomial): np.asarray(1 / factor) for monomial, factor in a.items()}
