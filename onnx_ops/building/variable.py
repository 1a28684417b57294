"""ONNX tensors as views of the graph's tensors, so that Transpose and most reshapes cost nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from onnx_ops.layers import Shape

Dims = tuple[int, ...]


@dataclass(frozen=True)
class Variable:
    """An ONNX tensor that depends on the input. Transposed by `order`, it is the graph's tensor up to a reshape."""

    tensor: int
    stored: Shape  # the shape of the graph's tensor
    shape: Dims  # the shape that ONNX sees
    order: Dims  # the ONNX axes, outermost in storage first

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def in_c_order(self) -> bool:
        return self.lies_in(range(self.ndim))

    def lies_in(self, order: Sequence[int]) -> bool:
        """Whether the tensor is stored with its ONNX axes in this order. Axes of length 1 may be anywhere."""
        return [a for a in order if self.shape[a] > 1] == [a for a in self.order if self.shape[a] > 1]

    def outer(self, axis: int) -> int:
        """The product of the lengths of the ONNX axes that are stored outside `axis`."""
        return prod(self.shape[a] for a in self.order[: self.order.index(axis)])

    def home(self, axis: int) -> int | None:
        """The stored axis that is exactly this ONNX axis, if it is longer than 1 and there is one."""
        wanted = self.outer(axis), self.shape[axis]
        homes = (k for k, length in enumerate(self.stored) if length > 1 and (prod(self.stored[:k]), length) == wanted)
        return next(homes, None)

    def transposed(self, permutation: Sequence[int]) -> "Variable":
        """A view with the ONNX axes permuted, which moves no data."""
        shape = tuple(self.shape[a] for a in permutation)
        return replace(self, shape=shape, order=tuple(list(permutation).index(a) for a in self.order))

    def reshaped(self, shape: Dims) -> "Variable | None":
        """A view with another shape, or None if that would join axes which are apart in storage."""
        old = [a for a in range(self.ndim) if self.shape[a] > 1]
        new = [a for a in range(len(shape)) if shape[a] > 1]
        place = {a: i for i, a in enumerate(a for a in self.order if a in old)}
        runs = {-1: [a for a in range(len(shape)) if shape[a] == 1]}
        while old:
            joined, split = [old.pop(0)], [new.pop(0)]
            while excess := prod(self.shape[a] for a in joined) - prod(shape[a] for a in split):
                (split if excess > 0 else joined).append((new if excess > 0 else old).pop(0))
            if any(place[a] != place[joined[0]] + i for i, a in enumerate(joined)):
                return None
            runs[place[joined[0]]] = split
        return replace(self, shape=shape, order=tuple(a for start in sorted(runs) for a in runs[start]))

    def store(self, array: np.ndarray) -> np.ndarray:
        """Convert an array of this tensor's values from ONNX's layout to the graph's."""
        return array.reshape(self.shape).transpose(self.order).reshape(self.stored)

    def view(self, array: np.ndarray) -> np.ndarray:
        """Convert an array of this tensor's values from the graph's layout to ONNX's."""
        return array.reshape([self.shape[a] for a in self.order]).transpose([*map(self.order.index, range(self.ndim))])

    def spread(self, constant: np.ndarray | float) -> np.ndarray:
        """Convert a constant that broadcasts to the ONNX shape into a small one that broadcasts to the stored shape."""
        array = self.store(np.broadcast_to(np.asarray(constant, np.float64), self.shape))
        array = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        for axis in range(4):
            if (array == (first := array.take([0], axis))).all():
                array = first
        return array.copy()


Value = Variable | np.ndarray


def four(dims: Iterable[int]) -> Shape:
    """Exactly four lengths, as a `Shape` of Python integers."""
    channels, z, y, x = map(int, dims)
    return channels, z, y, x


def replaced(dims: Sequence[int], axis: int, length: int) -> Dims:
    """The lengths `dims`, with that of one axis replaced."""
    return (*dims[:axis], length, *dims[axis + 1 :])


def image_shape(channels: int, spatial: Sequence[int]) -> Shape:
    """The `[channel, z, y, x]` shape of an image with 1 to 3 spatial axes. Missing leading axes get length 1."""
    return four((channels, *[1] * (3 - len(spatial)), *spatial))
