"""A cohort's table, as its page shows it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from unet_star.printing import down, exact, up
from unet_star.results import rows
from unet_star.results.reports import CohortReport
from unet_star.results.rows import Row

WORST = "Infinity"  # as the page's script reads it, so that a scan without a bound sorts with the worst
LEAST_SCALE = 0.1  # of the bars, so that a cohort with few flips looks it
_GRAVITY = {"passed": 0, "complete": 0, "undecided": 1, "failed": 2}
_MEASURED = {"volume_change_ml": "Volume change, mL", "hausdorff_mm": "Hausdorff, mm", "hausdorff95_mm": "95%, mm"}


class Cell(NamedTuple):
    text: str
    value: float | str | None = None  # to sort by, if not the text
    below: str = ""
    bar: tuple[float, float] | None = None  # per cent: what real inputs showed, and the rest of the bound


def table_of(cohort: CohortReport) -> dict[str, Any]:
    is_assessed, limit = cohort["task"] == "assess-cohort", cohort["fail_above"]
    share, column = ("Envelope", "envelope_share") if is_assessed else ("Fragility", "fragility_high")
    widest = max(row.get(column) or 0 for row in cohort["rows"])
    scale = 2 * limit if limit else float(up(min(max(widest, LEAST_SCALE), 1), 1))
    gates = [row.get("gate") for row in cohort["rows"]]
    measured = [name for name in _MEASURED if any(row.get(name) is not None for row in cohort["rows"])]

    def cells(row: Row, gate: str | None) -> dict[str, Cell]:
        status = row["status"] * (row["status"] != "complete" and bool(gate))
        found = {"Scan": Cell(row["scan"])}
        found |= {"Perturbation": Cell(row["perturbation"])} if cohort["inputs"]["separately"] else {}
        found["Result"] = Cell(gate or row["status"], _GRAVITY.get(gate or row["status"], 1), status)
        found[share] = (_envelope if is_assessed else _fragility)(row, scale)
        dice = [row.get("class_dice"), row.get("observed_class_dice")]
        found["Dice"] = _figure(row, dice[0] if dice[0] and float(down(dice[0])) else None, dice[1], "≥", down, -1)
        for name in measured:
            bound, seen = row.get(name), row.get(f"observed_{name}")
            found[_MEASURED[name]] = _figure(row, bound, seen, "≤", lambda value: up(value, 2), WORST)
        flips = (
            row.get("observed_flips") if is_assessed or "folder" not in row else row["misclassified"] + row["unstable"]
        )
        found["Flips seen" if is_assessed else "Can flip"] = _count(flips, f"of {row.get('of_interest', 0):,}")
        return found | ({} if is_assessed else {"Unknown": _count(row.get("unknown"))})

    table = [cells(row, gate) for row, gate in zip(cohort["rows"], gates, strict=True)]
    return {
        "headings": list(table[0]),
        "sort": "Result" if gates[0] else share,
        "scale": f"A full bar is {exact(scale)}{', and its tick is the limit' * bool(limit)}.",
        "rows": [
            {"cells": list(own.values()), "gate": gate, "folder": row.get("folder"), "note": _note(row)}
            for row, gate, own in zip(cohort["rows"], gates, table, strict=True)
        ],
    }


def _fragility(row: Row, scale: float) -> Cell:
    if (high := row.get("fragility_high")) is None:
        return Cell("undefined" * ("folder" in row), WORST)
    return Cell(rows.fragility(row), high, bar=_bar(row["fragility_low"], high, scale))


def _envelope(row: Row, scale: float) -> Cell:
    if (share := row.get("envelope_share")) is None:
        return Cell("not bounded" * ("folder" in row), WORST)
    return Cell(
        up(share), share, f"risk {up(row['risk'])}", _bar(row["observed_flips"] / row["of_interest"], share, scale)
    )


def _bar(seen: float, bound: float, scale: float) -> tuple[float, float]:
    low, high = (min(100 * end / scale, 100) for end in (seen, bound))
    return round(low, 1), round(high - low, 1)


def _figure(
    row: Row, bound: float | None, seen: float | None, sign: str, shown: Callable[[float], str], worst: float | str
) -> Cell:
    below = "" if seen is None else f"seen {shown(seen)}"
    if bound is None:
        return Cell("not bounded" * ("folder" in row), worst, below)
    return Cell(f"{sign}\N{NO-BREAK SPACE}{shown(bound)}", bound, below)


def _count(count: int | None, below: str = "") -> Cell:
    return Cell("", -1) if count is None else Cell(f"{count:,}", count, below)


def _note(row: Row) -> str:
    reason = row.get("gate_reason", "") if "folder" in row else ""
    return f"{reason[:1].upper()}{reason[1:]}{'.' * bool(reason)} {row.get('cause', '')}".strip()
