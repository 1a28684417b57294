"""The scans in a folder, their masks, and the table of their results."""

import csv
from collections import Counter
from pathlib import Path

from unet_star.errors import InputError
from unet_star.files.atomic import MANIFEST
from unet_star.files.scans.formats import is_scan_file, without_later_channels
from unet_star.results.result import Report

_RESERVED = {"cohort.csv", "report.json", "report.html"}


def find_scans(folder: Path, channels: int | None = None) -> dict[str, Path]:
    """Each scan file, and each folder that may be a DICOM series, under a name that can be its result folder's."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    scans = without_later_channels([entry for entry in entries if _is_scan(entry)], channels)
    if not scans:
        raise InputError(f"{folder} holds no scans: .npy, NIfTI, NRRD, MetaImage, or a folder for each DICOM series")
    taken = Counter([*_RESERVED, *(_stem(scan).casefold() for scan in scans)])
    return {_stem(scan) if taken[_stem(scan).casefold()] == 1 else scan.name: scan for scan in scans}


def masks_open_to(scans: list[Path], masks: list[Path]) -> dict[Path, list[Path]]:
    """A mask with one scan's very name is no other's, although `p_smith` differs from `p_jones` in a last word."""
    stems = {path: _stem(path) for path in (*scans, *masks)}
    taken = {stems[scan] for scan in scans}
    return {scan: [one for one in masks if stems[one] == stems[scan] or stems[one] not in taken] for scan in scans}


def mask_for(scan: Path, masks: list[Path]) -> Path | None:
    """The mask with the scan's name, or else the only one whose name differs in a last `_word`."""
    stem = _stem(scan)
    same = [mask for mask in masks if _stem(mask) == stem]
    base, _, word = stem.rpartition("_")
    bases = {stem, base} if base and (word.isalpha() or word == "0000") else {stem}  # nnU-Net's images end in _0000
    alike = same or [mask for mask in masks if _stem(mask) in bases or _without_word(_stem(mask)) in bases]
    if len(alike) > 1:
        raise InputError(f"both {alike[0].name} and {alike[1].name} could be the mask of {scan.name}")
    return alike[0] if alike else None


def write_table(rows: list[Report], path: Path, columns: tuple[str, ...]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        table = csv.DictWriter(file, columns)
        table.writeheader()
        table.writerows({name: _as_text(value) for name, value in row.items()} for row in rows)


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from reading a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _is_scan(entry: Path) -> bool:
    if entry.is_dir():
        return not (entry / MANIFEST).exists()
    return entry.suffix.lower() == ".npy" or is_scan_file(entry)


def _stem(scan: Path) -> str:
    return scan.name if scan.is_dir() else Path(scan.stem).stem if scan.suffix.lower() == ".gz" else scan.stem


def _without_word(stem: str) -> str | None:
    base, _, word = stem.rpartition("_")
    return base if word.isalpha() else None
