"""Confirm a folder's proofs with `star_check`, and note that in its report."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import unet_star
from star_check.claims import check
from unet_star.errors import InputError, bad_input_errors
from unet_star.files.atomic import result_file
from unet_star.results import rechecked
from unet_star.results.result import read_report, write_report


@dataclass(frozen=True)
class Recheck:
    confirmed: bool
    finding: str  # one line


def recheck(folder: Path | str) -> Recheck:
    """Redo every proof of `analyze --certificate` or `verify --certificate` without the engine."""
    if not (folder := Path(folder)).is_dir():
        raise InputError(f"{folder} is not a result folder")
    if not (folder / rechecked.CERTIFICATE).is_file():
        found = Recheck(False, "not confirmed: there is no certificate; analyze or verify with --certificate")
    else:
        found = Recheck(*check(folder))
    with suppress(*bad_input_errors()):  # a folder that is read-only or damaged stays as it is
        _note(folder, found.confirmed)
    return found


def _note(folder: Path, is_confirmed: bool) -> None:
    report = read_report(folder)
    if is_confirmed or report.get("rechecked"):
        with result_file(folder / "report.json") as path:
            write_report(report | {"rechecked": is_confirmed and rechecked.note(folder, report)}, path.parent)
        if (folder / "report.html").exists():
            (folder / "report.html").unlink()  # it must not outlive its note, even if no new one can be made
            unet_star.report(folder)
