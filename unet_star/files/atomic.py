"""Writing that either finishes or leaves everything as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from unet_star.errors import InputError

MANIFEST = ".unet-star"  # marks a result folder, and lists the entries that are ours to replace
_STAGING = ".unet-star-"
_MADE_LATER = "report.html"  # would be stale beside a new result


def check_destination(out: Path | str, force: bool = False) -> None:
    """Refuse now what `result_folder` would refuse after the work."""
    _replaceable(Path(out), force)
    with _scratch(Path(out)):
        pass


@contextmanager
def result_folder(out: Path | str, force: bool = False) -> Iterator[Path]:
    """Yield an empty folder whose contents appear at `out` if the block succeeds.

    `force` replaces an earlier result, and never a file that someone else put there.
    """
    out = Path(out)
    _replaceable(out, force)
    with _scratch(out) as scratch:
        staged = scratch / "new"
        staged.mkdir()
        yield staged
        (staged / MANIFEST).write_text("\n".join(sorted(entry.name for entry in staged.iterdir())), encoding="utf-8")
        if out.exists():
            _swap(staged, out, _replaceable(out, force), scratch / "old")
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


@contextmanager
def _scratch(near: Path) -> Iterator[Path]:
    """A temporary folder on the file system of `near`, so that renaming works."""
    home = next(folder for folder in (near.absolute(), *near.absolute().parents) if folder.exists())
    try:
        scratch = TemporaryDirectory(prefix=_STAGING, dir=home)
    except OSError as error:
        raise InputError(f"cannot write to {home}: {error.strerror}") from error
    with scratch as name:
        yield Path(name)


def _replaceable(out: Path, force: bool) -> list[Path]:
    """The entries of `out` that belong to an earlier result."""
    if not out.exists():
        return []
    if not out.is_dir():
        raise InputError(f"{out} is a file; --out needs a folder")
    entries = [entry for entry in out.iterdir() if not entry.name.startswith(_STAGING)]
    if not entries:
        return []
    if not (out / MANIFEST).is_file():
        raise InputError(f"{out} holds files and is not a result folder, which is all that --force replaces")
    if not force:
        raise InputError(f"{out} already holds a result; give --force to replace it")
    ours = {MANIFEST, _MADE_LATER, *(out / MANIFEST).read_text(encoding="utf-8").splitlines()}
    return [entry for entry in entries if entry.name in ours]


def _swap(staged: Path, out: Path, earlier: list[Path], attic: Path) -> None:
    """Move entry by entry, since `out` may be a mount point or the working directory; undo it all on failure."""
    attic.mkdir()
    moves = [(entry, attic / entry.name) for entry in earlier] + [(new, out / new.name) for new in staged.iterdir()]
    with ExitStack() as undo:
        for source, target in moves:
            if target.exists():
                raise InputError(f"{target} is not part of the earlier result, and would be lost; move it away")
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
