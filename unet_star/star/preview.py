"""Previews: quick, loose bounds on the output from the middle of a graph, so that later layers skip decided voxels."""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from onnx_ops.footprint import footprints
from onnx_ops.layers import Relu
from unet_star import tuning
from unet_star.star.cost import generator_cost
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.chunks import Chunk
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk


class PreviewSchedule:
    """Decides when to make a preview: once the generators since the last have cost as much as one.

    So previews that decide nothing at most double the time.
    """

    def __init__(self, walk: Walk, parameters: int) -> None:
        self.walk = walk
        self.nodes = walk.graph.nodes
        self.spent = 0.0
        self.kept = parameters if parameters <= tuning.PREVIEW_VARIABLES else 0
        self.costs = [generator_cost(node) for node in self.nodes]
        self.is_local = [bool(footprints(node, walk.graph.shape(node.inputs[0]))) for node in self.nodes]

    def is_due(self, index: int, star: TensorStar) -> bool:
        """Whether to make a preview at the ReLU node `index`, whose input is `star`.

        It also counts the work up to the next.
        """
        if not (ahead := range(index + 1, len(self.nodes))):
            return False
        self.spent += self._until_next_relu(ahead, star) + self._rows(index, star)
        price = (tuning.PREVIEW_COST + tuning.KEPT_COST * self.kept) * sum(self.costs[index + 1 :])
        fits = tuning.PREVIEW_BYTES * max(math.prod(self.nodes[at].shape) for at in ahead) < self.walk.memory
        if is_due := fits and self.spent > price + tuning.LEAST_PREVIEW_COST:
            self.spent = 0.0
        return is_due

    def _until_next_relu(self, ahead: range, star: TensorStar) -> float:
        cost = 0.0
        dense = star.stored_entries / star.anchor.numel()
        for at in itertools.takewhile(lambda at: not isinstance(self.nodes[at].layer, Relu), ahead):
            dense = dense if self.is_local[at] else star.generator_count
            cost += dense * self.costs[at]
        return cost

    def _rows(self, index: int, star: TensorStar) -> float:
        """The cost, in multiplications, of reading and tightening the rows of a ReLU's neurons whose sign is open."""
        if star.predicate.variables < tuning.MANY_ROWS:
            return 0
        count = int(self.walk.may_cross(index, star).count_nonzero())
        return count * star.predicate.variables * (tuning.ENTRY_COST + star.predicate.crossing_count)


def is_mostly_box(star: TensorStar) -> bool:
    """Whether the remainder makes up most of the star's radius, so that its generators are not worth carrying on."""
    if star.remainder is None or star.generator_count < 2:
        return False
    return bool(star.remainder.sum() > tuning.MOSTLY_BOX_SHARE * star.radius.sum())


def boxed(star: TensorStar, kept: int, walk: Walk) -> TensorStar:
    """A looser star with only the first `kept` variables' generators; all others join the remainder."""
    chunks = dict[int, Chunk]()
    own = torch.zeros_like(star.anchor, dtype=torch.float64)
    radius = star.radius

    def chunk_of(block: Block) -> Chunk:
        kernels.add_magnitudes(block, own)
        return Chunk(lambda _: block, walk.cache)

    for key, chunk in star.chunks.items():
        if key < kept and (count := np.searchsorted((block := chunk.get({})).variables, kept)):
            chunks[key] = chunk_of(block.take(slice(count)))
    return replace(star, chunks=chunks, remainder=own.to(radius).neg_().add_(radius).clamp_(min=0))
