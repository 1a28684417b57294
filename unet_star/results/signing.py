"""A protocol's result in words, for the terminal and for the page that is signed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from unet_star.printing import counted, down, up
from unet_star.results.wording import AGAINST, places_for

if TYPE_CHECKING:  # --help loads this file, and must not load the engine
    from unet_star.results.reports import Kind, ProtocolReport, ProtocolRow

UNITS = {"HU": "in HU", "scan": "in the scan's units", "model": "in the units of the model's input"}
_BOUNDS = {
    "dice": f"Dice at least {{}} {AGAINST}",
    "volume_change": "volume within {} mL",
    "hausdorff": "surface within {} mm",
}
ANSWERS: dict[Kind | None, str] = {
    "proved": "passed with proof",
    "statistical": "passed statistically",
    "observed": "failed by a real input",
    None: "undecided",
}


def summary(report: ProtocolReport) -> str:
    kinds = Counter(row["kind"] for row in report["rows"])
    counts = ", ".join(f"{kinds[kind]} {words}" for kind, words in ANSWERS.items() if kinds[kind])
    return f"Of {counted(len(report['rows']), 'artefact')}, {counts}."


def worst_row(report: ProtocolReport) -> ProtocolRow | None:
    """The protocol's row with the worst outcome, and then the least observed Dice, among those that have a result."""
    from unet_star.study.limits import GRAVITY

    rows = [row for row in report["rows"] if row["folder"]]
    return min(rows, key=lambda row: (-GRAVITY.index(row["outcome"]), row["observed"].get("dice", 1)), default=None)


def next_step(report: ProtocolReport) -> str | None:
    if report["status"] == "timeout":
        return "The time ran out. Run the same command with --resume and a longer --timeout."
    return None


def figure(figures: Mapping[str, float | None] | None, key: str) -> str | None:
    """The figure `key` as text, rounded towards the worse side; None if it is missing."""
    if (value := (figures or {}).get(key)) is None:
        return None
    return (
        down(value, 3)
        if key.startswith("dice")
        else up(value, 3 if key == "fragility" else places_for(10 * value or 10))
    )


def line(row: ProtocolRow) -> str:
    """A protocol's row as one line for the terminal: its answer, bounds and reasons."""
    words = [form.format(value) for key, form in _BOUNDS.items() if (value := figure(row["bounds"], key))]
    parts = [
        ANSWERS[row["kind"]],
        ", ".join(words),
        row["reason"],
        row["not_proved"] and f"no proof: {row['not_proved']}",
    ]
    return "; ".join(filter(None, parts))
