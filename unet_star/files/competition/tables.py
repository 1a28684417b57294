"""The competition's two tables: `instances.csv` and `results.csv`."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unet_star.errors import InputError
from unet_star.files.competition.networks import Models, files_of, read_networks

MOST_BYTES = 64 * 2**20
_FORMULA = tuple("=+-@")  # a spreadsheet would run a cell that starts so

Key = tuple[str, str, str]


def key_of(category: str, onnx: str, vnnlib: str) -> Key:
    """What identifies an instance across machines: its category, and its files' paths inside the benchmark."""
    models = files_of(read_networks(onnx))
    return category, " + ".join(_inside(path, category) for path in models), _inside(Path(vnnlib), category)


def _inside(path: Path, category: str) -> str:
    """A file's path inside its benchmark: `benchmarks/safenlp/1.0/onnx/medical/a.onnx.gz` gives `medical/a.onnx`."""
    roots = [
        i for i, part in enumerate(path.parts[:-1], 1) if part in (category, "onnx", "vnnlib") or _is_version(part)
    ]
    return Path(*path.parts[max(roots, default=0) :]).as_posix().removesuffix(".gz")


def _is_version(folder: str) -> bool:
    """Whether a folder's name is a VNN-LIB version such as `1.0`. Since 2026 a benchmark has a folder for each."""
    return re.fullmatch(r"\d\.\d", folder) is not None


@dataclass(frozen=True)
class Instance:
    """One row of `instances.csv`: a model, a property and a timeout."""

    category: str
    folder: Path
    onnx: str  # relative to the folder
    vnnlib: str
    timeout: float
    expected: str = ""

    def path(self, name: str) -> Path:
        """The path of a listed file, or of `name.gz` if only that exists, as in the published benchmarks."""
        plain, packed = self.folder / name, self.folder / f"{name}.gz"
        return packed if packed.exists() and not plain.exists() else plain

    @property
    def models(self) -> Models:
        return read_networks(self.onnx, self.path)

    @property
    def key(self) -> Key:
        return key_of(self.category, self.onnx, self.vnnlib)


@dataclass(frozen=True)
class Run:
    """One row of `results.csv`: a tool's answer to one instance, and its times."""

    category: str
    onnx: str
    vnnlib: str
    prepare_seconds: float
    result: str
    seconds: float

    @property
    def key(self) -> Key:
        return key_of(self.category, self.onnx, self.vnnlib)

    def line(self) -> str:
        names = [f"'{cell}" if cell.startswith(_FORMULA) else cell for cell in (self.category, self.onnx, self.vnnlib)]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerow(
            [*names, f"{self.prepare_seconds:.3f}", self.result, f"{self.seconds:.3f}"]
        )
        return text.getvalue()


def witness_path(results: Path, row: int) -> Path:
    """Where `bench` keeps the witness of a row, counted from 1."""
    return results.with_name(f"{results.stem}-witnesses") / f"{row}.counterexample"


def read_instances(path: Path) -> list[Instance]:
    """Read an instances.csv: rows of `onnx,vnnlib,timeout`, or a header that names those and any `benchmark` and
    `expected`."""
    instances: list[Instance] = []
    folder = path.absolute().parent
    home = folder.resolve().parent if _is_version(folder.resolve().name) else folder.resolve()
    columns = needed = ["onnx", "vnnlib", "timeout"]
    for where, cells in _rows(path):
        if not instances and set(needed) <= {cell.lower() for cell in cells}:
            columns = [cell.lower() for cell in cells]
            continue
        row = dict(zip(columns, cells, strict=False))
        if not all(row.get(name) for name in needed) or any(cells[len(columns) :]):
            raise InputError(f"{where}: expected {','.join(columns)} with commas between")
        if (timeout := _number(row["timeout"], where)) <= 0:
            raise InputError(f"{where}: a timeout must be above 0")
        category = row.get("benchmark") or home.name
        instances.append(
            Instance(category, folder, row["onnx"], row["vnnlib"], timeout, row.get("expected", "").lower())
        )
    if not instances:
        raise InputError(f"{path} lists no instance")
    return instances


def read_results(path: Path, listed: Sequence[Instance] = ()) -> list[Run]:
    """Read a results.csv. Where it has a version such as `1.0` for the category, the `listed` instances supply the
    category."""
    runs = []
    categories = {instance.category for instance in listed}
    for where, cells in _rows(path):
        if len(cells) < 6 or any(cells[6:]) or not all(cells[:3]) or not re.fullmatch(r"\w*", cells[4], re.ASCII):
            raise InputError(f"{where}: expected category,onnx,vnnlib,prepare_seconds,result,run_seconds")
        category, onnx, vnnlib = (cell.removeprefix("'") for cell in cells[:3])
        if _is_version(category) and len(categories) == 1:
            (category,) = categories
        result = {"holds": "unsat", "violated": "sat"}.get(cells[4].lower(), cells[4].lower())  # the words of 2021
        runs.append(Run(category, onnx, vnnlib, _number(cells[3], where), result, _number(cells[5], where)))
    return runs


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    if path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is past the limit of {MOST_BYTES // 2**20} MB")
    try:
        reader = csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")), skipinitialspace=True)
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield f"{path}: line {reader.line_num}", cells
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not CSV in UTF-8: {error}") from None


def _number(text: str, where: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise InputError(f"{where}: expected a number of seconds, found {text[:40]!r}")
