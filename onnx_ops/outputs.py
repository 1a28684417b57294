"""Where a graph ends, and how onnxruntime's tensors are read in its layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from onnx_ops.errors import ModelError
from onnx_ops.layers import Curve
from onnx_ops.lowering.builder import Blocked
from onnx_ops.lowering.registry import name_of
from onnx_ops.lowering.variable import Dims, Variable, four, image_shape
from onnx_ops.lowering.walker import Walk

SOFTMAXES = ("Softmax", "LogSoftmax")


@dataclass(frozen=True)
class Tap:
    """An ONNX tensor, and the way from its layout to the graph's."""

    name: str
    source: Variable  # the named tensor
    view: Variable  # the same storage, as the model's output sees it
    target: Variable  # that view, stored as the graph ends

    def read(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.target.store(self.view.view(self.source.store(tensors[self.name])))


@dataclass(frozen=True, eq=False)
class Head:
    """A final Softmax that was peeled off. Two outputs of one group are in the same order as their logits."""

    name: str  # of the ONNX node, for messages
    kind: str  # Softmax or LogSoftmax
    groups: np.ndarray  # for each ONNX output element its group, or -1 if no Softmax makes it


@dataclass(frozen=True)
class Labels:
    """How the model's real output gives labels."""

    tap: Tap
    threshold: float | None  # for a single channel of scores; None if the output holds the labels themselves

    def read(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        output = self.tap.read(tensors)
        if self.threshold is None:
            return output[0].astype(np.min_scalar_type(int(output.max())))
        if len(output) <= 2:
            return (output[-1] > (output[0] if len(output) == 2 else self.threshold)).view(np.uint8)
        labels, best = np.zeros(output.shape[1:], np.min_scalar_type(len(output) - 1)), output[0].copy()
        for label in range(1, len(output)):  # argmax over the outermost axis would copy the volume
            labels[output[label] > best] = label
            np.maximum(best, output[label], out=best)
        return labels


def end_at_scores(walk: Walk, output: str) -> tuple[Variable, Tap, Labels]:
    """Class scores whose largest gives the output's label. A single channel becomes `[0, logit]`."""
    real = view = walk.variable(output)
    name, argmax = output, None
    if (step := walk.step(real)) and step.origin.op_type == "ArgMax" and isinstance(step.layer, Blocked):
        if not (step.layer.axes and real.in_c_order):
            raise ModelError(f"node {name_of(step.origin)!r} (ArgMax): its labels are not in the voxels' order")
        name, argmax = step.origin.input[0], step.layer.axes[0]
        view = walk.variable(name)
    axis, order, stored = _class_layout(view, walk)
    if argmax is not None and (argmax != axis or stored[0] == 1):
        raise ModelError(
            f"node {name_of(walk.builder.steps[real.tensor].origin)!r} (ArgMax): it is not over the classes"
        )
    scores, threshold = name, 0.0
    while (operand := _operand_in_same_order(walk, view, axis, stored[0])) and not threshold:
        scores, threshold = operand, 0.5 * (stored[0] == 1)
        view = replace(view, tensor=walk.variable(scores).tensor)
    end = walk.builder.arrange(view, order, stored)
    tap = Tap(scores, walk.variable(scores), view, end)
    if argmax is None:
        labels = Labels(Tap(output, real, real, end), threshold)
    else:
        labels = Labels(Tap(output, real, real, replace(real, stored=four((1, *stored[1:])))), None)
    if stored[0] == 1:
        channels = Variable(end.tensor, end.stored, end.stored, (0, 1, 2, 3))
        end = walk.builder.resample(channels, 0, np.zeros(2), np.array([0.0, 1.0]))
    return end, tap, labels


def end_at_outputs(walk: Walk, outputs: Sequence[str]) -> tuple[Variable, list[Tap], Head | None]:
    """All outputs, each without a final Softmax, as one tensor."""
    taps, groups, peeled, count = [], [], [], 0
    for name in outputs:
        view = walk.variable(name)
        group = np.broadcast_to(-1, view.size)
        if (step := walk.step(view)) and (axes := _softmax_axes(walk, view)):
            name = step.origin.input[0]
            logits = walk.variable(name)
            kept = [1 if axis in axes else length for axis, length in enumerate(logits.shape)]
            numbers = np.broadcast_to(count + np.arange(prod(kept)).reshape(kept), logits.shape)
            group, count = view.view(logits.store(numbers)).ravel(), count + prod(kept)
            view = replace(view, tensor=logits.tensor)
            peeled.append(step.origin)
        target = view if len(outputs) == 1 else walk.builder.arrange(view, view.order, (view.size, 1, 1, 1))
        taps.append(Tap(name, walk.variable(name), view, target))
        groups.append(group)
    if len({node.op_type for node in peeled}) > 1:
        raise ModelError("outputs that end in both Softmax and LogSoftmax are not supported")
    head = Head(name_of(peeled[0]), peeled[0].op_type, np.concatenate(groups)) if peeled else None
    parts = [Variable(tap.target.tensor, tap.target.stored, tap.target.stored, (0, 1, 2, 3)) for tap in taps]
    return walk.builder.concat(parts, 0), taps, head


def _softmax_axes(walk: Walk, x: Variable) -> Dims:
    step = walk.step(x)
    return step.layer.axes if step and step.origin.op_type in SOFTMAXES and isinstance(step.layer, Blocked) else ()


def _operand_in_same_order(walk: Walk, view: Variable, axis: int | None, classes: int) -> str | None:
    """The input of the view's Sigmoid or Softmax, if that keeps the order of each voxel's classes."""
    step = walk.step(view)
    if step and step.origin.op_type == "Sigmoid" and isinstance(step.layer, Curve):
        return step.origin.input[0]
    if not (step and (axes := _softmax_axes(walk, view))):
        return None
    logits = walk.variable(step.origin.input[0])
    runs = [(logits.outer(a), logits.shape[a]) for a in axes if logits.shape[a] > 1]
    if axis is None or runs != [(view.outer(axis), classes)]:
        raise ModelError(f"node {name_of(step.origin)!r} ({step.origin.op_type}): it is not over the classes")
    return step.origin.input[0]


def _class_layout(x: Variable, walk: Walk) -> tuple[int | None, Dims, Dims]:
    """The class axis if there is one, and the order and shape of storage that put it first."""

    def first(axis: int) -> Dims:
        return (axis, *(a for a in range(x.ndim) if a != axis))

    long = [axis for axis, length in enumerate(x.shape) if length > 1]
    if x.ndim <= 2 and len(long) <= 1:  # a classifier
        return next(iter(long), None), x.order, (x.size, 1, 1, 1)
    axes = [x.ndim - 1, 1] if walk.inputs.ports[0].channels_last else [1, x.ndim - 1]
    layouts = []
    if 3 <= x.ndim <= 5 and x.shape[0] == 1:
        layouts = [(a, first(a), image_shape(x.shape[a], [x.shape[b] for b in first(a)[2:]])) for a in axes]
    for axis, order, stored in layouts:
        if x.lies_in(order) and x.stored == stored:
            return axis, order, stored
    if x.ndim != walk.inputs.parts[0].ndim:  # the voxels were flattened, or the one channel was squeezed away
        if x.stored[0] == 1 and x.in_c_order:
            return None, x.order, x.stored
        if stored_first := [a for a in long if x.home(a) == 0 and x.lies_in(first(a))]:
            return stored_first[0], x.order, x.stored
    if not layouts:
        raise ModelError(f"an output of the shape {list(x.shape)} is not a score for each class and voxel")
    return layouts[0]
