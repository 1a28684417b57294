"""Nodes whose inputs are all constants, such as shape arithmetic."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from onnx_ops.errors import ModelError, Refusal
from onnx_ops.proto.nodes import attributes_of, kind_of
from onnx_ops.proto.runtime import Session

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
SMALL = 4096  # bytes of a one-node model whose result is worth remembering


def fold(node: NodeProto, inputs: Sequence[np.ndarray | None], opset: int) -> list[np.ndarray]:
    """The outputs of a node with constant inputs, as onnxruntime computes them. So any operator works on constants."""
    kind = kind_of(node)
    if kind in RANDOM or (kind == "Dropout" and len(inputs) > 2 and inputs[2]):
        raise Refusal("it is random")
    if kind == "Constant" and "value" in (attributes := attributes_of(node)):
        return [attributes["value"]]
    if kind == "Identity" and inputs[0] is not None:
        return [inputs[0]]
    names = ["" if value is None else f"in{i}" for i, value in enumerate(inputs)]
    outputs = tuple(f"out{i}" for i in range(len(node.output)))
    alone = NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute, input=names, output=outputs)
    given = [numpy_helper.from_array(v, name) for name, v in zip(names, inputs, strict=True) if v is not None]
    graph = helper.make_graph([alone], "constant", [], [], given)
    opsets = [helper.make_opsetid(domain, version) for domain, version in {node.domain: 1, "": opset}.items()]
    data = ModelProto(graph=graph, opset_import=opsets, ir_version=8).SerializeToString()
    try:
        return (_remembered if len(data) < SMALL else _run)(data, outputs)
    except ModelError as error:
        raise Refusal(str(error)) from None


def _run(data: bytes, outputs: tuple[str, ...]) -> list[np.ndarray]:
    return list(Session(ModelProto.FromString(data), outputs, arena=False).run(outputs, {}).values())


_remembered = lru_cache(maxsize=1024)(_run)
