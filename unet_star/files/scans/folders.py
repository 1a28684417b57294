"""The scans in a folder. Whatever may be a scan is listed, so that one that cannot be read fails and is not missed."""

from pathlib import Path

from unet_star.files.scans.formats import is_other_format, muted, without_later_channels

_NEVER_SCANS = (
    *(".txt", ".md", ".rst", ".log", ".pdf", ".doc", ".docx", ".html", ".png", ".jpg", ".jpeg", ".svg"),
    *(".csv", ".tsv", ".xls", ".xlsx", ".json", ".toml", ".yaml", ".yml", ".xml", ".ini", ".db", ".bval", ".bvec"),
    *(".py", ".ipynb", ".sh", ".onnx", ".pt", ".pth", ".pkl", ".ctbl", ".label", ".md5", ".sha256"),
    *("readme", "license", "licence", "dicomdir"),
)
_HEADERS = (".hdr", ".mhd", ".nhdr")
_LONGEST_HEADER = 2**16  # bytes


def scans_in(folder: Path, channels: int | None = None, masks: bool = False) -> list[Path]:
    """One path for each scan: a file, a header without its data file, a folder, or the first of a series' slices.

    `channels` is how many the model takes. With `masks`, DICOM's RTSTRUCT and SEG files count too.
    """
    entries = sorted(entry for entry in folder.iterdir() if _may_be_scan(entry))
    headers = [entry for entry in entries if _suffix(entry) in _HEADERS and entry.is_file()]
    entries = [entry for entry in entries if not _is_data_of(entry, headers)]
    others = [entry for entry in entries if entry.is_file() and not _is_known(entry)]
    if others:
        from unet_star.files.scans.dicom import redundant_files

        with muted():
            redundant = redundant_files(others, masks)
        entries = [entry for entry in entries if entry not in redundant]
    return without_later_channels(entries, channels)


def stem_of(scan: Path) -> str:
    """A scan's name without the suffixes of its format."""
    if scan.is_dir():
        return scan.name
    stem = Path(scan.stem).stem if scan.suffix.lower() == ".gz" else scan.stem
    return stem[: -len(".seg")] if stem.lower().endswith(".seg") else stem


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_known(path: Path) -> bool:
    return is_other_format(path) or path.suffix.lower() == ".npy"


def _may_be_scan(entry: Path) -> bool:
    if entry.name.startswith("."):  # macOS keeps a file's attributes in `._NAME`
        return not entry.name.startswith("._") and _is_known(entry)
    return entry.is_dir() or not entry.name.lower().endswith(_NEVER_SCANS)


def _is_data_of(entry: Path, headers: list[Path]) -> bool:
    """Whether a file holds the voxels of one of these headers."""
    if _suffix(entry) == ".img":
        return any(_suffix(header) == ".hdr" and stem_of(header) == stem_of(entry) for header in headers)
    if entry.is_dir() or _is_known(entry):
        return False
    for header in sorted(headers, key=lambda one: stem_of(one) != stem_of(entry)):
        with header.open(encoding="utf-8", errors="surrogateescape") as file:
            lines = file.read(_LONGEST_HEADER).splitlines()
        if any(line.strip().endswith((f" {entry.name}", f"/{entry.name}")) or line == entry.name for line in lines):
            return True
    return False
