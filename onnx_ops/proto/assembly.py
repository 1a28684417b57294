"""Writing an ONNX graph of `[1, channel, z, y, x]` tensors around copies of other models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

INPUT = "image"
_AXES_AS_INPUT = 18  # the first opset in which reductions take their axes as an input


class Assembly:
    """An ONNX graph under construction. Its methods add nodes, and take and return the names of tensors."""

    def __init__(self, name: str, opsets: Iterable[onnx.OperatorSetIdProto], precision: type[np.floating]) -> None:
        self.graph = onnx.GraphProto(name=name)
        self.opsets = list(opsets)
        self.precision = precision
        self.kind = helper.np_dtype_to_tensor_dtype(np.dtype(precision))
        self.count = 0  # the number of nodes so far, which makes their names unique

    def constant(self, value: Any, precision: type[np.floating] | None = None) -> str:
        """Add a weight, and return its name. By default floats get the graph's precision, and other numbers int64."""
        array = np.asarray(value)
        name = f"constant{len(self.graph.initializer)}"
        kind = precision or (self.precision if array.dtype.kind == "f" else np.int64)
        self.graph.initializer.append(numpy_helper.from_array(array.astype(kind), name))
        return name

    def node(self, kind: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
        """Add a node of the operator `kind`, and return the name of its first output."""
        name = f"{self.graph.name.partition('_')[0]}/{kind}{self.count}"
        names = [name, *(f"{name}_{number}" for number in range(1, outputs))]
        self.graph.node.append(helper.make_node(kind, inputs, names, name, **attributes))
        self.count += 1
        return name

    def pad(self, x: str, before: np.ndarray, after: np.ndarray) -> str:
        return self.node("Pad", x, self.constant([0, 0, *before, 0, 0, *after])) if before.any() or after.any() else x

    def crop(self, x: str, corner: Any, size: Sequence[int], axes: Sequence[int] = (2, 3, 4)) -> str:
        return self.node("Slice", x, *map(self.constant, (corner, np.add(corner, size), axes)))

    def flip(self, x: str, axes: np.ndarray) -> str:
        """`x` mirrored along these spatial axes, of which z is 0."""
        ones = np.ones(len(axes), int)
        return self.node("Slice", x, *map(self.constant, (-ones, -ones * 2**62, axes + 2, -ones))) if len(axes) else x

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.node("Reshape", x, self.constant(shape))

    def reduce(self, kind: str, x: str, axes: Sequence[int]) -> str:
        if max(entry.version for entry in self.opsets if entry.domain in ("", "ai.onnx")) < _AXES_AS_INPUT:
            return self.node(kind, x, axes=list(axes))
        return self.node(kind, x, self.constant(axes))

    def mean(self, terms: Sequence[str]) -> str:
        return self.node("Div", self.node("Sum", *terms), self.constant(float(len(terms))))

    def include(self, model: onnx.ModelProto, prefix: str) -> onnx.GraphProto:
        """Add a model's weights, for all its copies to share, and return its graph with prefixed names."""
        graph = onnx.compose.add_prefix_graph(model.graph, prefix)
        self.graph.initializer.extend(graph.initializer)
        return graph

    def copy(self, included: onnx.GraphProto, inputs: Mapping[str, str], output: str, number: int | None = None) -> str:
        """Add a copy of an included graph's nodes that reads `inputs`, and return the name that `output` has in it."""
        prefix = f"window{self.count if number is None else number}/"
        names = {"": ""} | {tensor.name: tensor.name for tensor in included.initializer} | dict(inputs)
        for original in included.node:
            node = self.graph.node.add()
            node.CopyFrom(original)
            node.name = node.name and prefix + node.name
            node.input[:] = [names.get(name, prefix + name) for name in original.input]
            node.output[:] = [names.get(name, prefix + name) for name in original.output]
        self.count += len(included.node)
        return names.get(output, prefix + output)

    def finish(self, shape: Sequence[int], output: str, output_shape: Sequence[int], version: int) -> onnx.ModelProto:
        """The finished model, from `INPUT` of the given `shape` to `output`, in that version of ONNX's format."""
        self.graph.input.append(helper.make_tensor_value_info(INPUT, self.kind, [1, *map(int, shape)]))
        self.graph.output.append(helper.make_tensor_value_info(output, self.kind, [1, *map(int, output_shape)]))
        version = max(version, 4)  # the first IR version in which weights need not be inputs
        return onnx.ModelProto(graph=self.graph, opset_import=self.opsets, ir_version=version)
