"""A model whose one output counts the pixels that get an expected label, as in VNN-COMP's Carvana benchmark."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_ops.building.variable import Variable
from onnx_ops.errors import ModelError
from onnx_ops.graph import Graph
from onnx_ops.layers import Reindex, Resample
from onnx_ops.lowering.walker import LoweredGraph
from onnx_ops.network import Network
from onnx_ops.proto.nodes import attributes_of, kind_of

WIDE = (TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE)  # hold any label or count


@dataclass(frozen=True, eq=False)
class Counter:
    """The model's output is `(network.segment(image)[0] == expected(image)).sum()`.

    Each pixel of the mask is one input at most, so a label that is expected at both ends of a box is so throughout.
    """

    network: Network
    mask: str | np.ndarray  # the ONNX tensor of expected labels, or their constant values

    def expected(self, image: np.ndarray) -> np.ndarray:
        """`[z, y, x]`, with -1 where the mask holds no class's number, so that no label counts."""
        classes, *voxels = self.network.graph.shape(self.network.graph.output)
        mask = self.network.tensors(image, [self.mask])[self.mask] if isinstance(self.mask, str) else self.mask
        return np.where(np.isin(mask, range(classes)), mask, -1).astype(np.int64).reshape(voxels)

    def check(self) -> None:
        image = np.random.default_rng(0).integers(0, 2, self.network.graph.input_shape).astype(self.network.precision)
        if self.network.outputs(image).item() != (self.network.segment(image)[0] == self.expected(image)).sum():
            raise ModelError("the model's count of correct pixels, as read, differs from onnxruntime's")


@dataclass(frozen=True, eq=False)
class Tail:
    labels: str  # the output of the ArgMax
    mask: str | np.ndarray


def find_tail(walk: LoweredGraph, output: str) -> Tail | None:
    """Matches `ReduceSum(Equal(labels, mask))`, where the mask is a constant or a part of the input."""
    total = _maker(walk, output, "ReduceSum")
    if not total or any(total.input[1:]) or any(v for k, v in attributes_of(total).items() if k != "keepdims"):
        return None
    if not (equal := _maker(walk, total.input[0], "Equal")):
        return None
    for predicted, mask in (equal.input, equal.input[::-1]):
        labels = _labels(walk, predicted)
        if not labels or (counted := walk.values.get(equal.output[0])) is None:
            continue
        source = walk.values.get(_uncast(walk, mask))
        if source is None or not counted.size == source.size == walk.variable(labels).size:
            continue
        if isinstance(constant := walk.values.get(mask), np.ndarray):
            return Tail(labels, constant)
        if isinstance(source, Variable) and _only_selects(walk.graph(source)):
            return Tail(labels, mask)
    return None


def _uncast(walk: LoweredGraph, name: str) -> str:
    while (node := walk.producers.get(name)) and kind_of(node) == "Cast" and attributes_of(node).get("to") in WIDE:
        name = node.input[0]
    return name


def _maker(walk: LoweredGraph, name: str, kind: str) -> NodeProto | None:
    node = walk.producers.get(_uncast(walk, name))
    return node if node and kind_of(node) == kind else None


def _labels(walk: LoweredGraph, name: str) -> str | None:
    """The tensor of an ArgMax's labels that `name` equals. With two classes, so does plane 1 of their one-hot code."""
    gather = _maker(walk, name, "Gather")
    transpose = gather and _maker(walk, gather.input[0], "Transpose")
    one_hot = transpose and _maker(walk, transpose.input[0], "OneHot")
    name = _uncast(walk, one_hot.input[0] if one_hot else name)
    labels = walk.values.get(name)
    if not (isinstance(labels, Variable) and (step := walk.step(labels)) and step.origin.op_type == "ArgMax"):
        return None
    if gather and transpose and one_hot:
        constants = [np.asarray(walk.values.get(n)).ravel().tolist() for n in (gather.input[1], *one_hot.input[1:])]
        if (
            constants != [[1], [2], [0, 1]]
            or walk.variable(step.origin.input[0]).size != 2 * labels.size
            or attributes_of(one_hot).get("axis", -1) not in (-1, labels.ndim)
            or attributes_of(transpose).get("perm") != [labels.ndim, *range(labels.ndim)]
            or attributes_of(gather).get("axis", 0) != 0
        ):
            return None
    return name


def _only_selects(graph: Graph) -> bool:
    layers = [node.layer for node in graph.nodes]
    return all(isinstance(x, Reindex) or (isinstance(x, Resample) and x.index.shape[1] == 1) for x in layers)
