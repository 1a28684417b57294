"""Limits on a result, and the one judge of whether they are kept, broken by a real input, or undecided."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, NamedTuple

from specs.phrase import suggestion
from unet_star.errors import InputError
from unet_star.printing import down, exact, up

Outcome = Literal["passed", "failed", "undecided"]
GRAVITY: tuple[Outcome, ...] = ("passed", "undecided", "failed")


class Measure(NamedTuple):
    """A figure that can have a limit."""

    key: str
    words: str
    unit: str
    places: int  # to which it is printed
    is_least: bool = False  # whether its limit is the least that is allowed; such figures run from 0 to 1
    sees_new_structure: bool = True  # whether one voxel of a structure that the clean image lacks breaks its limit

    @property
    def sign(self) -> int:
        """With which the figure grows worse."""
        return -1 if self.is_least else 1

    def printed(self, value: float) -> str:
        """Rounded towards the worse."""
        return (down if self.is_least else up)(value, self.places) + self.unit


MEASURES = {  # by the name of their limit
    "max_fragility": Measure("fragility", "fragility", "", 4, sees_new_structure=False),
    "min_dice": Measure("dice", "Dice with the clean segmentation", "", 4, is_least=True),
    "max_volume_change": Measure("volume_change", "volume change", " mL", 3, sees_new_structure=False),
    "max_hausdorff": Measure("hausdorff", "Hausdorff distance", " mm", 2),
    "max_hausdorff95": Measure("hausdorff95", "95% Hausdorff distance", " mm", 2),
    "min_dice_with_mask": Measure("dice_with_mask", "Dice with the mask", "", 4, True, sees_new_structure=False),
}


@dataclass(frozen=True)
class Limits:
    """Fragility is the foreground's. The others hold for the foreground and for each class or region."""

    max_fragility: float | None = None
    min_dice: float | None = None  # with the clean segmentation
    max_volume_change: float | None = None  # mL
    max_hausdorff: float | None = None  # mm
    max_hausdorff95: float | None = None
    min_dice_with_mask: float | None = None
    structures: Mapping[str, "Limits"] = field(default_factory=dict)  # by name; they override those above

    def __post_init__(self) -> None:
        for name, value in self.values().items():
            most, need = (1, "from 0 to 1") if MEASURES[name].is_least else (1e300, "of 0 or more")
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= most:
                raise InputError(f"the limit on {MEASURES[name].words} needs a number {need}, not {value!r}")
            object.__setattr__(self, name, float(value))
        if any(own.max_fragility is not None or own.structures for own in self.structures.values()):
            raise InputError("a structure takes neither max_fragility, which is the foreground's, nor further tables")

    @classmethod
    def of(cls, stated: Mapping[str, Any]) -> "Limits":
        """From limits by name, among which a table holds those of the structure that it is named after."""
        own = {name: value for name, value in stated.items() if not isinstance(value, Mapping)}
        if unknown := [name for name in own if name not in MEASURES]:
            raise InputError(f"unknown limit {unknown[0]!r}; {suggestion(unknown[0], MEASURES)}")
        return cls(**own, structures={name: cls.of(table) for name, table in stated.items() if name not in own})

    def values(self) -> dict[str, float]:
        """Those that are set, without the structures' own."""
        return {name: value for name in MEASURES if (value := getattr(self, name)) is not None}

    def stated(self) -> dict[str, Any]:
        """As `of` reads them."""
        return self.values() | {name: own.stated() for name, own in self.structures.items()}

    def overridden_by(self, other: "Limits") -> "Limits":
        structures = {
            name: self.structures.get(name, Limits()).overridden_by(one) for name, one in other.structures.items()
        }
        return replace(self, **other.values(), structures={**self.structures, **structures})

    def for_structure(self, name: str | None) -> dict[str, float]:
        own = next((one for key, one in self.structures.items() if _plain(key) == _plain(name or "")), Limits())
        return self.values() | own.values()

    def names(self) -> set[str]:
        """Of the limits that any structure has."""
        return set(self.values()).union(*(own.values() for own in self.structures.values()))

    def check_structures(self, known: Sequence[str]) -> None:
        if unknown := [name for name in self.structures if _plain(name) not in map(_plain, known)]:
            raise InputError(f"there is a limit for {unknown[0]!r}, and the model's structures are {listed(known, 12)}")

    def __bool__(self) -> bool:
        return bool(self.names())

    def __str__(self) -> str:
        own = ", ".join(
            f"{MEASURES[name].words} at {'least' if MEASURES[name].is_least else 'most'} "
            f"{exact(value)}{MEASURES[name].unit}"
            for name, value in self.values().items()
        )
        return "; ".join(filter(None, [own, *(f"for {name}, {one}" for name, one in self.structures.items())]))


class Figure(NamedTuple):
    seen: float | None  # the worst that real inputs did
    bound: float | None  # proved, or of an assessment likely


@dataclass(frozen=True)
class Standing:
    """What is known of one structure."""

    name: str | None  # None for the foreground of several structures
    is_foreground: bool  # a model's only structure is its foreground too
    voxels: int  # in the clean segmentation
    figures: Mapping[str, Figure]  # by the measures' keys; those that are defined for it
    has_appeared: bool = False  # of a structure that the clean segmentation lacks: a real input gives it a voxel
    may_appear: bool = False  # of such a structure: no bound rules that out
    causes: Mapping[str, str] = field(default_factory=dict)  # why a measure cannot be had, by its key


class Judgement(NamedTuple):
    outcome: Outcome
    reason: str


def judge(standings: Iterable[Standing], limits: Limits) -> Judgement:
    """The gravest outcome of any structure. Only a bound passes a limit, and only a real input fails it."""
    findings = [found for standing in standings for found in _findings(standing, limits)]
    outcome = gravest(outcome for outcome, _, _ in findings)
    worst_first = sorted(findings, key=lambda found: -found[1])
    return Judgement(outcome, listed([reason for own, _, reason in worst_first if own == outcome], 3, "; "))


def gravest(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=GRAVITY.index, default="passed")


def worst_figures(standings: Sequence[Standing]) -> dict[str, Figure]:
    """Each figure at its worst over the structures. One structure without a bound leaves none."""
    worst = {}
    for measure in MEASURES.values():
        extreme = min if measure.is_least else max
        own = [standing.figures[measure.key] for standing in standings if measure.key in standing.figures]
        seen = [one.seen for one in own if one.seen is not None]
        bounds = [one.bound for one in own if one.bound is not None]
        worst[measure.key] = Figure(
            extreme(seen, default=None), extreme(bounds) if 0 < len(own) == len(bounds) else None
        )
    return worst


def _findings(standing: Standing, limits: Limits) -> Iterable[tuple[Outcome, float, str]]:
    """Whatever keeps one structure from passing, each with how far it misses its limit."""
    own = limits.for_structure(standing.name)
    if standing.is_foreground and not standing.voxels:
        yield "undecided", math.inf, "the model segments nothing"
    if not standing.voxels and any(MEASURES[name].sees_new_structure for name in own):
        what = standing.name or "a foreground"
        if standing.has_appeared:
            yield "failed", math.inf, f"real inputs make {what} appear, which the clean segmentation lacks"
        elif standing.may_appear and not standing.is_foreground:
            yield "undecided", math.inf, f"{what} may appear, which the clean segmentation lacks"
    for name, limit in own.items():
        measure = MEASURES[name]
        if measure.key not in standing.figures:
            continue
        seen, bound = standing.figures[measure.key]
        what = f"the {measure.words}" + ("" if standing.is_foreground else f" of {standing.name}")
        if seen is not None and (excess := measure.sign * (seen - limit)) > 0:
            reached = measure.printed(seen) if seen < math.inf else "infinity, since it vanishes"
            yield "failed", excess, f"real inputs take {what} to {reached}"
        elif bound is None:
            yield "undecided", math.inf, f"{what} is not bounded{standing.causes.get(measure.key, '')}"
        elif not (excess := measure.sign * (bound - limit)) <= 0:
            yield "undecided", excess, f"{what} is only bounded by {measure.printed(bound)}"


def listed(items: Sequence[str], most: int, joint: str = ", ") -> str:
    """The first few of some words, and how many more there are."""
    return joint.join([*items[:most], *([f"and {len(items) - most} more"] if len(items) > most else [])])


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
