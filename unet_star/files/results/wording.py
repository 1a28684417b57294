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


def observation(report: Report) -> str | None:
    """What real inputs did. An older folder has no record of that."""
    if not (seen := report.get("observed")) or not seen["inputs"]:
        return None
    inputs = "1 real input" if seen["inputs"] == 1 else f"{seen['inputs']:,} real inputs"
    if not seen["flips"]:
        return f"{inputs} flipped no voxel"
    least, most = seen["voxels"]
    sizes = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    flips = f"{seen['flips']:,} voxel{'s' * (seen['flips'] != 1)}"
    return f"{inputs} flipped {flips}; the worst Dice seen was {down(seen['worst_dice'])}, with {sizes} segmented"


def findings(report: Report) -> dict[str, str]:
    """What an analysis proves or witnesses, by heading. A bound that says nothing is named, and not printed."""
    counts, bounds = report["counts"], _bounds(report, report)
    lines = {
        "Voxels": ", ".join(f"{counts[name]:,} {name}" for name in ("robust", "misclassified", "unstable", "unknown")),
    }
    if not report["fragility"]:
        lines["Fragility"] = "undefined: the model segments nothing in the clean image"
    endings = {
        "fragility": f": the voxels that can flip, over the {counts['of_interest']:,} segmented",
        "Dice": " with the clean segmentation, proved for every input",
    }
    lines |= {name[0].upper() + name[1:]: text + endings.get(name, "") for name, text in bounds.items() if text}
    if empty := [name for name, text in bounds.items() if not text]:
        lines["Not bounded"] = ", ".join(empty)
    if truth := report.get("dice_with_mask"):
        clean = f"{truth['clean']:.4f} on the clean image"
        lines["Dice with the mask"] = "; ".join(filter(None, [bounds["Dice with the mask"], clean]))
    if len(report["classes"]) > 1:
        lines |= {f"Class {one['label']}": _class_line(one, report) for one in report["classes"] if one["fragility"]}
    return lines | {f"Region {one['region']}": _class_line(one, report) for one in report.get("regions", ())}


def proved_little(report: Report) -> bool:
    """Whether unknown voxels outnumber the segmented ones, or leave some bound empty."""
    unknown = report["counts"]["unknown"]
    return unknown > 0 and (unknown >= report["counts"]["of_interest"] or not all(_bounds(report, report).values()))


def _bounds(figures: Report, report: Report) -> dict[str, str | None]:
    """Those that apply to the foreground, a class or a region; None for one that is empty."""
    bounds = {"fragility": _fragility(figures)} if figures["fragility"] else {}
    bounds["Dice"] = f"at least {least}" if float(least := down(figures["dice_at_least"])) else None
    if figures["volume"]:
        bounds["volume"] = _volume(figures["volume"], report["counts"])
    if truth := figures.get("dice_with_mask"):
        low, high = truth["range"]
        bounds["Dice with the mask"] = _ends([low, high], 4, low == high or float(down(low)) > 0, low > 0 or high < 1)
    return bounds


def _fragility(figures: Report) -> str | None:
    """A high end of 1 or more says nothing, unless witnesses have come near it."""
    low, high = figures["fragility"]
    has_high = high < max(1, 2 * low)
    return _ends([low, high], 4, has_high or float(down(low)) > 0, has_high)


def _volume(volume: Report, counts: Report) -> str | None:
    """The high end says nothing once unknown voxels have taken it far past the clean volume."""
    (least, most), clean = volume["voxels"], volume["clean_voxels"]
    total = sum(counts.values()) - counts["of_interest"]
    has_high = most <= max(2 * clean, total / 100) or not counts["unknown"]
    has_high &= least > 0 or most < total
    if "ml" not in volume:
        ends = _ends(volume["voxels"], 0, has_high or least > 0, has_high)
        return ends and f"{ends} voxels; {clean} on the clean image"
    places = 1 if volume["clean_ml"] >= 10 else 3
    ends = _ends(volume["ml"], places, has_high or float(down(volume["ml"][0], places)) > 0, has_high)
    return ends and f"{ends} mL; {volume['clean_ml']:.{places}f} mL on the clean image"


def _ends(ends: list[float], places: int, has_low: bool, has_high: bool) -> str | None:
    if has_low:
        return between(ends, places) if has_high else f"at least {down(ends[0], places)}"
    return f"at most {up(ends[1], places)}" if has_high else None


def _class_line(figures: Report, report: Report) -> str:
    parts = [f"{name} {text}" for name, text in _bounds(figures, report).items() if text]
    return ", ".join(parts) or f"not bounded; {figures['counts']['of_interest']:,} voxels on the clean image"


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
    if seen := observation(report):
        lines["Observed"] = f"at {report['observed']['strength']:g}, {seen}"
    if undecided := [probe["strength"] for probe in report["probes"] if probe["outcome"] == "undecided"]:
        lines["Undecided"] = f"at {len(undecided)} strengths from {min(undecided):g} to {max(undecided):g}"
    return lines


def probe_bounds(probe: Report) -> str:
    """Only what says something. A strength that plain inferences refuted has no proved side."""
    (proved, seen), fragility = probe["dice"], _fragility(probe) if probe["fragility"] else None
    parts = [fragility and f"fragility {fragility}"]
    if probe["analysed"] and float(down(proved)):
        parts.append(f"Dice at least {down(proved)}")
    return "; ".join(filter(None, [*parts, observation(probe) or f"the worst Dice seen was {down(seen)}"]))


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
    return "; ".join(filter(None, [f"fragility {row_fragility(row)}", row_observation(row)]))


def row_fragility(row: Report) -> str:
    ends = [row.get("fragility_low"), row.get("fragility_high")]
    return (ends[1] is not None and _fragility({"fragility": ends})) or "not bounded"


def row_observation(row: Report) -> str | None:
    if "observed_inputs" not in row:
        return None
    seen = {name: row[f"observed_{name}"] for name in ("inputs", "flips", "worst_dice")}
    return observation({"observed": seen | {"voxels": [row["observed_voxels_low"], row["observed_voxels_high"]]}})
