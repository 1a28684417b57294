"""A change of the image in the scan's own units, whichever the perturbation was stated in."""

import numpy as np

from unet_star.files.scans.subject import Subject
from unet_star.results.wording import Report

AIR_OR_FAT = -50  # a file does not say what its values are, but only a CT has any below this


def in_units(change: float, subject: Subject) -> Report:
    """Its `value`, and its `unit` where that is HU."""
    steps = subject.preprocessing
    lowest = float(subject.in_scan_units(np.array(subject.image.min())))
    is_ct = subject.placement and min(lowest, subject.placement.fill) <= AIR_OR_FAT
    return {"value": change / abs(1 if steps.hounsfield else steps.gain_and_offset[0]), "unit": "HU" if is_ct else None}
