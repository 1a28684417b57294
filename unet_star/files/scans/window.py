"""A scan's window and scaling as the first nodes of a model, which makes them part of what is verified."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_ops import Model, load_model
from onnx_ops.lowering.ports import Port
from onnx_ops.network import NetworkSource
from unet_star.files.scans.preprocessing import Preprocessing

_CLIP_TAKES_INPUTS = 11  # the opset since which Clip's ends are inputs and not attributes


def with_window(model: NetworkSource, steps: Preprocessing) -> Model:
    """A copy of the model that takes the scan's units."""
    proto = onnx.ModelProto.FromString(model.proto.SerializeToString())
    opset = max(entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
    for port in model.ports:
        entry = next(value for value in proto.graph.input if value.name == port.name)
        entry.name = f"scan/{port.name}"
        for node in reversed(_window(entry.name, port, steps, opset)):
            proto.graph.node.insert(0, node)
    return load_model(proto, model.output, model.stated_labels, settled=model.settled)


def _window(source: str, port: Port, steps: Preprocessing, opset: int) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def node(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{source}/{operator}_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(value: float) -> str:
        return node("Constant", value=numpy_helper.from_array(np.array(value, port.precision)))

    clipped = source
    if steps.clip and opset >= _CLIP_TAKES_INPUTS:
        clipped = node("Clip", source, *map(constant, steps.clip))
    elif steps.clip:
        clipped = node("Clip", source, min=steps.clip[0], max=steps.clip[1])
    gain, offset = steps.gain_and_offset
    node("Add", node("Mul", clipped, constant(gain)), constant(offset))
    nodes[-1].output[0] = port.name
    return nodes
