"""Settings in a TOML file."""

import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from specs.phrase import suggestion
from unet_star.errors import InputError

_LONGEST = 65536  # bytes
# tomllib takes quadratic time over the parts of a dotted key, and Python will not print a very long number.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_LONG_WORD = re.compile(r"\b\w{300}")


def read_settings(path: Path, kind: str, version: int, known: Collection[str]) -> dict[str, Any]:
    """Read a TOML file of `known` settings. Its `format` must be at most `version`, and is left out of the result."""
    if path.stat().st_size > _LONGEST:
        raise InputError(f"{path.name} is not a {kind} file, which has at most {_LONGEST:,} bytes")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if _DEEP_KEY.search(text) or _LONG_WORD.search(text):
            raise ValueError("it has a key of over 32 dotted parts, or a word or number of 300 characters")
        settings = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not TOML in UTF-8: {error}") from error
    if not settings:
        raise InputError(f"{path.name} states no {kind}")
    if (found := settings.pop("format", version)) not in range(1, version + 1):
        raise InputError(f"{path.name} has format {found!r}; this version of unet-star reads up to format {version}")
    check_keys(settings, known, path.name)
    return settings


def check_keys(settings: dict[str, Any], known: Collection[str], where: str) -> None:
    for key in settings:
        if key not in known:
            raise InputError(f"{where}: unknown setting {key!r}; {suggestion(key, known)}")
