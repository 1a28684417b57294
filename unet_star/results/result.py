"""The result of one analysis, and its folder. The folder holds all that `report`, `witness` and `replay` need."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from specs.perturbations import field_files, with_files
from unet_star.archive import save_arrays
from unet_star.errors import InputError, bad_input_errors
from unet_star.files.scans.arrays import read_array
from unet_star.files.scans.formats import write_scan
from unet_star.files.scans.placement import Placement
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Subject
from unet_star.results.positions import positions
from unet_star.results.rechecked import CERTIFICATE
from unet_star.results.wording import Report

FORMAT = 1


@dataclass(frozen=True, eq=False)
class Result:
    report: Report  # the contents of report.json
    verdicts: np.ndarray  # uint8 [z, y, x]: 0 robust, 1 misclassified, 2 unstable, 3 unknown or not asked
    reference: np.ndarray  # uint8 [z, y, x], the model's labels on the clean image; of regions, one bit each
    witnesses: np.ndarray  # [witnesses, parameters] in [0, 1]
    unstable: np.ndarray  # [unstable voxels, 3], their (z, y, x)
    witness_of: np.ndarray  # [unstable voxels], a witness that flips each
    subject: Subject
    model: bytes  # the ONNX file that was verified
    certificate: dict[str, np.ndarray] | None = None  # of a new result; `read` leaves it in the folder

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
        """In a set with one parameter, each witness's value of it."""
        low, high = self.report["strength_range"]
        return low + (high - low) * self.witnesses[:, 0]

    @property
    def main_witness(self) -> int | None:
        """The witness that accounts for most unstable voxels."""
        return int(np.bincount(self.witness_of).argmax()) if len(self.witness_of) else None

    def write(self, folder: Path) -> None:
        subject, shape = self.subject, self.report["output_shape"]
        np.save(folder / "verdicts.npy", self.verdicts.reshape(shape))
        np.save(folder / "reference.npy", self.reference.reshape(shape))
        save_arrays(
            folder / "witnesses.npz", parameters=self.witnesses, voxels=self.unstable, witness_of=self.witness_of
        )
        (folder / "model.onnx").write_bytes(self.model)
        if self.certificate:
            save_arrays(folder / CERTIFICATE, **self.certificate)
        self._write_unstable(folder / "unstable.csv")
        if subject.placement and self.aligned:
            outside = 0 if subject.asked is None else 3  # of the model's grid, which was not asked about either
            write_scan(subject.placement.to_scan(self.verdicts[None], outside), folder / "verdicts.nii.gz")
            write_scan(subject.placement.to_scan(self.reference[None]), folder / "reference.nii.gz")
        write_stored_subject(subject, self.report, folder)

    def _write_unstable(self, path: Path) -> None:
        columns = dict(zip("zyx", self.unstable.T, strict=True))
        columns |= {"label": self.reference[*self.unstable.T], "witness": self.witness_of}
        if (strengths := self.strengths) is not None:
            columns["strength"] = strengths
        if self.subject.placement and self.aligned:
            voxels, found = (
                np.column_stack([self.unstable, np.ones(len(self.unstable))]),
                positions(self.subject.placement),
            )
            columns |= zip("ijk", np.floor(found.in_file @ voxels.T + 0.5), strict=True)
            columns |= zip(
                ("left_mm", "posterior_mm", "superior_mm"), (found.millimetres @ voxels.T).round(3), strict=True
            )
        np.savetxt(path, np.column_stack(list(columns.values())), "%.15g", ",", header=",".join(columns), comments="")

    @classmethod
    def read(cls, folder: Path | str) -> "Result":
        folder = Path(folder)
        report = read_report(folder)
        if report.get("task") != "analyze":
            raise InputError(f"{folder} is not the result of one analysis; give a folder that holds verdicts.npy")
        with intact(folder), np.load(folder / "witnesses.npz") as stored:
            subject = read_stored_subject(folder, report)
            shape = (1, 1, 1, *report["output_shape"])[-3:]
            return cls(
                report,
                read_array(folder / "verdicts.npy").reshape(shape),
                read_array(folder / "reference.npy").reshape(shape),
                stored["parameters"],
                stored["voxels"],
                stored["witness_of"],
                subject,
                (folder / "model.onnx").read_bytes(),
            )


def write_stored_subject(subject: Subject, report: Report, folder: Path) -> None:
    """The image, any region and fields, and the report with the image's place in its scan."""
    np.save(folder / "image.npy", subject.image)
    if subject.asked is not None:
        np.save(folder / "asked.npy", subject.asked.reshape(report["output_shape"]))
        if subject.placement and subject.asked.shape == subject.image.shape[1:]:
            write_scan(subject.placement.to_scan(subject.asked.view(np.uint8)[None]), folder / "asked.nii.gz")
    for name, stored in _field_copies(report).items():
        np.save(folder / stored, subject.fields[name])
    write_report(report | {"placement": subject.placement and asdict(subject.placement)}, folder)


def read_stored_subject(folder: Path, report: Report, mask: np.ndarray | None = None) -> Subject:
    """Takes the placement back out of the report."""
    placement, steps = report.pop("placement"), Preprocessing(**report["inputs"]["preprocessing"])
    shape = (1, 1, 1, *report["output_shape"])[-3:]
    asked = read_array(folder / "asked.npy").reshape(shape) != 0 if report["inputs"].get("region") else None
    fields = {name: read_array(folder / stored) for name, stored in _field_copies(report).items()}
    return Subject(
        read_array(folder / "image.npy"), steps, placement and Placement(**placement), mask, asked=asked, fields=fields
    )


def _field_copies(report: Report) -> dict[str, str]:
    names = field_files(report["inputs"]["perturbations"])
    return {name: f"field-{number}.npy" for number, name in enumerate(names, 1)}


def write_report(report: Report, folder: Path) -> None:
    text = json.dumps({"format": FORMAT} | report, indent=1, allow_nan=False)
    (folder / "report.json").write_text(text + "\n", encoding="utf-8")


def read_report(folder: Path) -> Report:
    if not (folder / "report.json").is_file():
        raise InputError(f"{folder} is not a result folder: it has no report.json")
    with intact(folder):
        report = json.loads((folder / "report.json").read_text(encoding="utf-8-sig"))
        if report["format"] != FORMAT:
            raise InputError(f"{folder} has format {report['format']!r}; this version of unet-star reads {FORMAT}")
        return report


def differences(earlier: Report, now: Report) -> list[str]:
    """The inputs and settings that can change a verdict, and in which two reports differ."""

    def question(report: Report) -> Report:
        inputs = json.loads(json.dumps(report.get("inputs", {})))  # as it is read back, with lists for tuples
        files = {name: inputs[name] for name in ("model", "image", "mask", "region") if inputs.get(name)}
        hashes = {name: file.get("verified_sha256", file) for name, file in files.items()}
        if fields := {entry["file"]: entry["verified_sha256"] for entry in inputs.get("fields", ())}:  # may have moved
            texts = with_files(inputs["perturbations"], {name: str(number) for number, name in enumerate(fields)})
            hashes |= {"perturbations": texts, "fields": list(fields.values())}
        return inputs | hashes | {name: report.get("options", {}).get(name) for name in ("method", "relu", "concat")}

    before, after = question(earlier), question(now)
    return [name for name in after | before if before.get(name) != after.get(name)]


def parts_of(folder: Path, report: Report) -> list[Path]:
    """The analyses inside a cohort's or a tolerance's folder."""
    return [folder / Path(name).name for name in report["parts"]]


@contextmanager
def intact(folder: Path) -> Iterator[None]:
    """Blame the folder for whatever cannot be parsed."""
    try:
        yield
    except bad_input_errors():
        raise
    except (ValueError, LookupError, TypeError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        raise InputError(f"{folder} holds a damaged result ({type(error).__name__}: {error})") from error
