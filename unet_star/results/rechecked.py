"""The mark that `recheck` leaves in a report. It holds a hash of the whole result, so that any edit voids it."""

import hashlib
import json
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from unet_star.results.reports import Rechecked
from unet_star.study.hashes import digest_file

_SEALED = ("*.npy", "*.npz", "model.onnx", "property.vnnlib", "result.txt", "unstable.csv")
_ON_THE_SCAN = ("verdicts.nii.gz", "reference.nii.gz", "asked.nii.gz", "witness.nii.gz")


def mark(folder: Path, report: Mapping[str, Any], has_mask: bool) -> Rechecked:
    """The `rechecked` entry for a report that is about to be written: the date, and a hash of the report and its
    files."""
    day = date.today().isoformat()
    return {"date": day, "has_mask": has_mask, "sha256": _seal(folder, report, day, has_mask)}


def still_holds(folder: Path, report: Mapping[str, Any]) -> bool:
    stated = report["rechecked"]
    return isinstance(stated, dict) and stated.get("sha256") == _seal(
        folder, report, stated.get("date"), stated.get("has_mask")
    )


def _seal(folder: Path, report: Mapping[str, Any], *stated: object) -> str:
    claims = {key: value for key, value in report.items() if key != "rechecked"}
    files = {file.name: digest_file(file) for pattern in (*_SEALED, *_ON_THE_SCAN) for file in folder.glob(pattern)}
    return hashlib.sha256(json.dumps([claims, files, stated], sort_keys=True).encode()).hexdigest()
