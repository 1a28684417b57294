"""How much memory one pass through a network takes."""

import math

import numpy as np

from onnx_ops import Network
from onnx_ops.graph import INPUT, Graph
from onnx_ops.layers import Relu

LIVE_TENSORS = 3  # onnxruntime's peak, in largest tensors


def dense_bytes(graph: Graph) -> float:
    """For the anchors, radii and slopes of one pass."""
    largest = max(math.prod(graph.shape(tensor)) for tensor in range(-1, len(graph.nodes)))
    return 48 * largest + 4 * sum(math.prod(node.shape) for node in graph.nodes if isinstance(node.layer, Relu))


def inference_bytes(network: Network) -> float:
    graph = network.graph
    largest = max(math.prod(graph.shape(tensor)) for tensor in range(INPUT, len(graph.nodes)))
    return LIVE_TENSORS * largest * np.dtype(network.precision).itemsize


def gradient_bytes(graph: Graph) -> float:
    """For a pass that keeps every tensor, and the pass back."""
    sizes = [math.prod(graph.shape(tensor)) for tensor in range(INPUT, len(graph.nodes))]
    return 6 * sum(sizes) + 40 * max(sizes)
