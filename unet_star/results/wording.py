"""A report's figures in plain words, for the terminal and the page. Bounds are rounded outwards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from unet_star.printing import between, counted, down, exact, up
from unet_star.study.figures import name_of as name_among
from unet_star.study.figures import parts_in

if TYPE_CHECKING:  # --help loads this file, and must not load the engine
    from unet_star.results.reports import AnalysisReport, Probe, Report, ToleranceReport
    from unet_star.study.figures import Counts, Distance, Names, Observed, Part, ProvedFigures, VolumeRange
    from unet_star.study.identity import Inputs

_VERDICTS = "robust", "misclassified", "unstable", "unknown"
AGAINST = "with the clean segmentation"
TOGETHER = "all structures together"


def names_in(report: Report) -> Names:
    return report["inputs"]["deployment"].get("names")


def name_of(part: Part, report: Report) -> str:
    """The name that a report gives to a class or a region."""
    return name_among(part, names_in(report))


def heading_of(part: Part, report: Report) -> str:
    plain = name_among(part, None)
    return plain.capitalize() + (f", {name}" if (name := name_of(part, report)) != plain else "")


def surface(distance: Distance | None) -> str | None:
    """The Hausdorff distance and its 95th percentile in words; None if either is not bounded."""
    if not distance or distance["hausdorff"] is None or distance["hausdorff95"] is None:
        return None
    unit = distance["unit"]
    return f"{up(distance['hausdorff'], 2)} {unit} (95th percentile: {up(distance['hausdorff95'], 2)} {unit})"


def settings(stated: Mapping[str, Any]) -> str:
    values = {name: ", ".join(map(str, one)) if isinstance(one, list | tuple) else one for name, one in stated.items()}
    return "; ".join(f"{name} {value}" for name, value in values.items() if value is not None) or "none"


def preprocessing(inputs: Inputs) -> str:
    """The preprocessing in words: a pipeline's own steps, or else the stated settings."""
    return "; ".join(inputs["pipeline"]["steps"]) if "pipeline" in inputs else settings(inputs["preprocessing"])


def observation(seen: Observed | None, names: Names = None) -> str | None:
    """What real inputs did, in words; None if none was run. Of several structures, it names the one with the worst
    Dice."""
    if not seen or not seen["inputs"]:
        return None
    inputs = counted(seen["inputs"], "real input")
    if not seen["flips"]:
        return f"{inputs} flipped no voxel"
    least, most = seen["voxels"]
    sizes = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    flips = counted(seen["flips"], "voxel")
    dice = down(seen["worst_dice"])
    if len(parts := parts_in(seen)) > 1:
        worst = min(parts, key=lambda part: part["worst_dice"])
        dice = f"{down(worst['worst_dice'])}, for {name_among(worst, names)}; for {TOGETHER} it was {dice}"
    words = f"{inputs} flipped {flips}; the worst Dice {AGAINST} was {dice}, with {sizes} segmented"
    if "ml" in seen:
        words += f" ({between(seen['ml'], places_for(seen['ml'][1]))} mL)"
    return words + (f"; the surface moved by up to {moved}" if (moved := surface(seen.get("distance"))) else "")


def checked(report: AnalysisReport) -> dict[str, str]:
    """Lines by heading on whether `recheck` has confirmed the proofs, and on the chance that random probes misled
    them."""
    lines = {
        "Rechecked": "no; run unet-star recheck"
        if report["options"].get("certificate")
        else "no; that takes --certificate"
    }
    if isinstance(mark := report["rechecked"], dict):
        lines["Rechecked"] = (
            f"yes, on {mark['date']}: a separate checker confirmed the proved verdicts, and the counts, the bounds and "
            "the copies in the scan's geometry follow from them"
        )
        if report["inputs"]["mask"] and not mark["has_mask"]:
            lines["Rechecked"] += ", but for the Dice with the mask, which this folder does not hold"
    return lines | chance_of_error(report)


def chance_of_error(report: Mapping[str, Any]) -> dict[str, str]:
    """The "Chance of error" line by its heading; empty if no proof rests on random probes."""
    if not (chance := report.get("error_probability")):
        return {}
    return {
        "Chance of error": f"Some proofs rest on this program's own random probes, and the chance that any of them is "
        f"wrong is below {1.05 * chance:.1e}, whichever input of the set occurs"
    }


def region(report: Report) -> dict[str, str]:
    """The "Region" line by its heading; empty if the question is about all voxels."""
    if not (asked := report["inputs"].get("region")):
        return {}
    size = f", {counted(asked['voxels'], 'voxel')}" if "voxels" in asked else ""
    return {"Region": f"{asked['name']}{size}: every figure is about this region alone, and the rest was not asked"}


def nothing_segmented(report: Report) -> str:
    return f"the model segments nothing in the {'region' if report['inputs'].get('region') else 'clean image'}"


def places_for(millilitres: float) -> int:
    return 1 if millilitres >= 10 else 3


def in_words(report: AnalysisReport) -> str | None:
    """The flips in words, such as "13 of 452 kidney voxels (2.9%) can be lost, and 1 gained"; None without flips."""
    counts = report["counts"]
    parts = parts_in(report)
    size = counts["of_interest"]
    flips = counts["misclassified"] + counts["unstable"]
    noun = name_of(parts[0], report) if len(parts) == 1 and names_in(report) else "segmented"
    noun += " voxels in the region" if "not_asked" in counts else " voxels"
    if not (size and flips):
        return None
    if not report["volume"]:
        some = f"{'At least ' if counts['unknown'] else ''}{counted(flips, 'voxel')}"
        return f"{some} can differ from the {size:,} {noun} moved along with the image"
    (least, most) = report["lost"]
    gained = _count(report["gained"], size)
    share = _ends([100 * least / size, 100 * most / size], 1, True, most < size or least == most)
    share = up(100 * least / size, 1) if least == most else share
    fate = "lost" if len(parts) == 1 else f"lost or change {'region' if 'regions' in report else 'class'}"
    words = f"{_count([least, most], size)} of {size:,} {noun} ({share}%) can be {fate}, and {gained} gained"
    return words[0].upper() + words[1:]


def _count(ends: list[int], size: int) -> str:
    """A range of voxel counts in words, or "at least N" if its high end reaches the organ's `size` and so says
    nothing."""
    least, most = ends
    return f"{least:,}" if least == most else f"{least:,} to {most:,}" if most < size else f"at least {least:,}"


def artefact(report: AnalysisReport) -> str | None:
    """The largest observed change of a voxel's intensity, in words and in the scan's units; None if none is
    recorded."""
    if not (change := report["observed"] and report["observed"].get("largest_change")):
        return None
    unit = change["unit"] or "in the scan's units"
    return f"real inputs changed a voxel by up to {exact(float(format(change['value'], '.3g')))} {unit}"


def findings(report: AnalysisReport) -> dict[str, str]:
    """What an analysis proves or witnesses, by heading. A bound that says nothing is named, and not printed."""
    counts = report["counts"]
    bounds = _bounds(report, report)
    parts = _worst_first(report)
    together = f", of {TOGETHER}" if parts else ""
    lines = {"Worst structure": f"{name_of(parts[0], report)}: {_class_line(parts[0], report)}"} if parts else {}
    lines |= {"Change": words} if (words := in_words(report)) else {}
    lines["Voxels"] = ", ".join(f"{dict(counts)[name]:,} {name}" for name in _VERDICTS)
    if "not_asked" in counts:
        lines = region(report) | lines | {"Voxels": f"{lines['Voxels']}; {counts['not_asked']:,} not asked"}
    if not report["fragility"]:
        lines["Fragility"] = f"undefined: {nothing_segmented(report)}"
    endings = {
        "fragility": f": the voxels that can flip, over the {counts['of_interest']:,} segmented",
        "Dice": f" {AGAINST}{together}, proved for every input",
        "surface": " (Hausdorff distances)",
    }
    lines |= {name[0].upper() + name[1:]: text + endings.get(name, "") for name, text in bounds.items() if text}
    if empty := [name for name, text in bounds.items() if not text]:
        lines["Not bounded"] = ", ".join(empty)
    if truth := report.get("dice_with_mask"):
        clean = f"{truth['clean']:.4f} on the clean image{together}"
        lines["Dice with the mask"] = "; ".join(filter(None, [bounds["Dice with the mask"], clean]))
    lines |= {heading_of(one, report): _class_line(one, report) for one in parts}
    return lines | ({"Artefact": size} if (size := artefact(report)) else {})


def _worst_first(report: AnalysisReport) -> list[ProvedFigures]:
    """The structures of an analysis, lowest Dice bound first; empty if there is only one.

    A class that the clean segmentation lacks is listed only if a real input gives it.
    """
    parts = parts_in(report)
    seen = parts_in(report["observed"] or {}) or [{}] * len(parts)
    is_there = [bool(part["fragility"]) or own.get("worst_dice") == 0 for part, own in zip(parts, seen, strict=True)]
    ranked = sorted(zip(parts, is_there, strict=True), key=lambda pair: (not pair[1], pair[0]["dice_at_least"]))
    return [part for part, counts in ranked if counts or "region" in part] if len(parts) > 1 else []


def proved_little(report: AnalysisReport) -> bool:
    """Whether unknown voxels outnumber the segmented ones, or leave some bound empty."""
    unknown = report["counts"]["unknown"]
    is_empty = not all(text for name, text in _bounds(report, report).items() if name != "surface")
    return unknown > 0 and (unknown >= report["counts"]["of_interest"] or is_empty)


def _bounds(figures: ProvedFigures, report: AnalysisReport) -> dict[str, str | None]:
    """The proved bounds of the foreground, a class or a region in words, by name; None for a bound that says
    nothing."""
    bounds = {"fragility": fragility_of(figures["fragility"])} if figures["fragility"] else {}
    bounds["Dice"] = f"at least {least}" if float(least := down(figures["dice_at_least"])) else None
    if figures["volume"]:
        bounds["volume"] = _volume(figures["volume"], report["counts"])
    if truth := figures.get("dice_with_mask"):
        low, high = truth["range"]
        bounds["Dice with the mask"] = _ends([low, high], 4, low == high or float(down(low)) > 0, low > 0 or high < 1)
    if "distance" in figures and figures["fragility"]:
        bounds["surface"] = (moved := surface(figures["distance"])) and f"moves by at most {moved}"
    return bounds


def fragility_of(ends: Sequence[float]) -> str | None:
    """A range of fragility in words, or None if it says nothing. A high end of 1 or more shows only if witnesses come
    near it."""
    low, high = ends
    has_high = high < max(1, 2 * low)
    return _ends([low, high], 4, has_high or float(down(low)) > 0, has_high)


def _volume(volume: VolumeRange, counts: Counts) -> str | None:
    """The volume bounds in words, or None if they say nothing. A high end that unknown voxels have inflated is left
    out."""
    (least, most), clean = volume["voxels"], volume["clean_voxels"]
    total = counts["robust"] + counts["misclassified"] + counts["unstable"] + counts["unknown"]
    has_high = most <= max(2 * clean, total / 100) or not counts["unknown"]
    has_high &= least > 0 or most < total
    if "ml" not in volume:
        ends = _ends(volume["voxels"], 0, has_high or least > 0, has_high)
        return ends and f"{ends} voxels ({clean} on the clean image)"
    places = places_for(volume["clean_ml"])
    ends = _ends(volume["ml"], places, has_high or float(down(volume["ml"][0], places)) > 0, has_high)
    return ends and f"{ends} mL ({volume['clean_ml']:.{places}f} on the clean image)"


def _ends(ends: Sequence[float], places: int, has_low: bool, has_high: bool) -> str | None:
    if has_low:
        return between(ends, places) if has_high else f"at least {down(ends[0], places)}"
    return f"at most {up(ends[1], places)}" if has_high else None


def _class_line(figures: ProvedFigures, report: AnalysisReport) -> str:
    parts = [
        f"{name} {text} {AGAINST}" if name == "Dice" else f"{name} {text}"
        for name, text in _bounds(figures, report).items()
        if text
    ]
    return "; ".join(parts) or f"not bounded; {figures['counts']['of_interest']:,} voxels on the clean image"


def tolerance_findings(report: ToleranceReport, unit: str = "") -> dict[str, str]:
    """What a search for the tolerance shows, by heading. The `unit` follows each strength."""
    proved, refuted = report["tolerance"]["proved"], report["tolerance"]["refuted"]
    limit = report["limit"]
    goal = f"each structure's Dice {AGAINST} stays at least {exact(limit['min_dice'])}" if "min_dice" in limit else None
    goal = goal or f"fragility stays at most {exact(limit['max_fragility'])}"
    reach = "and at every lower strength" if report["nested"] else "only: a lower strength is not a smaller set here"
    lines = region(report) | {
        "Property": f"{goal} under {', then '.join(report['inputs']['perturbations'])}",
        "Proved": "at no strength that was tried" if proved is None else f"at {exact(proved)}{unit} {reach}",
        "Refuted": "at no strength that was tried" if refuted is None else f"at {exact(refuted)}{unit}",
    }
    if reasons := [probe["reason"] for probe in report["probes"] if probe["strength"] == refuted and probe["reason"]]:
        lines["Refuted"] += f": {reasons[0]}"
    if report["observed"] and (seen := observation(report["observed"], names_in(report))):
        lines["Observed"] = f"at {exact(report['observed']['strength'])}{unit}, {seen}"
    if undecided := [probe["strength"] for probe in report["probes"] if probe["outcome"] == "undecided"]:
        ends = f"from {exact(min(undecided))} to {exact(max(undecided))}{unit}"
        lines["Undecided"] = f"at {counted(len(undecided), 'strength')} {ends}"
    return lines | chance_of_error(report)


def probe_bounds(probe: Probe, names: Names = None) -> str:
    """One strength's informative bounds and observations in words. A strength that plain inferences refuted has no
    bounds."""
    (proved, seen) = probe["dice"]
    fragility = fragility_of(probe["fragility"]) if probe["fragility"] else None
    parts = [fragility and f"fragility {fragility}"]
    if probe["analysed"] and float(down(proved)):
        parts.append(f"each Dice at least {down(proved)} {AGAINST}")
    return "; ".join(
        filter(
            None,
            [
                *parts,
                probe["reason"] if probe["outcome"] != "proved" else "",
                observation(probe["observed"], names) or f"the worst Dice {AGAINST} was {down(seen)}",
            ],
        )
    )
