"""Limits on a result, and the one judge of whether they are kept, broken by a real input, or undecided."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, NamedTuple

from specs.phrase import suggestion
from unet_star.errors import InputError
from unet_star.printing import down, exact, listed, up

Outcome = Literal["passed", "failed", "undecided"]
GRAVITY: tuple[Outcome, ...] = ("passed", "undecided", "failed")
FOREGROUND = "all structures"
USUAL_TOLERANCE = 2.0  # mm, at which the surface Dice and the added path length are shown if they have no limit


class UnknownStructureError(InputError):
    """A limit names a structure that the model lacks."""


NO_LIMIT = "it has no limit"  # the reason given for a structure that passes with nothing shown
NEW_LABEL = "a new label"  # the name of an unknown structure, for a model that shows only its labels


class Measure(NamedTuple):
    """A figure that can have a limit."""

    key: str
    words: str
    unit: str
    places: int  # the decimals to which it is printed
    is_least: bool = False  # whether its limit is the least that is allowed; such figures run from 0 to 1

    @property
    def sign(self) -> int:
        """+1 if a larger figure is worse, and -1 if a smaller one is."""
        return -1 if self.is_least else 1

    @property
    def column(self) -> str:
        """The figure's column heading in a table, with its unit."""
        return self.key + self.unit.replace(" ", "_").lower()

    def printed(self, value: float) -> str:
        """The value as text with its unit, rounded towards the worse side."""
        return (down if self.is_least else up)(value, self.places) + self.unit


MEASURES = {  # by the name of their limit
    "max_fragility": Measure("fragility", "fragility", "", 4),
    "min_dice": Measure("dice", "Dice with the clean segmentation", "", 4, is_least=True),
    "max_volume_change": Measure("volume_change", "volume change", " mL", 3),
    "max_hausdorff": Measure("hausdorff", "Hausdorff distance", " mm", 2),
    "max_hausdorff95": Measure("hausdorff95", "95% Hausdorff distance", " mm", 2),
    "min_dice_with_mask": Measure("dice_with_mask", "Dice with the mask", "", 4, is_least=True),
    "min_surface_dice": Measure("surface_dice", "surface Dice", "", 4, is_least=True),
    "max_mean_distance": Measure("mean_distance", "mean surface distance", " mm", 2),
    "max_added_path_length": Measure("added_path_length", "added path length", " mm", 1),
    "max_lesions_lost": Measure("lesions_lost", "count of lost lesions", "", 0),
    "max_lesions_gained": Measure("lesions_gained", "count of new lesions", "", 0),
}
AT_A_TOLERANCE = ("min_surface_dice", "max_added_path_length")
CONTOUR_LIMITS = (*AT_A_TOLERANCE, "max_mean_distance", "max_lesions_lost", "max_lesions_gained")  # measured on request
IN_SPACE = {*AT_A_TOLERANCE, *(name for name, measure in MEASURES.items() if measure.unit)}  # they need a spacing
SETTINGS = (*MEASURES, "surface_tolerance")


@dataclass(frozen=True)
class Limits:
    """Acceptance limits. Fragility is the foreground's; the others hold for the foreground and for each class or
    region."""

    max_fragility: float | None = None
    min_dice: float | None = None  # with the clean segmentation
    max_volume_change: float | None = None  # mL
    max_hausdorff: float | None = None  # mm
    max_hausdorff95: float | None = None
    min_dice_with_mask: float | None = None
    min_surface_dice: float | None = None
    max_mean_distance: float | None = None  # mm
    max_added_path_length: float | None = None  # mm
    max_lesions_lost: float | None = None
    max_lesions_gained: float | None = None
    surface_tolerance: float | None = None  # mm; no limit, but a setting of the surface Dice and the added path length
    structures: Mapping[str, "Limits"] = field(default_factory=dict)  # by name; they override those above

    def __post_init__(self) -> None:
        for name, value in self._settings().items():
            what = f"the limit on {MEASURES[name].words}" if name in MEASURES else name
            most, need = (1, "from 0 to 1") if name.startswith("min_") else (1e300, "of 0 or more")
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= most:
                raise InputError(f"{what} needs a number {need}, not {value!r}")
            object.__setattr__(self, name, float(value))
        if any(own.max_fragility is not None or own.structures for own in self.structures.values()):
            raise InputError("a structure takes neither max_fragility, which is the foreground's, nor further tables")
        if len(set(map(normalised_name, self.structures))) < len(self.structures):
            raise InputError(f"two tables of limits name the same structure, among {listed(list(self.structures), 12)}")

    @classmethod
    def of(cls, stated: Mapping[str, Any]) -> "Limits":
        """Build limits from a mapping of their names to values. A nested table holds the limits of the structure that
        it is named after."""
        own = {name: value for name, value in stated.items() if not isinstance(value, Mapping)}
        if unknown := [name for name in own if name not in SETTINGS]:
            raise InputError(f"unknown limit {unknown[0]!r}; {suggestion(unknown[0], SETTINGS)}")
        return cls(**own, structures={name: cls.of(table) for name, table in stated.items() if name not in own})

    def values(self) -> dict[str, float]:
        """The limits that are set, by name, without those of single structures."""
        return {name: value for name in MEASURES if (value := getattr(self, name)) is not None}

    def stated(self) -> dict[str, Any]:
        """All limits and tolerances that are set, as the nested mapping that `Limits.of` reads."""
        return self._settings() | {name: own.stated() for name, own in self.structures.items()}

    def overridden_by(self, other: "Limits") -> "Limits":
        restated = {name: self._of_structure(name).overridden_by(one) for name, one in other.structures.items()}
        kept = {
            name: one
            for name, one in self.structures.items()
            if normalised_name(name) not in map(normalised_name, restated)
        }
        return replace(self, **other._settings(), structures=kept | restated)

    def for_structure(self, name: str | None) -> dict[str, float]:
        return self.values() | self._of_structure(name).values()

    def names_structure(self, name: str) -> bool:
        """Whether a structure has a table of limits of its own."""
        return bool(self._of_structure(name))

    def tolerance_for(self, name: str | None) -> float:
        stated = self._of_structure(name).surface_tolerance, self.surface_tolerance, USUAL_TOLERANCE
        return next(one for one in stated if one is not None)

    def tolerances(self) -> dict[str, Any]:
        """Only the surface tolerances, overall and by structure, as the nested mapping that `Limits.of` reads."""
        named = {normalised_name(name): own.surface_tolerance for name, own in self.structures.items()}
        tables = {name: {"surface_tolerance": one} for name, one in named.items() if one is not None}
        return {"surface_tolerance": self.tolerance_for(None), **tables}

    @property
    def ask_for_contours(self) -> bool:
        return self.surface_tolerance is not None or not self.names().isdisjoint(CONTOUR_LIMITS)

    def check_tolerances(self) -> None:
        """Refuse a limit on surface Dice or added path length that has no `surface_tolerance`, without which it means
        nothing."""
        for own in self, *self.structures.values():
            lacking = [name for name in own.values() if name in AT_A_TOLERANCE]
            if lacking and own.surface_tolerance is None and self.surface_tolerance is None:
                raise InputError(f"{lacking[0]} needs a surface_tolerance in mm beside it")

    def names(self) -> set[str]:
        """The names of all limits that are set, overall or for any structure."""
        return set(self.values()).union(*(own.values() for own in self.structures.values()))

    def check_structures(self, known: Sequence[str]) -> None:
        if unknown := [name for name in self.structures if normalised_name(name) not in map(normalised_name, known)]:
            raise UnknownStructureError(
                f"there is a limit for {unknown[0]!r}, and the model's structures are {listed(known, 12)}"
            )

    def _settings(self) -> dict[str, Any]:
        return {name: value for name in SETTINGS if (value := getattr(self, name)) is not None}

    def _of_structure(self, name: str | None) -> "Limits":
        return next(
            (one for key, one in self.structures.items() if normalised_name(key) == normalised_name(name or "")),
            Limits(),
        )

    def __bool__(self) -> bool:
        return bool(self.names())

    def __str__(self) -> str:
        own = [
            f"{MEASURES[name].words} at {'least' if MEASURES[name].is_least else 'most'} "
            f"{exact(value)}{MEASURES[name].unit}"
            for name, value in self.values().items()
        ]
        if self.surface_tolerance is not None:
            own.append(f"surface tolerance {exact(self.surface_tolerance)} mm")
        return "; ".join(
            filter(None, [", ".join(own), *(f"for {name}, {one}" for name, one in self.structures.items())])
        )


class Figure(NamedTuple):
    """One measure of one structure: the worst value that was seen, and its bound."""

    seen: float | None  # the worst that real inputs did
    bound: float | None  # a proved bound, or a statistical one from an assessment


@dataclass(frozen=True)
class Standing:
    """One structure's observed and bounded figures, as `judge` compares them with the limits."""

    name: str | None  # None for the foreground of several structures
    is_foreground: bool  # a model's only structure is its foreground too
    voxels: int  # in the clean segmentation
    figures: Mapping[str, Figure]  # by the measures' keys; those that are defined for it
    has_appeared: bool = False  # of a structure that the clean segmentation lacks: a real input gives it a voxel
    may_appear: bool = False  # of such a structure: no bound rules that out
    causes: Mapping[str, str] = field(default_factory=dict)  # why a measure cannot be had, by its key


class Judgement(NamedTuple):
    """Whether limits are kept, with the reason in words."""

    outcome: Outcome
    reason: str


def judge(standings: Iterable[Standing], limits: Limits) -> Judgement:
    """Judge all structures against the limits, and return the worst outcome with its reasons.

    Only a bound passes a limit, and only a real input fails it.
    """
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
    """Yield (outcome, excess over the limit, reason) for each thing that keeps one structure from passing."""
    own = limits.for_structure(standing.name)
    if standing.is_foreground and not standing.voxels:
        yield "undecided", math.inf, "the model segments nothing"
    if not standing.voxels and (own or (limits and standing.name == NEW_LABEL)):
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


def normalised_name(name: str) -> str:
    """A structure's name for comparison: in lower case, with single spaces for underscores and whitespace."""
    return " ".join(name.replace("_", " ").casefold().split())
