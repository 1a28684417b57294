"""Properties in VNN-LIB 1.0 and 2.0, and in our extension."""

import math
import re
from pathlib import Path

from specs.errors import SpecError
from specs.vnnlib.extension import HEADER, ExtendedSpec, parse_extension
from specs.vnnlib.parser import parse_property
from specs.vnnlib.property import Property
from specs.vnnlib.scanner import Scanner, read_text

__all__ = ["ExtendedSpec", "Property", "read_spec"]


def read_spec(path: Path | str, deadline: float = math.inf) -> Property | ExtendedSpec:
    """Read a VNN-LIB property or an extended spec. Raises `Expired` once `time.monotonic` passes the deadline."""
    path = Path(path)
    try:
        scanner = Scanner(read_text(path))
        if re.match(rf"\s*\(\s*{HEADER}\s", scanner.text):
            return parse_extension(scanner, path.parent)
        return parse_property(scanner, deadline)
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from None
