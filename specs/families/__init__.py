"""The artefacts that change intensities. Each family is one function, which `@family` registers."""

from specs.families import drawn, filters, patterns, voxels  # noqa: F401
from specs.families.registry import FAMILIES, Clean, FieldReader

__all__ = ["FAMILIES", "Clean", "FieldReader"]
