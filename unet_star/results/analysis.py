"""The result of one analysis, and its folder. The folder holds all that `report`, `witness` and `replay` need."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unet_star.archive import save_arrays
from unet_star.errors import InputError
from unet_star.files.atomic import CERTIFICATE
from unet_star.files.scans.arrays import read_array
from unet_star.files.scans.claims import verdicts_on_scan
from unet_star.files.scans.export import write_colour_tables, write_dicom_seg
from unet_star.files.scans.images import write_on_scan, write_turned
from unet_star.files.scans.subject import Subject
from unet_star.results.folder import intact, read_inputs, read_report, shape_of, write_inputs, write_label_names
from unet_star.results.positions import positions
from unet_star.results.reports import AnalysisReport
from unet_star.study.figures import parts_in

UNSTABLE_TABLE = "unstable.csv"
VERDICT_NAMES = ("robust", "misclassified", "unstable", "unknown")
_VERDICT_COLOURS = ((0, 0, 0), (150, 20, 5), (232, 41, 11), (255, 210, 31))


@dataclass(frozen=True, eq=False)
class Result:
    """The verdicts of one analysis, with its report and its witnesses.

    Attributes:
        report: The contents of `report.json`.
        verdicts: uint8 `[z, y, x]`: each voxel's `Verdict`.
        reference: `[z, y, x]`: the model's labels on the clean image. Regions have one bit each.
        witnesses: `[witnesses, parameters]`: the inputs that flip voxels, with each parameter in `[0, 1]`.
        unstable: `[unstable voxels, 3]`: their `(z, y, x)`.
        witness_of: `[unstable voxels]`: the number of a witness that flips each.
        subject: The clean `image` as it was verified, with its `spacing` and any `mask`.
        model: The ONNX file that was verified. None for a pipeline, and for a part that shares its model with others.
        certificate: The arrays for `recheck`, in a new result. `read` leaves them in the folder.

    Examples:
        >>> result = unet_star.Result.read("demo")
        >>> len(result.unstable) == result.report["counts"]["unstable"] > 0
        True
    """

    report: AnalysisReport
    verdicts: np.ndarray
    reference: np.ndarray
    witnesses: np.ndarray
    unstable: np.ndarray
    witness_of: np.ndarray
    subject: Subject
    model: bytes | None
    certificate: dict[str, np.ndarray] | None = None

    @property
    def aligned(self) -> bool:
        """Whether the output has one voxel for each of the input, so that one can be drawn over the other."""
        return self.verdicts.shape == self.subject.image.shape[1:]

    @property
    def strengths(self) -> np.ndarray | None:
        """In a set with one parameter, a value of it at which each unstable voxel flips."""
        return self.witness_strengths[self.witness_of] if self.report["strength_range"] else None

    @property
    def witness_strengths(self) -> np.ndarray:
        """The strength of each witness, in a set with one parameter."""
        low, high = self.report["strength_range"] or (0, 1)
        return low + (high - low) * self.witnesses[:, 0]

    @property
    def main_witness(self) -> int | None:
        """The number of the witness that accounts for most unstable voxels, if there is one."""
        return int(np.bincount(self.witness_of).argmax()) if len(self.witness_of) else None

    def write(self, folder: Path) -> None:
        shape = self.report["output_shape"]
        np.save(folder / "verdicts.npy", self.verdicts.reshape(shape))
        np.save(folder / "reference.npy", self.reference.reshape(shape))
        save_arrays(
            folder / "witnesses.npz", parameters=self.witnesses, voxels=self.unstable, witness_of=self.witness_of
        )
        if self.model:
            (folder / "model.onnx").write_bytes(self.model)
        if self.certificate:
            save_arrays(folder / CERTIFICATE, **self.certificate)
        self.write_copies(folder)
        write_inputs(self.subject, self.report, folder)

    def write_copies(self, folder: Path) -> None:
        """Write the files that restate the verdicts for other programs: a table, and volumes in the scan's geometry."""
        self._write_unstable(folder / UNSTABLE_TABLE)
        if (placement := self.subject.placement) and self.aligned:
            write_turned(self._verdicts_on_scan(), placement, folder / "verdicts.nii.gz")
            write_on_scan(self.reference, self.subject, folder / "reference.nii.gz")
            write_colour_tables(VERDICT_NAMES, folder / "verdicts", _VERDICT_COLOURS)
            write_label_names(self.report, parts_in(self.report), folder)

    def write_seg(self, path: Path) -> None:
        """The verdicts as a DICOM SEG. It refers to the scan's series, so it holds the patient's identifiers."""
        write_dicom_seg(self._verdicts_on_scan(), VERDICT_NAMES, self.subject, path, _VERDICT_COLOURS)

    def _verdicts_on_scan(self) -> np.ndarray:
        assert self.subject.placement
        return verdicts_on_scan(self.verdicts, self.reference, self.subject.placement, len(parts_in(self.report)) == 1)

    def _write_unstable(self, path: Path) -> None:
        columns = dict(zip("zyx", self.unstable.T, strict=True))
        columns |= {"label": self.reference[*self.unstable.T], "witness": self.witness_of}
        if (strengths := self.strengths) is not None:
            columns["strength"] = strengths
        if self.subject.placement and self.aligned:
            voxels = np.column_stack([self.unstable, np.ones(len(self.unstable))])
            found = positions(self.subject.placement)
            columns |= zip("ijk", np.floor(found.in_file @ voxels.T + 0.5), strict=True)
            columns |= zip(
                ("left_mm", "posterior_mm", "superior_mm"), (found.millimetres @ voxels.T).round(3), strict=True
            )
        np.savetxt(path, np.column_stack(list(columns.values())), "%.15g", ",", header=",".join(columns), comments="")

    @classmethod
    def read(cls, folder: Path | str) -> "Result":
        """Read the result that `analyze` wrote to `folder`, with this or an earlier release."""
        folder = Path(folder)
        report = read_report(folder)
        if report.get("task") != "analyze":
            raise InputError(f"{folder} is not the result of one analysis; give a folder that holds verdicts.npy")
        with intact(folder), np.load(folder / "witnesses.npz") as stored:
            subject = read_inputs(folder, report)
            shape = shape_of(report)
            return cls(
                report=report,
                verdicts=read_array(folder / "verdicts.npy").reshape(shape),
                reference=read_array(folder / "reference.npy").reshape(shape),
                witnesses=stored["parameters"],
                unstable=stored["voxels"],
                witness_of=stored["witness_of"],
                subject=subject,
                model=(folder / "model.onnx").read_bytes() if report["stored"]["is_whole"] else None,
            )
