"""The graphs inside a node, such as the branches of an If."""

from onnx import GraphProto, NodeProto


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH]


def reads(node: NodeProto) -> list[str]:
    """The names of the node's inputs, and of the tensors from outside that its subgraphs use."""
    names = list(filter(None, node.input))
    for graph in subgraphs(node):
        own = {tensor.name for tensor in (*graph.input, *graph.initializer)}.union(*(n.output for n in graph.node))
        used = [name for inner in graph.node for name in reads(inner)] + [output.name for output in graph.output]
        names += [name for name in used if name not in own]
    return names
