"""Writing that either finishes or leaves everything as it was, and that never takes a file which is not ours."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from unet_star.errors import InputError, one_line

MANIFEST = ".unet-star"  # marks a result folder, and lists the entries that are ours to replace
CERTIFICATE = "certificate.npz"
_STAGING = ".unet-star-"
_MADE_LATER = "report.html"  # the page is written after the manifest, and would be stale beside a new result
# Earlier releases wrote the parts of a tolerance without a manifest, and with these files.
_IN_OLD_PARTS = re.compile(
    r"(verdicts|reference|envelope|flip_rate|asked|image|mask|witness|field-\d+)\.(npy|nii\.gz)"
    r"|report\.(json|html)|(witnesses|sample)\.npz|model\.onnx|unstable\.csv|slices\.png"
)


class WriteError(InputError, OSError):
    """A result cannot be written. That ends a whole task, and not just one of its rows."""


def check_destination(out: Path | str, force: bool = False) -> None:
    """Raise, before the work begins, the errors that `result_folder` would raise for this folder after it."""
    _check_replaceable(Path(out), force)
    with _scratch(Path(out)):
        pass


def check_certificate_stays(out: Path) -> None:
    """Refuse a folder that holds a certificate, for a run that makes none: it would be lost, or left beside other
    verdicts."""
    if (out / CERTIFICATE).exists():
        raise WriteError(f"{out} holds a certificate, which would be lost; give --certificate, or another --out")


@contextmanager
def result_folder(out: Path | str, force: bool = False, parts: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder whose contents appear at `out` if the block succeeds.

    `force` replaces an earlier result, and never a file that someone else put there. `parts` are folders in `out` that
    are written by themselves. They stay, and all other parts of the earlier result go.
    """
    out = Path(out)
    _check_replaceable(out, force)
    with _scratch(out) as scratch:
        staged = scratch / "new"
        staged.mkdir()
        yield staged
        write_manifest(staged, parts)
        if out.exists():
            _check_replaceable(out, force)
            _swap(staged, out, list(files_of(out, but=parts)), scratch / "old")
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            staged.rename(out)


@contextmanager
def result_file(out: Path | str, force: bool = True) -> Iterator[Path]:
    """Yield a path with the name of `out`, whose file replaces `out` if the block succeeds."""
    out = Path(out)
    if out.is_dir():
        raise InputError(f"{out} is a folder; give a file name")
    if out.exists() and not force:
        raise InputError(f"{out} exists; give --force to replace it")
    with _scratch(out.parent) as scratch:
        yield scratch / out.name
        out.parent.mkdir(parents=True, exist_ok=True)
        (scratch / out.name).replace(out)


def write_manifest(folder: Path, parts: Collection[str] = ()) -> None:
    """Write the manifest that lists a new folder's entries as ours to replace, and one in each of its subfolders."""
    entries = list(folder.iterdir())
    for entry in entries:
        if entry.is_dir():
            write_manifest(entry)
    names = {entry.name for entry in entries if entry.name != MANIFEST} | set(parts)
    (folder / MANIFEST).write_bytes(os.fsencode("\n".join(sorted(names))))


def files_of(folder: Path, but: Collection[str] = ()) -> Iterator[Path]:
    """The files in a result folder and in its parts that we wrote. Links to folders are not followed."""
    is_listed = (folder / MANIFEST).is_file()
    names = _listed(folder) if is_listed else set()
    for entry in sorted(folder.iterdir()):
        if entry.name in but or not (entry.name in names if is_listed else _IN_OLD_PARTS.fullmatch(entry.name)):
            continue
        if not entry.is_dir():
            yield entry
        elif not entry.is_symlink():
            yield from files_of(entry)


def _listed(folder: Path) -> set[str]:
    names = {MANIFEST, _MADE_LATER, *os.fsdecode((folder / MANIFEST).read_bytes()).splitlines()}
    with suppress(OSError, ValueError, LookupError, TypeError):  # earlier releases list their parts in the report alone
        names |= set(json.loads((folder / "report.json").read_bytes())["parts"])
    return names


@contextmanager
def _scratch(near: Path) -> Iterator[Path]:
    """A temporary folder on the file system of `near`, so that renaming works."""
    home = next(folder for folder in (near.absolute(), *near.absolute().parents) if folder.exists())
    try:
        with TemporaryDirectory(prefix=_STAGING, dir=home) as name:
            yield Path(name)
    except OSError as error:
        if error.filename and not Path(os.fsdecode(error.filename)).absolute().is_relative_to(home):
            raise  # the error is about an input, and not about writing
        raise WriteError(f"cannot write to {home}: {error.strerror or one_line(error)}") from error


def _check_replaceable(out: Path, force: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise WriteError(f"{out} is a file; --out needs a folder")
    if all(entry.name.startswith(_STAGING) for entry in out.iterdir()):
        return
    if not (out / MANIFEST).is_file():
        raise WriteError(f"{out} holds files and is not a result folder, which is all that --force replaces")
    if not force:
        raise WriteError(f"{out} already holds a result; give --force to replace it")


def _swap(staged: Path, out: Path, earlier: list[Path], attic: Path) -> None:
    """Move the `earlier` files to `attic` and the `staged` ones into `out`, and undo it all on failure.

    It moves file by file, since `out` may be a mount point or the working directory.
    """
    for file in earlier:
        if file.name == CERTIFICATE and not (staged / file.relative_to(out)).exists():
            check_certificate_stays(file.parent)
    attic.mkdir()
    folders = sorted({parent for file in earlier for parent in file.parents if out in parent.parents}, reverse=True)
    new = [file for file in sorted(staged.rglob("*")) if not file.is_dir()]
    with ExitStack() as undo:
        for number, file in enumerate(earlier):
            file.rename(attic / str(number))
            undo.callback((attic / str(number)).rename, file)
        for file in new:
            if (target := out / file.relative_to(staged)).exists():
                raise WriteError(f"{target} is not part of the earlier result, and would be lost; move it away")
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
            undo.callback(target.rename, file)
        undo.pop_all()
    for folder in folders:
        if not any(folder.iterdir()):
            folder.rmdir()
        elif not (folder / MANIFEST).exists():  # only the user's files are left, and a later part may join them
            (folder / MANIFEST).touch()
