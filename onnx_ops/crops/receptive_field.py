"""How far an output voxel sees into the input, and which crops give the same values as the whole volume."""

from dataclasses import dataclass, replace
from fractions import Fraction
from math import floor, lcm

import numpy as np

from onnx_ops import layers
from onnx_ops.footprint import footprint
from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Shape


@dataclass(frozen=True)
class ReceptiveField:
    """A graph's receptive field, and whether crops of its input can stand in for the whole.

    Along z, y and x, output voxel `o` depends on the inputs from `o * step - before` to `o * step + after`.

    If there is no obstacle, a crop that cuts a multiple of `alignment` from each end gives the same value to every
    voxel whose inputs, as far as the volume has them, are in the crop.
    """

    before: tuple[int, ...]
    after: tuple[int, ...]
    step: tuple[Fraction, ...]  # 1 if the output has the input's resolution
    alignment: tuple[int, ...]
    obstacles: tuple[str, ...]  # why the graph cannot be tiled
    is_local: bool  # False if some layer reads whole axes, which `before` and `after` leave out

    @property
    def field(self) -> tuple[int, ...]:
        """The receptive field's size along z, y and x."""
        return tuple(before + after + 1 for before, after in zip(self.before, self.after, strict=True))


@dataclass(frozen=True)
class InputSpan:
    """Along one axis, a tensor's voxel `o` needs the inputs from `o * step + low` to `o * step + high`."""

    step: Fraction = Fraction(1)
    low: Fraction = Fraction(0)
    high: Fraction = Fraction(0)

    def read(self, pace: Fraction, low: Fraction, high: Fraction) -> "InputSpan":
        """The span of a tensor whose voxel `o` reads this one's from `o * pace + low` to `o * pace + high`."""
        return InputSpan(self.step * pace, self.low + low * self.step, self.high + high * self.step)


def receptive_field(graph: Graph) -> ReceptiveField:
    """The graph's receptive field, its alignment and its obstacles to tiling, from its layers' footprints alone."""
    spans = _spans(graph)
    obstacles = [f"node {node.name!r} {why}" for node in graph.nodes if (why := _obstacle(node, spans))]
    last = spans[graph.output]
    return ReceptiveField(
        tuple(floor(-span.low) if span.step.denominator == 1 else -floor(span.low) for span in last),
        tuple(floor(span.high) if span.step.denominator == 1 else -floor(-span.high) for span in last),
        tuple(span.step for span in last),
        tuple(lcm(*(span.step.numerator for span in axis)) for axis in zip(*spans.values(), strict=True)),
        tuple(dict.fromkeys(obstacles)),
        not any(_reads_whole_axes(node, graph.shape(node.inputs[0])) for node in graph.nodes),
    )


def _spans(graph: Graph) -> dict[int, tuple[InputSpan, ...]]:
    """For each tensor of the graph, the inputs that one of its voxels needs along z, y and x."""
    spans: dict[int, tuple[InputSpan, ...]] = {INPUT: (InputSpan(),) * 3}
    for tensor, node in enumerate(graph.nodes):
        made = []
        for axis in range(3):
            read = [spans[source][axis] for source in node.inputs]
            span = InputSpan(read[0].step, min(span.low for span in read), max(span.high for span in read))
            span = _through(node, graph.shape(node.inputs[0]), axis, span)
            # A voxel must also exist in a crop's tensor, or padding would stand in for it.
            overhang = graph.input_shape[axis + 1] - 1 - (node.shape[axis + 1] - 1) * span.step
            made.append(InputSpan(span.step, min(span.low, Fraction(0)), max(span.high, overhang)))
        spans[tensor] = tuple(made)
    return spans


def _through(node: Node, source: Shape, axis: int, span: InputSpan) -> InputSpan:
    """The span of a node's output along one axis, given that of its input."""
    if not (along := footprint(node.layer, axis + 1, source, node.shape)):
        return replace(span, step=span.step * Fraction(source[axis + 1], node.shape[axis + 1]))
    return span.read(along.pace, *(Fraction(end, along.spread) for end in along.ends))


def _obstacle(node: Node, spans: dict[int, tuple[InputSpan, ...]]) -> str | None:
    """Why this node keeps the graph from being tiled, or None."""
    match node.layer:
        case layers.Normalise():
            return "normalises by the mean and variance of the whole volume"
        case layers.Dense():
            return "is a dense layer over the whole volume"
        case layers.MatMul() | layers.Softmax():
            return "is attention, or another product or Softmax inside the network"
        case layers.Rounded():
            return "is summed in float16, in an order that depends on the position"
        case layers.Reindex():
            return "rearranges voxels"
        case layers.Resample(axis, _, _, None) if axis:
            return "treats each position differently, as align_corners and global pools do"
        case layers.Concat(axis) if axis:
            return "joins tensors along a spatial axis"
        case layers.Affine() | layers.Relu():
            if any(array is not None and array.shape[1:] != (1, 1, 1) for array in vars(node.layer).values()):
                return "has a constant that depends on the position"
    steps = {tuple(span.step for span in spans[source]) for source in node.inputs}
    return "joins tensors of different resolutions" if len(steps) > 1 else None


def _reads_whole_axes(node: Node, source: Shape) -> bool:
    if isinstance(node.layer, layers.Resample):
        return node.layer.axis > 0 and node.shape[node.layer.axis] == 1 < source[node.layer.axis]
    return isinstance(node.layer, layers.Normalise | layers.Dense | layers.Reindex | layers.MatMul | layers.Softmax)


def is_same_rule(graph: Graph, larger: Graph) -> bool:
    """Whether two lowerings of a model, at a smaller and a larger size, differ in nothing but their sizes."""
    spans = _spans(graph)
    if spans != _spans(larger) or receptive_field(larger).obstacles:
        return False
    growth = np.subtract(larger.input_shape, graph.input_shape)[1:].tolist()
    for tensor, (node, other) in enumerate(zip(graph.nodes, larger.nodes, strict=True)):
        grown = (
            node.shape[0],
            *(n + g / s.step for n, g, s in zip(node.shape[1:], growth, spans[tensor], strict=True)),
        )
        if (other.shape, other.inputs, type(other.layer)) != (grown, node.inputs, type(node.layer)):
            return False
        is_sized = isinstance(node.layer, layers.Resample) and node.layer.axis > 0
        if not (is_sized or all(map(np.array_equal, vars(node.layer).values(), vars(other.layer).values()))):
            return False
    return True
