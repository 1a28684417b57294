"""A cohort's rows: the cells that a scan's report gives, and the table in words."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from unet_star.printing import counted, down, listed, up
from unet_star.results import likely
from unet_star.results.judging import standings_of
from unet_star.results.reports import AnalysisReport, AssessmentReport, CohortReport
from unet_star.results.wording import AGAINST, TOGETHER, chance_of_error, fragility_of, observation, region
from unet_star.study.limits import CONTOUR_LIMITS, MEASURES, Limits, judge, worst_figures

CohortRow = dict[str, Any]  # by the table's columns
_COUNTS = ("of_interest", "robust", "misclassified", "unstable", "unknown")
_PROVED = ("fragility_low", "fragility_high", "dice_at_least", "dice_with_mask_low")
_LIKELY = ("risk", "envelope", "envelope_share", "dice_at_least", "voxels_low", "voxels_high", "dice_with_mask_low")
_ORIGIN = ("seconds", "perturbation", "folder", "cause")
_OBSERVED = ("observed_inputs", "observed_flips", "observed_worst_dice", "observed_voxels_low", "observed_voxels_high")
# The figures that limits are about, each of the worst class.
_GATED = {
    "dice": "class_dice",
    "volume_change": "volume_change_ml",
    "hausdorff": "hausdorff_mm",
    "hausdorff95": "hausdorff95_mm",
}
_REST = (*_ORIGIN, *_OBSERVED, *_GATED.values(), *(f"observed_{one}" for one in _GATED.values()), "gate", "gate_reason")
COLUMNS = ("scan", "status", *_COUNTS, *_PROVED, *_REST, "not_asked", "worst_structure")
ASSESSED_COLUMNS = ("scan", "status", "of_interest", "draws", *_LIKELY, *_REST, "worst_structure")
_CONTOURS = {MEASURES[name].key: MEASURES[name].column for name in CONTOUR_LIMITS}
CONTOUR_COLUMNS = (*_CONTOURS.values(), *(f"observed_{one}" for one in _CONTOURS.values()))  # only on request
_LISTED = 10  # the most scans that one line names


def cells_of(report: Any, limits: Limits) -> CohortRow:
    """The cells of a cohort's table for one scan, from the report of its analysis or assessment."""
    is_assessed = report["task"] == "assess"
    cells = _likely_cells(report) if is_assessed else _proved_cells(report)
    if seen := report["observed"]:
        cells |= zip(_OBSERVED, (seen["inputs"], seen["flips"], seen["worst_dice"], *seen["voxels"]), strict=True)
    standings = standings_of(report)
    figures = worst_figures(standings)
    if dices := {one.name: one.figures["dice"] for one in standings[1:] if "dice" in one.figures}:
        cells["worst_structure"] = min(
            dices, key=lambda name: (1 if dices[name].seen is None else dices[name].seen, dices[name].bound or 0)
        )
    for key, column in (_GATED | _CONTOURS if limits.ask_for_contours else _GATED).items():
        attained, bound = figures[key]
        cells |= {column: bound, f"observed_{column}": None if attained == math.inf else attained}
    if limits:
        cells["gate"], cells["gate_reason"] = judge(standings, limits)
    cause = " ".join(dict.fromkeys([*report["advice"], *(report["warnings"] if is_assessed else ())]))
    return cells | {"seconds": round(report["seconds"]["analysis"], 3), "cause": cause}


def _proved_cells(report: AnalysisReport) -> CohortRow:
    low, high = report["fragility"] or (None, None)
    return {
        **report["counts"],
        "fragility_low": low,
        "fragility_high": high,
        "dice_at_least": report["dice_at_least"],
        "dice_with_mask_low": report["dice_with_mask"]["range"][0] if "dice_with_mask" in report else None,
    }


def _likely_cells(report: AssessmentReport) -> CohortRow:
    size = report["clean"]["voxels"]
    bounds = report["likely"]
    cells: CohortRow = {"of_interest": size, "draws": report["draws"], "risk": report["risk"]}
    if not bounds:
        return cells
    return cells | {
        "envelope": bounds["envelope"],
        "envelope_share": bounds["envelope"] / size if size else None,
        "dice_at_least": bounds["dice_at_least"],
        "voxels_low": bounds["voxels"][0],
        "voxels_high": bounds["voxels"][1],
        "dice_with_mask_low": bounds["dice_with_mask"][0] if "dice_with_mask" in bounds else None,
    }


def findings(cohort: CohortReport) -> dict[str, str]:
    """What a cohort shows, by heading."""
    rows = cohort["rows"]
    is_assessed = cohort["task"] == "assess-cohort"
    statuses = ", ".join(f"{n} {name}" for name, n in Counter(row["status"] for row in rows).items())
    lines = region(cohort)
    if named := [row for row in rows if row.get("worst_structure") and row.get("observed_class_dice") is not None]:
        worst = min(named, key=lambda row: row["observed_class_dice"])
        seen = f"real inputs take its Dice {AGAINST} to {down(worst['observed_class_dice'])}"
        lines["Worst structure"] = f"{worst['worst_structure']} in {worst['scan']}: {seen}"
    lines["Assessments" if is_assessed else "Analyses"] = statuses
    if is_assessed:
        is_gate = cohort["limits"] and cohort["fail_above"] is None
        scan, claim = (
            ("scan that passed", "keeps the limits") if is_gate else ("complete scan", "meets all of the bounds")
        )
        lines["Guarantee"] = f"for each {scan} by itself, {likely.guarantee(cohort, claim)}"
    heading, column = ("Largest envelope", "envelope_share") if is_assessed else ("Most fragile", "fragility_high")
    if bounded := [row for row in rows if row.get(column) is not None]:
        worst = max(bounded, key=lambda row: row[column])
        lines[heading] = f"{worst['scan']}: {outcome(worst)}, under {worst['perturbation']}"
    if limits := Limits.of(cohort["limits"]):
        meaning = "; fragility is here the envelope's" if is_assessed and limits.max_fragility is not None else ""
        lines |= {"Limits": f"{limits}{meaning}", "Gate": gate(cohort)}
    return lines | chance_of_error(cohort)


def gate(cohort: CohortReport) -> str:
    if not cohort["failing"]:
        where = " in its region" if region(cohort) else ""
        return (
            f"passed: every scan {'is likely to keep' if 'risk' in cohort else 'is proved to keep'} the limits{where}"
        )
    parts = []
    for kind, words in ("failed", "failed by a real input"), ("undecided", "undecided"):
        if scans := list(dict.fromkeys(row["scan"] for row in cohort["rows"] if row["gate"] == kind)):
            parts.append(f"{counted(len(scans), 'scan')} {words} ({listed(scans, _LISTED)})")
    return f"failed: {'; '.join(parts)}"


def warnings_of(parts: Mapping[str, Sequence[str]]) -> list[str]:
    """Merge the warnings of named parts. A warning that only some parts have is prefixed with their names."""
    texts = dict.fromkeys(text for own in parts.values() for text in own)
    named = {text: [name for name, own in parts.items() if text in own] for text in texts}
    return [text if len(names) == len(parts) else f"{listed(names, _LISTED)}: {text}" for text, names in named.items()]


def outcome(row: CohortRow) -> str:
    if row.get("envelope_share") is not None:
        bound = f"envelope {up(row['envelope_share'])} times the segmented voxels, at a risk of {up(row['risk'])}"
    elif row.get("fragility_high") is not None:
        bound = f"fragility {fragility(row)}"
    else:
        return (row.get("of_interest") and observed(row)) or row.get("cause") or "the model segments nothing"
    return "; ".join(filter(None, [bound, observed(row)]))


def fragility(row: CohortRow) -> str:
    return (
        row.get("fragility_high") is not None and fragility_of([row["fragility_low"], row["fragility_high"]])
    ) or "not bounded"


def observed(row: CohortRow) -> str | None:
    if "observed_inputs" not in row:
        return None
    seen: Any = {name: row[f"observed_{name}"] for name in ("inputs", "flips", "worst_dice")}
    words = observation(seen | {"voxels": [row["observed_voxels_low"], row["observed_voxels_high"]]})
    return f"{words}, for {TOGETHER}" if seen["flips"] and row.get("worst_structure") else words
