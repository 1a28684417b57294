"""Checkpoints and settings, read as data."""

import hashlib
import importlib
import json
import pickle
import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from unet_star.errors import InputError, is_out_of_memory, one_line

LONGEST_SETTINGS = 2**22  # bytes
SAFE_TORCH = "2.6"  # before it, `weights_only` could be made to run code (CVE-2025-32434)


def extra(module: str, name: str) -> ModuleType:
    """Import a module of the optional dependencies `unet-star[name]`, or say how to install them."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this model needs {error.name}: pip install 'unet-star[{name}]'") from error
    except AttributeError as error:  # it uses a name that another package no longer has
        cause = f"{module} does not fit the installed packages ({one_line(error)})"
        raise InputError(f"{cause}: pip install 'unet-star[{name}]'") from error


def read_settings(path: Path) -> dict[str, Any]:
    """Read a JSON or YAML file of settings as a dict, within a limit on its size."""
    if path.stat().st_size > LONGEST_SETTINGS:
        raise InputError(f"{path} has more than {LONGEST_SETTINGS:,} bytes")
    yaml = None if path.suffix == ".json" else extra("yaml", "monai")
    malformed = yaml.YAMLError if yaml else json.JSONDecodeError
    try:
        settings = (yaml.safe_load if yaml else json.loads)(path.read_bytes())
    except (ValueError, RecursionError, malformed) as error:
        raise InputError(f"{path} is not {'YAML' if yaml else 'JSON'}: {one_line(error)}") from error
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings by name")
    return settings


def read_checkpoint(path: Path) -> Any:
    """Load a torch checkpoint without running code. It may hold only tensors, plain Python values and NumPy's
    numbers."""
    import torch

    if torch.__version__ < SAFE_TORCH:
        raise InputError(f"reading {path.name} safely needs torch {SAFE_TORCH} or later")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise InputError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
    builders = np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]
    names = [(f, f"numpy.{core}.multiarray.{f.__name__}") for f in builders for core in ("core", "_core")]  # type: ignore[union-attr]
    allowed: list[Any] = [*names, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in many ways
        if is_out_of_memory(error):
            raise
        found = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        if found:
            raise InputError(f"{path} refers to {found[1]}, which would run code; save the weights alone") from error
        raise InputError(f"{path} is damaged, or is not a checkpoint of plain weights") from error


@dataclass(eq=False)
class StoredWeights:
    """One network's weights in a checkpoint, which is read when they are first needed."""

    path: Path
    key: str | None = None  # under which the checkpoint may hold them

    @property
    def bytes(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0

    @cached_property
    def tensors(self) -> dict[str, Any]:
        import torch

        checkpoint = read_checkpoint(self.path)
        found = checkpoint.get(self.key, checkpoint) if isinstance(checkpoint, dict) else None
        if not (isinstance(found, dict) and all(map(torch.is_tensor, found.values()))):
            raise InputError(f"{self.path} holds no weights by name{f' under {self.key!r}' if self.key else ''}")
        return {name: tensor.detach() for name, tensor in found.items()}

    def given_to(self, network: Any) -> Any:
        """Load these weights into a network, and return it in float32. Every weight must be given, and used."""
        try:
            network.load_state_dict(self.tensors, assign=True)
        except (RuntimeError, TypeError, AttributeError) as error:
            cause = one_line(error)[:300]
            raise InputError(f"{self.path} does not fit the network that is described: {cause}") from error
        return network.float()


def digest_weights(tensors: dict[str, Any]) -> bytes:
    """The SHA-256 of the tensors' names, shapes and values. One that nnU-Net stores under several names is read
    once."""
    whole = hashlib.sha256()
    seen: dict[tuple[Any, ...], bytes] = {}
    for name, tensor in sorted(tensors.items()):
        if (place := (tensor.data_ptr(), tensor.shape, tensor.stride())) not in seen:
            seen[place] = hashlib.sha256(tensor.float().contiguous().numpy().ravel()).digest()
        whole.update(f"{name} {list(tensor.shape)}".encode() + seen[place])
    return whole.digest()
