"""The graph under construction, and the steps that operators are made of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from math import prod
from operator import mul

import numpy as np
from onnx import NodeProto

from onnx_ops.building.variable import Dims, Variable, four, image_shape, replaced
from onnx_ops.errors import Refusal, SizeError
from onnx_ops.layers import Add, Affine, Concat, Layer, Product, Reindex, Relu, Resample, Shape
from onnx_ops.sharing import SharedLayers

LONGEST_AXIS = 2**20


@dataclass(frozen=True)
class Blocked:
    """A placeholder for a step that no layer expresses. The model is refused if an output needs it in the end."""

    reason: str


@dataclass(frozen=True, eq=False)
class EmittedLayer:
    """One layer of the graph under construction, with the ONNX node that it came from."""

    origin: NodeProto
    layer: Layer | Blocked
    inputs: tuple[int, ...]
    shape: Shape


class Builder:
    """Collects the layers that operators emit, and tracks how each ONNX tensor is stored as a graph tensor."""

    def __init__(self, opset: int, precision: type[np.floating], rank: int) -> None:
        self.opset = opset
        self.precision = precision
        self.rank = rank  # the rank of the model's input
        self.steps: list[EmittedLayer] = []
        self.heads: dict[int, Dims] = {}  # for the tensor of each Softmax or ArgMax, the ONNX axes that it compares
        self.node = NodeProto()  # the ONNX node that is being lowered
        self._shared = SharedLayers()

    def add(self, layer: Layer | Blocked, inputs: Sequence[Variable], stored: Sequence[int]) -> int:
        """Append a layer whose output has the shape `stored`, and return that tensor's index."""
        if min(stored) < 1:
            raise SizeError("its output would be empty")
        layer = self._shared.share(layer)
        self.steps.append(EmittedLayer(self.node, layer, tuple(x.tensor for x in inputs), four(stored)))
        return len(self.steps) - 1

    def apply(self, layer: Layer | Blocked, x: Variable, *others: Variable) -> Variable:
        """Append a layer that keeps its first input's shape and layout, and return its output."""
        return replace(x, tensor=self.add(layer, (x, *others), x.stored))

    def fresh(self, layer: Layer | Blocked, inputs: Sequence[Variable], shape: Dims) -> Variable:
        """Append a layer whose output has the ONNX `shape`, stored in C order as an image or else as a vector."""
        is_image = 3 <= len(shape) <= 5 and shape[0] == 1
        stored = image_shape(shape[1], shape[2:]) if is_image else (prod(shape), 1, 1, 1)
        return Variable(self.add(layer, inputs, stored), stored, shape, tuple(range(len(shape))))

    def affine(self, x: Variable, scale: np.ndarray | float = 1.0, shift: np.ndarray | float = 0.0) -> Variable:
        """`scale * x + shift`, with NumPy's broadcasting. The identity adds no layer."""
        x = self.expand(x, broadcast(x.shape, np.shape(scale), np.shape(shift)))
        scale, shift = x.spread(scale), x.spread(shift)
        return x if (scale == 1).all() and not shift.any() else self.apply(Affine(scale, shift), x)

    def shift_along(self, x: Variable, axis: int, shift: np.ndarray) -> Variable:
        """`x` plus a vector of constants that lies along one ONNX axis."""
        return self.affine(x, 1.0, shift.reshape(-1, *[1] * (x.ndim - axis - 1)))

    def combine(self, layer: Add | Product, a: Variable, b: Variable) -> Variable:
        """The sum or product of two variables, with NumPy's broadcasting."""
        shape = broadcast(a.shape, b.shape)
        larger, smaller = (a, b) if a.size >= b.size else (b, a)
        larger = self.expand(larger, shape)
        smaller = self.arrange(self.expand(smaller, shape, like=larger), larger.order, larger.stored)
        return self.apply(layer, larger, smaller)

    def maximum(self, a: Variable, b: Variable) -> Variable:
        """The elementwise maximum, as `a + relu(b - a)`."""
        return self.combine(Add(), a, self.apply(Relu(), self.combine(Add(), b, self.affine(a, -1.0))))

    def arrange(self, x: Variable, order: Sequence[int], stored: Sequence[int]) -> Variable:
        """`x` stored with this order of axes and this shape. It adds a Reindex unless `x` is stored so already."""
        wanted = replace(x, order=tuple(order), stored=four(stored))
        if x.lies_in(order) and x.stored == wanted.stored:
            return wanted
        source = None if x.lies_in(order) else wanted.store(x.view(np.arange(x.size))).ravel()
        return replace(wanted, tensor=self.add(Reindex(source), [x], stored))

    def image(self, x: Variable) -> Variable:
        """`x`, which must have the shape `[1, C, ...]`, stored as `[channel, z, y, x]` as convolutions need it."""
        if not 3 <= x.ndim <= 5 or x.shape[0] != 1:
            raise Refusal(f"it needs one image of 1 to 3 dimensions, not the shape {list(x.shape)}")
        return self.arrange(x, range(x.ndim), image_shape(x.shape[1], x.shape[2:]))

    def reshape(self, x: Variable, shape: Sequence[int]) -> Variable:
        """`x` with another ONNX shape. It adds a layer only if no view of the storage has that shape."""
        shape = tuple(map(int, shape))
        if prod(shape) != x.size or min(shape, default=1) < 1:
            raise SizeError(f"the shape {list(x.shape)} cannot become {list(shape)}")
        if view := x.reshaped(shape):
            return view
        x = self.arrange(x, range(x.ndim), (x.size, 1, 1, 1))
        return replace(x, shape=shape, order=tuple(range(len(shape))))

    def along(self, x: Variable, axis: int, home: int | None = None) -> tuple[Variable, int]:
        """`x` stored so that its ONNX `axis` is one whole stored axis, and the number of that stored axis.

        An axis of length 1 goes to the stored axis `home` if it can.
        """
        if (found := x.home(axis)) is not None:
            return x, found
        if x.shape[axis] == 1:
            others = [a for a in x.order if a != axis]
            outers = list(accumulate((x.shape[a] for a in others), mul, initial=1))
            usual = max(axis + 4 - x.ndim, 0) if axis > 1 else 0
            for k in (usual if home is None else home, *range(4)):
                if x.stored[k] == 1 and prod(x.stored[:k]) in outers:
                    others.insert(outers.index(prod(x.stored[:k])), axis)
                    return replace(x, order=tuple(others)), k
        outer = x.outer(axis)
        length = x.shape[axis]
        return self.arrange(x, x.order, (outer, length, x.size // (outer * length), 1)), 1

    def resample(
        self,
        x: Variable,
        axis: int,
        index: np.ndarray,
        weight: np.ndarray | float = 1.0,
        step: Fraction | None = None,
        home: int | None = None,
        is_cubic: bool = False,
    ) -> Variable:
        """Weighted sums of `x` along an ONNX axis: `y[o] = sum_t weight[o, t] x[index[o, t]]`.

        `index` and `weight` are `[output length]` or `[output length, taps]`. `Resample` explains `step` and
        `is_cubic`, and `along` explains `home`.
        """
        if not len(index):
            raise SizeError("its output would be empty")
        weight = np.broadcast_to(weight, index.shape).astype(np.float64).reshape(len(index), -1)
        index = index.astype(np.int64).reshape(weight.shape)
        used = weight.any(axis=0) if weight.any() else [0]
        index, weight = index[:, used], weight[:, used]
        if np.array_equal(index, np.arange(x.shape[axis])[:, None]) and (weight == 1).all():
            return x
        x, home = self.along(x, axis, home)
        return self.resized(Resample(home, index, weight, step, is_cubic=is_cubic), [x], axis, home, len(index))

    def as_one_sum(self, x: Variable, start: Variable, terms: int) -> Variable:
        """Record, for the rounding model, that the runtime makes `x` from `start` by single sums of `terms` terms.

        The layers take such a sum one axis at a time. Returns `x`.
        """
        if x.tensor != start.tensor and isinstance(layer := self.steps[x.tensor].layer, Resample):
            self.steps[x.tensor] = replace(self.steps[x.tensor], layer=replace(layer, terms=terms))
        return x

    def resized(self, layer: Layer, inputs: Sequence[Variable], axis: int, home: int, length: int) -> Variable:
        """Append a layer that sets the `length` of its first input's ONNX `axis`, the stored axis `home`."""
        x = inputs[0]
        stored = four(replaced(x.stored, home, length))
        return Variable(self.add(layer, inputs, stored), stored, replaced(x.shape, axis, length), x.order)

    def expand(self, x: Variable, shape: Dims, like: Variable | None = None) -> Variable:
        """`x` broadcast to an ONNX shape. New axes are stored where `like` stores them, if it is given."""
        x = self.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
        for axis, count in enumerate(shape):
            if x.shape[axis] == count:
                continue
            if like is None:
                within_limit(count)
            if like is None and x.ndim > self.rank and axis and x.home(axis - 1) is not None:
                # A new axis that is filled and then merged into the one before it: upsampling, as Keras spells it.
                index, grown = np.arange(x.shape[axis - 1]).repeat(count), replaced(x.shape, axis, count)
                x = self.reshape(self.resample(x, axis - 1, index, step=Fraction(1, count)), grown)
            else:
                x = self.resample(x, axis, np.zeros(count), home=like.home(axis) if like else None)
        return x

    def concat(self, parts: Sequence[Variable], axis: int) -> Variable:
        """The variables joined along an ONNX axis."""
        if len(parts) == 1:
            return parts[0]
        longest = max(parts, key=lambda part: part.shape[axis])
        layout, home = self.along(longest, axis)
        parts = [
            layout if x is longest else self.arrange(x, layout.order, replaced(layout.stored, home, x.shape[axis]))
            for x in parts
        ]
        return self.resized(Concat(home), parts, axis, home, sum(part.shape[axis] for part in parts))


def within_limit(length: int) -> int:
    """A length that a model states, unchanged. One too large to make a table of is refused."""
    if length > LONGEST_AXIS:
        raise Refusal(f"it asks for a length of {length}, past the limit of {LONGEST_AXIS}")
    return length


def broadcast(*shapes: Dims) -> Dims:
    """The shape to which these shapes broadcast, or a `SizeError`."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise SizeError(f"the shapes {' and '.join(str(list(s)) for s in shapes if s)} do not match") from None
