"""The comparison of a lowered graph with onnxruntime, which catches a wrong reading of the model."""

from math import prod

import numpy as np
import torch

from onnx_ops.errors import ModelError
from onnx_ops.evaluate import trace
from onnx_ops.graph import INPUT
from onnx_ops.network import LARGE, Network
from onnx_ops.precision import all_digits

LARGEST_TENSOR = 2**29
THREADED = 2**21  # values in a tensor; below it threads gain little, and on busy cores they wait for each other
SPREADS = (200.0, 1.0)  # standard deviations of the test inputs: Hounsfield units, and scaled intensities
OF_OUTPUT = 1e-3  # the difference allowed, as a share of the output's largest magnitude
OF_ANY_TENSOR = 1e-5  # the same, as a share of the largest magnitude in any tensor


def check_against_runtime(network: Network) -> None:
    """Raise a `ModelError` if the network's graph and onnxruntime differ on random inputs by more than rounding."""
    graph = network.graph
    if (size := max(prod(graph.shape(tensor)) for tensor in range(INPUT, len(graph.nodes)))) > LARGEST_TENSOR:
        raise ModelError(f"the model has a tensor of {size:,} values, too many to check; export it with dynamic axes")
    threads = torch.get_num_threads()
    torch.set_num_threads(network.threads if size > THREADED else 1)
    try:
        _compare(network)
    finally:
        torch.set_num_threads(threads)


def _compare(network: Network) -> None:
    noise = np.random.default_rng(0).standard_normal(network.graph.input_shape, np.float32).astype(network.precision)
    probes = [noise * spread for spread in (SPREADS if noise.size <= LARGE else SPREADS[:1])]
    # Every test input left the domain of a root or a logarithm.
    if not sum(_compared(network, probe) for probe in probes):
        _compared(network, np.abs(noise) / 8 + 0.25)


def _compared(network: Network, probe: np.ndarray) -> bool:
    """Compare the graph with onnxruntime on one input, and raise a `ModelError` if they differ.

    Returns whether most outputs were finite, and so could be compared.
    """
    graph = network.graph
    expected = network.run(probe)
    lowered = torch.from_numpy(probe)[None]
    largest = 0.0
    is_defined = True
    with torch.no_grad(), all_digits():
        for lowered in trace(graph, lowered):  # noqa: B020
            low, high = lowered.aminmax()
            largest = max(largest, -float(low), float(high))
            is_defined &= not high.isnan()
    # A test input may leave the domain of a root or a logarithm, and onnxruntime's ReLU need not pass a NaN on.
    finite = np.isfinite(expected) & (is_defined or ~lowered[0].isnan().numpy())
    difference = np.abs(lowered[0].numpy()[finite] - expected[finite]).max(initial=0)
    if not difference <= OF_OUTPUT * np.abs(expected[finite]).max(initial=0) + OF_ANY_TENSOR * largest:
        raise ModelError(f"the model's layers, as read, differ from onnxruntime by {difference:.3g} on a test input")
    return bool(finite.mean() > 0.5)
