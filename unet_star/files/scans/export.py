"""Results for a clinic's viewers: a DICOM SEG, and colour tables for 3D Slicer and ITK-SNAP."""

import colorsys
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans.formats import muted
from unet_star.files.scans.subject import Subject
from unet_star.files.scans.volume import DicomSource, turned

Colour = tuple[int, int, int]  # red, green and blue, to 255
_GOLDEN_TURN = 0.381966  # between the hues of two labels, so that no two of a hundred are the same
_MAY_BE_EMPTY = (  # DICOM asks for these, and anonymisers drop them
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)


def write_colour_tables(names: Sequence[str], stem: Path, colours: Sequence[Colour] = ()) -> list[Path]:
    """Write `STEM.ctbl` for 3D Slicer and `STEM.label` for ITK-SNAP. `names` are of labels 0, 1 and on; 0 is clear."""
    slicer = [f"# Color table file {len(names)} values"]
    snap = ["# ITK-SnAP Label Description File"]
    for label, name in enumerate(names):
        colour = "{} {} {}".format(*_colour(label, colours))
        shown = int(label > 0)
        words = re.findall(r'[^\s"]+', name) or [str(label)]
        slicer.append(f"{label} {'_'.join(words)} {colour} {255 * shown}")
        snap.append(f'{label} {colour} {shown} {shown} {shown} "{" ".join(words)}"')
    paths = [stem.with_name(f"{stem.name}.ctbl"), stem.with_name(f"{stem.name}.label")]
    for path, lines in zip(paths, (slicer, snap), strict=True):
        path.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")
    return paths


def series_of(subject: Subject) -> DicomSource:
    """The DICOM series that a SEG would refer to. Refuses a scan that can have no SEG, so call it before the work."""
    scan = subject.underlay
    if not (scan and scan.dicom):
        raise InputError("a DICOM SEG refers to its series, so the scan must be given as DICOM")
    if not scan.dicom.frame_of_reference:
        raise InputError("a DICOM SEG needs the frame of reference of its series, which states none")
    if scan.square:
        raise InputError("a DICOM SEG lies on the series' own slices, and this scan was resampled; give --axes stored")
    return scan.dicom


def write_dicom_seg(
    labels: np.ndarray, names: Sequence[str], subject: Subject, path: Path, colours: Sequence[Colour] = ()
) -> None:
    """Write labels on the turned scan's grid as a DICOM SEG, with a segment for each of `names` but the first, which is
    0.

    The file holds the patient's and the study's identifiers, as DICOM requires.
    """
    import highdicom
    import pydicom
    from pydicom.sr.codedict import codes

    series = series_of(subject)
    assert subject.placement
    stored = turned(labels, subject.placement.axes, subject.placement.stored_axes)
    files = list(dict.fromkeys(series.files))
    version = metadata.version("unet-star")
    algorithm = highdicom.AlgorithmIdentificationSequence("unet-star", codes.DCM.ArtificialIntelligence, version)
    segments = [
        highdicom.seg.SegmentDescription(
            segment_number=label,
            segment_label=name.replace("\\", "/")[:64],
            segmented_property_category=codes.SCT.Tissue,
            segmented_property_type=codes.SCT.Tissue,
            algorithm_type="AUTOMATIC",
            algorithm_identification=algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*_colour(label, colours)),
        )
        for label, name in enumerate(names[1:], 1)
    ]
    try:
        with muted():
            images = [pydicom.dcmread(file, stop_before_pixels=True, force=True) for file in files]
            for image in images:
                for key in _MAY_BE_EMPTY:
                    image.setdefault(key, "")
            highdicom.seg.Segmentation(
                source_images=images,
                pixel_array=stored[np.argsort(series.frames, kind="stable")].astype(np.uint8),
                segmentation_type="BINARY",
                segment_descriptions=segments,
                series_instance_uid=highdicom.UID(),
                series_number=9000,
                sop_instance_uid=highdicom.UID(),
                instance_number=1,
                manufacturer="unet-star",
                manufacturer_model_name="unet-star",
                software_versions=version,
                device_serial_number="0",
                series_description=f"unet-star: 0 is {names[0]}"[:64],
                specific_character_set="ISO_IR 192",
            ).save_as(path)
    except (AttributeError, ValueError, TypeError) as error:
        raise InputError(f"the series' header lacks what a DICOM SEG needs: {error}") from error


def _colour(label: int, colours: Sequence[Colour]) -> Colour:
    if label < len(colours):
        return colours[label]
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((label - 1) * _GOLDEN_TURN % 1, 0.7, 0.95))
    return (red, green, blue) if label else (0, 0, 0)
