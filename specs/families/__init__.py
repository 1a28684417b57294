"""The artefacts that change intensities. Each family is one function, which `@family` registers."""

from specs.families import patterns, filters, voxels, drawn, contrast, acquisition  # noqa: F401, I001  (in the manual's order)
from specs.families.registry import FAMILIES, CleanImage, FieldReader

__all__ = ["FAMILIES", "CleanImage", "FieldReader"]
