"""Our extension of VNN-LIB: an anchor image, generators with their ranges, and a limit on the labels that change.

It shares no command with VNN-LIB, so a tool that does not know it stops at the first line.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from specs.errors import SpecError
from specs.families import CleanImage
from specs.geometry.mesh import Stage
from specs.input_set import InputSet
from specs.perturbations import compose, parse_steps
from specs.phrase import Phrase, suggestion
from specs.steps import ArtefactStep, FieldStep
from specs.vnnlib.scanner import Scanner, shown
from specs.windows import whole

HEADER = "unet-star-spec"
MOST_STEPS = 1000
_FIRST_COMMANDS = ("anchor", "spacing", "generators", "generator", "max-changed")
_COMMANDS = {"1": _FIRST_COMMANDS, "2": (*_FIRST_COMMANDS, "labels")}  # by version


@dataclass(frozen=True, eq=False)
class ExtendedSpec:
    """A parsed extended spec: an image, its perturbations, and the share of labels that one input may change."""

    image: np.ndarray  # the anchor, [channel, z, y, x]
    input_set: InputSet
    share: float
    labels: Literal["largest", "regions"] | None = None  # unless the file states a rule

    def allowed(self, labels: np.ndarray) -> int:
        """How many labels one input may change. The share counts as the decimal that was written."""
        return math.floor(Fraction(repr(self.share)) * int(np.count_nonzero(labels)))


def format_extension(
    anchor: str, spacing: Sequence[float], texts: Sequence[str], share: float, labels: str | None = None
) -> str:
    """The text of an extended spec, in the oldest version of the format that can state it."""
    lines = [
        f"({HEADER} {2 if labels else 1})",
        f'(anchor "{anchor}")',
        *([f"(labels {labels})"] if labels else []),
        f"(spacing {' '.join(repr(float(step)) for step in spacing)})",
        *(f'(generators "{" ".join(text.split())}")' for text in texts),
        f"(max-changed {float(share)!r})",
    ]
    return "\n".join(lines) + "\n"


def parse_extension(scanner: Scanner, folder: Path) -> ExtendedSpec:
    for token in ("(", HEADER):
        scanner.expect(token)
    if (version := scanner.next()) not in _COMMANDS:
        raise scanner.error(f"this spec has version {shown(version)}; only versions {' and '.join(_COMMANDS)} are read")
    for token in (")", "(", "anchor"):
        scanner.expect(token)
    image = _array(scanner, folder)
    scanner.expect(")")

    steps: list[ArtefactStep | tuple[str, int]] = []  # a text waits for the spacing, which may come later
    settings: dict[str, list[float]] = {}
    labels: Literal["largest", "regions"] | None = None
    while scanner.peek():
        word = scanner.command()
        opened = scanner.position
        if word not in _COMMANDS[version]:
            hint = "it needs version 2" if word in _COMMANDS["2"] else suggestion(word[:40], _COMMANDS[version])
            raise scanner.error(f"unknown command {shown(word)}; {hint}")
        if word in settings or word == "anchor" or word == "labels" and labels:
            raise scanner.error(f"{word} is given twice")
        if len(steps) == MOST_STEPS and word.startswith("generator"):
            raise scanner.error(f"a spec has at most {MOST_STEPS} lines of generators")
        if word == "generator":
            steps.append(_generator(scanner, folder, image))
        elif word == "labels":
            labels = _labels(scanner)
        elif word == "generators":
            steps.append((scanner.string(), opened))
        else:
            values = settings[word] = [scanner.number(scanner.next()) for _ in range(3 if word == "spacing" else 1)]
            if min(values) < 0 or word == "spacing" and min(values) == 0:
                raise scanner.error(f"{word} cannot be {min(values):g}")
        scanner.close(opened)
    if "max-changed" not in settings:
        raise scanner.error("the spec ends without (max-changed SHARE)")
    clean = CleanImage(image, settings.get("spacing"), partial(_read, folder))
    input_set = compose(clean, [_parsed(scanner, clean, *one) if isinstance(one, tuple) else one for one in steps])
    return ExtendedSpec(image, input_set, settings["max-changed"][0], labels)


def _parsed(scanner: Scanner, clean: CleanImage, text: str, position: int) -> ArtefactStep | Stage | Phrase:
    try:
        return parse_steps(clean, [text])[0]
    except SpecError as error:
        raise scanner.error(str(error), position) from None


def _labels(scanner: Scanner) -> Literal["largest", "regions"]:
    if (rule := scanner.next()) not in ("largest", "regions"):
        raise scanner.error(f"labels must be largest or regions, not {shown(rule)}")
    return "regions" if rule == "regions" else "largest"


def _generator(scanner: Scanner, folder: Path, image: np.ndarray) -> FieldStep:
    pattern = _array(scanner, folder, ranks=range(5))
    if any(own not in (1, length) for own, length in zip(pattern.shape, image.shape, strict=True)):
        raise scanner.error(f"the generator's shape {pattern.shape} does not broadcast to the anchor's {image.shape}")
    low, high = scanner.number(scanner.next()), scanner.number(scanner.next())
    if low > high:
        raise scanner.error(f"the range's low end {low:g} is above its high end {high:g}")
    return FieldStep(image.shape, whole(image.shape), pattern, low, high)


def _array(scanner: Scanner, folder: Path, ranks: range = range(3, 5)) -> np.ndarray:
    """The `.npy` file that the next string names, as `[channel, z, y, x]`."""
    name = scanner.string()
    try:
        array = _read(folder, name)
    except SpecError as error:
        raise scanner.error(str(error)) from None
    if array.dtype.kind not in "fiu" or array.ndim not in ranks or not array.size:
        raise scanner.error(f"{shown(name)} must hold numbers as (z, y, x) or (channel, z, y, x)")
    if not np.isfinite([array.min(), array.max()]).all():
        raise scanner.error(f"{shown(name)} holds NaN or infinity")
    return array.reshape((1, 1, 1, 1, *array.shape)[-4:])


def _read(folder: Path, name: str) -> np.ndarray:
    try:
        if Path(name).is_absolute() or not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise SpecError(f"{shown(name)} lies outside the spec's folder")
        if not path.is_file():
            raise SpecError(f"{shown(name)} is not a file in the spec's folder")
        return np.array(np.lib.format.open_memmap(path, mode="r"))  # never unpickles, and checks the length first
    except SpecError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise SpecError(f"{shown(name)} is not a readable .npy file: {error}") from None
