"""The result of one assessment, and its folder. It holds all that `report`, `witness`, `replay` and resuming need."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans.arrays import read_array
from unet_star.files.scans.claims import envelope_on_scan
from unet_star.files.scans.images import write_on_scan, write_turned
from unet_star.files.scans.subject import Subject
from unet_star.results.folder import (
    intact,
    read_inputs,
    read_report,
    read_volume,
    shape_of,
    stored_path,
    write_inputs,
    write_label_names,
)
from unet_star.results.reports import AssessmentReport
from unet_star.results.sample import Sample
from unet_star.study.figures import parts_in


@dataclass(frozen=True, eq=False)
class Assessment:
    """What the random inputs of one assessment did, and where another is likely to flip voxels.

    Attributes:
        report: The contents of `report.json`.
        reference: `[z, y, x]`: the model's labels on the clean image.
        envelope: bool `[z, y, x]`. A random input is unlikely to flip any voxel outside it.
        sample: The record of the draws, from which the bounds are derived.
        subject: The clean `image` as it was run, with its `spacing` and any `mask`.

    Examples:
        With the folder from the example of `assess`:

        >>> noisy = unet_star.Assessment.read("noisy")
        >>> bool(noisy.envelope[noisy.flip_rate > 0].all())
        True
    """

    report: AssessmentReport
    reference: np.ndarray
    envelope: np.ndarray
    sample: Sample
    subject: Subject

    @property
    def flip_rate(self) -> np.ndarray:
        """float32 `[z, y, x]`: the share of the draws that flipped each voxel."""
        return self.sample.times.astype(np.float32) / max(len(self.sample), 1)

    @property
    def aligned(self) -> bool:
        return self.reference.shape == self.subject.image.shape[1:]

    def write(self, folder: Path) -> None:
        """Write the assessment to a folder, without its model. A protocol's row that only tests limits omits the
        volumes."""
        self.sample.write(folder / "sample.npz")
        write_inputs(self.subject, self.report, folder)
        if is_lean(self.report):
            return
        volumes = {"reference": self.reference, "envelope": self.envelope, "flip_rate": self.flip_rate}
        for name, volume in volumes.items():
            np.save(folder / f"{name}.npy", volume.reshape(self.report["output_shape"]))
        if (placement := self.subject.placement) and self.aligned:
            write_on_scan(self.reference, self.subject, folder / "reference.nii.gz")
            write_label_names(self.report, parts_in(self.report["clean"]), folder)
            write_on_scan(volumes["flip_rate"], self.subject, folder / "flip_rate.nii.gz")
            write_turned(
                envelope_on_scan(self.envelope, self.reference, placement), placement, folder / "envelope.nii.gz"
            )

    @classmethod
    def read(cls, folder: Path | str) -> "Assessment":
        """Read the result that `assess` wrote to `folder`, with this or an earlier release."""
        folder = Path(folder)
        report = read_report(folder)
        if report.get("task") != "assess":
            raise InputError(f"{folder} is not the result of one assessment; give a folder that holds sample.npz")
        with intact(folder):
            subject = read_inputs(folder, report)
            reference = read_reference(folder, report)
            if is_lean(report):
                envelope = np.ones(reference.shape, bool)
            else:
                envelope = read_array(folder / "envelope.npy").reshape(reference.shape)
            return cls(report, reference, envelope, Sample.read(folder / "sample.npz"), subject)


def is_lean(report: AssessmentReport) -> bool:
    return report["stored"]["image"] != "." and report["design"]["purpose"] == "limits"


def read_reference(folder: Path, report: AssessmentReport) -> np.ndarray:
    home = stored_path(folder, report["stored"]["image"]) if is_lean(report) else folder
    return read_volume(home, "reference").reshape(shape_of(report))
