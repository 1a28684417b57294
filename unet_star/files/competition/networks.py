"""The competition's ONNX field: one path, or since 2026 a list such as `[('f', 'a.onnx'), ('g', 'b.onnx')]`."""

import ast
import re
from collections.abc import Callable
from pathlib import Path

from unet_star.errors import InputError

LONGEST = 2**16  # characters of a list

Models = Path | dict[str, Path]


def read_networks(field: str, locate: Callable[[str], Path] = Path) -> Models:
    """Parse an instance's ONNX field into one model's path, or a path for each named network."""
    if not re.match(r"\s*\[\s*[(\[]\s*['\"]", field):
        return locate(field)
    try:
        pairs = [(name, path) for name, path in ast.literal_eval(field.strip() if len(field) <= LONGEST else "")]
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        pairs = []
    if not pairs or not all(isinstance(word, str) for pair in pairs for word in pair) or len(dict(pairs)) < len(pairs):
        raise InputError(f"expected [('NAME', 'MODEL'), ...] with each name once, found {field[:200]}")
    return {name: locate(path) for name, path in pairs}


def files_of(models: Models) -> list[Path]:
    return list(models.values()) if isinstance(models, dict) else [models]


def as_field(models: Models, locate: Callable[[Path], Path] = Path) -> str:
    if isinstance(models, dict):
        return repr([(name, str(locate(path))) for name, path in models.items()])
    return str(locate(models))
