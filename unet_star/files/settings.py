"""Settings in a TOML file."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from specs.phrase import suggestion
from unet_star.errors import InputError

_LONGEST = 65536  # bytes


def read_settings(path: Path, kind: str, version: int, known: Collection[str]) -> dict[str, Any]:
    """Without `format`, which must be this version if it is given."""
    if path.stat().st_size > _LONGEST:
        raise InputError(f"{path} is not a {kind} file, which has at most {_LONGEST:,} bytes")
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error
    if not settings:
        raise InputError(f"{path} states no {kind}")
    if (found := settings.pop("format", version)) != version:
        raise InputError(f"{path} has format {found!r}; this version of unet-star reads format {version}")
    check_keys(settings, known, str(path))
    return settings


def check_keys(settings: dict[str, Any], known: Collection[str], where: str) -> None:
    for key in settings:
        if key not in known:
            raise InputError(f"{where}: unknown setting {key!r}; {suggestion(key, known)}")
