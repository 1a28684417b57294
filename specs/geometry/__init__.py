"""Rotation, translation, scale, shear, brightness and contrast, alone or with the intensity steps."""

from specs.geometry.describe import describe
from specs.geometry.moved_set import CONSTRAINTS, DEFAULT_RANK, Constraints, MovedSet
from specs.geometry.words import WORDS, moved

__all__ = ["CONSTRAINTS", "DEFAULT_RANK", "WORDS", "Constraints", "MovedSet", "describe", "moved"]
