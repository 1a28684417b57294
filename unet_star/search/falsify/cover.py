"""Of many points on the network of crossings, the few that are worth a replay."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from unet_star.properties.goals import Goals
from unet_star.search.findings import Findings


def covering(found: Findings, goals: Goals, points: Tensor, values: Tensor) -> Iterator[np.ndarray]:
    """Yield a few `[parameters, points]` that together seem to meet all goals, given `[goals, points]` values."""
    depth = (-values / goals.slack[:, None].clamp(min=1e-300)).numpy(force=True)  # in slacks
    for needed in (1, 0, -1):  # clear hits first; then ties, which only onnxruntime can call
        hits = (depth >= needed) & ~found.reached[goals.questions, None]
        while hits.any():
            best = np.lexsort([np.where(hits, depth, 0).sum(0), hits.sum(0)])[-1]
            yield points[:, best].double().numpy(force=True)
            hits[hits[:, best] | found.reached[goals.questions]] = False
