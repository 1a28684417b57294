"""A change of the image in the scan's own units, whichever the perturbation was stated in."""

from unet_star.files.scans.hounsfield import looks_like_hounsfield
from unet_star.files.scans.subject import Subject
from unet_star.study.figures import Change


def in_units(change: float, subject: Subject) -> Change:
    """An intensity change converted to the scan's own units, with the `unit` "HU" for a CT and None otherwise."""
    steps = subject.preprocessing
    is_ct = subject.is_ct
    if is_ct is None and subject.placement:  # a stored result keeps no header
        is_ct = looks_like_hounsfield(subject.in_scan_units(subject.image))
    return {"value": change / abs(1 if steps.hounsfield else steps.gain_and_offset[0]), "unit": "HU" if is_ct else None}
