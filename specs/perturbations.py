"""From the texts of perturbations to the set of images that they allow."""

from collections.abc import Mapping, Sequence

import numpy as np

from specs import geometry
from specs.errors import SpecError
from specs.families import FAMILIES, CleanImage, FieldReader
from specs.geometry.mesh import Stage
from specs.input_set import InputSet
from specs.intensity_set import IntensitySet
from specs.phrase import Phrase
from specs.steps import ArtefactStep

WORDS = (*FAMILIES, *geometry.WORDS)
# The settings whose numbers each stand for a range from minus to plus that number.
_SYMMETRIC = {"eps", "strength", "degrees", "pixels", "percent", "contrast", "offset"}


def phrases_of(texts: str | Sequence[str]) -> list[Phrase]:
    return [Phrase.parse(text, WORDS) for text in ([texts] if isinstance(texts, str) else texts)]


def parse_phrases(image: np.ndarray, texts: Sequence[str]) -> list[Phrase]:
    if image.ndim != 4 or not image.size:
        raise SpecError(f"an image is [channel, z, y, x] with at least one voxel; this one has shape {image.shape}")
    if not np.isfinite([image.min(), image.max()]).all():
        raise SpecError("the image holds NaN or infinity")
    return phrases_of(texts)


def unprovable(phrase: Phrase) -> str:
    """The reason why a perturbation cannot be proved and needs `assess`, or an empty text if it can be proved."""
    return FAMILIES[phrase.word].unprovable if phrase.word in FAMILIES else ""


def step_of(phrase: Phrase, clean: CleanImage) -> ArtefactStep | Stage | Phrase:
    """Build a parsed perturbation: a step for a linear change of intensity, or a stage for any other.

    A geometric phrase is returned as it is. One that cannot be proved raises `SpecError`.
    """
    if cause := unprovable(phrase):
        raise phrase.error(f"{cause}; assess gives a statistical guarantee")
    step = FAMILIES[phrase.word].of(phrase, clean) if phrase.word in FAMILIES else phrase
    assert isinstance(step, ArtefactStep | Stage | Phrase)
    return step


def parse_steps(clean: CleanImage, texts: Sequence[str]) -> list[ArtefactStep | Stage | Phrase]:
    return [step_of(phrase, clean) for phrase in parse_phrases(clean.image, texts)]


def compose(clean: CleanImage, steps: Sequence[ArtefactStep | Stage | Phrase]) -> InputSet:
    """The set that the steps make of a clean image."""
    intensity = [step for step in steps if isinstance(step, ArtefactStep)]
    if len(intensity) == len(steps):
        return IntensitySet(clean.image, intensity)
    return geometry.moved(clean.image, steps, clean.spacing)


def perturb(
    image: np.ndarray,
    texts: Sequence[str],
    spacing: Sequence[float] | None = None,
    read_field: FieldReader | None = None,
) -> InputSet:
    """Every image that the perturbations, applied in order, make of a clean `[channel, z, y, x]` image."""
    clean = CleanImage(image, spacing, read_field)
    return compose(clean, parse_steps(clean, texts))


def field_files(texts: Sequence[str]) -> list[str]:
    """The distinct files that the perturbations name, in order."""
    fields = (phrase.settings for phrase in phrases_of(texts) if phrase.word == "field")
    return list(dict.fromkeys(settings["file"] for settings in fields if "file" in settings))


def with_files(texts: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """The perturbations' texts with each `file=` replaced by its entry in `names`."""
    pairs = zip(texts, phrases_of(texts), strict=True)
    return [one.text(file=names[one.settings["file"]]) if "file" in one.settings else text for text, one in pairs]


def strength_range(texts: Sequence[str]) -> tuple[float, float] | None:
    """The range of the perturbations' one varying strength, in the user's units; None unless exactly one varies."""
    ranges = []
    for phrase in phrases_of(texts):
        if "high" in phrase.settings:
            ranges.append(phrase.interval())
        for key in phrase.settings.keys() & _SYMMETRIC:
            sizes = phrase.without(key, "mm").numbers(key, 1, 2, 3)
            ranges += [(0 if phrase.word == "darkening" else -size, size) for size in sizes]
    moving = [(low, high) for low, high in ranges if low < high]
    return moving[0] if len(moving) == 1 else None
