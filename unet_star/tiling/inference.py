"""onnxruntime's labels of a volume, a tile at a time if it is large."""

import math
from dataclasses import replace

import numpy as np

from specs.windows import Window
from unet_star.errors import is_out_of_memory
from unet_star.execution.alarm import reference_pass
from unet_star.execution.pool import Pool, one_by_one
from unet_star.tiling.planning import fits_one_inference, inference_tiles, replay_tiles
from unet_star.tiling.scan import TileableScan
from unet_star.tiling.tiles import Tile, shape_of

SHRINK = 0.85  # a crop that did not fit is retried at this share of its size; each cut adds a halo


def segment(scan: TileableScan, pool: Pool | None = None) -> np.ndarray:
    """Segment the clean image in onnxruntime: in one pass if that fits in memory, and otherwise tile by tile."""
    if fits_one_inference(scan):
        return _segment(scan, scan.whole)
    labels = _room_for_labels(scan, scan.output)
    tiles = one_by_one(inference_tiles(scan))
    for tile, part in (pool or Pool(scan.resources)).each(_segment, scan, tiles):
        labels[tile.core] = _segment(scan, tile) if part is None else part
    return labels


def segment_at(scan: TileableScan, point: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Segment the perturbed image for the parameters `point` in onnxruntime, tile by tile if it is large.

    Voxels that the perturbation cannot reach, or whose scores overflow, keep the label expected from `reference`.
    """
    assert scan.input_set
    if scan.is_tiled:
        tiles = replay_tiles(scan)
        crops = (scan.set_on(tile).realise(point) for tile in tiles)
    else:
        member = replace(scan, image=scan.input_set.realise(point))
        tiles = inference_tiles(member)
        crops = (member.image[:, *tile.crop] for tile in tiles)
    labels = scan.input_set.expected_labels(reference, point, point).astype(reference.dtype)
    for tile, crop in zip(tiles, crops, strict=True):
        seen, scores = scan.network_on(tile).segment(crop)
        labels[tile.core] = np.where(np.isfinite(scores).all(0)[tile.inner], seen[tile.inner], labels[tile.core])
        del scores, crop  # before the next tile needs the memory
    return labels


def _segment(scan: TileableScan, tile: Tile) -> np.ndarray:
    """The clean image's labels in a tile's core. A tile that runs out of memory is cut into smaller ones."""
    try:
        with reference_pass():
            return scan.network_on(tile).segment(scan.image[:, *tile.crop])[0][tile.inner]
    except Exception as error:
        if not is_out_of_memory(error) or scan.tiling.receptive_field.obstacles:
            raise
        if len(parts := scan.tiling.cover(tile.core, SHRINK * math.prod(shape_of(tile.crop)))) == 1:
            raise
    labels = _room_for_labels(scan, tile.core)
    for part in parts:
        place = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(part.core, tile.core, strict=True))
        labels[*place] = _segment(scan, part)
    return labels


def _room_for_labels(scan: TileableScan, window: Window) -> np.ndarray:
    graph = scan.network.graph
    return np.empty(shape_of(window), np.min_scalar_type(graph.shape(graph.output)[0] - 1))
