"""One tile of a scan as a problem of its own, which any process can rebuild from the scan and a few bytes a voxel."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Graph
from onnx_ops.layers import Relu
from unet_star.graph.crop import cropped
from unet_star.properties import evidence
from unet_star.properties.evidence import Evidence
from unet_star.properties.labels import LabelProblem
from unet_star.properties.problem import EACH, Aim, Witness
from unet_star.star.passes import cone
from unet_star.star.tensor_star import TensorStar
from unet_star.tiling.planning import tile_memory
from unet_star.tiling.scan import TileableScan
from unet_star.tiling.tiles import Tile

NEAR_TIE = 1e-3  # of the largest score: a flip by a smaller margin counts only if the perturbation reaches the voxel


@dataclass(frozen=True, eq=False)
class TilePart:
    """What a worker needs, beside the scan, to rebuild one tile's problem."""

    tile: Tile
    labels: np.ndarray  # the reference labels in the tile's core
    aim: Aim = EACH
    lost: np.ndarray | None = None  # the voxels that the baseline flips; known once the part is opened
    baseline: float = 0.5  # each parameter's value in the first input
    cleanest: float = 0.0  # with one parameter: its value that is nearest to the clean image


class TileProblem(LabelProblem):
    """The network and the set on a tile's crop, with one question for each voxel of its core."""

    def __init__(self, scan: TileableScan, part: TilePart) -> None:
        self.scan = copy.copy(scan)  # a copy, so that no cycle delays freeing a tile
        self.tile = part.tile
        self.baseline = part.baseline
        network = scan.network_on(part.tile)
        resources = scan.resources.with_memory(tile_memory(scan))
        super().__init__(network, scan.set_on(part.tile), scan.algorithm, resources, part.labels, part.aim, part.lost)
        self.asked = scan.asked_in(part.tile.core)

    @cached_property
    def graph(self) -> Graph:
        return cropped(super().graph, self.tile.inner)

    def segment(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        labels, scores = self.network.segment(image)
        return labels[self.tile.inner], scores[:, *self.tile.inner]

    def distances(self, output: Tensor, point: np.ndarray, questions: np.ndarray) -> Tensor:
        return super().distances(output[(..., *self.tile.inner)], point, questions)

    def neuron_names(self, node: int, neurons: np.ndarray) -> np.ndarray:
        """A certificate's numbers for some neurons of this tile, by their positions in the whole volume.

        A tensor's length and its start both follow the input's, at one rate.
        """
        own = self.graph.nodes[node]
        graphs = (self.scan.network.graph, self.network.graph)
        number = sum(isinstance(one.layer, Relu) for one in self.graph.nodes[:node])
        whole, tile = ([one.shape for one in graph.nodes if isinstance(one.layer, Relu)][number] for graph in graphs)
        cut = np.subtract(graphs[0].input_shape, graphs[1].input_shape)[1:]
        start = np.subtract(whole, tile)[1:] * [span.start for span in self.tile.crop] // np.maximum(cut, 1)
        return super().neuron_names(node, _placed(neurons, own.shape, start + own.origin, whole))

    def output_names(self, outputs: np.ndarray) -> np.ndarray:
        """A certificate's numbers for some outputs of this tile, by their positions in the whole volume.

        The scores of a single channel are `[0, logit]`, of which the checker has only the second.
        """
        graph = self.scan.network.graph
        start = np.array([span.start for span in self.tile.core])
        whole = graph.shape(graph.output)
        names = _placed(outputs, (whole[0], *self.labels.shape), start, whole)
        return (names - math.prod(whole[1:])).clip(-1) if self.network.taps[0].target.stored[0] == 1 else names

    def open(self) -> Witness:
        """Replay the baseline input, and return it as a witness.

        If each voxel is decided by itself, those that the baseline flips are marked `lost` instead of reached.
        """
        self.lost[:] = False
        first = self.replay(np.full(self.input_set.parameters, self.baseline))
        if not self.aim.is_each:
            return first
        self.lost[first.reached] = True
        return replace(first, reached=first.reached[:0])

    def unmoved(self, star: TensorStar, questions: np.ndarray) -> Evidence | None:
        """Evidence for those `questions` whose voxels lie outside the perturbation's cone, or None if there is none.

        The cone costs a pass, so it is computed only if the star leaves some voxel unmoved.
        """
        still = questions[~star.radius.flatten(1)[:, questions].any(0).numpy(force=True)]
        if not (len(still) and self.input_set.affine):
            return None
        return evidence.outside_cone(still, self.goals_each, self._is_touched.ravel()[still])

    def flipped(self, differs: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The voxels in `differs` that count as flipped: if any is near a tie, only those in the perturbation's cone.

        A tile may round differently from the whole volume, and so tip a tie that no perturbation comes near.
        """
        if not (self.scan.is_tiled and differs.any()):
            return differs
        near = scores[:, differs].astype(np.float64)
        is_cut = self.network.labels and self.network.labels.regions
        gaps = np.abs(near) if is_cut else np.diff(np.sort(near, 0)[-2:], axis=0)
        return differs & self._is_touched if (gaps <= NEAR_TIE * max(np.abs(near).max(), 1)).any() else differs

    @cached_property
    def _is_touched(self) -> np.ndarray:
        """A mask of the core's voxels that depend on some input that the perturbation can change."""
        count = self.input_set.parameters
        whole = self.input_set.enclose(np.zeros(count), np.ones(count))
        touched = (whole.radius != 0) | (whole.anchor != self.scan.image[:, *self.tile.crop])
        return cone(self.graph, torch.tensor(touched)).any(0).numpy()


def _placed(flat: np.ndarray, part: tuple[int, ...], start: np.ndarray, whole: tuple[int, ...]) -> np.ndarray:
    channel, *places = np.unravel_index(flat, part)
    return np.ravel_multi_index((channel, *(at + shift for at, shift in zip(places, start, strict=True))), whole)


def problem_of(scan: TileableScan, part: TilePart) -> TileProblem:
    """The problem of one tile.

    Each scan's last one is cached with its kernels, since the next unit is often the same's.
    """
    latest = _latest.pop(scan, None)
    if latest and latest.tile == part.tile:
        latest.lost[:] = False
        latest.lost[part.lost if part.lost is not None else []] = True
    else:
        del latest  # free its memory before the next problem is built
        latest = TileProblem(scan, part)
    _latest[scan] = latest
    return latest


def forget(scan: TileableScan) -> None:
    _latest.pop(scan, None)


_latest: WeakKeyDictionary[TileableScan, TileProblem] = WeakKeyDictionary()
