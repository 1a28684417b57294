"""SimpleITK, loaded on first use: it takes time and 100 MB that an array does not need."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # tools that look through all modules ask for these
        raise AttributeError(name)
    return getattr(import_module("SimpleITK"), name)
