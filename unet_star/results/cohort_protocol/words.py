"""A protocol over a cohort in words, for the terminal and for the document."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from unet_star.printing import counted, down, listed
from unet_star.results import likely, signing, wording
from unet_star.results.reports import CohortProtocolReport, GridCell
from unet_star.study.limits import NO_LIMIT, Limits

_LISTED = 5


def scan_count(report: CohortProtocolReport) -> int:
    return len(report["scans"]) // len(report["models"])


def cells_of(report: CohortProtocolReport, model: int = 0) -> list[GridCell]:
    return [cell for cell in report["grid"] if cell["model"] == report["models"][model]["name"]]


def _limited(report: CohortProtocolReport, model: int) -> list[GridCell]:
    return [cell for cell in cells_of(report, model) if cell["reason"] != NO_LIMIT]


def outcome(report: CohortProtocolReport, model: int = 0) -> str:
    """A model's outcome in words. A pass also says whether it is proved or statistical, and whether for a random
    scan."""
    if (found := report["models"][model]["outcome"]) != "passed":
        return found
    if report["is_pooled"]:
        return "passed statistically, for a random scan"
    kinds = {cell["kind"] for cell in _limited(report, model)}
    if kinds == {"proved"}:
        return "passed with proof"
    return "passed, in part statistically" if "proved" in kinds else "passed statistically"


def tally(report: CohortProtocolReport, model: int = 0) -> str:
    kinds = Counter(cell["kind"] for cell in _limited(report, model))
    counts = ", ".join(f"{kinds[kind]} {words}" for kind, words in signing.ANSWERS.items() if kinds[kind])
    return f"Of {counted(kinds.total(), 'pair')} of a structure and an artefact, {counts}."


def guarantee(report: CohortProtocolReport) -> str:
    """The sentence that states what a statistical pass guarantees, for each scan or for pooled draws."""
    if not report["is_pooled"]:
        return f"For each scan and artefact by itself, {likely.guarantee(report, 'keeps the limits')}."
    claim = likely.guarantee(
        report, "keeps the limits", f"a random input on a random one of these {scan_count(report)} scans"
    )
    return (
        f"For each artefact by itself, {claim}. That is no guarantee for each scan: one of them may break a limit far "
        "more often."
    )


def comparison(report: CohortProtocolReport) -> str | None:
    if not (versus := report["versus"]):
        return None
    first, second = (model["name"] for model in report["models"])
    claims = {
        "no worse": f"By the limits, {first} is no worse than {second}",
        "worse": f"By the limits, {first} is worse than {second}",
        "both fail": f"Both {first} and {second} fail, so {first} is not shown to be no worse",
        "undecided": f"It is undecided whether {first} is no worse than {second}",
    }
    scope = ", for a random scan" if report["is_pooled"] and versus["kind"] == "statistical" else ""
    kind = f" ({versus['kind']}{scope})" if versus["kind"] else ""
    return f"{claims[versus['answer']]}{kind}: {versus['reason']}."


def with_mask(report: CohortProtocolReport) -> str | None:
    """A sentence on each model's lowest observed Dice with a ground truth; None without masks.

    A stable model may be consistently wrong, so this is stated whether or not it has a limit.
    """
    parts = []
    for model in report["models"]:
        rows = [row for row in report["rows"] if row["model"] == model["name"] and "dice_with_mask" in row["observed"]]
        if rows:
            worst = min(rows, key=lambda row: row["observed"]["dice_with_mask"])
            least = down(worst["observed"]["dice_with_mask"], 3)
            parts.append(f"{least} for {model['name']} ({worst['structure']} in {worst['scan']})")
    if not parts:
        return None
    text = f"The least Dice with a mask that was seen is {' and '.join(parts)}."
    names = {name for one in report["artefacts"] for name in Limits.of(one["limits"]).names()}
    if "min_dice_with_mask" not in names:
        text += " No limit holds it, so no answer here says that a segmentation is right."
    bare = dict.fromkeys(one["scan"] for one in report["scans"] if one["folder"] and not one["has_mask"])
    return text + (f" There is no mask for {listed(list(bare), _LISTED)}." if bare else "")


def without_result(report: CohortProtocolReport) -> list[str]:
    """One line for each cause of a missing result, with the scans that it affected."""
    causes: dict[str, list[str]] = {}
    for one in (one for one in report["scans"] if not one["folder"]):
        name = f"{one['scan']} with {one['model']}" if report["versus"] else one["scan"]
        causes.setdefault(one["cause"] or "not run yet", []).append(name)
    return [f"{listed(names, _LISTED)}: {cause}" for cause, names in causes.items()]


def next_step(report: CohortProtocolReport) -> str | None:
    if report["status"] == "timeout":
        return "The work is not finished. Run the same command again to go on, with a longer --timeout if it ran out."
    return None


def findings(report: CohortProtocolReport) -> dict[str, str]:
    """The cohort's findings for the terminal, as text by heading."""
    lines = wording.region(report)
    for cell in cells_of(report):
        if cell["outcome"] != "passed":
            lines[f"{cell['artefact']}, {cell['structure']}"] = f"{cell['outcome']}: {cell['reason']}"
    for number, model in enumerate(report["models"]):
        lines[f"{'Versus' if number else 'Model'} {model['name']}"] = (
            f"{outcome(report, number)}. {tally(report, number)}"
        )
    texts = {
        "Guarantee": guarantee(report) if any(cell["kind"] == "statistical" for cell in report["grid"]) else None,
        "Comparison": comparison(report),
        "Masks": with_mask(report),
        "No result": "; ".join(without_result(report)),
        "Next": next_step(report),
    }
    return lines | {heading: text for heading, text in texts.items() if text} | wording.chance_of_error(report)


def progress(row: Mapping[str, Any]) -> str:
    """The progress line that is printed when one model has finished one scan."""
    words = row.get("cause")
    if (report := row.get("report")) and report["scans"] == 1:
        words = signing.summary(report)
    elif report:
        short = [f"{one['name']} {one['outcome']}" for one in report["rows"] if one["outcome"] != "passed"]
        words = listed(short, _LISTED) or "no input of its share broke a limit"
    return f"{row['scan']}, {row['model']}: {words}"
