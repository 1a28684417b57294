"""What verdicts and envelopes on the model's grid imply for the voxels of the scan.

A user may take the model's output back to the scan by the nearest voxel or by linear interpolation. Either way, a
scan voxel's scores are a weighted mean of those of the up to eight model voxels around it. If all of them have one
label, the mean has it too, since "this score exceeds that one" is a linear inequality. So a claim is carried over only
where it holds at all of them, for one and the same reference label.
"""

import numpy as np

from unet_star.files.scans.placement import Placement
from unet_star.verdict import Verdict

# As plain numbers, which keep an array of verdicts in its own type.
_ROBUST, _MISCLASSIFIED, _UNSTABLE, _UNKNOWN = map(int, Verdict)


def verdicts_on_scan(
    verdicts: np.ndarray, reference: np.ndarray, placement: Placement, is_binary: bool = False
) -> np.ndarray:
    """The verdicts on the turned scan's grid. A voxel outside the model's grid is unknown.

    An unstable voxel is one whose nearest model voxel a witness flips. Between model voxels, one is misclassified only
    if the model `is_binary`: with a third label, neighbours may lose to different ones, and their mean to neither.
    """
    found = placement.to_turned(verdicts, _UNKNOWN).copy()
    if set(placement.step) == {1}:
        return found
    found[(found == _ROBUST) & ~_holds_around(verdicts == _ROBUST, reference, placement)] = _UNKNOWN
    if (is_lost := verdicts == _MISCLASSIFIED).any():
        stays_lost = _holds_around(is_lost, reference, placement) if is_binary else _is_on_a_voxel(placement)
        found[(found == _MISCLASSIFIED) & ~stays_lost] = _UNKNOWN
    return found


def envelope_on_scan(envelope: np.ndarray, reference: np.ndarray, placement: Placement) -> np.ndarray:
    """The envelope on the turned scan's grid. It holds every voxel outside the model's grid."""
    found = placement.to_turned(envelope, True)
    return found if set(placement.step) == {1} else found | ~_holds_around(~envelope, reference, placement)


def _holds_around(holds: np.ndarray, reference: np.ndarray, placement: Placement) -> np.ndarray:
    """For each voxel of the turned scan, whether `holds` at all model voxels around it, and they share one label."""
    kind = np.min_scalar_type(int(reference.max()) + 1)
    labels = (reference.astype(kind) + 1) * holds  # 0 where the claim fails
    for axis, places in reversed(list(enumerate(placement.scan_places()))):
        below = labels.take(np.floor(places).astype(int), axis, mode="clip")
        below *= below == labels.take(np.ceil(places).astype(int), axis, mode="clip")
        labels = below
    return labels != 0


def _is_on_a_voxel(placement: Placement) -> np.ndarray:
    """For each voxel of the turned scan, whether it has the very centre of a model voxel."""
    z, y, x = (places % 1 == 0 for places in placement.scan_places())
    return z[:, None, None] & y[:, None] & x
