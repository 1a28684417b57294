"""The pages' tables of figures. Their columns are the measures that a limit can be about."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from unet_star.printing import exact, up
from unet_star.results import rows, wording
from unet_star.results.judging import standings_of
from unet_star.results.pages.roles import Role, kind_in_cohort
from unet_star.results.pages.structures import has_bounds, standings_in, structures_of
from unet_star.results.reports import CohortReport, ProtocolReport, ProtocolRow
from unet_star.study.figures import parts_in
from unet_star.study.limits import GRAVITY, MEASURES, Figure, Limits, Measure, Standing, worst_figures

WORST = "Infinity"  # as the page's script reads it, so that a scan without a bound sorts with the worst
LEAST_SCALE = 0.1  # the least full scale of the bars, so that a cohort with few flips gets short ones
_NOTHING = Figure(None, None)
Figures = Mapping[str, Figure]  # by the measures' keys


class Cell(NamedTuple):
    text: str = ""
    value: float | str | None = None  # to sort by, if not the text
    below: Sequence[str] = ()
    bar: tuple[float, float] | None = None  # per cent: what real inputs showed, and the rest of the bound
    is_broken: bool = False  # whether a real input broke its limit


def of_structures(report: Any, role: Role | None) -> list[dict[str, Any]]:
    """A row for each structure, worst first, and then one for the foreground of several."""
    is_proof = report["task"] == "analyze"
    standings = standings_in(report)
    limits = role.limits if role else Limits.of(report.get("design", {}).get("limits") or {})
    is_vacuous = is_proof and wording.proved_little(report)
    columns = _columns([_figures(one, is_vacuous) for one in standings], limits.names(), with_fragility=False)

    def cells(number: int, standing: Standing) -> dict[str, Cell]:
        found = {"Voxels": _voxels(report, number, standing, has_bounds(report) and not is_vacuous)}
        if is_proof:
            counts = _part(report, number)["counts"]
            unknown = [f"{counts['unknown']:,} unknown"] if counts["unknown"] else []
            found["Can flip"] = Cell(f"{counts['misclassified'] + counts['unstable']:,}", below=unknown)
        figures = _figures(standing, is_vacuous)
        return found | _cells(columns, figures, limits.for_structure(standing.name), has_bounds(report))

    structures = structures_of(report)
    if len(parts_in(report.get("clean", report))) == 1:
        return [{"structure": structures[0], "cells": cells(0, standings[0])}]
    table = [{"structure": one, "cells": cells(one.number, one.standing)} for one in structures]
    return [*table, {"structure": None, "cells": cells(0, standings[0])}]


def of_protocol(report: ProtocolReport) -> list[dict[str, Cell]]:
    """The table cells of each protocol row, by heading. A scan's share of pooled draws shows no bounds."""
    figures = []
    limits = [Limits.of(row["limits"]) for row in report["rows"]]
    for row in report["rows"]:
        bounds = (report["scans"] == 1 and row["bounds"]) or {}
        figures.append({key: Figure(row["observed"].get(key), bounds.get(key)) for key in {*bounds, *row["observed"]}})
    limited = set().union(*(one.names() for one in limits))
    columns = _columns(figures, limited, with_fragility="max_fragility" in limited)
    return [
        _cells(columns, own, _common(limit), row["kind"] == "proved")
        for row, own, limit in zip(report["rows"], figures, limits, strict=True)
    ]


def of_cohort(cohort: CohortReport, parts: Mapping[str, Any]) -> dict[str, Any]:
    """The table of a cohort's page, with a row for each scan. `parts` has the scans' reports by their folders."""
    is_assessed = cohort["task"] == "assess-cohort"
    limit = cohort["fail_above"]
    limits = Limits.of(cohort["limits"])
    share, column = ("Envelope", "envelope_share") if is_assessed else ("Fragility", "fragility_high")
    has_share = not is_assessed or any(row.get("envelope") is not None for row in cohort["rows"])
    widest = max(row.get(column) or 0 for row in cohort["rows"])
    scale = 2 * limit if limit else float(up(min(max(widest, LEAST_SCALE), 1), 1))
    figures = {folder: worst_figures(standings_of(part)) for folder, part in parts.items()}
    columns = _columns(figures.values(), limits.names(), with_fragility=False)

    def cells(row: rows.CohortRow) -> dict[str, Cell]:
        worst = [f"worst: {row['worst_structure']}"] if row.get("worst_structure") else []
        found = {"Scan": Cell(row["scan"], below=worst)}
        if cohort["inputs"]["separately"]:
            found["Perturbation"] = Cell(row["perturbation"])
        found["Result"] = _result(row)
        if has_share:
            found[share] = (_envelope if is_assessed else _fragility)(row, scale)
        own = figures.get(row.get("folder", ""), {})
        found |= _cells(columns, own, _common(limits) if own else {}, has_share)
        size = [f"of {row.get('of_interest', 0):,}"]
        if is_assessed:
            return found | {"Flips seen": _count(row.get("observed_flips"), size)}
        flips = row["misclassified"] + row["unstable"] if "folder" in row else None
        return found | {"Can flip": _count(flips, size), "Unknown": _count(row.get("unknown"))}

    return {
        "sort": "Result" if limits or not has_share else share,
        "scale": has_share and f"A full bar is {exact(scale)}{', and its tick is the limit' if limit else ''}.",
        "rows": [
            {
                "cells": cells(row),
                "gate": row.get("gate"),
                "kind": kind_in_cohort(row.get("gate"), cohort),
                "folder": row.get("folder"),
                "note": _note(row, cohort["warnings"]),
            }
            for row in cohort["rows"]
        ],
    }


def headings_of(report: Any) -> list[str]:
    """The headings of the findings that the table of structures already shows."""
    return [wording.heading_of(part, report) for part in parts_in(report.get("clean", report))]


def own_limits(row: ProtocolRow) -> str:
    """A protocol row's limits in words, if its structures have their own, which its cells cannot show; otherwise
    empty."""
    return f"its limits are {limits}" if (limits := Limits.of(row["limits"])).structures else ""


def _columns(figures: Iterable[Figures], limited: set[str], with_fragility: bool) -> dict[str, Measure]:
    """The measures that have a figure or a limit, by the names of their limits."""
    known = {key for own in figures for key, figure in own.items() if figure != _NOTHING}
    return {
        name: measure
        for name, measure in MEASURES.items()
        if (measure.key in known or name in limited) and (with_fragility or name != "max_fragility")
    }


def _cells(
    columns: Mapping[str, Measure], figures: Figures, limits: Mapping[str, float], is_bounded: bool
) -> dict[str, Cell]:
    """The cells of one table row, by column heading."""
    return {
        f"{measure.words[0].upper()}{measure.words[1:]}{measure.unit and ','}{measure.unit}": _figure(
            measure, figures.get(measure.key), limits.get(name), is_bounded
        )
        for name, measure in columns.items()
    }


def _figure(measure: Measure, figure: Figure | None, limit: float | None, is_bounded: bool) -> Cell:
    """A measure's cell: the bound, and below it the observed value and the limit. A vacuous bound is not printed."""
    seen, bound = figure or _NOTHING
    number = measure._replace(unit="").printed
    below = [] if seen is None else [f"seen {number(seen)}" if seen < math.inf else "seen to vanish"]
    below += [] if limit is None else [f"limit {exact(limit)}"]
    is_broken = seen is not None and limit is not None and measure.sign * (seen - limit) > 0
    if bound is not None and not (measure.is_least and float(number(bound)) == 0):
        return Cell(
            f"{'≥' if measure.is_least else '≤'}\N{NO-BREAK SPACE}{number(bound)}", bound, below, None, is_broken
        )
    worst: float | str = -1 if measure.is_least else WORST
    value = worst if is_bounded or seen in (None, math.inf) else seen
    return Cell("not bounded" if is_bounded and figure else "", value, below, None, is_broken)


def _common(limits: Limits) -> dict[str, float]:
    """The limits that all structures share. The worst structure's figure cannot be read against any other."""
    overridden = {name for own in limits.structures.values() for name in own.values()}
    return {name: value for name, value in limits.values().items() if name not in overridden}


def _figures(standing: Standing, is_vacuous: bool) -> Figures:
    """A structure's figures to show. If unknown voxels swamp the result (`is_vacuous`), upper bounds are left out."""
    above = {measure.key for measure in MEASURES.values() if is_vacuous and not measure.is_least}
    return {key: one._replace(bound=None) if key in above else one for key, one in standing.figures.items()}


def _part(figures: Any, number: int) -> Any:
    """One structure's figures, from those of the whole; 0 is the foreground."""
    return [figures, *parts_in(figures)][number]


def _voxels(report: Any, number: int, standing: Standing, is_bounded: bool) -> Cell:
    """The cell with a structure's voxel count on the clean image, and below it the bounded and the observed ranges."""
    bounds = is_bounded and (_part(report, number)["volume"] if "counts" in report else _part(report["likely"], number))
    observed = report["observed"]
    seen = observed and observed["inputs"] and number <= len(parts_in(observed)) and _part(observed, number)
    ranges = {"within": bounds, "seen": seen}
    below = [f"{word} {_span(*ends['voxels'])}" for word, ends in ranges.items() if ends]
    return Cell(f"{standing.voxels:,}", below=below)


def _span(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def _result(row: rows.CohortRow) -> Cell:
    status = row["status"]
    if gate := row.get("gate"):
        return Cell(gate, GRAVITY.index(gate), [] if status == "complete" else [status])
    return Cell(status, int(status != "complete"))


def _fragility(row: rows.CohortRow, scale: float) -> Cell:
    if (high := row.get("fragility_high")) is None:
        return Cell("undefined" if "folder" in row else "", WORST)
    return Cell(rows.fragility(row), high, bar=_bar(row["fragility_low"], high, scale))


def _envelope(row: rows.CohortRow, scale: float) -> Cell:
    if (share := row.get("envelope_share")) is None:
        return Cell("not bounded" if "folder" in row else "", WORST)
    seen = row["observed_flips"] / row["of_interest"]
    return Cell(up(share), share, [f"risk {up(row['risk'])}"], _bar(seen, share, scale))


def _bar(seen: float, bound: float, scale: float) -> tuple[float, float]:
    low, high = (min(100 * end / scale, 100) for end in (seen, bound))
    return round(low, 1), round(high - low, 1)


def _count(count: int | None, below: Sequence[str] = ()) -> Cell:
    return Cell("", -1) if count is None else Cell(f"{count:,}", count, below)


def _note(row: rows.CohortRow, warnings: Sequence[str]) -> str:
    """The note for a cohort's row: its reason and cause, without the warnings that stand at the top of the page."""
    cause = row.get("cause", "")
    for warning in warnings:
        cause = cause.replace(warning, "").strip()
    reason = row.get("gate_reason", "") if "folder" in row else ""
    return " ".join(filter(None, [reason and f"{reason[0].upper()}{reason[1:]}.", cause]))
