"""The memory of one inference, from ONNX's shape inference and not from a lowered graph."""

from contextlib import suppress
from dataclasses import dataclass
from math import prod

import onnx
from onnx import TensorProto, helper, shape_inference

from onnx_ops.lowering.ports import ModelInputs

_SMALL_WEIGHT = 64  # an initialiser with more values is not a shape, so shape inference can do without its contents
_UNROLLED = ("QLinearConv", "ConvInteger")  # they copy the input once for each tap of the kernel
# A factor for onnxruntime's own order of nodes, its changes of layout, and what each thread's allocator keeps.
_SPARE = 2


@dataclass(frozen=True)
class PeakMemory:
    peak: float  # bytes
    output: float  # bytes of the largest output


def peak_memory(proto: onnx.ModelProto, inputs: ModelInputs) -> PeakMemory:
    """An estimate of the most memory that onnxruntime needs for one run at the inputs' size.

    It sums the tensors that are alive at each node. A tensor of unknown shape counts as the largest known one.
    """
    graph = _flattened(_inferred(proto, inputs))
    tensors = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    shapes = {
        name: [dim.dim_value for dim in tensor.shape.dim]
        for name, tensor in tensors.items()
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    }
    # On a CPU, narrower types are mostly computed in float32.
    known = {name: prod(shape) * (8 if _is_wide(tensors[name]) else 4) for name, shape in shapes.items()}
    varying = set(inputs.names)
    alive = {name: known[name] for name in inputs.names}
    for node in graph.node:
        if node.op_type != "Shape" and varying.intersection(node.input):
            varying.update(node.output)
    largest = max(known.get(name, 0) for name in varying)
    peak = 0
    last_use = {name: position for position, node in enumerate(graph.node) for name in node.input}
    last_use |= {name: len(graph.node) for name in (*inputs.names, *(value.name for value in graph.output))}
    for position, node in enumerate(graph.node):
        alive |= {name: known.get(name, largest) for name in node.output if name in varying}
        peak = max(peak, sum(alive.values()) + _workspace(node, shapes))
        alive = {name: size for name, size in alive.items() if last_use.get(name, 0) > position}
    return PeakMemory(_SPARE * peak, max(known.get(value.name, largest) for value in graph.output))


def _flattened(graph: onnx.GraphProto) -> onnx.GraphProto:
    """The graph with the nodes of each loop or branch placed once ahead of it, so that their tensors are counted.

    The loop then also reads all that its body reads.
    """
    flat = onnx.GraphProto(input=graph.input, output=graph.output, value_info=graph.value_info)
    for node in graph.node:
        bodies = [_flattened(attribute.g) for attribute in node.attribute if attribute.type == attribute.GRAPH]
        for body in bodies:
            flat.node.extend(body.node)
            flat.value_info.extend(body.value_info)
            made = {name for inner in body.node for name in inner.output}
            node.input.extend({name for inner in body.node for name in inner.input} - made)
        flat.node.append(node)
    return flat


def _is_wide(tensor: onnx.TypeProto.Tensor) -> bool:
    return tensor.elem_type in (TensorProto.DOUBLE, TensorProto.INT64)


def _workspace(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> int:
    """The bytes of scratch memory that onnxruntime takes for this node."""
    if node.op_type == "ConvTranspose" and shapes.keys() >= set(node.input[:2]):
        return 4 * prod(shapes[node.input[0]][2:]) * prod(shapes[node.input[1]][1:])
    if node.op_type in _UNROLLED:
        weight = node.input[3 if node.op_type == "QLinearConv" else 1]
        output = node.output[0]
        return prod(shapes.get(weight, [0, 0])[1:]) * prod(shapes.get(output, [])[2:])
    return 0


def _inferred(proto: onnx.ModelProto, inputs: ModelInputs) -> onnx.GraphProto:
    """The graph at the inputs' size, without its weights, and with the shapes that can be inferred."""
    source = proto.graph
    fed = dict(zip(inputs.names, inputs.parts, strict=True))
    graph = onnx.GraphProto(node=source.node, output=[onnx.ValueInfoProto(name=one.name) for one in source.output])
    for value in source.input:
        if value.name in fed:
            kind = value.type.tensor_type.elem_type
            shape = list(map(int, fed[value.name].shape))
            graph.input.append(helper.make_tensor_value_info(value.name, kind, shape))
    for weight in source.initializer:
        if prod(weight.dims) > _SMALL_WEIGHT:
            graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
        else:
            graph.initializer.append(weight)
            graph.value_info.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    bare = onnx.ModelProto(graph=graph, opset_import=proto.opset_import, ir_version=max(proto.ir_version, 4))
    with suppress(shape_inference.InferenceError, onnx.checker.ValidationError):  # onnxruntime names a real fault
        return shape_inference.infer_shapes(bare, data_prop=True).graph
    return graph
