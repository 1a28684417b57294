"""From the texts of perturbations to the set of images that they allow."""

from collections.abc import Sequence

import numpy as np

from specs import geometry
from specs.affine_set import AffineSet
from specs.errors import SpecError
from specs.input_set import InputSet
from specs.intensity import INTENSITY
from specs.phrase import Phrase
from specs.random_noise import UNBOUNDED
from specs.steps import Step

WORDS = (*INTENSITY, *geometry.WORDS, *UNBOUNDED)


def parse_phrases(image: np.ndarray, texts: Sequence[str]) -> list[Phrase]:
    if image.ndim != 4 or not image.size:
        raise SpecError(f"an image is [channel, z, y, x] with at least one voxel; this one has shape {image.shape}")
    if not np.isfinite([image.min(), image.max()]).all():
        raise SpecError("the image holds NaN or infinity")
    return [Phrase.parse(text, WORDS) for text in ([texts] if isinstance(texts, str) else texts)]


def step_of(phrase: Phrase, image: np.ndarray) -> Step | Phrase:
    """A step for a change of intensity, and the bare phrase of a motion."""
    if phrase.word in UNBOUNDED:
        raise phrase.error("it has no bound, so nothing holds for every input; assess gives a statistical guarantee")
    return INTENSITY[phrase.word](phrase, image) if phrase.word in INTENSITY else phrase


def parse_steps(image: np.ndarray, texts: Sequence[str]) -> list[Step | Phrase]:
    return [step_of(phrase, image) for phrase in parse_phrases(image, texts)]


def compose(image: np.ndarray, steps: Sequence[Step | Phrase], spacing: Sequence[float] = (1, 1, 1)) -> InputSet:
    """The set that the steps make of a clean image."""
    intensity = [step for step in steps if not isinstance(step, Phrase)]
    return AffineSet(image, intensity) if len(intensity) == len(steps) else geometry.moved(image, steps, spacing)


def perturb(image: np.ndarray, texts: Sequence[str], spacing: Sequence[float] = (1, 1, 1)) -> InputSet:
    """Every image that the perturbations, applied in order, make of a clean `[channel, z, y, x]` image."""
    return compose(image, parse_steps(image, texts), spacing)
