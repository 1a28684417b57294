"""Which questions the certified gain takes."""

import math

import numpy as np

from onnx_ops.graph import Graph
from specs.input_set import InputSet
from unet_star import tuning
from unet_star.gain.network import has_rules
from unet_star.options import Algorithm


def gain_applies(graph: Graph, input_set: InputSet, algorithm: Algorithm) -> bool:
    """Whether the certified gain applies: on a large graph that it has rules for, with exactly one moving parameter.

    It makes no certificate, and is no part of the published methods.
    """
    return (
        algorithm.branches
        and not algorithm.certificate
        and input_set.parameters <= tuning.FEW_PARAMETERS
        and sum(math.prod(node.shape) for node in graph.nodes) >= tuning.LEAST_ENTRIES
        and np.count_nonzero(input_set.moving()) == 1
        and has_rules(graph)
    )
