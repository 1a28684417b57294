"""Reading an ONNX node's name, operator and attributes, and a model's opset."""

from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, helper, numpy_helper


def opset_of(proto: ModelProto) -> int:
    """The version of the standard ONNX operators that the model uses; 0 if it names none."""
    return next((opset.version for opset in proto.opset_import if opset.domain in ("", "ai.onnx")), 0)


def kind_of(node: NodeProto) -> str:
    """The node's operator, prefixed with its domain unless that is the standard one."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def name_of(node: NodeProto) -> str:
    """The node's name for messages, or that of its first output if it has none."""
    return node.name or next(iter(node.output), "")


def problem(node: NodeProto, reason: str) -> str:
    """The line of a message that names a node and why it cannot be used."""
    return f"node {name_of(node)!r} ({kind_of(node)}): {reason}"


def attributes_of(node: NodeProto) -> dict[str, Any]:
    """The node's attributes by name, as Python values and NumPy arrays."""

    def decode(attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return numpy_helper.to_array(attribute.t)
        return (
            attribute.s.decode() if attribute.type == AttributeProto.STRING else helper.get_attribute_value(attribute)
        )

    return {attribute.name: decode(attribute) for attribute in node.attribute}
