"""How far a search has come, and the part of a one-parameter range that it has finished."""

import numpy as np

from unet_star.search.frontier import Frontier
from unet_star.search.outcomes import ProvedPart
from unet_star.search.unit import WHOLE, Span


def share_done(frontiers: list[Frontier]) -> float:
    """The share of the set's volume on which no unit is pending, as a mean over the tiles."""
    pending = (sum(float(np.prod(u.high - u.low)) for u in one.ledger.units if not u.precise) for one in frontiers)
    return 1 - sum(min(volume, 1) for volume in pending) / max(len(frontiers), 1)


def proved_part(frontiers: list[Frontier], shape: tuple[int, ...], span: Span = WHOLE) -> ProvedPart | None:
    """The widest part of one parameter's `span` on which every tile has decided all voxels but ties, or None."""
    gaps = [(0.0, span[0]), (span[1], 1.0)]
    ties = [np.zeros(0, np.int64)]
    for frontier in frontiers:
        ledger = frontier.ledger
        part = frontier.part
        assert part
        gaps += ledger.gaps
        own = [ledger.ties]
        for unit in ledger.units:
            if unit.precise:  # a precise unit holds only ties, which wait for their second try
                own.append(unit.questions)
            elif not (frontier.is_opened and ledger.reached[unit.questions].all()):
                gaps.append((float(unit.low[0]), float(unit.high[0])))
        places = np.unravel_index(np.concatenate(own), part.labels.shape)
        ties.append(
            np.ravel_multi_index([at + core.start for at, core in zip(places, part.tile.core, strict=True)], shape)
        )
    widest = (0.0, 0.0)
    start = 0.0
    for low, high in sorted(gaps):
        widest = max(widest, (start, low), key=lambda ends: ends[1] - ends[0])
        start = max(start, high)
    return ProvedPart(*widest, np.unique(np.concatenate(ties))) if widest[0] < widest[1] else None
