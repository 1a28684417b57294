"""How an output gives labels, told from its last ONNX nodes and its shape alone.

`outputs.py` tells the same from a lowered graph.
"""

from dataclasses import dataclass
from math import prod

import numpy as np
import onnx

from onnx_ops.building.variable import image_shape
from onnx_ops.errors import ModelError
from onnx_ops.labelling.outputs import SOFTMAXES
from onnx_ops.lowering.ports import Port
from onnx_ops.proto.nodes import attributes_of
from onnx_ops.proto.subgraphs import reads, subgraphs

_SAME_VALUES = {"Identity", "Dropout", "Cast", "QuantizeLinear", "DequantizeLinear"}
_SAME_AXES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_SIGMOIDS = ("Sigmoid", "QLinearSigmoid")


@dataclass(frozen=True, eq=False)
class Ending:
    """The last computing node of one output of a model, and where that output has its class axis."""

    tensor: str  # the output; or, of one that is quantised last of all, the values that it stands for
    head: onnx.NodeProto  # the last node that computes anything
    channels_last: bool  # where the classes are taken to be if the shape cannot tell

    @classmethod
    def of(cls, graph: onnx.GraphProto, output: str, port: Port) -> "Ending":
        """The ending of the named output, found by going back over nodes that only move or cast values."""
        makers = {name: node for node in graph.node for name in node.output}
        node = makers.get(output, onnx.NodeProto())
        last = None
        tensor = node.input[0] if node.op_type == "QuantizeLinear" else output
        while node.op_type in {*_SAME_VALUES, *_SAME_AXES, "Transpose"} or _only_reshapes(node):
            last = _class_axis_is_last(node) if last is None else last
            node = makers.get(reads(node)[node.op_type == "If"], onnx.NodeProto())
        last = _class_axis_is_last(node) if last is None else last
        return cls(tensor, node, port.channels_last if last is None else last)

    @property
    def is_sigmoid(self) -> bool:
        return self.head.op_type in _SIGMOIDS

    @property
    def picks_one(self) -> bool:
        """Whether the classes compete, as under a final ArgMax or Softmax."""
        return self.head.op_type in ("ArgMax", "QLinearSoftmax", *SOFTMAXES)

    @property
    def scores(self) -> str | None:
        """The name of the tensor that a final ArgMax chooses from; None without one."""
        return self.head.input[0] if self.head.op_type == "ArgMax" else None

    def classes_first(self, scores: np.ndarray, size: tuple[int, ...]) -> np.ndarray | None:
        """The ArgMax's input `scores` as `[class, z, y, x]`; None if they do not match labels of that `size`."""
        scores = np.moveaxis(scores, attributes_of(self.head).get("axis", 0), 0)
        return scores.reshape(-1, *size) if _long(scores.shape[1:]) in (_long(size), [prod(size)]) else None

    def arranged(self, array: np.ndarray, size: tuple[int, ...], rank: int) -> np.ndarray:
        """The output as `[channel, z, y, x]`, for an input of that `[z, y, x]` size and of that many ONNX axes."""
        lengths = _long(array.shape)
        voxels = (_long(size), [prod(size)])
        if lengths in voxels:
            return array.reshape(1, *size)
        if array.ndim <= 2 and len(lengths) <= 1:  # a classifier
            return array.reshape(-1, 1, 1, 1)
        first, last = lengths[1:] in voxels, lengths[:-1] in voxels
        if last and (self.channels_last or not first):
            return np.moveaxis(array.reshape(*size, -1), -1, 0)
        if first:
            return array.reshape(-1, *size)
        if array.shape[0] == 1 and array.ndim == rank - 1 <= 4:  # an output of another size, and without a class axis
            return array.reshape(image_shape(1, array.shape[1:]))
        if array.shape[0] == 1 and 3 <= array.ndim <= 5:
            array = np.moveaxis(array[0], -1, 0) if self.channels_last else array[0]
            return array.reshape(image_shape(len(array), array.shape[1:]))
        raise ModelError(f"an output of the shape {list(array.shape)} is not a score for each class and voxel")


def _only_reshapes(node: onnx.NodeProto) -> bool:
    """Whether this is an If such as torch makes of `squeeze` on a dynamic axis."""
    kinds = {inner.op_type for graph in subgraphs(node) for inner in graph.node}
    return node.op_type == "If" and len(set(reads(node)[1:])) == 1 and kinds <= {*_SAME_AXES, "Identity", "Constant"}


def _long(shape: tuple[int, ...]) -> list[int]:
    """The lengths of a shape that exceed 1."""
    return [length for length in shape if length > 1]


def _class_axis_is_last(node: onnx.NodeProto) -> bool | None:
    """Whether the node's output has its classes on the last axis; None if the node does not show it."""
    attributes = attributes_of(node)
    if node.op_type == "Transpose" and len(order := list(attributes.get("perm", ()))) > 2:
        return True if order[-1] == 1 else False if order[1] == len(order) - 1 else None
    if node.op_type in ("ArgMax", *SOFTMAXES) and "axis" in attributes:
        return attributes["axis"] == -1 or attributes["axis"] > 1
    return False if "Conv" in node.op_type else None
