"""An image on its way through a pipeline. Each step is written once, for real runs and for proofs.

In a real run a step computes the image's values. For a proof it adds its ONNX nodes to a graph, and records a rule that
bounds its values over a set of scans.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy

from onnx_ops.proto.assembly import INPUT, Assembly
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.held import Held, Range, Rule, monotone, through, values_of
from unet_star.files.pipelines.matrices import Matrices
from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.volume import turning

# A share of the neighbouring voxels' values: more than MONAI's resampling adds by rounding its positions and its sums.
LEAK = 1e-6
Function = Callable[[np.ndarray], np.ndarray]
_OPERATIONS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


@dataclass(eq=False)
class Build:
    """The graph for a proof, as it grows."""

    graph: Assembly
    scan: np.ndarray  # the clean scan
    held: list[Held] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class PipelineImage:
    """An image partway through a pipeline: values in a real run, or an ONNX tensor for a proof.

    It keeps the file's order of axes, so that turning it moves no voxel. Arguments are in `order`.
    """

    build: Build | None  # None in a real run
    source: Any  # `[channel, z, y, x]` values, or for a proof the name of a tensor
    channels: int
    order: tuple[int, ...]  # for each of the pipeline's axes, the file's
    pending: Matrices  # still to be applied to `source`, by the file's axes; steps in a row become one
    rules: tuple[Rule, ...] = ()
    _values: list[np.ndarray] = field(default_factory=list, init=False)

    @classmethod
    def of(cls, image: np.ndarray, graph: Assembly | None = None) -> "PipelineImage":
        """The start of a real run on the image, or with a graph, of a proof about scans near it."""
        pending = [np.eye(matrices.checked_length(length)) for length in image.shape[1:]]
        if graph is None:
            return cls(None, image.astype(np.float32, copy=False), len(image), (0, 1, 2), pending)
        return cls(Build(graph, image), INPUT, len(image), (0, 1, 2), pending)

    @property
    def graph(self) -> Assembly:
        assert self.build, "a real run has no graph"
        return self.build.graph

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(len(self.pending[axis]) for axis in self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape: the channels, and then the axes in the file's order."""
        return self.channels, *map(len, self.pending)

    @cached_property
    def tensor(self) -> str:
        graph = self.graph
        x = self.source
        for axis, matrix in _in_turn(self.pending):
            if matrices.only_selects(matrix) and matrix.any(1).all():
                x = graph.node("Gather", x, graph.constant(matrix.argmax(1)), axis=axis + 2)
            elif axis == 2:
                x = graph.node("MatMul", x, graph.constant(matrix.T))
            elif axis == 1:
                x = graph.node("MatMul", graph.constant(matrix), x)
            else:
                swapped = partial(graph.node, "Transpose", perm=[0, 1, 3, 2, 4])
                x = swapped(graph.node("MatMul", graph.constant(matrix), swapped(x)))
        return x

    @property
    def values(self) -> np.ndarray:
        """The image's values, in the file's order of axes. For a proof they are those of the clean scan."""
        if not self._values:  # in Python 3.11, a cached_property would make all threads take turns
            found = (
                values_of(self.rules, self.build.scan) if self.build else matrices.applied(self.pending, self.source)
            )
            self._values.append(found)
        return self._values[0]

    @property
    def turned_values(self) -> np.ndarray:
        """The image's values, in the pipeline's order of axes."""
        return self.values.transpose(0, *np.add(self.order, 1))

    def by_file(self, values: Sequence[Any]) -> list[Any]:
        """Reorder one value for each of the pipeline's axes into the file's order of axes."""
        return [values[axis] for axis in np.argsort(self.order)]

    def transposed(self, axes: Sequence[int]) -> "PipelineImage":
        return replace(self, order=tuple(self.order[axis] for axis in axes))

    def towards(self, now: str, wanted: str) -> "PipelineImage":
        """The image turned from the orientation `now`, such as SAR, to `wanted`."""
        turned = self.resampled(flips(self.size, now, wanted))
        return turned.transposed(turning(now, wanted)[0])

    def resampled(self, steps: Matrices, leaks: bool = False) -> "PipelineImage":
        """The image after a matrix along each axis. With `leaks`, its bounds allow for a trace of each voxel in its
        neighbours."""
        steps = self.by_file(steps)
        check_size(self.channels * math.prod(map(len, steps)), "the resampled scan")
        pending = [step @ before for step, before in zip(steps, self.pending, strict=True)]
        return replace(self, pending=pending, rules=(*self.rules, partial(_resampled, steps, leaks)))

    def padded(self, steps: Matrices, value: float, leaks: bool = False) -> "PipelineImage":
        """The image after a matrix along each axis, with `value` wherever a matrix has a row of zeros."""
        return self.by("Sub", value).resampled(steps, leaks).by("Add", value) if value else self.resampled(steps, leaks)

    def by(self, operation: str, value: Any) -> "PipelineImage":
        """The image after the `operation` Add, Sub, Mul or Div with one number, or with one for each channel."""
        constant = np.reshape(np.asarray(value, np.float32), (-1, 1, 1, 1))
        function = partial(_with, _OPERATIONS[operation], constant)
        return self.stepped(function, lambda graph, x: graph.node(operation, x, graph.constant(constant)))

    def clipped(self, low: float | None, high: float | None) -> "PipelineImage":
        def nodes(graph: Assembly, x: str) -> str:
            return graph.node("Clip", x, *("" if end is None else graph.constant(float(end)) for end in (low, high)))

        return self.stepped(partial(np.clip, a_min=low, a_max=high), nodes)

    def channel(self, index: int) -> "PipelineImage":
        if self.channels == 1:
            return self
        function = partial(np.take, indices=[index], axis=0)
        return replace(self.stepped(function, lambda graph, x: graph.crop(x, [index], [1], [1])), channels=1)

    def each_channel(self, step: Callable[[int, "PipelineImage"], "PipelineImage"]) -> "PipelineImage":
        return joined([step(index, self.channel(index)) for index in range(self.channels)])

    def stepped(
        self, function: Function, nodes: Callable[[Assembly, str], str], rule: Any = monotone
    ) -> "PipelineImage":
        """The image after a step that keeps the grid. A real run calls `function`; a proof adds `nodes`, and bounds it
        by `rule`."""
        if self.build:
            return self.after(nodes(self.graph, self.tensor), partial(rule, function))
        return self.after(function(self.values).astype(np.float32, copy=False))

    def through(self, network: Callable[[str], str], channels: int) -> "PipelineImage":
        """Add a network's nodes for a proof, and return its output. `network` maps tensors in the pipeline's order of
        axes."""
        forward = [0, 1, *(axis + 2 for axis in self.order)]
        scores = network(self.graph.node("Transpose", self.tensor, perm=forward))
        return self.after(self.graph.node("Transpose", scores, perm=np.argsort(forward).tolist()), channels=channels)

    def after(self, source: Any, rule: Rule | None = None, channels: int | None = None) -> "PipelineImage":
        """A new image on the same grid, from other values or another tensor. Without a `rule`, a proof can hold no fact
        after it."""
        pending = [np.eye(length) for length in self.shape[1:]]
        rules = (*self.rules, rule or _unbounded)
        return PipelineImage(self.build, source, channels or self.channels, self.order, pending, rules)

    def hold(self, what: str, fact: Function, *rules: Rule) -> np.ndarray:
        """Compute a fact of the current values, such as a crop box. A proof takes the clean scan's, and later checks
        that it cannot change."""
        value = fact(values_of(rules, self.values))
        if self.build:
            self.build.held.append(Held(what, (*self.rules, *rules), fact, value))
        return value


def joined(parts: Sequence[PipelineImage]) -> PipelineImage:
    if len(parts) == 1:
        return parts[0]
    start = replace(parts[0], rules=())
    channels = sum(part.channels for part in parts)
    if not start.build:
        return start.after(np.concatenate([part.values for part in parts]), channels=channels)
    tensor = start.graph.node("Concat", *(part.tensor for part in parts), axis=1)
    return start.after(tensor, partial(_joined, [part.rules for part in parts]), channels)


def flips(size: Sequence[int], now: str, wanted: str) -> Matrices:
    return [np.eye(length)[:: 1 if to in wanted else -1] for length, to in zip(size, now, strict=True)]


def _in_turn(steps: Matrices) -> list[tuple[int, np.ndarray]]:
    """The axes that change, from the one that shrinks most, which keeps the tensors between them small."""
    changed = [(axis, step) for axis, step in enumerate(steps) if not np.array_equal(step, np.eye(step.shape[1]))]
    return sorted(changed, key=lambda pair: len(pair[1]) / pair[1].shape[1])


def _resampled(steps: Matrices, leaks: bool, low: np.ndarray, high: np.ndarray) -> Range:
    def mapped(weights: Matrices, values: np.ndarray) -> np.ndarray:
        return matrices.applied(weights, values, result=np.float64)

    if low is high:
        return (values := mapped(steps, low)), values
    half = (high.astype(float) - low) / 2
    centre = mapped(steps, low + half)
    radius = mapped([np.abs(step) for step in steps], half)
    if leaks:
        nearby = [scipy.ndimage.maximum_filter1d(1.0 * (step != 0), 3) for step in steps]
        radius = radius + LEAK * mapped(nearby, np.maximum(high, -low))
    return centre - radius, centre + radius


def _with(operation: np.ufunc, constant: np.ndarray, values: np.ndarray) -> np.ndarray:
    return operation(values, constant)


def _joined(parts: list[tuple[Rule, ...]], low: np.ndarray, high: np.ndarray) -> Range | None:
    lows, highs = [], []
    for rules in parts:
        if not (ends := through(rules, low, high)):
            return None
        lows.append(ends[0])
        highs.append(ends[1])
    return (least := np.concatenate(lows)), least if low is high else np.concatenate(highs)


def _unbounded(low: np.ndarray, high: np.ndarray) -> None:
    return None
