"""One tile of a scan as a problem of its own, which any process can rebuild from the scan and a few bytes a voxel."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Graph
from unet_star.graph.crop import trimmed
from unet_star.properties.problem import Baseline, LabelProblem
from unet_star.search.unit import Outcome, Unit
from unet_star.star.passes import cone
from unet_star.star.tensor_star import TensorStar
from unet_star.tiling.scan import Scan
from unet_star.tiling.tiles import Tile


@dataclass(frozen=True, eq=False)
class Part:
    tile: Tile
    labels: np.ndarray  # the reference's, in the core
    allowed: int | None = None
    baseline: Baseline | None = None  # known once the part is opened


@dataclass(eq=False)
class Opening(Outcome):
    """The outcome of a part's first unit, which only replays."""

    baseline: Baseline = field(kw_only=True)


class TileProblem(LabelProblem):
    """The network and the set on a tile's crop, with one question for each voxel of its core."""

    def __init__(self, scan: Scan, part: Part) -> None:
        self.scan, self.tile = copy.copy(scan), part.tile  # a copy, so that no cycle delays freeing a tile
        network, options = scan.network_on(part.tile), replace(scan.options, memory=scan.tile_memory)
        super().__init__(network, scan.set_on(part.tile), options, part.labels, part.allowed, part.baseline)

    @cached_property
    def graph(self) -> Graph:
        return trimmed(super().graph, self.tile.inner)

    def serves(self, part: Part) -> bool:
        return (
            part.tile == self.tile
            and part.baseline is not None
            and np.array_equal(part.baseline.lost, self.baseline.lost)
        )

    def segment(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        labels, scores = self.network.segment(image)
        return labels[self.tile.inner], scores[:, *self.tile.inner]

    def distances(self, output: Tensor, point: np.ndarray, questions: np.ndarray) -> Tensor:
        return super().distances(output[(..., *self.tile.inner)], point, questions)

    def open(self, unit: Unit) -> Opening:
        """The first real unit. The ends of a line flip most of what flips, and every tile can share them."""
        is_line = self.scan.is_tiled and self.input_set.parameters == 1
        ends = [self.replay(end) for end in (unit.low, unit.high) if is_line]
        is_unmoved = self._unmoved_ties()
        return Opening(
            [replace(unit, questions=np.flatnonzero(~is_unmoved))],
            witnesses=ends,
            baseline=replace(self.baseline, lost=self.baseline.lost[~is_unmoved[self.baseline.lost]]),
        )

    def _unmoved_ties(self) -> np.ndarray:
        """Voxels too near a tie for any bound, but robust because no input that they depend on ever changes."""
        is_unmoved, count = np.zeros(self.questions, bool), self.input_set.parameters
        if self.input_set.affine and len(tied := self.baseline.tied) and np.isfinite(self.slack):
            star = TensorStar.enclosing(self.input_set.enclose(np.zeros(count), np.ones(count)))
            touched = (star.radius > 0) | (star.anchor != torch.tensor(self.scan.image[:, *self.tile.crop]))
            is_unmoved[tied] = ~cone(self.graph, touched).any(0).flatten().numpy()[tied]
        return is_unmoved
