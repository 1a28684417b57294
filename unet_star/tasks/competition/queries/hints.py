"""A certificate's hints, translated from the engine's coordinates to those of a VNN-LIB property."""

from dataclasses import replace

import numpy as np

from onnx_ops import Network
from specs.vnnlib.region import Region
from star_check.zonotope import LAYER
from unet_star.search.certificate import Hints

ULPS = 4  # by which a box grows at the region's ends, so that it holds the numbers as they are written


def in_property_terms(hints: Hints, region: Region, network: Network) -> Hints:
    """Translate a certificate's hints from parameters in `[0, 1]` and the graph's output order to the property's
    variables."""
    inputs = region.generators.indices
    outputs = np.append(np.argsort(network.output_order), -1)
    size = np.spacing(np.abs(region.hull()).max(0)) * ULPS
    ends = {}
    for name, end, sign in ("low", 0, -1), ("high", 1, 1):
        is_outer = np.ones(len(size), bool)
        is_outer[inputs] = hints.unit[name] == end
        ends[name] = region.point(hints.unit[name]) + sign * size * is_outer
    trees = []
    for tree in hints.trees:
        splits = tree["splits"].copy()
        is_parameter = (tree["children"] > 0) & (splits < LAYER)
        splits[is_parameter] = inputs[splits[is_parameter]]
        trees.append(tree | {"splits": splits, "plus": outputs[tree["plus"]], "minus": outputs[tree["minus"]]})
    return replace(hints, unit=hints.unit | ends, trees=trees)
