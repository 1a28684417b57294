"""Where a graph ends, and how onnxruntime's tensors are read in its layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

import numpy as np
import onnx

from onnx_ops.building.variable import Dims, Variable, four, image_shape
from onnx_ops.errors import ModelError, UnsupportedError
from onnx_ops.layers import Curve
from onnx_ops.lowering.lowerer import Lowerer
from onnx_ops.proto.nodes import name_of, problem

SOFTMAXES = ("Softmax", "LogSoftmax")
HEAD_FOLLOWS = "unet_star.head_follows"  # in a model's metadata: its user applies a Softmax or Sigmoid to the output
LabelRule = Literal["largest", "regions"]
MOST_REGIONS = 8  # a mask must fit the uint8 in which tiles, result files and the viewer carry labels


@dataclass(frozen=True)
class Tap:
    """An ONNX tensor that is read from onnxruntime, with the way from its layout to the graph's."""

    name: str
    source: Variable  # the named tensor
    view: Variable  # the same storage, as the model's output sees it
    target: Variable  # that view, stored as the graph ends

    def read(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        """This tap's tensor among onnxruntime's results, in the graph's layout."""
        if (array := tensors[self.name]).size != self.source.size:
            shapes = f"{list(array.shape)}, but the model's layers, as read, give {list(self.source.shape)}"
            raise ModelError(f"onnxruntime gives {self.name!r} the shape {shapes}")
        return self.target.store(self.view.view(self.source.store(array)))


@dataclass(frozen=True, eq=False)
class Head:
    """A final Softmax that the graph leaves out. Two outputs of one group are in the same order as their logits."""

    name: str  # of the ONNX node, for messages
    kind: str  # Softmax or LogSoftmax
    groups: np.ndarray  # for each ONNX output element its group, or -1 if no Softmax makes it


@dataclass(frozen=True)
class Labels:
    """How the model's real output gives labels."""

    tap: Tap
    threshold: float | None  # for a single channel or for regions; None if the output holds the labels themselves
    saturates: bool = False  # a Sigmoid was peeled off several channels, and ties those that are far from zero
    regions: bool = False  # a label is a mask, whose bit c is set where channel c exceeds the threshold
    suggests_regions: bool = False  # the real output is a Sigmoid over several channels, yet the largest is taken
    has_head: bool = True  # a Softmax or Sigmoid was peeled off or follows, and may tie scores that differ

    def read(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        """The labels `[z, y, x]` that onnxruntime's results give."""
        return labels_of(self.tap.read(tensors), self.threshold, self.regions)


def labels_of(output: np.ndarray, threshold: float | None, regions: bool) -> np.ndarray:
    """The labels of a real output `[channel, z, y, x]`; `Labels` explains the settings."""
    if threshold is None:
        return output[0].astype(np.min_scalar_type(int(output.max())))
    if regions:
        masks = np.zeros(output.shape[1:], np.uint8)
        for region, channel in enumerate(output):
            masks |= (channel > threshold).view(np.uint8) << region
        return masks
    if len(output) <= 2:
        return (output[-1] > (output[0] if len(output) == 2 else threshold)).view(np.uint8)
    labels = np.zeros(output.shape[1:], np.min_scalar_type(len(output) - 1))
    best = output[0].copy()
    for label in range(1, len(output)):  # argmax over the outermost axis would copy the volume
        labels[output[label] > best] = label
        np.maximum(best, output[label], out=best)
    return labels


def output_voxels(lowerer: Lowerer, output: str) -> int:
    """How many voxels the named output labels; 0 for a constant."""
    if isinstance(lowerer.values.get(output), np.ndarray):
        return 0
    x = lowerer.variable(output)
    return x.size if (step := lowerer.step(x)) and step.origin.op_type == "ArgMax" else prod(x.stored[1:])


def end_at_scores(lowerer: Lowerer, output: str, rule: LabelRule = "largest") -> tuple[Variable, Tap, Labels]:
    """Find the class scores behind an output, before any final ArgMax, Softmax or Sigmoid.

    Returns the variable at which the graph is to end, its tap, and how the real output gives labels. The largest score
    gives the label; for regions the scores are logits, each of which is cut at 0. Under either rule a single channel
    becomes the class scores `[0, logit]`.
    """
    real = view = lowerer.variable(output)
    name = output
    argmax = None
    if (step := lowerer.step(real)) and step.origin.op_type == "ArgMax" and real.tensor in lowerer.builder.heads:
        if not real.in_c_order:
            raise UnsupportedError(problem(step.origin, "its labels are transposed afterwards"))
        name = step.origin.input[0]
        argmax = lowerer.builder.heads[real.tensor][0]
        view = lowerer.variable(name)
    axis, order, stored = _class_layout(view, lowerer)
    if argmax is not None and (argmax != axis or stored[0] == 1):
        raise UnsupportedError(problem(lowerer.builder.steps[real.tensor].origin, "it is not over the classes"))
    regions = rule == "regions" and stored[0] > 1
    if regions:
        picks = argmax is not None or _softmax_axes(lowerer, real)
        check_regions(lowerer.builder.steps[real.tensor].origin if picks else None, stored[0])
    scores = name
    threshold = 0.0
    saturates = False
    is_cut = regions or stored[0] == 1
    while (operand := _operand_in_same_order(lowerer, view, axis, stored[0])) and not threshold:
        scores = operand
        threshold = 0.5 * is_cut
        saturates |= not is_cut and not _softmax_axes(lowerer, view)
        view = _moved_to(view, lowerer.variable(scores))
    end = lowerer.builder.arrange(view, order, stored)
    tap = Tap(scores, lowerer.variable(scores), view, end)
    if argmax is None:
        suggests_regions = saturates and not _softmax_axes(lowerer, real)
        labels = Labels(Tap(output, real, real, end), threshold, saturates, regions, suggests_regions)
    else:
        labels = Labels(Tap(output, real, real, replace(real, stored=four((1, *stored[1:])))), None, saturates)
    if stored[0] == 1:
        channels = Variable(end.tensor, end.stored, end.stored, (0, 1, 2, 3))
        end = lowerer.builder.resample(channels, 0, np.zeros(2), np.array([0.0, 1.0]))
    return end, tap, replace(labels, has_head=scores != name)


def end_at_outputs(lowerer: Lowerer, outputs: Sequence[str], peel: bool) -> tuple[Variable, list[Tap], Head | None]:
    """Join all outputs into one variable, each without its final Softmax if `peel` is set.

    Returns that variable, a tap for each output, and the Softmax that was left out, if any.
    """
    taps = []
    groups = []
    peeled = []
    count = 0
    for name in outputs:
        view = lowerer.variable(name)
        group = np.broadcast_to(-1, view.size)
        if peel and (step := lowerer.step(view)) and (axes := _softmax_axes(lowerer, view)):
            name = step.origin.input[0]
            logits = lowerer.variable(name)
            kept = [1 if axis in axes else length for axis, length in enumerate(logits.shape)]
            numbers = np.broadcast_to(count + np.arange(prod(kept)).reshape(kept), logits.shape)
            group = view.view(logits.store(numbers)).ravel()
            count = count + prod(kept)
            view = _moved_to(view, logits)
            peeled.append(step.origin)
        target = view if len(outputs) == 1 else lowerer.builder.arrange(view, view.order, (view.size, 1, 1, 1))
        taps.append(Tap(name, lowerer.variable(name), view, target))
        groups.append(group)
    if len({node.op_type for node in peeled}) > 1:
        raise ModelError("outputs that end in both Softmax and LogSoftmax are not supported")
    head = Head(name_of(peeled[0]), peeled[0].op_type, np.concatenate(groups)) if peeled else None
    parts = [Variable(tap.target.tensor, tap.target.stored, tap.target.stored, (0, 1, 2, 3)) for tap in taps]
    return lowerer.builder.concat(parts, 0), taps, head


def check_regions(picker: onnx.NodeProto | None, channels: int) -> None:
    """Refuse to read an output as regions if it has too many channels, or ends in `picker`, an ArgMax or Softmax."""
    if picker is not None:
        raise ModelError(
            f"regions need one Sigmoid or logit each, but the model ends in {picker.op_type} {name_of(picker)!r}, "
            "which picks one class; leave out --labels regions"
        )
    if channels > MOST_REGIONS:
        raise ModelError(f"the model has {channels} channels, and --labels regions takes at most {MOST_REGIONS}")


def _softmax_axes(lowerer: Lowerer, x: Variable) -> Dims:
    """The ONNX axes of the Softmax that makes `x`; empty if another node does."""
    step = lowerer.step(x)
    return lowerer.builder.heads.get(x.tensor, ()) if step and step.origin.op_type in SOFTMAXES else ()


def _moved_to(view: Variable, operand: Variable) -> Variable:
    """The same view, but of `operand`, the input of a step that moved no element."""
    return replace(view, tensor=operand.tensor, stored=operand.stored)


def _operand_in_same_order(lowerer: Lowerer, view: Variable, axis: int | None, classes: int) -> str | None:
    """The name of the input of the Sigmoid or Softmax that makes `view`; None if neither does.

    A Softmax that is not over the classes is refused, since it may change the order of a voxel's scores.
    """
    step = lowerer.step(view)
    if step and step.origin.op_type == "Sigmoid" and isinstance(step.layer, Curve):
        return step.origin.input[0]
    if not (step and (axes := _softmax_axes(lowerer, view))):
        return None
    logits = lowerer.variable(step.origin.input[0])
    runs = [(logits.outer(a), logits.shape[a]) for a in axes if logits.shape[a] > 1]
    if axis is None or runs != [(view.outer(axis), classes)]:
        raise UnsupportedError(problem(step.origin, "it is not over the classes"))
    return step.origin.input[0]


def _class_layout(x: Variable, lowerer: Lowerer) -> tuple[int | None, Dims, Dims]:
    """The class axis of an output if it has one, and the order and shape of storage that put that axis first."""

    def first(axis: int) -> Dims:
        return (axis, *(a for a in range(x.ndim) if a != axis))

    long = [axis for axis, length in enumerate(x.shape) if length > 1]
    if x.ndim <= 2 and len(long) <= 1:  # a classifier
        return next(iter(long), None), x.order, (x.size, 1, 1, 1)
    axes = [x.ndim - 1, 1] if lowerer.inputs.ports[0].channels_last else [1, x.ndim - 1]
    layouts = []
    if 3 <= x.ndim <= 5 and x.shape[0] == 1:
        layouts = [(a, first(a), image_shape(x.shape[a], [x.shape[b] for b in first(a)[2:]])) for a in axes]
    for axis, order, stored in layouts:
        if x.lies_in(order) and x.stored == stored:
            return axis, order, stored
    if x.ndim != lowerer.inputs.parts[0].ndim:  # the voxels were flattened, or the one channel was squeezed away
        if x.stored[0] == 1 and x.in_c_order:
            return None, x.order, x.stored
        if stored_first := [a for a in long if x.home(a) == 0 and x.lies_in(first(a))]:
            return stored_first[0], x.order, x.stored
    if not layouts:
        raise ModelError(f"an output of the shape {list(x.shape)} is not a score for each class and voxel")
    return layouts[0]
