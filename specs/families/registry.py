"""The one list of families. The parser, the manual's table and its pictures all read it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from specs.geometry.mesh import Stage
from specs.phrase import Phrase
from specs.steps import ArtefactStep

FieldReader = Callable[[str], np.ndarray]  # from a file's name, as it was typed, to an array on the image's grid


@dataclass(frozen=True, eq=False)
class CleanImage:
    """The clean image, its voxel spacing and a reader of field files: what a family needs to build its perturbation."""

    image: np.ndarray  # [channel, z, y, x]
    spacing: Sequence[float] | None = None  # mm
    read_field: FieldReader | None = None

    def channels(self, phrase: Phrase) -> slice:
        return phrase.channels(len(self.image))

    def levels(self, phrase: Phrase, key: str) -> np.ndarray:
        """The intensity that setting `key` gives each chosen channel: a number, its least for `min`, or else 0."""
        volumes = self.image[self.channels(phrase)]
        if phrase.settings.get(key) == "min":
            return volumes.min((1, 2, 3)).astype(np.float64)
        return np.full(len(volumes), phrase.number(key) if key in phrase.settings else 0.0)

    def no_signal(self, phrase: Phrase) -> np.ndarray:
        """The intensity that means no signal in each chosen channel, from `zero=`. Negative images must give it."""
        if "zero" not in phrase.settings and (least := self.image[self.channels(phrase)].min()) < 0:
            raise phrase.error(
                f"a magnitude is never negative, but the image goes down to {least:g}; give zero=, the value that "
                "stands for no signal"
            )
        return self.levels(phrase, "zero")

    def axis(self, phrase: Phrase, default: str) -> int:
        """The axis that `axis=` names, or else the `default`, as 0, 1 or 2 for z, y or x."""
        if (name := phrase.settings.get("axis", default)) not in ("z", "y", "x"):
            raise phrase.error(f"axis must be z, y or x, found {name!r}")
        return "zyx".index(name)


class Drawn(Protocol):
    """A random perturbation that can be drawn, but has no enclosure and so no proof."""

    @property
    def parameters(self) -> int:
        """The number of its bounded parameters, each of which is drawn from 0 to 1."""

    @property
    def has_range(self) -> bool:
        """Whether its bounded parameters have any effect."""

    @property
    def is_noisy(self) -> bool:
        """Whether it has randomness beyond its bounded parameters."""

    def draw(self, image: np.ndarray, point: np.ndarray, random: np.random.Generator) -> None:
        """Perturb a float64 image in place."""


@dataclass(frozen=True)
class Family:
    """One kind of artefact: the function that builds it from a phrase, and its entry in the manual."""

    build: Callable[[Phrase, CleanImage], ArtefactStep | Stage | Drawn]
    usage: str  # the word and its settings, with brackets around optional ones; all take `channel=` too
    example: str  # settings that show well on a CT slice of 128 x 128 voxels in HU
    usual: str  # a realistic strength, with its source
    unprovable: str  # why only `assess` takes this family; empty if proofs take it too

    @property
    def word(self) -> str:
        return self.usage.split()[0]

    @property
    def meaning(self) -> str:
        return " ".join(inspect.cleandoc(self.build.__doc__ or "").split())

    def of(self, phrase: Phrase, clean: CleanImage) -> ArtefactStep | Stage | Drawn:
        keys = [item.partition("=")[0] for item in self.usage.split()[1:]]
        optional = [key[1:] for key in keys if key.startswith("[")]
        phrase.expect(*(key for key in keys if not key.startswith("[")), optional=[*optional, "channel"])
        return self.build(phrase, clean)


FAMILIES: dict[str, Family] = {}
Builder = TypeVar("Builder", bound=Callable[[Phrase, CleanImage], ArtefactStep | Stage | Drawn])


def family(usage: str, *, example: str, usual: str = "", unprovable: str = "") -> Callable[[Builder], Builder]:
    """A decorator that registers a function as a family of perturbations.

    Its docstring is its definition in the manual.
    """

    def register(build: Builder) -> Builder:
        entry = Family(build, usage, example, usual, unprovable)
        FAMILIES[entry.word] = entry
        return build

    return register
