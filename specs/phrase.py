"""The text of a perturbation: a word, then `key=value` settings."""

import difflib
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from specs.errors import SpecError

LONGEST = 1000  # characters
LARGEST = 1e30  # float32 ends near 3e38
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
# A file's name may hold spaces and commas: it is quoted, or runs up to the next setting.
_FILE = re.compile(r"""\sfile\s*=\s*(?:"([^"]+)"|'([^']+)'|(?!\w+=[-+.\d?]+(?:\s|$))(\S.*?))(?=\s+\w+\s*=|\s*$)""")


def suggestion(word: str, known: Collection[str]) -> str:
    """A hint for a misspelt word, to end an error message: the closest `known` word, or else the list of them."""
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean '{close[0]}'?" if close else f"expected one of {', '.join(known)}"


@dataclass(frozen=True)
class Phrase:
    """One perturbation's parsed text, with methods that read and check its settings."""

    word: str
    settings: dict[str, str]

    @classmethod
    def parse(cls, text: str, words: Collection[str]) -> "Phrase":
        if len(text) > LONGEST:
            raise SpecError(f"a perturbation has at most {LONGEST} characters; this one has {len(text)}")
        files = [f"file={''.join(names)}" for names in _FILE.findall(text)]
        word, *items = re.sub(r" ?([=,]) ?", r"\1", " ".join(_FILE.sub("", text).split())).split(" ")
        if word not in words:
            raise SpecError(f"unknown perturbation {word!r}; {suggestion(word, words)}")
        phrase = cls(word, {})
        for item in *files, *items:
            key, _, value = item.partition("=")
            if not key or not value:
                raise phrase.error(f"expected key=value, found {item!r}")
            if key in phrase.settings:
                raise phrase.error(f"{key} is given twice")
            phrase.settings[key] = value
        return phrase

    def text(self, **settings: str) -> str:
        """The phrase as text again, with the given `settings` replaced or added."""
        items = (self.settings | settings).items()
        quoted = (f'{key}="{value}"' if re.search(r"\s|^'", value) else f"{key}={value}" for key, value in items)
        return " ".join([self.word, *quoted])

    def error(self, cause: str) -> SpecError:
        return SpecError(f"{self.word}: {cause}")

    def expect(self, *required: str, optional: Collection[str] = ()) -> None:
        """Refuse settings that are unknown or missing."""
        known = [*required, *optional]
        for key in self.settings:
            if key not in known:
                raise self.error(f"unknown setting {key!r}; {suggestion(key, known)}")
        if missing := [f"{key}=" for key in required if key not in self.settings]:
            raise self.error(f"needs {' and '.join(missing)}")

    def numbers(self, key: str, *counts: int) -> list[float]:
        """Parse setting `key` as finite numbers with commas between. Their count must be one of `counts`."""
        text = self.settings[key]
        parts = text.split(",")
        if len(parts) not in counts:
            wanted = "one number" if counts == (1,) else f"{' or '.join(map(str, counts))} numbers with commas between"
            raise self.error(f"{key} takes {wanted}, found {text!r}")
        values = [float(part) if _NUMBER.fullmatch(part) else math.nan for part in parts]
        if not all(abs(value) <= LARGEST for value in values):
            raise self.error(f"{key} must be a finite number, at most {LARGEST:g} in size, found {text!r}")
        return values

    def number(self, key: str) -> float:
        return self.numbers(key, 1)[0]

    def without(self, key: str, unit: str) -> "Phrase":
        """A copy of the phrase with the suffix `unit` removed from each number of setting `key`."""
        numbers = (part.removesuffix(unit) for part in self.settings[key].split(","))
        return Phrase(self.word, self.settings | {key: ",".join(numbers)})

    def magnitudes(self, key: str, *counts: int) -> list[float]:
        if min(values := self.numbers(key, *counts)) < 0:
            raise self.error(f"{key} must not be negative, found {self.settings[key]}")
        return values

    def magnitude(self, key: str) -> float:
        return self.magnitudes(key, 1)[0]

    def lengths(self, key: str, spacing: Sequence[float] | None, *counts: int) -> tuple[float, ...]:
        """Parse setting `key` as lengths in voxels or in `mm`, and return them in voxels.

        One length serves for z, y and x.
        """
        text = self.settings[key]
        sizes = self.without(key, "mm").magnitudes(key, *(counts or (1,)))
        in_mm = {part.endswith("mm") for part, size in zip(text.split(","), sizes, strict=True) if size}
        if len(in_mm) > 1:
            raise self.error(f"{key}={text} mixes mm with voxels; end each length in mm, or none")
        sizes *= 3 if len(sizes) == 1 else 1
        if not any(in_mm):
            return tuple(sizes)
        if not spacing:
            raise self.error(f"{key}={text} needs the size of a voxel; give --spacing, or a length in voxels")
        return tuple(size / side for size, side in zip(sizes, spacing, strict=False))

    def voxels(self, key: str, spacing: Sequence[float] | None) -> tuple[int, ...]:
        """Parse setting `key` as one length, in whole voxels along z, y and x. One in mm is rounded, but not to 0."""
        if not self.settings[key].endswith("mm"):
            self.integers(key, 1)
        return tuple(max(math.floor(size + 0.5), int(size > 0)) for size in self.lengths(key, spacing))

    def count(self, key: str, most: int) -> int:
        """Parse setting `key` as a whole number from 1 to `most`. It is 1 if the setting is absent."""
        (value,) = self.integers(key, 1) if key in self.settings else (1,)
        if not 1 <= value <= most:
            raise self.error(f"{key} must be from 1 to {most}, found {self.settings[key]}")
        return value

    def integers(self, key: str, *counts: int) -> list[int]:
        values = self.numbers(key, *counts)
        if not all(value.is_integer() for value in values):
            raise self.error(f"{key} takes whole numbers, found {self.settings[key]!r}")
        return [int(value) for value in values]

    def interval(self) -> tuple[float, float]:
        low, high = self.number("low"), self.number("high")
        if low > high:
            raise self.error(f"low={self.settings['low']} is above high={self.settings['high']}")
        return low, high

    def channels(self, count: int) -> slice:
        """The channel that `channel=` names, or all of them."""
        if "channel" not in self.settings:
            return slice(0, count)
        (channel,) = self.integers("channel", 1)
        if not 0 <= channel < count:
            raise self.error(f"channel={channel} is outside the image, whose channels are 0 to {count - 1}")
        return slice(channel, channel + 1)
