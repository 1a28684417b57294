"""How much memory one pass through a network takes."""

import math

import numpy as np

from onnx_ops import Network
from onnx_ops.graph import INPUT, Graph
from onnx_ops.layers import Conv, ConvTranspose, Dense, Relu
from unet_star.gain.branches import branches_of
from unet_star.gain.sectors import SECTORS

LIVE_TENSORS = 3  # onnxruntime's peak, in largest tensors
PROBE_TENSORS = 10  # largest tensors that the certified gain holds at its peak
WEIGHT_COPIES = 5  # copies of the weights that it holds


def dense_bytes(graph: Graph) -> float:
    """About the bytes that a star needs apart from its generators: the anchors, radii and slopes of one pass."""
    largest = max(math.prod(graph.shape(tensor)) for tensor in range(-1, len(graph.nodes)))
    return 48 * largest + 4 * sum(math.prod(node.shape) for node in graph.nodes if isinstance(node.layer, Relu))


def gain_bytes(graph: Graph, network: Network) -> float:
    """About the bytes that the certified gain needs, for ranges, slopes, probes and weights of one window at a time."""
    return max(_branch_bytes(branch.graph, np.dtype(network.precision).itemsize) for branch in branches_of(graph))


def _branch_bytes(graph: Graph, itemsize: int) -> float:
    kept = sum(
        SECTORS[type(node.layer)].copies * math.prod(node.shape) for node in graph.nodes if type(node.layer) in SECTORS
    )
    largest = max(math.prod(graph.shape(tensor)) for tensor in range(INPUT, len(graph.nodes)))
    weights = sum(
        node.layer.weight.size for node in graph.nodes if isinstance(node.layer, Conv | ConvTranspose | Dense)
    )
    return itemsize * (kept + PROBE_TENSORS * largest + WEIGHT_COPIES * weights)


def inference_bytes(network: Network) -> float:
    graph = network.graph
    largest = max(math.prod(graph.shape(tensor)) for tensor in range(INPUT, len(graph.nodes)))
    return LIVE_TENSORS * largest * np.dtype(network.precision).itemsize


def gradient_bytes(graph: Graph) -> float:
    """About the bytes that one gradient needs: a forward pass that keeps every tensor, and the backward pass."""
    sizes = [math.prod(graph.shape(tensor)) for tensor in range(INPUT, len(graph.nodes))]
    return 6 * sum(sizes) + 40 * max(sizes)
