"""The range that a model's last nodes give its output, told without running or lowering it.

It shows whether an output is a probability, and no proof reads it. An operator without a rule may give any value.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

from onnx_ops.proto.nodes import attributes_of
from onnx_ops.proto.subgraphs import reads

STATED_CUT = "unet_star.threshold"  # the doc string of a node that takes the user's threshold off an output

_MOVES = {"Identity", "Dropout", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Slice"}
_MOVES |= {"Split", "Gather", "GatherND", "GatherElements", "Expand", "Tile", "DepthToSpace", "SpaceToDepth", "Pad"}
_MOVES |= {"QuantizeLinear", "DequantizeLinear"}
_AVERAGES = {"Resize", "Upsample", "GridSample", "AveragePool", "MaxPool", "ReduceMean", "ReduceMax", "ReduceMin"}
_AVERAGES |= {"GlobalAveragePool", "GlobalMaxPool"}
MASKS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "And", "Or", "Not")
_SOFTMAXES = ("Softmax", "QLinearSoftmax", "Hardmax")
_SQUASHES = ("Sigmoid", "QLinearSigmoid", "HardSigmoid", "Tanh", "Erf", "Softsign", "Exp", "Clip", *MASKS)
_FIXED = {
    **dict.fromkeys(("Sigmoid", "QLinearSigmoid", "HardSigmoid", *_SOFTMAXES, *MASKS), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Erf", "Softsign"), (-1.0, 1.0)),
    **dict.fromkeys(("Softplus", "Abs", "Sqrt", "Exp"), (0.0, math.inf)),
    "LogSoftmax": (-math.inf, 0.0),
}


@dataclass(frozen=True)
class Range:
    """An interval that holds all values of a tensor."""

    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class OutputRange(Range):
    """The range of an output, and what its last nodes say about how it gives labels."""

    is_each_own: bool = False  # each channel is a probability or a mask, and no Softmax makes them compete
    has_stated_cut: bool = False


def output_range(graph: onnx.GraphProto, output: str) -> OutputRange:
    """The least and greatest values that the named output can take, by interval arithmetic on the ONNX nodes."""
    needed = {output}
    nodes = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(reads(node) if node.op_type not in _FIXED and node.doc_string != STATED_CUT else ())
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {n.output[0]: a.t for n in nodes if n.op_type == "Constant" for a in n.attribute if a.name == "value"}
    ranges: dict[str, Range] = {}
    competing: set[str] = set()  # tensors with a Softmax before them, and no sum over channels since

    def constant(name: str) -> np.ndarray:
        return numpy_helper.to_array(tensors[name]).astype(np.float64)

    def of(name: str) -> Range:
        if name in tensors and name not in ranges:
            ranges[name] = _span(constant(name))
        return ranges.get(name, Range())

    with np.errstate(all="ignore"):
        for node in reversed(nodes):
            try:
                found = _of_node(node, of, constant)
            except (LookupError, ValueError, TypeError):  # weights that are no constants, or a malformed node
                found = Range()
            ranges |= dict.fromkeys((name for name in node.output if name not in tensors), found)
            follows = competing.intersection(node.input) and node.op_type not in ("Conv", "MatMul", "Gemm", *_FIXED)
            competing.update(node.output if node.op_type in _SOFTMAXES or follows else ())
    is_stated = any(node.doc_string == STATED_CUT for node in nodes)
    whole = of(output)
    is_squashed = any(node.op_type in _SQUASHES for node in nodes)
    is_each_own = is_squashed and whole.low >= 0 and whole.high < math.inf and output not in competing
    return OutputRange(whole.low, whole.high, is_each_own, is_stated)


def _of_node(node: NodeProto, of: Callable[[str], Range], constant: Callable[[str], np.ndarray]) -> Range:
    """The range of a node's output, given the ranges `of` its inputs."""
    kind = node.op_type
    names = list(node.input)
    if kind in _FIXED:
        return Range(*_FIXED[kind])
    x = of(names[0])
    if kind in _MOVES | _AVERAGES:
        return x
    match kind:
        case "Relu":
            return Range(max(x.low, 0), max(x.high, 0))
        case "Neg":
            return Range(-x.high, -x.low)
        case "Log" if x.low >= 0:
            return Range(*np.log([x.low, x.high]))
        case "Clip":
            given = {end: of(name).low for end, name in zip(("min", "max"), names[1:], strict=False) if name}
            ends = {"min": -math.inf, "max": math.inf} | attributes_of(node) | given
            return Range(*np.clip([x.low, x.high], ends["min"], ends["max"]))
        case "Concat" | "Mean" | "Where":
            return _hull(*(end for name in names[kind == "Where" :] for end in (of(name).low, of(name).high)))
        case "Max" | "Min":
            pick = max if kind == "Max" else min
            return Range(pick(of(name).low for name in names), pick(of(name).high for name in names))
        case "Add" | "Sum":
            return reduce(_sum, map(of, names))
        case "Sub":
            return _sum(x, Range(-of(names[1]).high, -of(names[1]).low))
        case "ReduceSum":
            return _product(x, Range(1, 2**31))
        case "Mul":
            return Range(0, _product(x, x).high) if names[0] == names[1] else _product(x, of(names[1]))
        case "Div":
            return _product(x, _reciprocal(of(names[1])))
        case "Reciprocal":
            return _reciprocal(x)
        case "Pow" if x.low >= 0 or (constant(names[1]) % 2 == 0).all():
            return Range(0, 1 if x.low >= 0 and x.high <= 1 and of(names[1]).low > 0 else math.inf)
        case "Conv" | "ConvTranspose" if x != Range():
            weight = constant(names[1]) if kind == "Conv" else constant(names[1]).swapaxes(0, 1)
            rows = weight.reshape(len(weight), -1)
            terms = _hull(x.low, x.high, 0)  # with the padding
            total = _sum(*(_product(terms, _span(part.sum(1))) for part in (rows.clip(min=0), rows.clip(max=0))))
            return _sum(total, of(names[2])) if any(names[2:]) else total
    return Range()


def _hull(*values: float) -> Range:
    return Range(min(values), max(values))


def _span(values: np.ndarray) -> Range:
    return Range(float(values.min()), float(values.max()))


def _sum(a: Range, b: Range) -> Range:
    return Range(a.low + b.low, a.high + b.high)


def _product(a: Range, b: Range) -> Range:
    return _hull(*(x * y if x and y else 0.0 for x in (a.low, a.high) for y in (b.low, b.high)))


def _reciprocal(x: Range) -> Range:
    return Range(1 / x.high, 1 / x.low if x.low else math.inf) if x.low >= 0 and x.high > 0 else Range()
