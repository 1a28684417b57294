"""A copy of a model in which lengths that were baked in at export follow the input again.

The copy is a guess at other sizes, which `twin` tests. At the baked size each new constant has the old one's value, or
is read off onnxruntime, so that no misreading of the original can pass into it.
"""

from collections.abc import Collection, Sequence
from itertools import count

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from onnx_ops.building.constants import fold
from onnx_ops.building.variable import Variable
from onnx_ops.errors import Refusal, SizeError
from onnx_ops.layers import ConvTranspose
from onnx_ops.lowering.lowerer import Lowerer
from onnx_ops.operators.shapes import given_axes
from onnx_ops.proto.nodes import attributes_of, kind_of, problem

END = 2**63 - 1  # the `end` of a Slice that runs to the end of its axis


def unbaked(lowerer: Lowerer, output: str, axes: Collection[int]) -> onnx.ModelProto:
    """A model of the nodes that lead to `output`, in which these of the image's axes, from 1 to 3, are dynamic."""
    rewriter = _Rewriter(lowerer, axes)
    source = lowerer.proto
    for node in lowerer.ancestors([output]):
        try:
            rewriter.add(node)
        except Refusal as error:
            raise SizeError(problem(node, str(error))) from None
    ports = {declared.name: declared.type.tensor_type.elem_type for declared in source.graph.input}
    inputs = [
        helper.make_tensor_value_info(
            name, ports[name], [None if i and part.home(i) in axes else n for i, n in enumerate(part.shape)]
        )
        for name, part in zip(lowerer.inputs.names, lowerer.inputs.parts, strict=True)
    ]
    read = {name for node in rewriter.nodes for name in node.input}
    weights = [tensor for tensor in source.graph.initializer if tensor.name in read]
    graph = helper.make_graph(rewriter.nodes, source.graph.name, inputs, [onnx.ValueInfoProto(name=output)], weights)
    return onnx.ModelProto(
        graph=graph,
        opset_import=source.opset_import,
        ir_version=max(source.ir_version, 4),
        metadata_props=source.metadata_props,
    )


class _Rewriter:
    """Copies nodes one by one, and replaces constant lengths of the image by nodes that read them from the input."""

    def __init__(self, lowerer: Lowerer, axes: Collection[int]) -> None:
        self.lowerer = lowerer
        self.axes = axes
        self.nodes = list[NodeProto]()
        self._names = (name for number in count() if (name := f"unbaked_{number}") not in lowerer.values)

    def add(self, original: NodeProto) -> None:
        node = NodeProto()
        kind = kind_of(original)
        node.CopyFrom(original)
        x, y = (self.lowerer.values.get(names[0]) if names else None for names in (node.input, node.output))
        if kind in ("Shape", "Size") and isinstance(y, np.ndarray):  # exporters mix these with baked lengths
            node = helper.make_node("Constant", [], node.output, node.name, value=numpy_helper.from_array(y))
        elif isinstance(x, Variable) and isinstance(y, Variable):
            match kind:
                case "Resize" if len(node.input) > 3 and (sizes := self._given(node, 3)) is not None and sizes.size:
                    self._resize(node, x, sizes)
                case "Reshape":
                    self._reshape(node, y)
                case "Expand":
                    kept = (1,) * (y.ndim - x.ndim) + x.shape
                    node.input[1] = self._constant([1 if n == old else n for n, old in zip(y.shape, kept, strict=True)])
                case "Slice":
                    self._slice(node, x)
                case "ConvTranspose" if "output_shape" in attributes_of(node):
                    self._conv_transpose(node, x, y)
        self.nodes.append(node)

    def _resize(self, node: NodeProto, x: Variable, sizes: np.ndarray) -> None:
        """Make a Resize's target sizes scale with its input."""
        chosen = given_axes(None, attributes_of(node).get("axes"), x.ndim) or range(x.ndim)
        lengths = self._node("Gather", self._node("Shape", node.input[0]), self._constant(chosen))
        scaled = self._node("Mul", lengths, self._constant(sizes.tolist()))
        node.input[3] = self._node("Div", scaled, self._constant([x.shape[axis] for axis in chosen]))

    def _reshape(self, node: NodeProto, y: Variable) -> None:
        """Make a Reshape's target shape follow the input.

        An axis of the image takes its length from the last tensor that had it. One that merges several becomes -1.
        """
        runs = [y.stored[a] for a in self.axes]
        lengths = []
        for axis, length in enumerate(y.shape):
            if (home := y.home(axis)) in self.axes and (source := self._last_with(node, home, length)):
                lengths.append(self._node("Gather", self._node("Shape", source[0]), self._constant([source[1]])))
            else:
                is_rest = home is None and length == max(y.shape) > max(runs)
                lengths.append(self._constant([-1 if is_rest else length]))
        node.input[1] = self._node("Concat", *lengths, axis=0)

    def _last_with(self, node: NodeProto, home: int | None, length: int) -> tuple[str, int] | None:
        """The nearest tensor upstream that has the stored axis `home` at this length, and its ONNX axis there."""
        name = node.input[0]
        while isinstance(x := self.lowerer.values[name], Variable):
            if found := [axis for axis in range(x.ndim) if (x.home(axis), x.shape[axis]) == (home, length)]:
                return name, found[0]
            if name not in self.lowerer.producers:
                break
            name = self.lowerer.producers[name].input[0]
        return None

    def _slice(self, node: NodeProto, x: Variable) -> None:
        """Make a Slice cut off the same margins at any input size."""
        settings = attributes_of(node)
        starts, ends, which, steps = (
            settings.get(key) if (given := self._given(node, place)) is None else given.tolist()
            for place, key in enumerate(("starts", "ends", "axes", "steps"), 1)
        )
        assert starts is not None and ends is not None
        starts, ends, steps = list(starts), list(ends), steps or [1] * len(starts)
        chosen = given_axes(None, which, x.ndim) or range(len(starts))
        for i, axis in enumerate(chosen):
            if x.home(axis) in self.axes and steps[i] > 0:
                bounds = [np.array([value]) for value in (starts[i], ends[i], 0, steps[i])]
                kept = fold(NodeProto(op_type="Slice", output=["kept"]), [np.arange(x.shape[axis]), *bounds], 13)[0]
                starts[i] = int(kept[0])
                ends[i] = int(kept[-1]) + 1 - x.shape[axis] or END
        if "starts" in settings:
            _set(node, starts=starts, ends=ends)
        else:
            node.input[1:] = [self._constant(values) for values in (starts, ends, chosen, steps)]

    def _conv_transpose(self, node: NodeProto, x: Variable, y: Variable) -> None:
        """Replace a ConvTranspose's `output_shape` by pads, and confirm in onnxruntime that they do the same."""
        step = self.lowerer.step(y)
        rank = x.ndim - 2
        old = NodeProto()
        assert step and isinstance(step.layer, ConvTranspose)
        old.CopyFrom(node)
        layer = step.layer
        kernel = step.layer.weight.shape[-rank:]
        before = np.array(layer.pad[-rank:])
        full = np.subtract(x.shape[2:], 1) * layer.stride[-rank:] + np.subtract(kernel, 1) * layer.dilation[-rank:] + 1
        after = full - before - y.shape[2:]
        pads = [*before.tolist(), *after.clip(0).tolist()]
        _set(node, output_shape=None, auto_pad=None, pads=pads, output_padding=(-after).clip(0).tolist())
        for axis in range(rank):
            rulers = [np.arange(1, n + 1, dtype=np.float32)[None, None] for n in (x.shape[2 + axis], kernel[axis])]
            was, now = (fold(_along(one, axis, rank), rulers, self.lowerer.builder.opset)[0] for one in (old, node))
            if not np.array_equal(was, now):
                raise Refusal("no pads give its output_shape")

    def _given(self, node: NodeProto, place: int) -> np.ndarray | None:
        value = self.lowerer.values[node.input[place]] if place < len(node.input) and node.input[place] else None
        return value if isinstance(value, np.ndarray) else None

    def _constant(self, values: Sequence[int]) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def _node(self, kind: str, *inputs: str, **attributes: object) -> str:
        name = next(self._names)
        self.nodes.append(helper.make_node(kind, inputs, [name], name, None, None, None, **attributes))
        return name


def _set(node: NodeProto, **attributes: object) -> None:
    """Set a node's attributes in place. The value None removes an attribute."""
    kept = [attribute for attribute in node.attribute if attribute.name not in attributes]
    new = [helper.make_attribute(name, value) for name, value in attributes.items() if value is not None]
    del node.attribute[:]
    node.attribute.extend(kept + new)


def _along(node: NodeProto, axis: int, rank: int) -> NodeProto:
    """A one-dimensional copy of a convolution's node, for one channel and one of its `rank` spatial axes."""
    settings = {name: value for name, value in attributes_of(node).items() if name != "group"}
    for name, value in settings.items():
        if name != "auto_pad":
            settings[name] = value[axis::rank] if name == "pads" else [value[axis - rank]]
    return helper.make_node(node.op_type, [], ["out"], **settings)
