"""Few witnesses that together flip every fragile voxel of a scan."""

from dataclasses import dataclass

import numpy as np

from unet_star.search.frontier import Frontier
from unet_star.tiling.scan import TileableScan
from unet_star.tiling.tiles import Tile


@dataclass(eq=False)
class Shared:
    """One witness for the whole scan. A tile sees only the parameters in its crop, so tiles' witnesses can merge."""

    point: np.ndarray
    is_fixed: np.ndarray  # [parameters]: some tile's witness relies on this value
    flips: list[tuple[Tile, np.ndarray]]  # the voxels that it is the witness of, flat in each core
    changed: int  # labels that it is known to change


def cover(scan: TileableScan, frontiers: list[Frontier]) -> list[Shared]:
    """A few witnesses that together flip every voxel that was seen to flip, merged across tiles where they agree."""
    shared: list[Shared] = []
    for frontier in frontiers:
        assert frontier.part
        if not (len(frontier.lost) or frontier.ledger.witnesses):
            continue  # cropping a set of millions of parameters takes seconds
        local = scan.set_on(frontier.part.tile)
        tile = frontier.part.tile
        matters = local.moving() if len(frontiers) > 1 else np.ones(local.parameters, bool)
        for point, voxels, changed in _greedy(frontier, local.parameters):
            host = next((one for one in shared if (one.point == point)[one.is_fixed & matters].all()), None)
            if host is None:
                shared.append(host := Shared(point.copy(), matters.copy(), [], 0))
            host.point[matters] = point[matters]
            host.is_fixed[matters] = True
            if all(other != tile for other, _ in host.flips):
                host.changed += changed
            host.flips.append((tile, voxels))
    return shared


def _greedy(frontier: Frontier, parameters: int) -> list[tuple[np.ndarray, np.ndarray, int]]:
    """A greedy cover of one tile's flipped voxels: each point, the voxels that it adds, and how many it flips."""
    fragile = np.union1d(frontier.lost, np.flatnonzero(frontier.ledger.reached))
    assert frontier.part
    points = [np.full(parameters, frontier.part.baseline), *(witness.point for witness in frontier.ledger.witnesses)]
    flips = np.tile(np.isin(fragile, frontier.lost), (len(points), 1))
    for row, witness in zip(flips[1:], frontier.ledger.witnesses, strict=True):
        row[np.searchsorted(fragile, witness.reached)] ^= True
    chosen = []
    changed = flips.sum(1)
    while flips.any():
        best = int(flips.sum(1).argmax())
        chosen.append((points[best], fragile[flips[best]], int(changed[best])))
        flips &= ~flips[best]
    return chosen
