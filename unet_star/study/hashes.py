"""SHA-256 hashes of files and arrays, by which a result names its inputs."""

import hashlib
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np


class Named(TypedDict):
    """An input as a report names it. The name has no folder, since folders are often called after patients."""

    name: str
    sha256: str | None  # the file's hash; None for a folder or an object
    verified_sha256: NotRequired[str]  # a hash of its contents as they were used


def digest(content: Any) -> str:
    """The hash of bytes, or of a contiguous array's values."""
    return hashlib.sha256(content).hexdigest()


def digest_array(array: np.ndarray) -> str:
    """The hash of an array's values, their type and their shape."""
    hashed = hashlib.sha256(np.ascontiguousarray(array).data)
    hashed.update(f"{array.dtype} {array.shape}".encode())
    return hashed.hexdigest()


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def identify(source: object) -> Named:
    """The name and hash of a file, the name of a folder, or the name of a function or of an object's class."""
    if not isinstance(source, Path | str):
        return {"name": getattr(source, "__name__", type(source).__name__), "sha256": None}
    path = Path(source).absolute()
    return {"name": path.name, "sha256": None if path.is_dir() else digest_file(path)}


def identify_scan(source: object) -> Named:
    """The name and hash of a scan or mask. A folder is only called "DICOM series", since its name is often the
    patient's."""
    is_folder = isinstance(source, Path | str) and Path(source).is_dir()
    return {"name": "DICOM series", "sha256": None} if is_folder else identify(source)
