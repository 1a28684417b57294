"""What one model's protocol on one scan brings to a cohort's findings."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from unet_star.results.folder import intact
from unet_star.results.reports import ProtocolReport, ProtocolRow, ScanEntry
from unet_star.study.measures import DICE


@dataclass(frozen=True)
class ScanResult:
    """The result of one model's protocol on one scan, or the error that it ended with."""

    model: str
    scan: str
    status: str
    cause: str = ""  # the message, if the status is an error
    folder: str | None = None
    report: ProtocolReport | None = None
    dices: dict[str, np.ndarray] = field(default_factory=dict)  # for each artefact that was drawn: [inputs, structures]

    def row(self, artefact: str) -> ProtocolRow | None:
        return next((row for row in self.report["rows"] if row["name"] == artefact), None) if self.report else None

    @property
    def image(self) -> tuple[str, list[int]] | None:
        """The hash and shape of the perturbed scan, or None without a result. Only equal images get the same draws."""
        if not self.report:
            return None
        image = self.report["inputs"]["image"]
        return image["verified_sha256"], list(image["shape"])

    def stated(self) -> ScanEntry:
        return {
            "model": self.model,
            "scan": self.scan,
            "status": self.status,  # type: ignore[typeddict-item]
            "cause": self.cause,
            "folder": self.folder,
            "sha256": self.image and self.image[0],
            "has_mask": bool(self.report and self.report["inputs"].get("mask")),
            "seed": self.report["seed"] if self.report else None,
        }


def read_dices(folder: Path, report: ProtocolReport) -> dict[str, np.ndarray]:
    """Read each input's Dice with the clean segmentation from a protocol's folder, as `[inputs, structures]` by
    artefact."""
    dices = {}
    for row in report["rows"]:
        part = f"{(row['folder'] or '').rpartition('-')[0]}-assessment"
        if part in report["parts"]:
            with intact(folder), np.load(folder / part / "sample.npz") as sample:
                if len(figures := sample["figures"]):
                    dices[row["name"]] = figures[:, :, DICE]
    return dices
