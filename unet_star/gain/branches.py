"""Splitting a graph into a sum of nearly independent networks, such as its windows, mirrors and folds."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Add, Concat, Linear, Resample, Rounded
from unet_star import tuning
from unet_star.gain.network import has_rules
from unet_star.graph.traverse import fold_from
from unet_star.star import rules
from unet_star.star.layers.linear import reached_by_any_weight


@dataclass(frozen=True, eq=False)
class Branch:
    """One term of a graph's output: the nodes that lead to a tensor, its *leaf*, and the linear layers after it.

    Those last layers count without their constants. The whole graph's output is then the sum of its branches', and of
    what the layers after the leaves make of zeros.
    """

    graph: Graph
    leaf: int  # the leaf's index in the whole graph
    end: int  # the leaf's index in this branch's graph

    def reaches(self, voxels: Tensor) -> bool:
        """Whether this term can be other than zero in any channel of the output's `voxels`, a mask `[z, y, x]`.

        A weight of zero does not keep it away: nothing bounds a term that is left out, and zero times infinity is NaN.
        Only the zeros of a `Resample` do, which stand for padding and for taps that are not there.
        """

        def step(_: int, node: Node, touched: list[Tensor]) -> Tensor:
            if isinstance(node.layer, Linear) and not isinstance(node.layer, Resample):
                return reached_by_any_weight(touched[0], node.layer, node.shape)
            return rules.reached(node.layer, touched, node.shape)

        leaf = torch.ones(self.graph.shape(self.end), dtype=torch.bool)
        return bool((fold_from(self.graph, self.end + 1, {self.end: leaf}, step) & voxels).any())


def branches_of(graph: Graph) -> list[Branch]:
    """Split a graph into branches whose outputs add up to its own, or return it whole if it is no such sum.

    By linearity, any leaves are right that only linear layers follow, and that every path to the output meets.
    """
    whole = [Branch(graph, graph.output, graph.output)]
    blended = _blended(graph)
    readers = [tensor for node in graph.nodes for tensor in node.inputs]
    inputs = (tensor for index in blended for tensor in graph.nodes[index].inputs if tensor not in blended)
    leaves = sorted({_narrowest(graph, tensor, readers) for tensor in inputs})
    tail = after_leaves(graph, leaves)
    is_linear = all(isinstance(graph.nodes[index].layer, Linear | Add | Rounded) for index in tail)
    if len(leaves) < 2 or INPUT in leaves or not is_linear or not set(tail).isdisjoint(leaves):
        return whole
    branches = [_branch(graph, leaf) for leaf in leaves]
    return branches if all(has_rules(branch.graph) for branch in branches) else whole


def after_leaves(graph: Graph, leaves: list[int]) -> list[int]:
    """The nodes that depend on some of these tensors."""
    reached = set(leaves)
    later = []
    for index, node in enumerate(graph.nodes):
        if reached.intersection(node.inputs):
            reached.add(index)
            later.append(index)
    return later


def _blended(graph: Graph) -> set[int]:
    """The nodes that blend branches: sums of nearly independent tensors, and everything after them.

    Such a sum's terms have few nonlinear layers in common, and none follows it.
    """
    nonlinear = {
        index: math.prod(node.shape)
        for index, node in enumerate(graph.nodes)
        if not isinstance(node.layer, Linear | Add | Concat | Rounded)
    }
    sources: dict[int, frozenset[int]] = {INPUT: frozenset()}
    for index, node in enumerate(graph.nodes):
        own = frozenset([index] if index in nonlinear else [])
        sources[index] = own.union(*(sources[tensor] for tensor in node.inputs))
    before_nonlinear = set(nonlinear)
    for index, node in reversed(list(enumerate(graph.nodes))):
        if index in before_nonlinear:
            before_nonlinear.update(node.inputs)

    def is_blend(node: Node) -> bool:
        first, second = (sources[tensor] for tensor in node.inputs)
        return len(first & second) < tuning.SHARED_LAYERS * min(len(first), len(second))

    sums = [
        index
        for index, node in enumerate(graph.nodes)
        if isinstance(node.layer, Add) and index not in before_nonlinear and is_blend(node)
    ]
    return {*sums, *after_leaves(graph, sums)}


def _narrowest(graph: Graph, tensor: int, readers: list[int]) -> int:
    """The earliest of the smallest tensors in the unbranched chain of linear layers that ends at `tensor`."""
    chain = [tensor]
    while tensor != INPUT and isinstance(graph.nodes[tensor].layer, Linear | Rounded):
        (tensor,) = graph.nodes[tensor].inputs
        if readers.count(tensor) > 1:
            break
        chain.append(tensor)
    return min(reversed(chain), key=lambda one: math.prod(graph.shape(one)))


def _branch(graph: Graph, leaf: int) -> Branch:
    """The branch of one leaf: the nodes that lead to it, and the linear layers from it to the output."""
    needed = {leaf}
    for index in reversed(range(leaf + 1)):
        if index in needed:
            needed.update(graph.nodes[index].inputs)
    nodes: list[Node] = []
    place = {INPUT: INPUT}
    for index in [*sorted(needed - {INPUT}), *after_leaves(graph, [leaf])]:
        node = graph.nodes[index]
        inputs = tuple(place[tensor] for tensor in node.inputs if tensor in place)
        if len(inputs) < len(node.inputs):  # a sum whose other term is another branch's
            place[index] = inputs[0]
        else:
            place[index] = len(nodes)
            nodes.append(replace(node, inputs=inputs))
    return Branch(Graph(graph.input_shape, tuple(nodes)), leaf, place[leaf])
