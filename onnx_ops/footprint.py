"""Which voxels of its input each voxel of a layer's output reads.

Halos, crops, generators' windows and a star's focus are all derived from this.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from onnx_ops import layers
from onnx_ops.errors import UnsupportedError
from onnx_ops.graph import Node
from onnx_ops.layers import Layer, Shape


@dataclass(frozen=True, eq=False)
class Footprint:
    """Along one axis, output `o` reads input `i` only if `i * spread - o * step` is among the `offsets`."""

    offsets: np.ndarray  # never empty
    step: int = 1
    spread: int = 1
    table: layers.Resample | None = None  # the layer itself, whose index says exactly what each output reads

    @property
    def pace(self) -> Fraction:
        """How far the inputs that are read move from one output to the next."""
        return Fraction(self.step, self.spread)

    @cached_property
    def ends(self) -> tuple[int, int]:
        """The least and the greatest offset."""
        return int(self.offsets.min()), int(self.offsets.max())

    def reads(self, outputs: np.ndarray) -> np.ndarray:
        """The input positions that these output positions read. They may repeat, or lie in the padding."""
        if self.table:
            return self.table.index[outputs][self.table.weight[outputs] != 0]
        inputs, rest = np.divmod(outputs[:, None] * self.step + self.offsets, self.spread)
        return inputs[rest == 0]

    def pairs(self, outputs: int) -> tuple[np.ndarray, np.ndarray]:
        """Two parallel arrays of output and input positions: all that the first `outputs` outputs read."""
        if self.table:
            output, tap = np.nonzero(self.table.weight[:outputs])
            return output, self.table.index[output, tap]
        inputs, rest = np.divmod(np.arange(outputs)[:, None] * self.step + self.offsets, self.spread)
        return np.nonzero(rest == 0)[0], inputs[rest == 0]

    def grown(self, length: int, backward: bool = False) -> int:
        """The most outputs that `length` adjacent inputs feed; if `backward`, the most inputs such outputs read."""
        own, other = (self.step, self.spread) if backward else (self.spread, self.step)
        return ((length - 1) * own + self.ends[1] - self.ends[0]) // other + 1


IN_PLACE = Footprint(np.zeros(1, np.int64))


def footprint(layer: Layer, axis: int, source: Shape, shape: Shape) -> Footprint | None:
    """A layer's footprint along one axis, from 1 to 3, given its input's shape `source` and its output's `shape`.

    None if the layer is not local: a voxel's place does not say which voxels it reads.
    """
    match layer:
        case layers.Conv() | layers.ConvTranspose():
            taps = np.arange(layer.weight.shape[axis + 1]) * layer.dilation[axis - 1] - layer.pad[axis - 1]
            stride = int(layer.stride[axis - 1])
            return Footprint(taps, step=stride) if isinstance(layer, layers.Conv) else Footprint(-taps, spread=stride)
        case layers.Resample() if layer.axis == axis:
            step, spread = (layer.step or Fraction(source[axis], shape[axis])).as_integer_ratio()
            offsets = (layer.index * spread - np.arange(len(layer.index))[:, None] * step)[layer.weight != 0]
            return Footprint(offsets if len(offsets) else IN_PLACE.offsets, step, spread, layer)
        case layers.Dense() | layers.Reindex() | layers.Normalise() | layers.MatMul() | layers.Softmax():
            return None
        case layers.Rounded():
            return IN_PLACE
        case layers.Concat():
            return None if layer.axis else IN_PLACE
        case layers.Resample() | layers.Affine() | layers.Add() | layers.Product() | layers.Relu() | layers.Curve():
            return IN_PLACE
        case layers.Elementary() | layers.Wave() | layers.Staircase():
            return IN_PLACE
    raise UnsupportedError(f"the layer kind {type(layer).__name__} has no footprint")


def footprints(node: Node, source: Shape) -> list[Footprint] | None:
    """A node's footprints along z, y and x, for an input of the shape `source`. None if the node is not local."""
    known = _footprints.setdefault(node, {})
    if source not in known:
        known[source] = [along for axis in (1, 2, 3) if (along := footprint(node.layer, axis, source, node.shape))]
    return known[source] or None


_footprints: WeakKeyDictionary[Node, dict[Shape, list[Footprint]]] = WeakKeyDictionary()


def window_size(node: Node, size: tuple[int, ...], source: Shape, backward: bool = False) -> tuple[int, ...]:
    """The largest `[z, y, x]` size of the outputs that a window of `size` in a node's input can affect.

    If `backward`, the window is in the output, and the result is the size of the inputs that it reads.
    """
    lengths = (source if backward else node.shape)[1:]
    if not (along := footprints(node, source)):
        return lengths
    if all(one is IN_PLACE for one in along):
        return size
    return tuple(min(one.grown(n, backward), most) for one, n, most in zip(along, size, lengths, strict=True))
