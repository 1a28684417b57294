"""Reading an ONNX node's name, operator and attributes, and a model's opset."""

from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, helper, numpy_helper


def opset_of(proto: ModelProto) -> int:
    return next((opset.version for opset in proto.opset_import if opset.domain in ("", "ai.onnx")), 0)


def kind_of(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def name_of(node: NodeProto) -> str:
    return node.name or next(iter(node.output), "")


def problem(node: NodeProto, reason: str) -> str:
    return f"node {name_of(node)!r} ({kind_of(node)}): {reason}"


def attributes_of(node: NodeProto) -> dict[str, Any]:
    def decode(attribute: AttributeProto) -> Any:
        if attribute.type == AttributeProto.TENSOR:
            return numpy_helper.to_array(attribute.t)
        return (
            attribute.s.decode() if attribute.type == AttributeProto.STRING else helper.get_attribute_value(attribute)
        )

    return {attribute.name: decode(attribute) for attribute in node.attribute}
