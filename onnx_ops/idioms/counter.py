"""A model whose one output counts the pixels that get an expected label, as in VNN-COMP's Carvana benchmark."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_ops.building.variable import Variable
from onnx_ops.errors import ModelError
from onnx_ops.graph import Graph
from onnx_ops.layers import Reindex, Resample
from onnx_ops.lowering.lowerer import Lowerer
from onnx_ops.network import Network
from onnx_ops.proto.nodes import attributes_of, kind_of

# The types that hold any label or count.
WIDE = (TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE)


@dataclass(frozen=True, eq=False)
class Counter:
    """A counting model taken apart: its output is `(network.segment(image)[0] == expected(image)).sum()`.

    Each pixel of the mask is one input at most, so a label that is expected at both ends of a box is so throughout.
    """

    network: Network
    mask: str | np.ndarray  # the ONNX tensor of expected labels, or their constant values

    def expected(self, image: np.ndarray) -> np.ndarray:
        """The expected label of each voxel for this input, `[z, y, x]`. It is -1 where the mask names no class."""
        classes, *voxels = self.network.graph.shape(self.network.graph.output)
        mask = self.network.tensors(image, [self.mask])[self.mask] if isinstance(self.mask, str) else self.mask
        return np.where(np.isin(mask, range(classes)), mask, -1).astype(np.int64).reshape(voxels)

    def check(self) -> None:
        """Raise a `ModelError` unless the count that these parts give a random input is onnxruntime's."""
        image = np.random.default_rng(0).integers(0, 2, self.network.graph.input_shape).astype(self.network.precision)
        if self.network.outputs(image).item() != (self.network.segment(image)[0] == self.expected(image)).sum():
            raise ModelError("the model's count of correct pixels, as read, differs from onnxruntime's")


@dataclass(frozen=True, eq=False)
class Tail:
    """The two things that a counting model compares: its predicted labels and the expected ones."""

    labels: str  # the output of the ArgMax
    mask: str | np.ndarray


def find_tail(lowerer: Lowerer, output: str) -> Tail | None:
    """The labels and mask of an output `ReduceSum(Equal(labels, mask))`, or None if it has another form.

    The mask must be a constant or a part of the input.
    """
    total = _maker(lowerer, output, "ReduceSum")
    if not total or any(total.input[1:]) or any(v for k, v in attributes_of(total).items() if k != "keepdims"):
        return None
    if not (equal := _maker(lowerer, total.input[0], "Equal")):
        return None
    for predicted, mask in (equal.input, equal.input[::-1]):
        labels = _labels(lowerer, predicted)
        if not labels or (counted := lowerer.values.get(equal.output[0])) is None:
            continue
        source = lowerer.values.get(_uncast(lowerer, mask))
        if source is None or not counted.size == source.size == lowerer.variable(labels).size:
            continue
        if isinstance(constant := lowerer.values.get(mask), np.ndarray):
            return Tail(labels, constant)
        if isinstance(source, Variable) and _only_selects(lowerer.graph(source)):
            return Tail(labels, mask)
    return None


def _uncast(lowerer: Lowerer, name: str) -> str:
    """The tensor from which `name` is made by casts that keep every label and count."""
    while (node := lowerer.producers.get(name)) and kind_of(node) == "Cast" and attributes_of(node).get("to") in WIDE:
        name = node.input[0]
    return name


def _maker(lowerer: Lowerer, name: str, kind: str) -> NodeProto | None:
    """The node that makes a tensor, casts aside, if it is of this kind."""
    node = lowerer.producers.get(_uncast(lowerer, name))
    return node if node and kind_of(node) == kind else None


def _labels(lowerer: Lowerer, name: str) -> str | None:
    """The output of an ArgMax that the tensor `name` equals, or None.

    With two classes, plane 1 of the labels' one-hot code equals them too.
    """
    gather = _maker(lowerer, name, "Gather")
    transpose = gather and _maker(lowerer, gather.input[0], "Transpose")
    one_hot = transpose and _maker(lowerer, transpose.input[0], "OneHot")
    name = _uncast(lowerer, one_hot.input[0] if one_hot else name)
    labels = lowerer.values.get(name)
    if not (isinstance(labels, Variable) and (step := lowerer.step(labels)) and step.origin.op_type == "ArgMax"):
        return None
    if gather and transpose and one_hot:
        constants = [np.asarray(lowerer.values.get(n)).ravel().tolist() for n in (gather.input[1], *one_hot.input[1:])]
        if (
            constants != [[1], [2], [0, 1]]
            or lowerer.variable(step.origin.input[0]).size != 2 * labels.size
            or attributes_of(one_hot).get("axis", -1) not in (-1, labels.ndim)
            or attributes_of(transpose).get("perm") != [labels.ndim, *range(labels.ndim)]
            or attributes_of(gather).get("axis", 0) != 0
        ):
            return None
    return name


def _only_selects(graph: Graph) -> bool:
    """Whether each output of the graph depends on one input element at most."""
    layers = [node.layer for node in graph.nodes]
    return all(isinstance(x, Reindex) or (isinstance(x, Resample) and x.index.shape[1] == 1) for x in layers)
