"""How a result was made, with no folder of the user's in it: folders are often named after patients."""

import os
import platform
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any

import unet_star
from specs import SpecError
from unet_star.options import Options
from unet_star.results.next_steps import ELIDED, command_line
from unet_star.results.reports import FORMAT, VERSION, Asked, DesignRecord, Provenance
from unet_star.revision import REVISION
from unet_star.study.identity import Inputs, identity_of
from unet_star.study.perturbation import texts_of

_FOR_REAL_RUNS = ("timeout", "workers", "device", "memory", "ray")  # the other options are the engine's


def provenance(options: Options, proves: bool = True) -> Provenance:
    versions = {"unet-star": unet_star.__version__, "python": platform.python_version()}
    for name in "onnx", "torch", "numpy":
        with suppress(metadata.PackageNotFoundError):  # assess runs without torch
            versions[name] = metadata.version(name)
    settings = {name: value for name, value in asdict(options).items() if name != "checkpoint"}
    words = command_line()
    return {
        "format": FORMAT,
        "version": VERSION,
        "revision": REVISION,
        "options": settings if proves else {name: settings[name] for name in _FOR_REAL_RUNS},
        "versions": versions | {"onnxruntime": sys.modules["onnxruntime"].__version__},
        "command": shlex.join(_elided_command(words)) if words else None,
    }


def asking(task: str, inputs: Inputs, options: Options, design: DesignRecord | None = None) -> Asked:
    """The part of a task's report that is known before any work."""
    known = provenance(options, proves=not task.startswith("assess"))
    asked: Any = {**known, "task": task, "inputs": inputs} | ({"design": design} if design else {})
    return asked | {"identity": identity_of(asked)}


def without_folders(message: str, paths: Iterable[object]) -> str:
    """A message with the folders above some paths left out."""
    given = [Path(path) for path in paths if isinstance(path, Path | str)]
    folders = {str(folder) for path in given for folder in (*path.parents, *path.absolute().parents) if folder.name}
    for folder in sorted(folders, key=len, reverse=True):
        message = message.replace(f"{folder}/", "")
    return message


def _elided_command(words: list[str]) -> Iterator[str]:
    yield from words[:2]
    for before, word in pairwise(words[1:]):
        option, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        yield option + equals + _elided(value, (option or before) == "--out")


def _elided(value: str, is_result: bool) -> str:
    """A command's argument with its folders replaced by a mark. The name of `--out` stays, if it has no folders."""
    has_folders = "/" in value.rstrip("/")
    if has_folders if is_result else value and os.path.isdir(value):  # noqa: PTH112  (a text may be too long for Path)
        return ELIDED
    if not has_folders:
        return value
    with suppress(SpecError):
        return texts_of([value])[0].replace("file=", f"file={ELIDED}")
    return ELIDED + PurePath(value).name
