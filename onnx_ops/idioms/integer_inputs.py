"""Whether a model's outputs depend on some of its inputs only through their whole parts."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from onnx_ops.building.constants import fold
from onnx_ops.errors import Refusal
from onnx_ops.proto.nodes import attributes_of, kind_of, opset_of
from onnx_ops.proto.subgraphs import subgraphs

# These move the values of their first input to places that their other inputs name.
MOVEMENTS = ("Identity", "Slice", "Gather", "Split", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")  # how the names of such operators start


def reads_as_integers(proto: onnx.ModelProto, free: Mapping[str, np.ndarray], least: int, most: int) -> bool:
    """Whether the model's outputs depend on the `free` entries of its inputs only through their whole parts.

    That is so if those entries are only moved about until a cast to an integer type that holds `least` to `most`.

    The model must also give the same outputs on each run, so nothing in it may be random or hidden from view.
    """
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    masks = {name: mask for name, mask in free.items() if mask.any()}  # of the tensors that hold free entries
    for node in proto.graph.node:
        kind = kind_of(node)
        if kind != node.op_type or kind.startswith(RANDOM) or subgraphs(node):
            return False
        if kind == "Constant" and "value" in attributes_of(node):
            constants[node.output[0]] = attributes_of(node)["value"]
        if not masks.keys() & set(node.input) or kind in ("Shape", "Size") or _casts_to_integers(node, least, most):
            continue
        if kind not in MOVEMENTS or not all(name in constants for name in node.input[1:] if name):
            return False
        try:
            moved = fold(node, [masks[node.input[0]], *map(constants.get, node.input[1:])], opset_of(proto))
        except Refusal:
            return False
        masks |= {name: mask for name, mask in zip(node.output, moved, strict=True) if np.any(mask)}
    return not proto.functions and not any(output.name in masks for output in proto.graph.output)


def _casts_to_integers(node: NodeProto, least: int, most: int) -> bool:
    """Whether the node casts to an integer type that holds `least` to `most`. A cast that overflows is undefined."""
    if node.op_type != "Cast":
        return False
    kind = helper.tensor_dtype_to_np_dtype(attributes_of(node)["to"])
    return kind.kind in "iu" and np.iinfo(kind).min <= least and most <= np.iinfo(kind).max
