"""Perturbations as a distribution: bounded parameters are uniform and independent, and noise follows its own law."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from specs.families import FAMILIES, Clean, FieldReader
from specs.families.registry import Drawn
from specs.geometry.mesh import Stage
from specs.geometry.motion import Motion
from specs.geometry.words import stages_of
from specs.perturbations import parse_phrases, step_of, unprovable


@dataclass(frozen=True, eq=False)
class Member:
    image: np.ndarray  # float64 [channel, z, y, x]
    motions: tuple[tuple[Motion, np.ndarray], ...]  # each with its parameters

    def moved(self, labels: np.ndarray) -> np.ndarray:
        """The clean image's `[z, y, x]` labels, carried along with the anatomy."""
        for motion, point in self.motions:
            labels = motion.expected_labels(labels, point, point).astype(labels.dtype)
        return labels


class Distribution:
    """Picklable. Unlike an `InputSet` it needs no enclosure, so the image may have any size."""

    def __init__(
        self,
        image: np.ndarray,
        texts: Sequence[str],
        spacing: Sequence[float] | None = None,
        read_field: FieldReader | None = None,
    ) -> None:
        self.image, self.stages, clean = image, list[Stage | Drawn](), Clean(image, spacing, read_field)
        for is_drawn, run in itertools.groupby(parse_phrases(image, texts), lambda one: bool(unprovable(one))):
            if is_drawn:
                self.stages += [cast(Drawn, FAMILIES[phrase.word].of(phrase, clean)) for phrase in run]
            else:
                self.stages += stages_of(image, [step_of(phrase, clean) for phrase in run], spacing)

    @property
    def moves(self) -> bool:
        return any(isinstance(stage, Motion) for stage in self.stages)

    def draw(self, seed: int, index: int) -> Member:
        """Each index has a stream of its own, which is independent of all others."""
        random = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index,)))
        image, motions = np.array(self.image, np.float64, order="C"), []
        for stage in self.stages:
            if not isinstance(stage, Stage):
                stage.draw(image, random)
                continue
            image = stage.apply(image, point := random.random(stage.parameters))
            if isinstance(stage, Motion):
                motions.append((stage, point))
        return Member(image, tuple(motions))
