"""What the document of a protocol over a cohort shows of single scans: plots of their spread, and the worst of them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from unet_star.printing import exact
from unet_star.results.reports import CohortProtocolReport, ScanFinding
from unet_star.study.limits import GRAVITY, MEASURES, Limits, Measure, normalised_name

MOST_STRUCTURES = 4
MOST_CASES = 10
MOST_COLUMNS = 9
_ALWAYS = ("min_dice", "min_dice_with_mask")  # plotted without a limit too
_LEAST_SPAN = 0.02  # the least range of an axis, so that figures which hardly differ are drawn close together


class Dot(NamedTuple):
    """One scan's point in a plot: its `place` along the axis and its `lift` in the strip, both from 0 to 1."""

    place: float
    lift: float
    is_versus: bool
    is_broken: bool
    words: str
    page: str | None


class Strip(NamedTuple):
    """One row of a strip plot: the scans of one artefact or of one group."""

    name: str
    dots: list[Dot]
    limit: float | None  # the limit's position along the axis, from 0 to 1


class Plot(NamedTuple):
    title: str
    strips: list[Strip]
    ticks: list[tuple[float, str]]


def by_artefact(report: CohortProtocolReport) -> list[Plot]:
    limited = {name for one in report["artefacts"] for name in Limits.of(one["limits"]).names()}
    names = [name for name in MEASURES if name in _ALWAYS or name in limited]
    return _plots(report, names, [one["name"] for one in report["artefacts"]], lambda row: row["artefact"])


def by_group(report: CohortProtocolReport, column: str) -> list[Plot]:
    """Plots of the Dice with a strip for each group of `column`, which show each scan at its worst over the
    artefacts."""
    groups = report["groups"][column]
    return _plots(report, _ALWAYS, sorted(set(groups.values())), lambda row: groups[row["scan"]])


def group_table(report: CohortProtocolReport, column: str) -> list[dict[str, Any]]:
    """For each group, its scans, and how many of them each model failed on."""
    groups = report["groups"][column]
    failed = {(cell["model"], scan) for cell in report["grid"] for scan in cell["failed"]}
    table = []
    for name in sorted(set(groups.values())):
        scans = [scan for scan, group in groups.items() if group == name]
        counts = [sum((model["name"], scan) in failed for scan in scans) for model in report["models"]]
        table.append({"name": name, "scans": len(scans), "failed": counts})
    return table


def worst_cases(report: CohortProtocolReport, model: str) -> list[ScanFinding]:
    """The worst finding of each of the worst scans."""
    seen = [row for row in report["rows"] if row["model"] == model and row["observed"]]
    worst: dict[str, ScanFinding] = {}
    for row in sorted(seen, key=_rank):
        worst.setdefault(row["scan"], row)
    return list(worst.values())[:MOST_CASES]


def worst_figures(report: CohortProtocolReport) -> tuple[list[Measure], dict[tuple[str, str], dict[str, float]]]:
    """The measures that were seen, and each model's and structure's worst over all scans and artefacts."""
    measures = [
        measure
        for name, measure in MEASURES.items()
        if name != "max_fragility" and any(measure.key in cell["observed"] for cell in report["grid"])
    ]
    table: dict[tuple[str, str], dict[str, float]] = {}
    for cell in report["grid"]:
        own = table.setdefault((cell["model"], cell["structure"]), {})
        for measure in (measure for measure in measures if measure.key in cell["observed"]):
            values = cell["observed"][measure.key], own.get(measure.key, cell["observed"][measure.key])
            own[measure.key] = min(values) if measure.is_least else max(values)
    return measures, table


def grids(report: CohortProtocolReport, cells: Iterable[Any]) -> list[tuple[list[str], dict[str, list[Any]]]]:
    """Tables that fit a sheet. Each has some artefacts, and each structure's cells under those."""
    names = [one["name"] for one in report["artefacts"]]
    width = math.ceil(len(names) / math.ceil(len(names) / MOST_COLUMNS))
    by_structure: dict[str, list[Any]] = {}
    for cell in cells:
        by_structure.setdefault(cell["structure"], []).append(cell)
    return [
        (names[at : at + width], {structure: own[at : at + width] for structure, own in by_structure.items()})
        for at in range(0, len(names), width)
    ]


def plotted_structures(report: CohortProtocolReport) -> list[str]:
    """The names of the structures to plot: the few on which the first model does worst."""
    own = (row for row in report["rows"] if row["model"] == report["models"][0]["name"] and row["observed"])
    return list(dict.fromkeys(row["structure"] for row in sorted(own, key=_rank)))[:MOST_STRUCTURES]


def _rank(row: ScanFinding) -> tuple[int, float]:
    return -GRAVITY.index("passed" if row["is_kept"] else row["outcome"]), row["observed"].get("dice", 1.0)


def _plots(
    report: CohortProtocolReport, names: Sequence[str], strips: Sequence[str], strip_of: Callable[[ScanFinding], str]
) -> list[Plot]:
    limits = {one["name"]: Limits.of(one["limits"]) for one in report["artefacts"]}
    is_lone = len({(cell["model"], cell["structure"]) for cell in report["grid"]}) == len(report["models"])
    plots = []
    for structure in plotted_structures(report):
        rows = [
            row for row in report["rows"] if is_lone or normalised_name(row["structure"]) == normalised_name(structure)
        ]
        for name in names:
            by_strip: dict[str, list[ScanFinding]] = {strip: [] for strip in strips}
            for row in (row for row in rows if MEASURES[name].key in row["observed"]):
                by_strip[strip_of(row)].append(row)
            own = {artefact: one.for_structure(structure).get(name) for artefact, one in limits.items()}
            if any(by_strip.values()):
                plots.append(_plot(structure, MEASURES[name], by_strip, own, report["models"][0]["name"]))
    return plots


def _plot(
    structure: str, measure: Measure, strips: dict[str, list[ScanFinding]], limits: dict[str, float | None], first: str
) -> Plot:
    """A strip plot of one structure's measure. `limits` are by artefact; a strip shows one if all its rows share it."""
    values = [row["observed"][measure.key] for rows in strips.values() for row in rows]
    ticks = _ticks([*values, *(limit for limit in limits.values() if limit is not None)], measure)

    def place(value: float) -> float:
        return (value - ticks[0]) / (ticks[-1] - ticks[0])

    def dot(number: int, row: ScanFinding) -> Dot:
        value = row["observed"][measure.key]
        limit = limits[row["artefact"]]
        words = f"{row['scan']}, {row['model']}, {row['artefact']}: {measure.printed(value)}"
        is_broken = limit is not None and measure.sign * (value - limit) > 0
        return Dot(place(value), number % 3 / 2, row["model"] != first, is_broken, words, row["page"])

    def strip(name: str, rows: list[ScanFinding]) -> Strip:
        mildest_first = sorted(rows, key=lambda row: measure.sign * row["observed"][measure.key])
        worst = {(row["model"], row["scan"]): row for row in mildest_first}
        own = {limits[row["artefact"]] for row in rows}
        limit = own.pop() if len(own) == 1 else None
        return Strip(name, [dot(*pair) for pair in enumerate(worst.values())], None if limit is None else place(limit))

    title = f"{structure}: {measure.words}{measure.unit and ','}{measure.unit}"
    return Plot(
        title, [strip(*pair) for pair in strips.items()], [(place(tick), exact(round(tick, 9))) for tick in ticks]
    )


def _ticks(values: Sequence[float], measure: Measure) -> list[float]:
    """Axis ticks: round numbers from the best value that a measure can have to past the worst of `values`."""
    from matplotlib.ticker import MaxNLocator

    low, high = (min(*values, 1 - _LEAST_SPAN), 1) if measure.is_least else (0, max(*values, _LEAST_SPAN))
    locator = MaxNLocator(5, steps=[1, 2, 5, 10], integer=not measure.places)
    return list(locator.tick_values(low, high if measure.places else max(high, 1)))
