"""A model whose one output sums ramps of some entries, as an export does.

The ramps are so steep that no bound through them has room for its slack, so the positive entries are counted instead.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from onnx_ops.proto.nodes import attributes_of, kind_of

TAIL = "Gemm", "Flatten", "Relu", "Conv", "Relu", "Conv", "Relu"  # from the output backwards, reshapes aside


def as_count(proto: onnx.ModelProto, shape_of: Callable[[str], tuple[int, ...]]) -> onnx.ModelProto | None:
    """For `y = w · relu(1 - relu(1 - A relu(x)))`, a model that labels each entry of `x` that can add to `y`.

    `w` and `A` hold only 0 and 1, and `A` mixes the channels of a pixel. A term of `y` is at most 1, and is exactly 0
    unless one of its entries is positive, also in floating point. So `y` is at most the number of labels that are 1,
    if no entry is in two terms. The new model's output counts the labels that are 0.
    """
    constants = {tensor.name: tensor for tensor in proto.graph.initializer}
    if not (nodes := _tail(proto.graph, TAIL)):
        return None
    total, _, _, outer, _, inner, first = nodes
    if not all(len(node.input) == 3 and set(node.input[1:]) <= constants.keys() for node in (total, outer, inner)):
        return None
    (weights, offset), (negation, ones), (mixing, more_ones) = (
        [numpy_helper.to_array(constants[name]) for name in node.input[1:]] for node in (total, outer, inner)
    )
    if not (_is_pointwise(outer, negation) and _is_pointwise(inner, mixing) and attributes_of(total) == {"transB": 1}):
        return None
    mixing = -mixing[..., 0, 0]
    is_capped = np.array_equal(negation[..., 0, 0], -np.eye(len(mixing))) and (np.append(ones, more_ones) == 1).all()
    if not (is_capped and len(weights) == 1 and not offset.any() and np.isin(np.append(weights, mixing), (0, 1)).all()):
        return None
    batch, _, height, width = shape_of(first.input[0])
    if weights.size != batch * len(mixing) * height * width:
        return None
    terms = np.einsum("nkyx,kc->ncyx", weights.reshape(batch, -1, height, width), mixing)
    return _labelling(proto, first.input[0], terms) if terms.max() <= 1 else None


def as_active_terms(proto: onnx.ModelProto, shape_of: Callable[[str], tuple[int, ...]]) -> onnx.ModelProto | None:
    """The same for `y = w · relu(x)`, which is exactly 0 while no label is 1."""
    constants = {tensor.name: tensor for tensor in proto.graph.initializer}
    if not (nodes := _tail(proto.graph, TAIL[:3])):
        return None
    total, _, relu = nodes
    if len(total.input) != 3 or not set(total.input[1:]) <= constants.keys() or attributes_of(total) != {"transB": 1}:
        return None
    weights, offset = (numpy_helper.to_array(constants[name]) for name in total.input[1:])
    shape = shape_of(relu.input[0])
    if offset.any() or len(shape) < 4 or weights.shape != (1, math.prod(shape)):
        return None
    return _labelling(proto, relu.input[0], (weights != 0).astype(weights.dtype).reshape(shape))


def _tail(graph: onnx.GraphProto, kinds: tuple[str, ...]) -> list[NodeProto]:
    """The last nodes, from the output backwards, or none if the graph ends otherwise."""
    producers = {name: node for node in graph.node for name in node.output}
    name = graph.output[0].name
    nodes: list[NodeProto] = []
    for kind in kinds:
        if kind == "Relu" and len(nodes) == 2 and name in producers and kind_of(producers[name]) == "Reshape":
            name = producers[name].input[0]
        if len(graph.output) > 1 or name not in producers or kind_of(producers[name]) != kind:
            return []
        nodes.append(producers[name])
        name = producers[name].input[0]
    return nodes


def _is_pointwise(conv: NodeProto, weight: np.ndarray) -> bool:
    plain = {"kernel_shape": [1, 1], "strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4, "group": 1}
    return weight.shape[2:] == (1, 1) and all(plain.get(name) == value for name, value in attributes_of(conv).items())


def _labelling(proto: onnx.ModelProto, tensor: str, counts: np.ndarray) -> onnx.ModelProto:
    """The model up to a tensor, with the label 1 where that is positive and `counts` is 1."""
    constants = {
        "mask": counts,
        "floor": counts - 1,
        "shape": np.array([1, 1, -1, *counts.shape[-2:]], np.int64),
        "classes": np.array([0, 1], counts.dtype).reshape(2, 1, 1, 1, 1),
        "zeros": np.zeros((1, 1, math.prod(counts.shape[:-2]), *counts.shape[-2:]), np.int64),
    }
    steps: list[tuple[str, list[str], dict]] = [
        ("Mul", ["mask"], {}),
        ("Add", ["floor"], {}),
        ("Reshape", ["shape"], {}),
        ("Conv", ["classes"], {}),
        ("ArgMax", [], {"axis": 1}),
        ("Equal", ["zeros"], {}),
        ("Cast", [], {"to": TensorProto.INT64}),
        ("ReduceSum", [], {"keepdims": 0}),
    ]
    made = onnx.ModelProto()
    made.CopyFrom(proto)
    made.graph.initializer.extend(numpy_helper.from_array(value, f"count/{name}") for name, value in constants.items())
    for kind, names, attributes in steps:
        inputs = [tensor, *(f"count/{name}" for name in names)]
        made.graph.node.append(helper.make_node(kind, inputs, [tensor := f"count/{kind}"], **attributes))
    made.graph.output[0].CopyFrom(helper.make_tensor_value_info(tensor, TensorProto.INT64, ()))
    return made
