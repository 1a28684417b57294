"""The user's own table of which scan belongs to which site, scanner or other group."""

import csv
import io
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from unet_star.errors import InputError
from unet_star.files.scans.folders import stem_of
from unet_star.printing import counted, listed

UNLISTED = "(no group)"
MOST_BYTES = 2**22
MOST_COLUMNS = 8
LONGEST_NAME = 100
_DELIMITERS = ",;\t"


@dataclass(frozen=True)
class Groups:
    """The group of each scan, for each column of the user's table."""

    by_column: dict[str, dict[str, str]] = field(default_factory=dict)  # each scan's group, by its file's name
    warnings: Sequence[str] = ()

    @classmethod
    def read(cls, path: Path, scans: Sequence[Path]) -> "Groups":
        """Read a CSV table whose column `scan` names the scans, and whose other columns each give one way to group
        them."""
        headings, rows = _table(path)
        key = list(map(_caseless, headings)).index("scan")
        columns = {place: heading for place, heading in enumerate(headings) if heading and place != key}
        if not 0 < len(columns) <= MOST_COLUMNS:
            raise InputError(f"{path.name} needs from 1 to {MOST_COLUMNS} columns beside scan, not {len(columns)}")
        if len(set(map(_caseless, [*columns.values(), "scan"]))) <= len(columns):
            raise InputError(f"{path.name} has two columns with the same heading")
        named = _by_name(scans)
        found = dict[Path, list[str]]()
        strangers = []
        for line, cells in rows:
            if any(cell and place not in (key, *columns) for place, cell in enumerate(cells)):
                raise InputError(
                    f"line {line} of {path.name} has a cell with no heading; put a name with a comma in quotes"
                )
            name, *values = (cells[place] if place < len(cells) else "" for place in (key, *columns))
            if len(matches := named.get(_caseless(name), [])) > 1:
                raise InputError(f"line {line} of {path.name}: {name!r} may be {matches[0].name} or {matches[1].name}")
            if not matches:
                strangers.append(f"line {line}")
            elif list(map(_caseless, found.setdefault(matches[0], values))) != list(map(_caseless, values)):
                raise InputError(f"line {line} of {path.name} puts {matches[0].name} into a second group")
        if not found:
            raise InputError(f"{path.name} names none of the scans, such as {scans[0].name}")
        by_column = {
            heading: _spelled_alike({scan.name: found[scan][place] if scan in found else "" for scan in scans})
            for place, heading in enumerate(columns.values())
        }
        warnings = []
        if missing := [scan.name for scan in scans if scan not in found]:
            warnings.append(f"{path.name} gives no group to {counted(len(missing), 'scan')}: {listed(missing, 10)}.")
        if strangers:
            warnings.append(f"No scan of this cohort is named in {listed(strangers, 10)} of {path.name}.")
        return cls(by_column, warnings)


def _table(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Read a CSV file as its headings and its (line number, cells) rows. Titles above the headings are left out."""
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path.name} is not a table of groups, which has at most {MOST_BYTES:,} bytes")
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, list(map(_cleaned, cells))) for cells in reader]
            for place, (_, headings) in enumerate(rows):
                if "scan" in map(_caseless, headings):
                    below = [(line, cells) for line, cells in rows[place + 1 :] if any(cells) and cells != headings]
                    return headings, below
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path.name} is not CSV in UTF-8: {error}") from error
    raise InputError(f"{path.name} needs a row of headings, with scan above the scans' names, such as: scan,site")


def _by_name(scans: Sequence[Path]) -> dict[str, list[Path]]:
    """The scans by each name that a table may use: the file's name, else its stem, else the stem without a last
    `_word`."""
    named: dict[str, list[Path]] = {}
    for name_of in (lambda scan: stem_of(scan).rpartition("_")[0], stem_of, lambda scan: scan.name):
        level = defaultdict(list)
        for scan in scans:
            level[_caseless(name_of(scan))].append(scan)
        named |= level
    return {name: found for name, found in named.items() if name}


def _spelled_alike(groups: dict[str, str]) -> dict[str, str]:
    """Each scan's group, with names that differ only in case merged into their first spelling, and blanks as
    UNLISTED."""
    spellings = {"": UNLISTED}
    return {scan: spellings.setdefault(_caseless(name), name[:LONGEST_NAME]) for scan, name in groups.items()}


def _cleaned(cell: str) -> str:
    """A cell's text on one line, without the NULs with which fixed-width exports pad it."""
    return " ".join(cell.replace("\0", " ").split())


def _caseless(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
