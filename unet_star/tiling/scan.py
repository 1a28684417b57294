"""A network, an image and an input set on a whole volume, and how each is cropped to a tile."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnx_ops import Network
from onnx_ops.crops.receptive_field import receptive_field
from onnx_ops.crops.tiling import tiling
from specs.input_set import InputSet
from specs.windows import Window, common
from unet_star.options import Algorithm, Resources
from unet_star.tiling.tiles import Tile, Tiling, is_nearly, shape_of, window_of

SMALL = 2**18  # voxels of a volume that is not worth tiling


@dataclass(eq=False)
class TileableScan:
    """A network, a clean image and a set of perturbed inputs, which can all be cropped to a tile.

    It is picklable, and each process that works on the volume holds one copy.
    """

    network: Network
    image: np.ndarray  # clean, [channel, z, y, x]
    input_set: InputSet | None = None
    algorithm: Algorithm = field(default_factory=Algorithm)
    resources: Resources = field(default_factory=Resources)
    asked: np.ndarray | None = None  # bool, in the output's shape: the voxels in question, if not all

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
    def tiling(self) -> Tiling:
        return Tiling(tiling(self.network), self.image.shape[1:])

    @property
    def obstacle(self) -> str | None:
        """The reason, as text, why a large volume cannot be analysed in tiles. None if it can, or if it is small."""
        if self.is_small:
            return None
        if self._is_one_tile:
            return "the network's receptive field is too wide to analyse the volume in parts"
        reasons = self.tiling.receptive_field.obstacles
        if not (reasons or (self.input_set and self.input_set.is_local)):
            reasons = ("this kind of perturbation must be analysed on the whole volume",)
        return f"the volume cannot be tiled exactly: {reasons[0]}" if reasons else None

    @property
    def is_tiled(self) -> bool:
        return not (self.is_small or self.obstacle)

    def network_on(self, tile: Tile) -> Network:
        network = self.network
        threads = self.resources.workers
        if tile.crop == self.whole.crop:
            return network if network.threads == threads else replace(network, threads=threads)
        return network.model.on_crop(network, (len(self.image), *shape_of(tile.crop)), threads)

    def set_on(self, tile: Tile) -> InputSet:
        members = self.input_set
        assert members
        return members.crop(tile.crop) if tile.crop != self.whole.crop else members

    def cone(self, tile: Tile) -> Window | None:
        """The part of a tile's core that the perturbation can reach, cut to the voxels that are asked about."""
        return self._cone(tile, self.tiling)

    def asked_in(self, window: Window) -> np.ndarray:
        return np.broadcast_to(True, shape_of(window)) if self.asked is None else self.asked[window]

    def around_asked(self, window: Window | None) -> Window | None:
        """The bounding box of the voxels in `window` that are asked about, or None if there are none."""
        if self.asked is None or not window:
            return window
        lines = [np.flatnonzero(self.asked[window].any(others)) for others in ((1, 2), (0, 2), (0, 1))]
        if not len(lines[0]):
            return None
        z, y, x = (slice(s.start + int(at[0]), s.start + int(at[-1]) + 1) for s, at in zip(window, lines, strict=True))
        return z, y, x

    @cached_property
    def _is_one_tile(self) -> bool:
        """Whether the perturbation reaches nearly the whole output, and the halo is too wide for any cut.

        This spares the costly check that tiles with so wide a halo are exact.
        """
        untried = Tiling(receptive_field(self.network.graph), self.image.shape[1:])
        if untried.receptive_field.obstacles or not (self.input_set and self.input_set.is_local):
            return False
        if len(untried.cover(self.output, 0)) > 1 or not (cone := self._cone(self.whole, untried)):
            return False
        return is_nearly(cone, self.output)

    def _cone(self, tile: Tile, cut: Tiling) -> Window | None:
        if not (support := self.set_on(tile).support()):
            return None
        z, y, x = (slice(a.start + b.start, a.stop + b.start) for a, b in zip(support, tile.crop, strict=True))
        return self.around_asked(common(cut.cone((z, y, x)), tile.core))
