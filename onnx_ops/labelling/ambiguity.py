"""Outputs that could give labels in more than one way. Each is refused until its user says which way is meant."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnx_ops.errors import ModelError
from onnx_ops.labelling.endings import Ending
from onnx_ops.labelling.output_range import MASKS, STATED_CUT, output_range
from onnx_ops.labelling.outputs import HEAD_FOLLOWS, LabelRule
from onnx_ops.lowering.ports import Port

_REAL = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


def finest_output(voxels: Mapping[str, int], settled: bool = False) -> str:
    """The name of the output with most voxels. The others are taken for deep supervision or side tasks.

    A tie is refused, unless the model is `settled`, when the first one is meant.
    """
    finest = [name for name, count in voxels.items() if count == max(voxels.values())]
    if len(finest) > 1 and not settled:
        names = ", ".join(map(repr, finest))
        raise ModelError(f"the model has {len(finest)} outputs of one size, {names}; name one with --output")
    return finest[0]


def check_rule(proto: onnx.ModelProto, output: str, port: Port, shape: Sequence[int], rule: LabelRule | None) -> None:
    """Refuse an output of the shape `[channel, z, y, x]` if the stated `rule` leaves open how it gives labels."""
    # A pipeline's graph, which states how its labels are read.
    if any(entry.key == HEAD_FOLLOWS for entry in proto.metadata_props):
        return
    ending, found = Ending.of(proto.graph, output, port), output_range(proto.graph, output)
    channels, *space = shape
    if channels == 1 or rule == "regions":
        is_cut = ending.is_sigmoid or ending.head.op_type in MASKS or found.has_stated_cut
        if not is_cut and (found.low >= 0 or found.high <= 0):
            sign = "negative, like a probability" if found.low >= 0 else "positive, like a log-probability"
            raise ModelError(
                f"the output {output!r} cannot be {sign}, so it is no logit to cut at 0; "
                "say where it is cut with --threshold, such as 0.5"
            )
    elif found.has_stated_cut:
        raise ModelError(f"--threshold cuts masks, and the model has {channels} channels; add --labels regions")
    elif rule is None and math.prod(space) > 1 and found.is_each_own:
        raise ModelError(
            f"the model gives a Sigmoid or a like probability for each of {channels} channels; add --labels regions "
            "if each is a mask of its own, or --labels largest"
        )


def with_threshold(proto: onnx.ModelProto, output: str | None, threshold: float | None) -> onnx.ModelProto:
    """The model with the threshold taken off the named output, or off each, so that it is cut at 0 as a logit is.

    In floating point too, `y - threshold` is positive exactly where `y` exceeds the threshold. A model that has been
    through here with this threshold, such as a stored result's, comes back as it is.
    """
    if threshold is None:
        return proto
    if earlier := next((node for node in proto.graph.node if node.doc_string == STATED_CUT), None):
        if not earlier.name.endswith(f"/minus {float(threshold)}"):
            raise ModelError(f"the model has another threshold built in, so it takes no --threshold {threshold:g}")
        return proto
    if not abs(threshold) < float(np.finfo(np.float32).max):
        raise ModelError(f"--threshold must be a finite number, not {threshold}")
    cut = onnx.ModelProto()
    cut.CopyFrom(proto)
    kinds = {
        declared.name: declared.type.tensor_type.elem_type or proto.graph.input[0].type.tensor_type.elem_type
        for declared in proto.graph.output
        if output in (None, declared.name)
    }
    if kinds and not any(kind in _REAL for kind in kinds.values()):
        raise ModelError("--threshold cuts scores, and the model's output holds whole numbers")
    for name in (name for name, kind in kinds.items() if kind in _REAL):
        uncut, level = f"{name}/uncut", f"{name}/threshold"
        for node in cut.graph.node:
            for tensors in (node.input, node.output):
                tensors[:] = [uncut if tensor == name else tensor for tensor in tensors]
        value = numpy_helper.from_array(np.array(threshold, helper.tensor_dtype_to_np_dtype(kinds[name])))
        cut.graph.node.append(helper.make_node("Constant", [], [level], value=value))
        minus = helper.make_node("Sub", [uncut, level], [name], f"{name}/minus {float(threshold)}", STATED_CUT)
        cut.graph.node.append(minus)
    return cut
