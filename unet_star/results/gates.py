"""Limits on a result, and whether it passes them, fails them by a real input, or leaves that undecided."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Literal, NamedTuple

from unet_star.errors import InputError
from unet_star.results.wording import Report, down, exact, name_of, nothing_segmented, parts_in, up

Outcome = Literal["passed", "failed", "undecided"]
# For each limit: its figure, that figure in words, its unit, and the places to which it is printed.
_FIGURES = {
    "max_fragility": ("fragility", "fragility", "", 4),
    "min_dice": ("dice", "Dice", "", 4),
    "max_volume_change": ("volume_change", "volume change", " mL", 3),
    "max_hausdorff": ("hausdorff", "Hausdorff distance", " mm", 2),
    "max_hausdorff95": ("hausdorff95", "95% Hausdorff distance", " mm", 2),
}


@dataclass(frozen=True)
class Limits:
    """Fragility is the foreground's. The others hold for the foreground and for each class or region."""

    max_fragility: float | None = None
    min_dice: float | None = None  # with the clean segmentation
    max_volume_change: float | None = None  # mL
    max_hausdorff: float | None = None  # mm
    max_hausdorff95: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.stated().items():
            most, need = (1, "from 0 to 1") if name == "min_dice" else (1e300, "of 0 or more")
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= most:
                raise InputError(f"the limit on {_FIGURES[name][1]} needs a number {need}, not {value!r}")
            object.__setattr__(self, name, float(value))

    def stated(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __bool__(self) -> bool:
        return bool(self.stated())

    def __str__(self) -> str:
        return ", ".join(
            f"{_FIGURES[name][1]} at {'least' if name == 'min_dice' else 'most'} {exact(value)}{_FIGURES[name][2]}"
            for name, value in self.stated().items()
        )


class Judgement(NamedTuple):
    outcome: Outcome
    reason: str


class Figure(NamedTuple):
    seen: float | None  # the worst that real inputs did
    bound: float | None  # proved, or of an assessment likely


def judge(report: Report, limits: Limits) -> Judgement:
    """Of an analysis or an assessment. Only a bound passes a limit, and only real inputs fail it."""
    found: dict[Outcome, list[str]] = {"failed": [], "undecided": []}
    for name, limit in limits.stated().items():
        key, words, unit, places = _FIGURES[name]
        sign, worse = (-1, down) if name == "min_dice" else (1, up)
        applying = [(whose, figures[key]) for whose, figures in _groups(report) if key in figures]
        if not applying:
            found["undecided"].append(f"{words} is undefined: {nothing_segmented(report)}")
        for whose, (seen, bound) in applying:
            what = words + (f" of {whose}" if whose else "")
            if seen is not None and sign * seen > sign * limit:
                reached = (
                    f"{worse(seen, places)}{unit}" if seen < math.inf else "infinity, since it vanishes or appears"
                )
                found["failed"].append(f"real inputs take {what} to {reached}")
            elif bound is None:
                cause = " without a --spacing" if unit and not report["inputs"].get("spacing") else ""
                found["undecided"].append(f"{what} is not bounded{cause}")
            elif sign * bound > sign * limit:
                found["undecided"].append(f"{what} is only bounded by {worse(bound, places)}{unit}")
    for outcome, reasons in found.items():
        if reasons:
            return Judgement(outcome, "; ".join(_first_few(reasons)))
    # A verdict does not say which label a voxel flips to, so nothing rules out a stray voxel of an absent class.
    absent = [whose for whose, figures in _groups(report) if whose and "dice" not in figures]
    if absent and limits.stated().keys() - {"max_fragility", "max_volume_change"}:
        names = ", ".join(_first_few(absent))
        return Judgement("passed", f"Dice and distances are not bounded for what the clean image lacks: {names}")
    return Judgement("passed", "")


def _first_few(items: list[str]) -> list[str]:
    return items[:3] + [f"and {len(items) - 3} more"] * (len(items) > 3)


def figures_of(report: Report) -> dict[str, Figure]:
    """Each figure at its worst over the foreground and the classes. One class without a bound leaves none."""
    groups, worst = [figures for _, figures in _groups(report)], {}
    for key, *_ in _FIGURES.values():
        extreme, own = min if key == "dice" else max, [figures[key] for figures in groups if key in figures]
        seen = [one.seen for one in own if one.seen is not None]
        bounds = [one.bound for one in own if one.bound is not None]
        worst[key] = Figure(extreme(seen, default=None), extreme(bounds) if 0 < len(own) == len(bounds) else None)
    return worst


def _groups(report: Report) -> Iterator[tuple[str, dict[str, Figure]]]:
    """The foreground, then each of several classes or regions, with the figures that are defined for it."""
    seen = report.get("observed") or {}
    if is_assessed := report["task"] == "assess":
        clean, bounds = report["clean"], (report["status"] == "complete" and report["likely"]) or {}
    else:
        clean = bounds = report
    parts = parts_in(clean) if len(parts_in(clean)) > 1 else []
    for place, own in enumerate([clean, *parts]):
        shown, bound = ([one, *(parts_in(one) or [{}] * len(parts))][place] for one in (seen, bounds))
        if is_assessed:
            size, millilitres, ends = own["voxels"], own.get("ml"), bound.get("ml")
            fragility = [
                count / size if size and count is not None else None
                for count in (shown.get("flips"), bound.get("envelope"))
            ]
        else:
            volume, size, fragility = own["volume"] or {}, own["counts"]["of_interest"], own["fragility"]
            millilitres, ends = volume.get("clean_ml"), volume.get("ml")
        figures = {"volume_change": Figure(_change(shown.get("ml"), millilitres), _change(ends, millilitres))}
        appears = place and not size and shown.get("worst_dice") == 0
        if size or appears:
            figures["dice"] = Figure(shown.get("worst_dice"), bound.get("dice_at_least"))
            for key in "hausdorff", "hausdorff95":
                is_apart = "ml" in shown and (appears or not shown["voxels"][0]) and _millimetres(shown, key) is None
                figures[key] = Figure(math.inf if is_apart else _millimetres(shown, key), _millimetres(bound, key))
        if size and not place:
            figures["fragility"] = Figure(*fragility)
        yield name_of(own, report) if place else "", figures


def _change(ends: list[float] | None, clean: float | None) -> float | None:
    """Rounded to 13 digits of the volume, which drops the subtraction's noise and no voxel, however small."""
    if ends is None or clean is None:
        return None
    return round(max(clean - ends[0], ends[1] - clean), 13 - math.ceil(math.log10(max(clean, ends[1]) or 1)))


def _millimetres(figures: Report, key: str) -> float | None:
    distance = figures.get("distance")
    return distance[key] if distance and distance["unit"] == "mm" else None
