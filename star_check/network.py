"""An ONNX model as affine nodes and ReLUs. An operator or an attribute that has no rule is refused."""

from inspect import getfullargspec
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from star_check.maps import Node, Rejected, require
from star_check.operators import RULES, Builder

WINDOW = {"strides", "dilations", "pads", "auto_pad", "ceil_mode", "output_padding"}  # what `**window` takes
IDLE = {"kernel_shape", "storage_order", "momentum", "ratio", "seed", "allowzero", "cubic_coeff_a"}  # without effect
PLAIN = {"spatial": 1, "keep_aspect_ratio_policy": "stretch"}  # any other attribute that no rule knows must be 0
FOLDED = {"Constant", "ConstantOfShape", "Identity", "Cast", "Shape", "Gather", "Slice", "Concat", "Expand", "Reshape"}
FOLDED |= {"Squeeze", "Unsqueeze", "Transpose", "Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Floor", "Ceil", "Where"}
FORMER_ATTRIBUTES = {"Clip": ("min", "max"), "Pad": ("pads", "value")}
FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE


def read_network(model: bytes, image: tuple = (), output: str | None = None, is_cut: bool = False) -> list[Node]:
    """For an `image` of that shape it ends at the scores. `is_cut` says that each of their channels is a mask."""
    proto = onnx.load_from_string(model)
    graph = proto.graph
    opset = max(entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
    values: dict[str, Any] = {one.name: to_array(one) for one in graph.initializer if not one.external_data}
    port, *others = (declared for declared in graph.input if declared.name not in values)
    end = graph.output[0].name if len(graph.output) == 1 else output or ""
    is_plain = not others and end and opset >= 7 and port.type.tensor_type.elem_type in FLOATS
    require(is_plain, "a model with several inputs or outputs, on integers, or of an opset before 7, is out of scope")
    builder = Builder(_input_dims(port, image), opset)
    end, picks_one = _before_head(graph, end) if image else (end, False)
    values |= {"": None, port.name: 0}
    for node in _ancestors(graph, end):
        try:
            values[node.output[0]] = _value(builder, node, [values[name] for name in node.input])
        except (Rejected, ValueError, TypeError, LookupError, AttributeError) as error:
            raise Rejected(f"{node.op_type} {node.name or node.output[0]!r} is out of scope: {error}") from error
    last = builder.add(values[end], 0.0)
    scores = builder.nodes[last]
    if picks_one and (is_cut or scores.shape[0] == 1):
        raise Rejected("a Softmax or an ArgMax over one channel, or over regions, is out of scope")
    if image and len(scores.dims) > 2 and (len(scores.dims) != len(builder.dims(0)) or builder.orders[last][1] != 1):
        raise Rejected("an output without an axis for classes after the batch, or of another rank, is out of scope")
    return builder.nodes


def _input_dims(port: onnx.ValueInfoProto, image: tuple) -> tuple[int, ...]:
    stated = [axis.dim_value for axis in port.type.tensor_type.shape.dim]  # 0 or less, where any length will do
    if not image:
        return tuple(max(length, 1) for length in stated)
    dims = (1, image[0], *image[6 - len(stated) :])
    fits = prod(dims) == prod(image) and not any(0 < n != m for n, m in zip(stated, dims, strict=False))
    require(fits, "a model that does not take one image with its channels first is out of scope")
    return dims


def _before_head(graph: onnx.GraphProto, end: str) -> tuple[str, bool]:
    """The tensor before any last steps that keep the order of the scores, and whether those compare the channels."""
    picks_one = False
    for kinds in ("ArgMax",), ("Softmax", "LogSoftmax", "Sigmoid"):
        last = next((node for node in graph.node if end in node.output and not node.domain), onnx.NodeProto())
        is_over_classes = any((attribute.name, attribute.i) == ("axis", 1) for attribute in last.attribute)
        if last.op_type in kinds and (is_over_classes or last.op_type == "Sigmoid"):
            end = last.input[0]
            picks_one |= is_over_classes
    return end, picks_one


def _ancestors(graph: onnx.GraphProto, end: str) -> list[onnx.NodeProto]:
    needed = {end}
    for node in reversed(graph.node):
        if needed & set(node.output):
            needed |= set(node.input) - {""}
    return [node for node in graph.node if needed & set(node.output)]


def _value(builder: Builder, node: onnx.NodeProto, operands: list[Any]) -> Any:
    """A node's first output: the number of one of the builder's nodes, or a constant."""
    require(node.domain in ("", "ai.onnx") and len(node.output) < 3, "it is not plain")  # more outputs are for training
    if node.op_type == "Shape" and isinstance(operands[0], int):
        operands = [np.empty(builder.dims(operands[0]))]
    computed = [place for place, operand in enumerate(operands) if isinstance(operand, int)]
    if not computed:
        return _constant(node, operands, builder.opset)
    require(node.op_type in RULES, "the checker has no rule for it")
    function, nodes = RULES[node.op_type]
    require(computed[-1] < nodes, "an operand that must be constant is computed")
    signature = getfullargspec(function)
    known = {*signature.kwonlyargs, *(WINDOW if signature.varkw else ())}
    attributes = {one.name: one.s.decode() or onnx.helper.get_attribute_value(one) for one in node.attribute}
    if builder.opset < 11:  # these operands were attributes then
        operands += [attributes.pop(name, None) for name in FORMER_ATTRIBUTES.get(node.op_type, ())]
    for name in attributes.keys() - known - IDLE:
        require(attributes[name] == PLAIN.get(name, 0), f"it has {name}={attributes[name]}")
    return function(builder, *operands, **{name: attributes[name] for name in attributes.keys() & known})


def _constant(node: onnx.NodeProto, operands: list[Any], opset: int) -> np.ndarray:
    if node.op_type == "Constant" and (held := node.attribute[0]).type == held.TENSOR and not held.t.external_data:
        return to_array(held.t)
    from onnx.reference import ReferenceEvaluator  # it is slow to load

    require(node.op_type in FOLDED and (operands or len(node.attribute) == 1), "the checker does not fold it")
    alone = ReferenceEvaluator(onnx.GraphProto(node=[node]), opsets={"": opset})
    return np.asarray(alone.run(node.output[:1], dict(zip(node.input, operands, strict=True)))[0])  # type: ignore[index]
