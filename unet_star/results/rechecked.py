"""The note that `recheck` leaves in a report. It holds a hash of what was confirmed, so that a change voids it."""

import hashlib
import json
from datetime import date
from pathlib import Path

from unet_star.results.wording import Report

CERTIFICATE = "certificate.npz"
_CLAIMS = "inputs", "counts", "result"


def note(folder: Path, report: Report) -> Report:
    return {"date": date.today().isoformat(), "sha256": _seal(folder, report)}


def still_holds(folder: Path, report: Report) -> bool:
    return isinstance(stated := report.get("rechecked"), dict) and stated.get("sha256") == _seal(folder, report)


def _seal(folder: Path, report: Report) -> str:
    hashed = hashlib.sha256(json.dumps([report.get(key) for key in _CLAIMS], sort_keys=True).encode())
    for name in "verdicts.npy", "reference.npy", "image.npy", "asked.npy", "model.onnx", "property.vnnlib":
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                hashed.update(hashlib.file_digest(file, "sha256").digest())
    return hashed.hexdigest()
