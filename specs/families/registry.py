"""The one list of families. The parser, the manual's table and its pictures all read it."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from specs.phrase import Phrase
from specs.steps import Step

FieldReader = Callable[[str], np.ndarray]  # from a file's name, as it was typed, to an array on the image's grid


@dataclass(frozen=True, eq=False)
class Clean:
    """What a family may know beside its phrase."""

    image: np.ndarray  # [channel, z, y, x]
    spacing: Sequence[float] | None = None  # mm
    read_field: FieldReader | None = None

    def channels(self, phrase: Phrase) -> slice:
        return phrase.channels(len(self.image))

    def levels(self, phrase: Phrase, key: str) -> np.ndarray:
        """For each chosen channel: an intensity that is 0 unless given, or with `min` the channel's least."""
        volumes = self.image[self.channels(phrase)]
        if phrase.settings.get(key) == "min":
            return volumes.min((1, 2, 3)).astype(np.float64)
        return np.full(len(volumes), phrase.number(key) if key in phrase.settings else 0.0)


class Drawn(Protocol):
    """A change that has a distribution but no enclosure."""

    def draw(self, image: np.ndarray, random: np.random.Generator) -> None:
        """Perturb a float64 image in place."""


@dataclass(frozen=True)
class Family:
    build: Callable[[Phrase, Clean], Step | Drawn]
    usage: str  # the word and its settings, with brackets around optional ones; all take `channel=` too
    example: str  # settings that show well on a CT slice of 128 x 128 voxels in HU
    usual: str  # a realistic strength, with its source
    unprovable: str  # why only `assess` takes it, if so

    @property
    def word(self) -> str:
        return self.usage.split()[0]

    @property
    def meaning(self) -> str:
        return " ".join(inspect.cleandoc(self.build.__doc__ or "").split())

    def of(self, phrase: Phrase, clean: Clean) -> Step | Drawn:
        keys = [item.partition("=")[0] for item in self.usage.split()[1:]]
        optional = [key[1:] for key in keys if key.startswith("[")]
        phrase.expect(*(key for key in keys if not key.startswith("[")), optional=[*optional, "channel"])
        return self.build(phrase, clean)


FAMILIES: dict[str, Family] = {}
Builder = TypeVar("Builder", bound=Callable[[Phrase, Clean], Step | Drawn])


def family(usage: str, *, example: str, usual: str = "", unprovable: str = "") -> Callable[[Builder], Builder]:
    """Register a function. Its docstring is its definition in the manual."""

    def register(build: Builder) -> Builder:
        entry = Family(build, usage, example, usual, unprovable)
        FAMILIES[entry.word] = entry
        return build

    return register
