"""Reading an ONNX file."""

import gzip
import zlib
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from onnx_ops.errors import ModelError, one_line
from onnx_ops.proto.nodes import attributes_of, name_of, opset_of
from onnx_ops.proto.subgraphs import reads

LARGEST = 2**31 - 1  # bytes; protobuf's own limit
OLDEST_OPSET = 7  # onnxruntime's


def read_proto(path: Path) -> onnx.ModelProto:
    """Read an `.onnx` or `.onnx.gz` file as `parse_proto` does. Errors name the path."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            data = bytearray()
            while len(data) <= LARGEST and (chunk := file.read(2**24)):
                data += chunk
        return parse_proto(bytes(data), path.parent)
    except (OSError, EOFError, zlib.error) as error:
        raise ModelError(f"cannot read the model {path}: {getattr(error, 'strerror', None) or error}") from None
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def parse_proto(data: bytes, folder: Path | None = None) -> onnx.ModelProto:
    """Parse and check a model's bytes. Weights that lie in other files are read from `folder`.

    The result is self-contained, has no local functions, has its nodes in order, and is in an opset that onnxruntime
    runs.
    """
    if len(data) > LARGEST:
        raise ModelError("the model is larger than 2 GB")
    if data.startswith(b"PK"):
        raise ModelError("this is a zip archive, such as a PyTorch or Keras checkpoint; export the model to ONNX")
    if data.startswith(b"version https://git-lfs"):
        raise ModelError("this is a Git LFS pointer, not the model; run git lfs pull")
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise ModelError("this is not an ONNX model, or it is damaged") from None
    if not (proto.graph.output and opset_of(proto)):
        raise ModelError("this is not an ONNX model, or it is damaged: it has no outputs or no opset")
    _load_weights(proto, folder)
    _check_nodes(proto.graph)
    try:
        if proto.functions:
            from onnx import inliner

            proto = inliner.inline_local_functions(proto, convert_version=True)
        if opset_of(proto) < OLDEST_OPSET:
            proto = onnx.version_converter.convert_version(proto, OLDEST_OPSET)
    except (RuntimeError, onnx.checker.ValidationError, onnx.version_converter.ConvertError) as error:
        raise ModelError(f"the model cannot be converted: {one_line(error)}") from None
    _sort_nodes(proto.graph)
    _expose_fused_logits(proto.graph)
    return proto


def _load_weights(proto: onnx.ModelProto, folder: Path | None) -> None:
    """Read external weights into the model, from inside `folder` alone, and refuse any that are damaged."""
    for tensor in external_data_helper._get_all_tensors(proto):
        try:
            if external_data_helper.uses_external_data(tensor):
                location = external_data_helper.ExternalDataInfo(tensor).location
                if folder is None:
                    raise ModelError(f"the weights are in another file, {location!r}, so give the model's path")
                if not (folder / location).resolve().is_relative_to(folder.resolve()):
                    raise ModelError(f"the weights file {location!r} is outside the model's folder")
                if not (folder / location).is_file():
                    raise ModelError(f"the weights file {location!r} is missing; keep it beside the model")
                external_data_helper.load_external_data_for_tensor(tensor, str(folder))
                tensor.data_location = onnx.TensorProto.DEFAULT
                del tensor.external_data[:]
            onnx.numpy_helper.to_array(tensor)
        except ModelError:
            raise
        except (ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
            raise ModelError(f"the weights {tensor.name!r} are damaged: {one_line(error)}") from None


def _check_nodes(graph: onnx.GraphProto) -> None:
    names = [tensor.name for tensor in (*graph.input, *graph.output, *graph.initializer)]
    for node in graph.node:
        try:
            names += node.name, node.op_type, node.domain, *node.input, *node.output, *attributes_of(node)
        except (ValueError, TypeError, KeyError):
            raise ModelError(f"the model is damaged: an attribute of node {name_of(node)!r} cannot be read") from None
    if not all(isinstance(name, str) for name in names):  # protobuf gives bytes for what is not UTF-8
        raise ModelError("the model is damaged: one of its names is not text")


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Sort the nodes so that each follows those whose outputs it reads.

    ONNX asks for that order, but onnxruntime does not, so some tools break it.
    """
    known = {"", *(tensor.name for tensor in (*graph.input, *graph.initializer))}
    waiting = list(enumerate(graph.node))
    ordered = []
    while waiting:
        blocked = []
        for position, node in waiting:
            if known.issuperset(reads(node)):
                known.update(node.output)
                ordered.append(position)
            else:
                blocked.append((position, node))
        if len(blocked) == len(waiting):
            node = blocked[0][1]
            missing = next(name for name in reads(node) if name not in known)
            raise ModelError(f"the model is damaged: nothing makes {missing!r}, which node {name_of(node)!r} reads")
        waiting = blocked
    if missing_outputs := [output.name for output in graph.output if output.name not in known - {""}]:
        raise ModelError(f"the model is damaged: nothing makes its output {missing_outputs[0]!r}")
    if ordered != sorted(ordered):
        nodes = [onnx.NodeProto.FromString(graph.node[position].SerializeToString()) for position in ordered]
        del graph.node[:]
        graph.node.extend(nodes)


def _expose_fused_logits(graph: onnx.GraphProto) -> None:
    """Take a Sigmoid back out of a FusedConv, so that onnxruntime can report the logits before it."""
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "FusedConv" and len(node.input) <= 3 and attributes_of(node).get("activation") == "Sigmoid":
            logits = f"{node.output[0]}/logits"
            graph.node.insert(position + 1, onnx.helper.make_node("Sigmoid", [logits], [node.output[0]]))
            node.op_type = "Conv"
            node.domain = ""
            node.output[0] = logits
            for attribute in [a for a in node.attribute if a.name.startswith("activation")]:
                node.attribute.remove(attribute)
