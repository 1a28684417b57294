"""A quick, loose look at the output from the middle of a walk, so that the rest can leave out what that decides."""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from onnx_ops.footprint import footprints
from onnx_ops.graph import Node
from onnx_ops.layers import Conv, ConvTranspose, Relu
from unet_star import tuning
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.chunks import Chunk
from unet_star.star.predicate import Predicate
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk


class Schedule:
    """A preview is due once the generators would have cost as much, so useless ones at most double the time."""

    def __init__(self, walk: Walk) -> None:
        self.nodes, self.memory, self.spent = walk.graph.nodes, walk.memory, 0.0
        scattering = (i for i, node in enumerate(self.nodes) if not footprints(node, walk.graph.shape(node.inputs[0])))
        self.local_from = max(scattering, default=-1)

    def is_due(self, index: int, star: TensorStar) -> bool:
        """At the ReLU `index`, whose input is `star`."""
        ahead = self.nodes[index + 1 :]
        if not ahead or index < self.local_from:
            return False
        stretch = itertools.takewhile(lambda node: not isinstance(node.layer, Relu), ahead)
        self.spent += star.stored_entries / star.anchor.numel() * sum(map(generator_cost, stretch))
        fits = tuning.PREVIEW_BYTES * max(math.prod(node.shape) for node in ahead) < self.memory
        if (
            is_due := fits
            and self.spent > tuning.PREVIEW_COST * sum(map(generator_cost, ahead)) + tuning.LEAST_PREVIEW_COST
        ):
            self.spent = 0.0
        return is_due


def generator_cost(node: Node) -> float:
    """Of one dense generator."""
    match layer := node.layer:
        case Conv():
            taps = float(layer.weight[0].size)
        case ConvTranspose():
            taps = layer.weight[:, 0].size / math.prod(layer.stride)
        case _:
            taps = 0
    return math.prod(node.shape) * (taps + tuning.ENTRY_COST)


def boxed(star: TensorStar, kept: Predicate, walk: Walk) -> TensorStar:
    """A larger set over only the first few variables: the magnitudes of all other generators join the remainder."""
    chunks, own = dict[int, Chunk](), torch.zeros_like(star.anchor, dtype=torch.float64)
    radius = star.radius

    def chunk_of(block: Block) -> Chunk:
        kernels.add_magnitudes(block, own)
        return Chunk(lambda _: block, walk.cache)

    for key, chunk in star.chunks.items():
        if key < kept.variables and (count := np.searchsorted((block := chunk.get({})).variables, kept.variables)):
            chunks[key] = chunk_of(block.take(slice(count)))
    return replace(star, chunks=chunks, predicate=kept, remainder=own.to(radius).neg_().add_(radius).clamp_(min=0))
