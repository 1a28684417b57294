"""A network as a list of layers in evaluation order."""

from dataclasses import dataclass
from functools import cached_property

from onnx_ops.arithmetic import Arithmetic
from onnx_ops.layers import Layer, Linear, Shape, Triple

INPUT = -1  # the tensor index of the graph's input; node `i` makes tensor `i`


@dataclass(frozen=True, eq=False)
class Node:
    """One layer of a graph, with the indices of the tensors that it reads and the shape of its output."""

    name: str  # of the ONNX node that it came from, for messages
    layer: Layer
    inputs: tuple[int, ...]
    shape: Shape
    folded: Arithmetic | None = None  # the runtime's steps, if several were folded into this linear layer
    origin: Triple = (0, 0, 0)  # where the output starts in the whole tensor, if it was cropped

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """How the runtime computes this linear node, including the steps that were folded into it."""
        assert isinstance(self.layer, Linear)
        return self.folded or Arithmetic.of(self.layer, self.shape)


@dataclass(frozen=True, eq=False)
class Graph:
    """A lowered network: its nodes in evaluation order.

    The output is the last node's tensor, or the input if there is no node. Every node leads to the output.
    """

    input_shape: Shape
    nodes: tuple[Node, ...]

    @property
    def output(self) -> int:
        return len(self.nodes) - 1

    def shape(self, tensor: int) -> Shape:
        return self.input_shape if tensor == INPUT else self.nodes[tensor].shape

    def then(self, name: str, layer: Layer, shape: Shape, inputs: tuple[int, ...] | None = None) -> "Graph":
        """This graph with one more node, which reads the present output unless `inputs` says otherwise."""
        return Graph(self.input_shape, (*self.nodes, Node(name, layer, inputs or (self.output,), shape)))
