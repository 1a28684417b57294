"""A report's figures in plain words, for the terminal and the page. Bounds are rounded outwards."""

from collections import Counter
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

Report = dict[str, Any]


def down(value: float, places: int = 4) -> str:
    return _rounded(value, places, ROUND_FLOOR)


def up(value: float, places: int = 4) -> str:
    return _rounded(value, places, ROUND_CEILING)


def _rounded(value: float, places: int, rounding: str) -> str:
    return f"{Decimal(f'{value:.14g}').quantize(Decimal(10) ** -places, rounding):f}"


def between(ends: list[float] | None, places: int = 4) -> str:
    if ends is None:
        return "undefined"
    return f"{ends[0]:.{places}f}" if ends[0] == ends[1] else f"{down(ends[0], places)} to {up(ends[1], places)}"


def settings(stated: Report) -> str:
    return "; ".join(f"{name} {value}" for name, value in stated.items() if value is not None) or "none"


def volume_range(volume: Report) -> str:
    if "ml" in volume:
        places = 1 if volume["clean_ml"] >= 10 else 3
        return f"{between(volume['ml'], places)} mL; {volume['clean_ml']:.{places}f} mL on the clean image"
    return f"{between(volume['voxels'], 0)} voxels; {volume['clean_voxels']} on the clean image"


def findings(report: Report) -> dict[str, str]:
    """What an analysis shows, by heading."""
    counts, fragility = report["counts"], report["fragility"]
    lines = {
        "Voxels": ", ".join(f"{counts[name]:,} {name}" for name in ("robust", "misclassified", "unstable", "unknown")),
        "Fragility": f"{between(fragility)}: the voxels that can flip, over the {counts['of_interest']:,} segmented"
        if fragility
        else "undefined: the model segments nothing in the clean image",
        "Dice": f"at least {down(report['dice_at_least'])} with the clean segmentation, for every input",
    }
    if report["volume"]:
        lines["Volume"] = volume_range(report["volume"])
    if truth := report.get("dice_with_mask"):
        lines["Dice with the mask"] = f"{between(truth['range'])}; {truth['clean']:.4f} on the clean image"
    if len(report["classes"]) > 1:
        lines |= {f"Class {one['label']}": _class_line(one) for one in report["classes"] if one["fragility"]}
    return lines | {f"Region {one['region']}": _class_line(one) for one in report.get("regions", ())}


def _class_line(figures: Report) -> str:
    parts = [f"fragility {between(figures['fragility'])}", f"Dice at least {down(figures['dice_at_least'])}"]
    if truth := figures.get("dice_with_mask"):
        parts.append(f"Dice with the mask {between(truth['range'])}")
    return ", ".join(parts + ([volume_range(figures["volume"])] if figures["volume"] else []))


def tolerance_findings(report: Report) -> dict[str, str]:
    """What a search for the tolerance shows, by heading."""
    proved, refuted = report["tolerance"]["proved"], report["tolerance"]["refuted"]
    limit = report["limit"]
    goal = f"Dice stays at least {limit['min_dice']:g}" if "min_dice" in limit else None
    goal = goal or f"fragility stays at most {limit['max_fragility']:g}"
    reach = "and at every lower strength" if report["nested"] else "only: a lower strength is not a smaller set here"
    lines = {
        "Property": f"{goal} under {', then '.join(report['inputs']['perturbations'])}",
        "Proved": "at no strength that was tried" if proved is None else f"at {proved:g} {reach}",
        "Refuted": "at no strength that was tried" if refuted is None else f"at {refuted:g}",
    }
    if undecided := [probe["strength"] for probe in report["probes"] if probe["outcome"] == "undecided"]:
        lines["Undecided"] = f"at {len(undecided)} strengths from {min(undecided):g} to {max(undecided):g}"
    return lines


def probe_bounds(probe: Report) -> str:
    """A strength that plain inferences refuted has only one side of each bracket."""
    if probe["analysed"]:
        return f"fragility {between(probe['fragility'])}, worst Dice {between(probe['dice'])}"
    fragility = f"at least {down(probe['fragility'][0])}" if probe["fragility"] else "undefined"
    return f"fragility {fragility}, worst Dice at most {up(probe['dice'][1])}"


def cohort_findings(report: Report) -> dict[str, str]:
    rows = report["rows"]
    lines = {"Analyses": ", ".join(f"{n} {name}" for name, n in Counter(row["status"] for row in rows).items())}
    if bounded := [row for row in rows if row.get("fragility_high") is not None]:
        worst = max(bounded, key=lambda row: row["fragility_high"])
        lines["Most fragile"] = f"{worst['scan']}: {row_outcome(worst)}, under {worst['perturbation']}"
    if (limit := report["fail_above"]) is not None:
        failed = f"failed: fragility is not proved to be at most {limit:g} on {', '.join(report['failing'])}"
        lines["Gate"] = failed if report["failing"] else f"passed: fragility is at most {limit:g} on every scan"
    return lines


def row_outcome(row: Report) -> str:
    if row.get("fragility_high") is None:
        return row.get("cause") or "fragility undefined"
    return f"fragility {between([row['fragility_low'], row['fragility_high']])}"
