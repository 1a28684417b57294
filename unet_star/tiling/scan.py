"""A network on one volume, taken a tile at a time when the volume is large."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnx_ops import Network
from onnx_ops.reach import tiling
from specs.input_set import InputSet
from specs.steps import Window
from unet_star.errors import InputError
from unet_star.execution.pool import Pool, one_by_one
from unet_star.graph.rewrite import simplified
from unet_star.options import Options
from unet_star.tiling.memory import RUNTIME_BYTES, dense_bytes, inference_bytes
from unet_star.tiling.tiles import Plan, Tile, Tiling, common, shape_of, window_of

SMALL = 2**18  # voxels of a volume that is not worth tiling
DENSE_SHARE = 0.75  # of a tile's memory, for anchors; the rest is for generators
LEAST_BYTES = 0.5e9  # for a tile, since a smaller one would be nearly all halo
VOXEL_BYTES = 2  # for labels and verdicts
QUESTION_BYTES = 11  # for each voxel of the cone, while its tile waits


@dataclass(eq=False)
class Scan:
    """Picklable. Each process that works on the volume holds it once."""

    network: Network
    image: np.ndarray  # clean, [channel, z, y, x]
    input_set: InputSet | None = None
    options: Options = field(default_factory=Options)

    @property
    def output(self) -> Window:
        return window_of(self.network.graph.shape(self.network.graph.output))

    @property
    def whole(self) -> Tile:
        return Tile(window_of(self.image.shape), self.output, self.output)

    @property
    def is_small(self) -> bool:
        return self.image[0].size <= SMALL

    @cached_property
    def _tiling(self) -> Tiling:
        return Tiling(tiling(self.network), self.image.shape[1:])

    @property
    def obstacle(self) -> str | None:
        """Why a large volume must be analysed whole."""
        if self.is_small:
            return None
        reasons = self._tiling.reach.obstacles
        if not (reasons or (self.input_set and self.input_set.is_local)):
            reasons = ("only perturbations of intensity can be cut to a tile",)
        return f"the volume cannot be tiled exactly: {reasons[0]}" if reasons else None

    @property
    def is_tiled(self) -> bool:
        return not (self.is_small or self.obstacle)

    @property
    def fits_one_inference(self) -> bool:
        return self.is_small or inference_bytes(self.network) <= max(self._spare, LEAST_BYTES)

    def network_on(self, tile: Tile) -> Network:
        network, threads = self.network, self.options.workers
        if tile.crop == self.whole.crop:
            return network if network.threads == threads else replace(network, threads=threads)
        model = network.model.for_crops(network)
        return model.segmenter((len(self.image), *shape_of(tile.crop)), threads, network.exposed[0])

    def set_on(self, tile: Tile) -> InputSet:
        members = self.input_set
        assert members
        return members.crop(tile.crop) if tile.crop != self.whole.crop else members

    def segment(self, pool: Pool | None = None) -> np.ndarray:
        """onnxruntime's labels of the clean image."""
        if self.fits_one_inference:
            return self._segment(self.whole)
        labels, tiles = np.empty(shape_of(self.output), np.uint8), one_by_one(self._inference_tiles())
        for tile, part in (pool or Pool(self.options)).each(Scan._segment, self, tiles):
            labels[tile.core] = self._segment(tile) if part is None else part
        return labels

    def segment_at(self, point: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """onnxruntime's labels of one member of the set. Outside the cone, or where a score overflows, none changes."""
        assert self.input_set
        if self.is_tiled:
            tiles = self._plan(inference_bytes(self.network) + 8 * self.image.size).tiles
            crops = (self.set_on(tile).realise(point) for tile in tiles)
        else:
            member = replace(self, image=self.input_set.realise(point))
            tiles = member._inference_tiles()
            crops = (member.image[:, *tile.crop] for tile in tiles)
        labels = self.input_set.expected_labels(reference, point, point).astype(reference.dtype)
        for tile, crop in zip(tiles, crops, strict=True):
            seen, scores = self.network_on(tile).segment(crop)
            labels[tile.core] = np.where(np.isfinite(scores).all(0)[tile.inner], seen[tile.inner], labels[tile.core])
            del scores, crop  # before the next tile needs the memory
        return labels

    def plan(self) -> Plan:
        """Tiles that are small enough for a star, over all voxels that the perturbation can reach."""
        return self._plan(self._star_bytes / DENSE_SHARE) if self.is_tiled else Plan([self.whole], [])

    @property
    def tile_memory(self) -> float:
        """The GB for one tile's analysis: what the arrays of the whole volume leave."""
        if self.is_small:
            return self.options.memory
        cone = self._cone(self.whole) if self.is_tiled else None
        return (self._spare + RUNTIME_BYTES - QUESTION_BYTES * math.prod(shape_of(cone) if cone else [0])) / 1e9

    @property
    def misfit(self) -> str | None:
        """Advice, if a volume that must be analysed whole is too large for that."""
        if not self.obstacle or self._star_bytes < self._spare:
            return None
        needed = self.options.memory + (self._star_bytes / DENSE_SHARE - self._spare) / 1e9
        return f"the analysis needs --memory {math.ceil(needed)} or more, since {self.obstacle}"

    @cached_property
    def _star_bytes(self) -> float:
        return max(dense_bytes(simplified(self.network.graph)), inference_bytes(self.network))

    @property
    def _spare(self) -> float:
        resident = self.image.nbytes + VOXEL_BYTES * math.prod(shape_of(self.output))
        return self.options.memory * 1e9 - RUNTIME_BYTES - resident

    def _segment(self, tile: Tile) -> np.ndarray:
        return self.network_on(tile).segment(self.image[:, *tile.crop])[0][tile.inner]

    def _inference_tiles(self) -> list[Tile]:
        if self.fits_one_inference:
            return [self.whole]
        needed = inference_bytes(self.network)
        if obstacles := self._tiling.reach.obstacles:
            raise InputError(
                f"one inference needs --memory {math.ceil(self.options.memory + (needed - self._spare) / 1e9)}, and "
                f"the volume cannot be tiled exactly: {obstacles[0]}"
            )
        return self._cover(self.output, needed, self._spare)

    def _cover(self, region: Window, whole_bytes: float, spare: float) -> list[Tile]:
        return self._tiling.cover(region, self.image[0].size * max(spare, LEAST_BYTES) / whole_bytes)

    def _cone(self, tile: Tile) -> Window | None:
        """The part of a tile's core that the perturbation can reach."""
        if not (support := self.set_on(tile).support()):
            return None
        z, y, x = (slice(a.start + b.start, a.stop + b.start) for a, b in zip(support, tile.crop, strict=True))
        return common(self._tiling.cone((z, y, x)), tile.core)

    def _plan(self, whole_bytes: float) -> Plan:
        cone = self._cone(self.whole)
        grid = self._cover(cone, whole_bytes, self.tile_memory * 1e9 - RUNTIME_BYTES) if cone else []
        cones = [(tile.core, self._cone(tile)) for tile in grid]
        return Plan([self._tiling.around(core) for _, core in cones if core], [(self.output, cone), *cones])
