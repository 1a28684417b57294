"""From a sample to what a fresh draw is likely to do: a tolerance region of statistically equivalent blocks (Tukey).

The pilot fixes a few scores. The region holds every input whose scores are at most the largest of the calibration
draws. With `n` of those and `k` scores, the chance of lying outside it is at most a Beta(k, n - k + 1) variable,
whatever the model and the distribution. A poor pilot makes the region large, never wrong.
"""

import numpy as np
import scipy

from unet_star.results.sample import Sample, is_pilot

SPREAD_POWER = 0.7  # 1 is right for normal margins; a ReLU network's have tails that the pilot's spread does not show
PLATEAU = 0.01  # a share of voxels beyond which a tie for the largest margin is the output's saturation, not chance


def envelope_of(sample: Sample, reference: np.ndarray) -> np.ndarray:
    """The envelope mask: voxels that rank no safer than one that a calibration draw flipped, and those that the pilot
    flipped."""
    seen = sample.flipped_by >= 0
    calibrating = np.flatnonzero(seen)[~is_pilot(sample.flipped_by[seen])]
    if not len(calibrating):
        return seen
    rank = _rank(sample, reference)
    return seen | (rank <= rank.flat[calibrating].max())


def _rank(sample: Sample, reference: np.ndarray) -> np.ndarray:
    """How safe the pilot makes each voxel look: its least margin, over how far the margins around it moved."""
    assert sample.margins is not None
    least, most = sample.margins
    spread = scipy.ndimage.maximum_filter(most - least, 3)  # a neighbour's jump may be this voxel's next
    spread += spread.max() / 1000 or 1
    rank = least / spread**SPREAD_POWER
    plateau = least == least.max()
    if np.count_nonzero(plateau) > PLATEAU * plateau.size:  # bare labels, or rounded scores: go by distance instead
        inner = plateau & (scipy.ndimage.maximum_filter(reference, 3) == scipy.ndimage.minimum_filter(reference, 3))
        distance = scipy.ndimage.distance_transform_cdt(inner, "taxicab")
        rank[plateau] = (abs(rank.max()) + 1) * (3 + distance[plateau])
    return rank


def limits_of(badness: np.ndarray, step: np.ndarray) -> np.ndarray:
    """An upper limit for each column of `[draws, figures]`. All share one score, and so one part of the risk.

    A draw's score is its furthest figure from the pilot's median, in units of how far the pilot itself went, or of the
    figure's least `step`.
    """
    pilot = is_pilot(np.arange(len(badness)))
    centre = np.median(badness[pilot], 0)
    unit = np.maximum(badness[pilot].max(0) - centre, step)
    score = ((badness[~pilot] - centre) / unit).max()
    return np.maximum(centre + (score + 1e-12 * abs(score)) * unit, badness.max(0))  # so that rounding cuts off no tie
