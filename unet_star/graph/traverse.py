"""Visiting a graph's nodes in order, with a value for each tensor."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from onnx_ops.graph import INPUT, Graph, Node

Value = TypeVar("Value")


def fold(graph: Graph, start: Value, rule: Callable[[int, Node, list[Value]], Value]) -> Value:
    """Compute `rule(index, node, inputs)` for each node in order, from the input's value `start`; return the output's.

    Each tensor's value is freed after its last reader.
    """
    values = {INPUT: start}
    del start
    return fold_from(graph, 0, values, rule)


def fold_from(
    graph: Graph, first: int, values: dict[int, Value], rule: Callable[[int, Node, list[Value]], Value]
) -> Value:
    """Compute `rule(index, node, inputs)` for each node from `first` on, and return the output's value.

    `values` is updated in place, and at every step holds the tensors that are still to be read.
    """
    readers = Counter(tensor for node in graph.nodes[first:] for tensor in node.inputs)
    for index, node in enumerate(graph.nodes[first:], first):
        values[index] = rule(index, node, [values[tensor] for tensor in node.inputs])
        readers.subtract(node.inputs)
        for tensor in set(node.inputs):
            if not readers[tensor]:
                del values[tensor]
    return values[graph.output]
