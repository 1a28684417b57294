"""Perturbations with a `?` for their strength, and the order in which strengths are tried."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specs.perturbations import phrases_of
from specs.phrase import Phrase
from unet_star.errors import InputError

PRECISION = 0.01  # the search stops once its two ends are this close, relative to the larger
_FINEST = 1e-6  # or relative to the whole range, for an answer near zero
_WIDENING = {"high", "eps", "strength", "degrees", "pixels", "percent", "contrast", "offset"}
_WHOLE = {"size", "corner", "slices", "channel", "order", "count", "shift"}
_BLANK = re.compile(r"(-?)\?(mm|%)?")


class Template:
    """Perturbations with a `?`, which give a set of inputs for each strength."""

    def __init__(self, steps: Sequence[Any]) -> None:
        """Parse perturbations in which `?` stands for the strength. Steps that are the user's own code stay as they
        are."""
        self.steps = list(steps)
        self._phrases = phrases_of([step for step in steps if isinstance(step, str)])
        self._blanks = [item for phrase in self._phrases for item in _blanks(phrase).items()]
        if not self._blanks:
            raise InputError('write ? for the value to search, as in "beam-hardening low=0 high=?"')
        for key, value in self._blanks:
            if not all(_BLANK.fullmatch(part) for part in value.split(",") if "?" in part):
                raise InputError(f"? stands for a whole number of a setting, not for a piece of {key}={value}")
        self.whole = any(key in _WHOLE and not value.endswith("mm") for key, value in self._blanks)
        # Whether the set of a strength holds the sets of all lower ones.
        self.nested = all(
            value == "-?" if key == "low" else key in _WIDENING and "-" not in value for key, value in self._blanks
        )

    def at(self, strength: float) -> list[Any]:
        def filled(blank: re.Match[str]) -> str:
            return repr(-strength if blank[1] else strength) + (blank[2] or "")

        texts = (
            phrase.text(**{key: _BLANK.sub(filled, value) for key, value in _blanks(phrase).items()})
            for phrase in self._phrases
        )
        return [next(texts) if isinstance(step, str) else step for step in self.steps]

    @property
    def start(self) -> float | None:
        """The fixed low end, if the strength is the high end of one perturbation's range."""
        return self._phrases[0].number("low") if len(self.steps) == 1 and self._blanks == [("high", "?")] else None

    def between(self, low: float, high: float) -> list[str]:
        """The perturbation's text with its range set from `low` to `high`."""
        (phrase,) = self._phrases
        return [phrase.text(low=repr(low), high=repr(high))]


def _blanks(phrase: Phrase) -> dict[str, str]:
    return {key: value for key, value in phrase.settings.items() if "?" in value and key != "file"}


@dataclass
class Bisection:
    """Closes in on the last proved and the first refuted strength. Undecided ones may lie between them."""

    low: float
    high: float
    whole: bool
    proved: float | None = None
    refuted: float | None = None
    undecided: tuple[float, ...] = ()

    def record(self, strength: float, outcome: str) -> None:
        if outcome == "proved":
            self.proved = strength
        elif outcome == "refuted":
            self.refuted = strength
        else:
            self.undecided += (strength,)

    def next(self) -> float | None:
        if self.proved is None and self.low not in (self.refuted, *self.undecided):
            return self.low
        if self.refuted == self.low or self.proved == self.high:
            return None
        if self.refuted is None and self.high not in self.undecided:
            return self.high
        bottom = self.low if self.proved is None else self.proved
        top = self.high if self.refuted is None else self.refuted
        marks = sorted([bottom, top, *(strength for strength in self.undecided if bottom <= strength <= top)])
        gaps = [(low, high) for low, high in (marks[:2], marks[-2:]) if not self._closed(low, high)]
        return self._middle(*max(gaps, key=lambda gap: gap[1] - gap[0])) if gaps else None

    def _closed(self, low: float, high: float) -> bool:
        enough = max(PRECISION * min(max(abs(low), abs(high)), self.high - self.low), _FINEST * (self.high - self.low))
        return high - low <= enough or not low < self._middle(low, high) < high

    def _middle(self, low: float, high: float) -> float:
        """The number with fewest digits near the middle."""
        middle = (low + high) / 2
        if self.whole:
            return middle // 1
        rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
        return next(value for value in rounded if abs(value - middle) <= (high - low) / 10)
