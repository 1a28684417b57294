"""A tensor on its way through a pipeline. Each step adds its ONNX nodes, and the rule that bounds its values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from onnx_ops.assembly import Assembly
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.held import Held, Range, Rule, monotone, through, values_of
from unet_star.files.scans.arrays import check_size

Matrices = Sequence[np.ndarray]  # one for each of three axes
_OPERATIONS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_OPPOSITE = dict(zip("SARIPL", "IPLSAR", strict=True))


@dataclass(eq=False)
class Build:
    graph: Assembly
    scan: np.ndarray  # the clean one
    for_proof: bool  # only operators that can be lowered; otherwise the model is only run
    held: list[Held] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Volume:
    """The tensor keeps the file's order of axes, so that turning it moves no voxel. Arguments are in `order`."""

    build: Build
    source: str
    channels: int
    order: tuple[int, ...]  # for each of the pipeline's axes, the file's
    pending: Matrices  # still to be applied to `source`, by the file's axes; steps in a row become one
    rules: tuple[Rule, ...] = ()

    @classmethod
    def of(cls, build: Build, source: str) -> "Volume":
        lengths = map(matrices.checked_length, build.scan.shape[1:])
        return cls(build, source, len(build.scan), (0, 1, 2), [np.eye(length) for length in lengths])

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(len(self.pending[axis]) for axis in self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the tensor."""
        return self.channels, *map(len, self.pending)

    @cached_property
    def tensor(self) -> str:
        graph, x = self.build.graph, self.source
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

    @cached_property
    def clean(self) -> np.ndarray:
        """The tensor's value for the clean scan."""
        return values_of(self.rules, self.build.scan)

    def by_file(self, values: Sequence[Any]) -> list[Any]:
        """A value for each of the pipeline's axes, in the order of the file's."""
        return [values[axis] for axis in np.argsort(self.order)]

    def transposed(self, axes: Sequence[int]) -> "Volume":
        return replace(self, order=tuple(self.order[axis] for axis in axes))

    def towards(self, now: str, wanted: str) -> "Volume":
        """Turned from one orientation, such as SAR, to another."""
        turned = self.resampled(flips(self.size, now, wanted))
        return turned.transposed([now.index(to if to in now else _OPPOSITE[to]) for to in wanted])

    def resampled(self, steps: Matrices) -> "Volume":
        steps = self.by_file(steps)
        check_size(self.channels * math.prod(map(len, steps)), "the resampled scan")
        pending = [step @ before for step, before in zip(steps, self.pending, strict=True)]
        return replace(self, pending=pending, rules=(*self.rules, partial(_resampled, _in_turn(steps))))

    def padded(self, steps: Matrices, value: float) -> "Volume":
        """With `value` where a matrix has a row of zeros."""
        return self.by("Sub", value).resampled(steps).by("Add", value) if value else self.resampled(steps)

    def by(self, operation: str, value: Any) -> "Volume":
        """Arithmetic with one number, or with one for each channel."""
        constant, graph = np.reshape(np.asarray(value, np.float32), (-1, 1, 1, 1)), self.build.graph
        rule = partial(monotone, partial(_with, _OPERATIONS[operation], constant))
        return self.after(graph.node(operation, self.tensor, graph.constant(constant)), rule)

    def clipped(self, low: float | None, high: float | None) -> "Volume":
        ends = ("" if end is None else self.build.graph.constant(float(end)) for end in (low, high))
        rule = partial(monotone, partial(np.clip, a_min=low, a_max=high))
        return self.after(self.build.graph.node("Clip", self.tensor, *ends), rule)

    def channel(self, index: int) -> "Volume":
        if self.channels == 1:
            return self
        rule = partial(monotone, partial(np.take, indices=[index], axis=0))
        return self.after(self.build.graph.crop(self.tensor, [index], [1], [1]), rule, channels=1)

    def each_channel(self, step: Callable[[int, "Volume"], "Volume"]) -> "Volume":
        return joined([step(index, self.channel(index)) for index in range(self.channels)])

    def through(self, network: Callable[[str], str], channels: int) -> "Volume":
        """`network` takes and gives a tensor in the pipeline's order of axes."""
        graph, forward = self.build.graph, [0, 1, *(axis + 2 for axis in self.order)]
        scores = network(graph.node("Transpose", self.tensor, perm=forward))
        return self.after(graph.node("Transpose", scores, perm=np.argsort(forward).tolist()), channels=channels)

    def after(self, tensor: str, rule: Rule | None = None, channels: int | None = None) -> "Volume":
        """The result of a step that keeps the grid. Without a rule, nothing can be held after it."""
        pending, rules = [np.eye(length) for length in self.shape[1:]], (*self.rules, rule or _unbounded)
        return Volume(self.build, tensor, channels or self.channels, self.order, pending, rules)

    def hold(self, what: str, fact: Callable[[np.ndarray], np.ndarray], *rules: Rule, crop: bool = False) -> np.ndarray:
        """A fact of the clean scan's values here, which is recorded so that it is checked against the perturbation."""
        value = fact(values_of(rules, self.clean))
        self.build.held.append(Held(what, (*self.rules, *rules), fact, value, crop))
        return value


def joined(parts: Sequence[Volume]) -> Volume:
    if len(parts) == 1:
        return parts[0]
    tensor = parts[0].build.graph.node("Concat", *(part.tensor for part in parts), axis=1)
    start = replace(parts[0], rules=())
    return start.after(tensor, partial(_joined, [part.rules for part in parts]), sum(part.channels for part in parts))


def flips(size: Sequence[int], now: str, wanted: str) -> Matrices:
    return [np.eye(length)[:: 1 if to in wanted else -1] for length, to in zip(size, now, strict=True)]


def _in_turn(steps: Matrices) -> list[tuple[int, np.ndarray]]:
    """The axes that change, from the one that shrinks most, which keeps the tensors between them small."""
    changed = [(axis, step) for axis, step in enumerate(steps) if not np.array_equal(step, np.eye(step.shape[1]))]
    return sorted(changed, key=lambda pair: len(pair[1]) / pair[1].shape[1])


def _resampled(steps: list[tuple[int, np.ndarray]], low: np.ndarray, high: np.ndarray) -> Range:
    def mapped(values: np.ndarray, weigh: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        for axis, step in steps:
            values = np.moveaxis(np.tensordot(weigh(step), values, (1, axis + 1)), 0, axis + 1)
        return values

    if low is high:
        return (values := mapped(low, np.asarray)), values
    radius = (high.astype(float) - low) / 2
    centre, radius = mapped(low + radius, np.asarray), mapped(radius, np.abs)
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
