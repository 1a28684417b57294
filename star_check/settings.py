"""The text of a perturbation: a word, then `key=value` settings. What could be read in two ways is refused."""

import re
from typing import Any

import numpy as np

from star_check.maps import Array, Rejected, require

NUMBER = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
LONGEST, LARGEST = 1000, 1e30  # characters in a text, and the size of a number
KEYS = {  # those in brackets may be left out, as may `channel`
    "darkening": "threshold eps",
    "patch": "corner size low high",
    "noise": "eps",
    "offset": "low high",
    "beam-hardening": "low high [slices]",
    "ring": "low high [radius] [width] [centre] [slices]",
    "streak": "low high [angle] [count] [width] [through] [slices]",
    "field": "file low high",
    "gain": "low high [about]",
    "blur": "sigma low high",
    "bias-field": "strength [order] [zero]",
    "ghosting": "low high [axis] [shift] [zero]",
    "slice-thickness": "mm low high",
    "anisotropy": "factor low high [axis]",
}
# A file's name is quoted, or runs up to the next setting; it then has no `=`. Other values have spaces only at commas.
FILE = re.compile(r"""\s+(file)\s*=\s*(?:"([^"]+)"|'([^']+)'|([^\s"'=][^=]*?))(?=\s+\w+\s*=|$)""")
SETTING = re.compile(r"\s+(?!file)([a-z]+)\s*=\s*([^\s=,]+(?:\s*,\s*[^\s=,]+)*)")


class Settings:
    """`spacing` is a voxel's size in mm, if it is known."""

    def __init__(self, text: str, spacing: list[float] | None) -> None:
        require(len(text) <= LONGEST and text.strip(), f"a perturbation has from 1 to {LONGEST} characters")
        self.word = text.split()[0]
        self.spacing = spacing
        self.values: dict[str, str] = {}
        require(self.word in KEYS, f"the perturbation {self.word!r} is out of scope: it is not known, or not linear")
        keys = [*KEYS[self.word].split(), "[channel]"]
        rest = text.strip().removeprefix(self.word)
        while found := FILE.match(rest) or SETTING.match(rest):
            key, *value = found.groups("")
            self.need(key in keys or f"[{key}]" in keys, key, "is not known")
            self.need(key not in self.values, key, "is given twice")
            self.values[key] = "".join(value)
            rest = rest[found.end() :]
        if rest:
            raise Rejected(f"{self.word}: expected key=value, found {rest.strip()[:60]!r}")
        for key in keys:
            self.need(key in self.values or key.startswith("["), key, "is missing")

    def need(self, condition: Any, key: str, fault: str = "is out of range") -> None:
        require(np.all(condition), f"{self.word}: {key} {fault}")

    def numbers(self, key: str, default: Any = (), counts: tuple[int, ...] = (1,), unit: str = "") -> Array:
        if key not in self.values:
            return np.array(default, float, ndmin=1)
        parts = [part.strip().removesuffix(unit) for part in self.values[key].split(",")]
        self.need(len(parts) in counts and all(re.fullmatch(NUMBER, part) for part in parts), key, "cannot be read")
        self.need(abs(values := np.array(parts, float)) <= LARGEST, key)
        return values

    def number(self, key: str, default: float = 0, least: float = -LARGEST) -> float:
        (value,) = self.numbers(key, default)
        self.need(value >= least, key)
        return value

    def integers(self, key: str, allowed: range, default: Any = (), counts: tuple[int, ...] = (1,)) -> Array:
        values = self.numbers(key, default, counts)
        self.need((values % 1 == 0) & (allowed.start <= values) & (values < allowed.stop), key)
        return values.astype(int)

    def axis(self, default: str) -> int:
        self.need((name := self.values.get("axis", default)) in ("z", "y", "x"), "axis")
        return 1 + "zyx".index(name)

    def interval(self) -> tuple[float, float]:
        return self.number("low"), self.number("high", least=self.number("low"))

    def lengths(self, key: str, default: float = 0, counts: tuple[int, ...] = (1,)) -> Array:
        """In voxels along z, y and x. Those that are not 0 all end in `mm`, or none does."""
        values = self.numbers(key, default, counts, "mm")
        in_mm = np.array([part.strip().endswith("mm") for part in self.values.get(key, "").split(",")])[values != 0]
        self.need(values >= 0, key)
        self.need(not in_mm.any() or (in_mm.all() and bool(self.spacing)), key, "mixes units, or has no spacing")
        return values / np.array(self.spacing if in_mm.any() else [1, 1, 1])

    def voxels(self, key: str, default: int = 0) -> Array:
        """One length as whole voxels along z, y and x. Only one in mm is rounded, and never to nothing."""
        lengths = self.lengths(key, default)
        self.need(self.values.get(key, "").endswith("mm") or lengths % 1 == 0, key, "is not a whole number")
        return np.maximum(np.floor(lengths + 0.5), lengths > 0).clip(0, 2**31).astype(int)
