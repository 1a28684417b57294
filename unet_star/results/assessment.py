"""The result of one assessment, and its folder. It holds all that `report`, `witness`, `replay` and resuming need."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans.arrays import read_array
from unet_star.files.scans.formats import write_scan
from unet_star.files.scans.subject import Subject
from unet_star.results.result import Report, intact, read_report, read_stored_subject, write_stored_subject
from unet_star.results.sample import Sample


@dataclass(frozen=True, eq=False)
class Assessment:
    report: Report  # the contents of report.json
    reference: np.ndarray  # unsigned [z, y, x], the model's labels on the clean image
    envelope: np.ndarray  # bool [z, y, x], outside which a random input is unlikely to flip anything
    sample: Sample
    subject: Subject
    model: bytes  # the ONNX file that was run

    @property
    def flip_rate(self) -> np.ndarray:
        """float32 `[z, y, x]`: the share of the draws that flipped each voxel."""
        return self.sample.times.astype(np.float32) / max(len(self.sample), 1)

    @property
    def aligned(self) -> bool:
        return self.reference.shape == self.subject.image.shape[1:]

    def write(self, folder: Path) -> None:
        placement = self.subject.placement
        for name in "reference", "envelope", "flip_rate":
            volume = getattr(self, name)
            np.save(folder / f"{name}.npy", volume.reshape(self.report["output_shape"]))
            if placement and self.aligned:
                values = volume.view(np.uint8) if volume.dtype == bool else volume
                outside = name == "envelope" and self.subject.asked is not None  # of the model's grid
                write_scan(placement.to_scan(values[None], outside), folder / f"{name}.nii.gz")
        if self.subject.mask is not None:
            np.save(folder / "mask.npy", self.subject.mask)
        self.sample.write(folder / "sample.npz")
        (folder / "model.onnx").write_bytes(self.model)
        write_stored_subject(self.subject, self.report, folder)

    @classmethod
    def read(cls, folder: Path | str) -> "Assessment":
        folder = Path(folder)
        report = read_report(folder)
        if report.get("task") != "assess":
            raise InputError(f"{folder} is not the result of one assessment; give a folder that holds envelope.npy")
        with intact(folder):
            mask = read_array(folder / "mask.npy") if report["inputs"]["mask"] else None
            subject, sample = read_stored_subject(folder, report, mask), Sample.read(folder / "sample.npz")
            shape = sample.times.shape
            reference, envelope = (read_array(folder / f"{n}.npy").reshape(shape) for n in ("reference", "envelope"))
            return cls(report, reference, envelope, sample, subject, (folder / "model.onnx").read_bytes())


def read_sample(folder: Path, reference: np.ndarray) -> Sample | None:
    """None if its flips were counted against another reference."""
    with intact(folder):
        same = np.array_equal(read_array(folder / "reference.npy").ravel(), reference.ravel())
        return Sample.read(folder / "sample.npz") if same else None
