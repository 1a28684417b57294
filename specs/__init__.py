"""Perturbations and properties. Nothing here knows of networks."""

from specs.errors import SpecError
from specs.perturbations import perturb

__all__ = ["SpecError", "perturb"]
