"""Whether a network can be cut into tiles, and with which halo."""

from dataclasses import replace

import numpy as np

from onnx_ops.building.variable import four
from onnx_ops.crops.halo_check import halo_obstacle
from onnx_ops.crops.receptive_field import ReceptiveField, is_same_rule, receptive_field
from onnx_ops.errors import ModelError
from onnx_ops.network import Network


def tiling(network: Network) -> ReceptiveField:
    """The network's receptive field and its obstacles to tiling, confirmed at another size and in onnxruntime.

    Where a check fails, the result names that as an obstacle. A fixed axis has its length as its alignment.
    """
    graph = network.graph
    found = receptive_field(network.graph)
    if found.obstacles:
        return found
    try:
        model = network.model.for_crops(network)
    except ModelError as error:
        return replace(found, obstacles=(str(error),))
    network = replace(network, model=model)
    free = np.isin((1, 2, 3), model.free_axes(graph.input_shape))
    try:
        shape = four(np.add(graph.input_shape, (0, *free * found.alignment)))
        larger = model.segmenter(shape, network.threads, network.exposed[0]).graph
    except ModelError:
        larger = None
    if not (larger and is_same_rule(graph, larger)):
        return replace(found, obstacles=("what the model computes depends on the size of the volume",))
    found = replace(found, alignment=tuple(np.where(free, found.alignment, graph.input_shape[1:]).tolist()))
    return replace(found, obstacles=(obstacle,)) if (obstacle := halo_obstacle(network, found)) else found
