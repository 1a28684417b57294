"""Tiles as large as the memory allows."""

import math

from onnx_ops.crops.receptive_field import receptive_field
from specs.windows import Window
from unet_star.errors import InputError
from unet_star.execution.budget import RUNTIME_BYTES
from unet_star.gain.scope import gain_applies
from unet_star.graph.rewrite import simplified
from unet_star.tiling.memory import dense_bytes, gain_bytes, inference_bytes
from unet_star.tiling.scan import TileableScan
from unet_star.tiling.tiles import Tile, TilePlan, is_nearly, shape_of

DENSE_SHARE = 0.75  # the share of a tile's memory for anchors; the rest is for generators
LEAST_BYTES = 0.5e9  # the least memory for a tile, since a smaller one would be nearly all halo
VOXEL_BYTES = 2  # for labels and verdicts
HELD_BYTES = 8  # for each parameter, in the input set
SEARCH_BYTES = 100  # for each parameter, in the search's box, a crop and a few witnesses
QUESTION_BYTES = 11  # for each voxel of the cone, while its tile waits


def fits_one_inference(scan: TileableScan) -> bool:
    return scan.is_small or inference_bytes(scan.network) <= max(_spare(scan), LEAST_BYTES)


def inference_tiles(scan: TileableScan) -> list[Tile]:
    """Tiles that cover the output and each fit one inference.

    Raises `InputError` if the volume needs them and has none.
    """
    if fits_one_inference(scan):
        return [scan.whole]
    needed = inference_bytes(scan.network)
    if obstacles := scan.tiling.receptive_field.obstacles:
        raise InputError(
            f"one inference needs --memory {math.ceil(scan.resources.memory + (needed - _spare(scan)) / 1e9)}, and "
            f"the volume cannot be tiled exactly: {obstacles[0]}"
        )
    return _cover(scan, scan.output, needed, _spare(scan))


def replay_tiles(scan: TileableScan) -> list[Tile]:
    """Tiles over the voxels that the perturbation can reach, each small enough to perturb and segment in memory."""
    return _plan(scan, inference_bytes(scan.network) + 8 * scan.image.size).tiles


def star_plan(scan: TileableScan) -> TilePlan:
    """Tiles that are small enough for a star, over all voxels that the perturbation can reach."""
    if scan.is_tiled:
        return _plan(scan, _star_bytes(scan) / DENSE_SHARE)
    assert scan.input_set
    box = scan.around_asked(scan.output)
    if box and box != scan.output and scan.input_set.is_local and not receptive_field(scan.network.graph).obstacles:
        return TilePlan([Tile(scan.whole.crop, box, box)], [])  # the star's graph is still cut to what is asked
    return TilePlan([scan.whole], [])


def tile_memory(scan: TileableScan) -> float:
    """The GB of memory for one tile's analysis: `--memory`, less the arrays that are held for the whole volume."""
    if scan.is_small:
        return scan.resources.memory
    cone = scan.cone(scan.whole) if scan.is_tiled else None
    return (_spare(scan) + RUNTIME_BYTES - QUESTION_BYTES * math.prod(shape_of(cone) if cone else [0])) / 1e9


def tile_bytes(scan: TileableScan, tiles: list[Tile]) -> float:
    """The bytes that a star on the largest of these tiles needs without generators, plus the whole volume's arrays."""
    largest = max(math.prod(shape_of(tile.crop)) for tile in tiles)
    return _star_bytes(scan) * largest / scan.image[0].size + (scan.resources.memory - tile_memory(scan)) * 1e9


def misfit(scan: TileableScan) -> str | None:
    """A message with the `--memory` needed, if the volume cannot be tiled and does not fit whole; else None."""
    if not scan.obstacle or _star_bytes(scan) < _spare(scan):
        return None
    least = _star_bytes(scan)
    if scan.input_set and gain_applies(scan.network.graph, scan.input_set, scan.algorithm):
        least = min(least, max(gain_bytes(scan.network.graph, scan.network), inference_bytes(scan.network)))
    if least < _spare(scan):
        return None
    needed = scan.resources.memory + (least / DENSE_SHARE - _spare(scan)) / 1e9
    return f"the analysis needs --memory {math.ceil(needed)} or more, since {scan.obstacle}"


def crowding(scan: TileableScan) -> str | None:
    """A message with the `--memory` needed, if the set has too many parameters to hold a few inputs; else None."""
    count = scan.input_set.parameters if scan.input_set else 0
    if SEARCH_BYTES * count <= max(_spare(scan), LEAST_BYTES):
        return None
    needed = scan.resources.memory + (SEARCH_BYTES * count + LEAST_BYTES - _spare(scan)) / 1e9
    return f"the analysis needs --memory {math.ceil(needed)} or more, since the perturbation has {count:,} parameters"


def _star_bytes(scan: TileableScan) -> float:
    return max(dense_bytes(simplified(scan.network.graph)), inference_bytes(scan.network))


def _spare(scan: TileableScan) -> float:
    """The bytes of `--memory` that the runtime, the image, the labels and the input set leave."""
    resident = scan.image.nbytes + VOXEL_BYTES * math.prod(shape_of(scan.output))
    held = HELD_BYTES * scan.input_set.parameters if scan.input_set else 0
    return scan.resources.memory * 1e9 - RUNTIME_BYTES - resident - held


def _cover(scan: TileableScan, region: Window, whole_bytes: float, spare: float) -> list[Tile]:
    return scan.tiling.cover(region, scan.image[0].size * max(spare, LEAST_BYTES) / whole_bytes)


def _plan(scan: TileableScan, whole_bytes: float) -> TilePlan:
    """Tiles over the perturbation's cone that fit in memory, for work that needs `whole_bytes` on the whole volume."""
    cone = scan.cone(scan.whole)
    spare = tile_memory(scan) * 1e9 - RUNTIME_BYTES
    whole = scan.whole
    if cone and whole_bytes <= spare and is_nearly(scan.tiling.around(cone).crop, whole.crop):
        return TilePlan([Tile(whole.crop, cone, cone)], [(scan.output, cone)])
    grid = _cover(scan, cone, whole_bytes, spare) if cone else []
    cones = [(tile.core, scan.cone(tile)) for tile in grid]
    return TilePlan([scan.tiling.around(core) for _, core in cones if core], [(scan.output, cone), *cones])
