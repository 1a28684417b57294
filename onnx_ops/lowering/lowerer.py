"""Lowering a model's ONNX nodes to layers, in one pass at one input size."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

import onnx_ops.operators  # noqa: F401  (fills the registry)
from onnx_ops.building.builder import Blocked, Builder, EmittedLayer
from onnx_ops.building.constants import fold
from onnx_ops.building.registry import OPERATORS, Operand
from onnx_ops.building.variable import Dims, Value, Variable
from onnx_ops.errors import ModelError, Refusal, SizeError, UnsupportedError, one_line
from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.lowering.patterns import Patterns
from onnx_ops.lowering.ports import ModelInputs
from onnx_ops.lowering.simplify import simplify
from onnx_ops.proto.half_sums import is_mark, read_mark
from onnx_ops.proto.nodes import attributes_of, kind_of, name_of, opset_of, problem
from onnx_ops.proto.subgraphs import reads, subgraphs


class Lowerer:
    """Lowers the ONNX nodes that lead to the tensors `wanted`, and keeps each tensor's value or variable.

    It goes on past nodes that it cannot lower, so as to name them all.
    """

    def __init__(self, proto: onnx.ModelProto, inputs: ModelInputs, wanted: Sequence[str]) -> None:
        self.proto = proto
        self.inputs = inputs
        self.builder = Builder(opset_of(proto), inputs.ports[0].precision, inputs.parts[0].ndim)
        self.values: dict[str, Value] = {t.name: numpy_helper.to_array(t) for t in proto.graph.initializer}
        self.values.update(inputs.variables(self.builder))
        self._sequences: dict[str, tuple] = {}
        self.branches: list[bool] = []  # the condition of each If, in turn
        self.producers = {name: node for node in proto.graph.node for name in node.output if name}
        self._patterns = Patterns(self.builder, self.producers, self.values)
        self._shapeless: list[str] = []  # problems after which not even a shape is known
        nodes = self.ancestors(wanted)
        self._read = {name for node in nodes for name in reads(node)}.union(wanted)
        with np.errstate(all="ignore"):  # the finished graph is checked for NaN and infinity
            for node in nodes:
                self._visit(node)

    def ancestors(self, names: Iterable[str]) -> list[NodeProto]:
        """The nodes that these tensors depend on, in evaluation order."""
        needed = set(names)
        nodes = []
        for node in reversed(self.proto.graph.node):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(reads(node))
        return nodes[::-1]

    def variable(self, name: str) -> Variable:
        """The variable of the named tensor. A `ModelError` if it is constant or could not be lowered."""
        if name not in self.values:
            raise UnsupportedError(*self.problems(range(len(self.builder.steps))))
        if not isinstance(value := self.values[name], Variable):
            raise ModelError(f"the output {name!r} does not depend on the model's input")
        return value

    def step(self, x: Variable) -> EmittedLayer | None:
        """The step that makes `x`; None for the graph's input."""
        return None if x.tensor == INPUT else self.builder.steps[x.tensor]

    def live(self, tensors: Iterable[int]) -> list[int]:
        """The indices of these tensors and of all that they depend on, in order."""
        needed = set(tensors)
        for tensor in reversed(range(len(self.builder.steps))):
            if tensor in needed:
                needed.update(self.builder.steps[tensor].inputs)
        return sorted(needed - {INPUT})

    def problems(self, tensors: Iterable[int]) -> list[str]:
        """Every node that keeps these tensors from being computed, and why."""
        steps = [self.builder.steps[tensor] for tensor in self.live(tensors)]
        found = [problem(step.origin, step.layer.reason) for step in steps if isinstance(step.layer, Blocked)]
        return list(dict.fromkeys(found + self._shapeless))

    def graph(self, output: Variable) -> Graph:
        """The simplified graph that ends at `output`, or an `UnsupportedError` that names each node in the way."""
        if problems := self.problems([output.tensor]):
            raise UnsupportedError(*problems)
        nodes = {}
        for tensor in self.live([output.tensor]):
            step = self.builder.steps[tensor]
            assert not isinstance(step.layer, Blocked)
            nodes[tensor] = Node(name_of(step.origin), step.layer, step.inputs, step.shape)
        return simplify(self.inputs.shape, nodes)

    def _visit(self, node: NodeProto) -> None:
        self.builder.node = node
        if any(self._operand(name) is None for name in reads(node)):
            if kind_of(node) not in (*OPERATORS, "If") and self._is_computed_from_input(node):
                self._shapeless.append(problem(node, "this operator is not supported"))
            return
        inputs = [self._operand(name) for name in node.input]
        try:
            outputs = self._lower(node, inputs)
        except SizeError as error:
            raise SizeError(problem(node, str(error))) from None
        except Refusal as error:
            self._block(node, str(error), inputs, node.output)
        except (ValueError, IndexError, TypeError, KeyError, ArithmeticError) as error:
            self._block(node, f"it is malformed ({one_line(error)})", inputs, node.output)
        else:
            for name, output in zip(node.output, outputs, strict=False):
                if isinstance(output, tuple):
                    self._sequences[name] = output
                else:
                    self.values[name] = output
            for name in self._read.intersection(node.output[len(outputs) :]):
                self._block(node, f"its output {name!r} is not supported", inputs, [name])
            if self.values is self._patterns.values and (
                recognised := self._patterns.recognise(node)
            ):  # outside any If
                self.values[node.output[0]] = recognised

    def _operand(self, name: str) -> Operand | None:
        return self._sequences.get(name, self.values.get(name))

    def _branch(self, graph: onnx.GraphProto) -> list[Operand]:
        """Lower the branch that an If takes, and return its outputs.

        The branch's own names are forgotten afterwards, since another branch may use them again.
        """
        outside = self.values, self._sequences
        self.values = self.values | {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._sequences = dict(self._sequences)
        self._read.update(*map(reads, graph.node), (output.name for output in graph.output))
        for node in graph.node:
            self._visit(node)
        outputs = [self._operand(output.name) for output in graph.output]
        self.values, self._sequences = outside
        if any(output is None for output in outputs):
            raise Refusal("the branch that it takes is not supported")
        return [output for output in outputs if output is not None]

    def _lower(self, node: NodeProto, inputs: list[Operand | None]) -> Sequence[Operand]:
        if subgraphs(node):
            if kind_of(node) != "If" or not isinstance(condition := inputs[0], np.ndarray):
                raise Refusal("control flow is supported only as an If that depends on shapes and constants")
            self.branches.append(bool(condition.item()))
            return self._branch(attributes_of(node)["then_branch" if condition.item() else "else_branch"])
        if kind_of(node) == "Identity" and isinstance(inputs[0], tuple):
            return [inputs[0]]
        if is_mark(node) and isinstance(inputs[0], Variable):
            image = self.builder.image(inputs[0])
            return [self.builder.apply(read_mark(node, image.stored), image)]
        if "Sequence" not in node.op_type and not any(isinstance(value, Variable | tuple) for value in inputs):
            return fold(
                node, [value if isinstance(value, np.ndarray) else None for value in inputs], self.builder.opset
            )
        if kind_of(node) not in OPERATORS:
            raise Refusal("this operator is not supported")
        return OPERATORS[kind_of(node)].lower(self.builder, inputs)

    def _block(self, node: NodeProto, reason: str, inputs: list[Operand | None], outputs: Sequence[str]) -> None:
        """Record that a node cannot be lowered. Outputs of a known shape get placeholders, for later nodes to read."""
        variables = [value for value in inputs if isinstance(value, Variable)]
        for name in filter(None, outputs):
            if not variables or name not in self._inferred_shapes:
                self._shapeless.append(problem(node, reason))
            elif (shape := self._inferred_shapes[name]) == variables[0].shape:
                self.values[name] = self.builder.apply(Blocked(reason), *variables)
            else:
                self.values[name] = self.builder.fresh(Blocked(reason), variables, shape)

    def _is_computed_from_input(self, node: NodeProto) -> bool:
        """Whether the node's output depends on the input's values, and not only on its shape."""
        varying = set(self.inputs.names)
        for other in self.ancestors(node.output):
            if kind_of(other) not in ("Shape", "Size") and varying.intersection(reads(other)):
                varying.update(other.output)
        return node.output[0] in varying

    @cached_property
    def _inferred_shapes(self) -> dict[str, Dims]:
        """The tensors' shapes at this input size, as far as ONNX's shape inference finds them."""
        sized = onnx.ModelProto()
        sized.CopyFrom(self.proto)
        for declared in sized.graph.input:
            if declared.name in self.inputs.names:
                shape = self.variable(declared.name).shape
                declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(declared.type.tensor_type.elem_type, shape))
        try:
            graph = onnx.shape_inference.infer_shapes(sized, data_prop=True).graph
        except onnx.shape_inference.InferenceError:
            return {}
        types = {v.name: v.type.tensor_type for v in (*graph.value_info, *graph.output)}
        shapes = {name: tuple(d.dim_value for d in t.shape.dim) for name, t in types.items() if t.HasField("shape")}
        return {name: shape for name, shape in shapes.items() if min(shape, default=1) > 0}
