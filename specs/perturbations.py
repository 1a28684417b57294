"""From the texts of perturbations to the set of images that they allow."""

from collections.abc import Sequence

import numpy as np

from specs import geometry
from specs.affine_set import AffineSet
from specs.errors import SpecError
from specs.input_set import InputSet
from specs.intensity import INTENSITY
from specs.phrase import Phrase
from specs.steps import Step

WORDS = (*INTENSITY, *geometry.WORDS)


def parse_steps(image: np.ndarray, texts: Sequence[str]) -> list[Step | Phrase]:
    """The perturbations in order: a step for each change of intensity, and the bare phrase of each motion."""
    if image.ndim != 4 or not image.size:
        raise SpecError(f"an image is [channel, z, y, x] with at least one voxel; this one has shape {image.shape}")
    if not np.isfinite([image.min(), image.max()]).all():
        raise SpecError("the image holds NaN or infinity")
    phrases = [Phrase.parse(text, WORDS) for text in ([texts] if isinstance(texts, str) else texts)]
    return [INTENSITY[phrase.word](phrase, image) if phrase.word in INTENSITY else phrase for phrase in phrases]


def compose(image: np.ndarray, steps: Sequence[Step | Phrase], spacing: Sequence[float] = (1, 1, 1)) -> InputSet:
    """The set that the steps make of a clean image."""
    intensity = [step for step in steps if not isinstance(step, Phrase)]
    return AffineSet(image, intensity) if len(intensity) == len(steps) else geometry.moved(image, steps, spacing)


def perturb(image: np.ndarray, texts: Sequence[str], spacing: Sequence[float] = (1, 1, 1)) -> InputSet:
    """Every image that the perturbations, applied in order, make of a clean `[channel, z, y, x]` image."""
    return compose(image, parse_steps(image, texts), spacing)
