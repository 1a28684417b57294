"""An assessment's figures in plain words, which avoid the terms of a proof."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import ROUND_CEILING, Context
from typing import TYPE_CHECKING, Any

from unet_star.printing import between, down, exact
from unet_star.results.wording import (
    AGAINST,
    TOGETHER,
    heading_of,
    name_of,
    names_in,
    observation,
    places_for,
    region,
    surface,
)
from unet_star.study.figures import parts_in

if TYPE_CHECKING:  # --help loads this file, and must not load the engine
    from unet_star.results.reports import AssessmentReport, Probe, ToleranceReport
    from unet_star.study.figures import CleanFigures, Extremes, Names


def percent(share: float) -> str:
    return f"{100 * share:.10g}%"


def guarantee(report: Mapping[str, Any], claim: str = "meets all of the bounds", what: str = "a random input") -> str:
    """The clause that says what a report's `risk` and `confidence` mean: "with confidence 99%, a random input ..."."""
    risk = float(Context(3, ROUND_CEILING).create_decimal(f"{report['risk']:.12g}"))
    return (
        f"with confidence {percent(report['confidence'])}, {what} {claim} with probability at least {percent(1 - risk)}"
    )


def claim(report: AssessmentReport) -> str | None:
    """The guarantee that an assessment gives, if any."""
    design = report["design"]
    if report["risk"] >= 1 or design["scans"] > 1 or report["is_fixed"]:
        return None
    return guarantee(report, "keeps the limits") if design["limits"] else guarantee(report)


def findings(report: AssessmentReport) -> dict[str, str]:
    """What an assessment shows, by heading. Of several structures, the worst comes first."""
    clean, observed = report["clean"], report["observed"]
    likely = None if report["is_fixed"] else report["likely"]
    shown, key = (likely, "dice_at_least") if likely else (observed, "worst_dice")
    parts = list(zip(parts_in(shown), parts_in(clean), strict=True)) if shown and len(parts_in(clean)) > 1 else []
    parts = sorted(
        ((part, own) for part, own in parts if own["voxels"] or part["voxels"][1]), key=lambda pair: pair[0][key]
    )
    lines = region(report)
    together = f", of {TOGETHER}" if parts else ""
    if new := observed and observed.get("new_labels"):
        lines["New label"] = f"{new:,} of the inputs gave a label above all of the clean image's, which no figure shows"
    if parts:
        lines["Worst structure"] = f"{name_of(parts[0][0], report)}: {_part(*parts[0])}"
    lines["Observed"] = observation(observed, names_in(report)) or "nothing: no draw ended in time"
    if limits := report["design"]["limits"]:
        from unet_star.study.limits import Limits

        lines["Limits"] = str(Limits.of(limits))
    lines["Guarantee"] = claim(report) or f"none: {why_none(report)}"
    if likely:
        lines["Envelope"] = (
            f"{likely['envelope']:,} voxels, and no flip outside them; {clean['voxels']:,} are segmented"
        )
        if clean["voxels"]:
            lines["Dice"] = f"at least {down(likely['dice_at_least'])} {AGAINST}{together}"
        lines["Volume"] = _volume(likely, clean)
        if clean["voxels"] and "distance" in likely:
            moved = surface(likely["distance"])
            lines["Surface"] = f"moves by at most {moved} (Hausdorff distances)" if moved else "not bounded"
    if shown and "dice_with_mask" in shown:
        ends = between(shown["dice_with_mask"]) if likely else f"{between(shown['dice_with_mask'])} was seen"
        lines["Dice with the mask"] = f"{ends}; {clean['dice_with_mask']:.4f} on the clean image{together}"
    return lines | {heading_of(part, report): _part(part, own) for part, own in parts}


def why_none(report: AssessmentReport) -> str:
    """Why an assessment has no `claim`."""
    if report["is_fixed"] and report["observed"]:
        return "the change has no randomness, so its one input shows all that it does"
    if report["design"]["purpose"] == "observed":
        return "only what these inputs did is reported"
    if report["risk"] < 1:
        return "these draws are this scan's share of a guarantee about a cohort, and say nothing of it alone"
    return (
        "the draws ended at one that did not keep the limits"
        if report["status"] == "complete"
        else "there are too few draws"
    )


def effort(report: AssessmentReport) -> str:
    ending = "complete" if report["status"] == "complete" else "stopped early (timeout)"
    counts = f"{report['draws']:,}"
    if report["pilot"]:
        counts += f", of which {report['pilot']:,} are the pilot"
    elif report["design"]["limits"] and report["design"]["ends"]:
        counts += " at random, after the ends of the ranges"
    return f"{counts}; {ending}; {report['seconds']['analysis']:.2f} s"


def _volume(likely: Extremes, clean: CleanFigures) -> str:
    if "ml" in likely:
        places = places_for(clean["ml"])
        return f"{between(likely['ml'], places)} mL ({clean['ml']:.{places}f} on the clean image)"
    return f"{between(likely['voxels'], 0)} voxels ({clean['voxels']} on the clean image)"


def _part(ends: Extremes, clean: CleanFigures) -> str:
    """One structure's statistical bounds in words, or its observed extremes if it has no bounds."""
    is_bound = "dice_at_least" in ends
    words = []
    if clean["voxels"]:
        dice = f"at least {down(ends['dice_at_least'])}" if is_bound else f"down to {down(ends['worst_dice'])}"
        words.append(f"Dice {dice} {AGAINST}")
    if clean["voxels"] and "dice_with_mask" in ends:
        words.append(f"Dice with the mask {between(ends['dice_with_mask'])}")
    words.append(f"volume {_volume(ends, clean)}")
    if clean["voxels"] and (moved := surface(ends.get("distance"))):
        words.append(f"surface {'moves by at most' if is_bound else 'moved by up to'} {moved}")
    return "; ".join(words) if is_bound else f"in the inputs that were run, {'; '.join(words)}"


def tolerance_findings(report: ToleranceReport, unit: str = "") -> dict[str, str]:
    """What a statistical search for the tolerance shows, by heading. The `unit` follows each strength."""
    likely = report["tolerance"]["likely"]
    exceeded = report["tolerance"]["exceeded"]
    limit = report["limit"]
    if "min_dice" in limit:
        goal = f"each structure's Dice {AGAINST} is at least {exact(limit['min_dice'])}"
    else:
        goal = f"all flips lie in an envelope of at most {exact(limit['max_fragility'])} times the segmented voxels"
    return region(report) | {
        "Property": f"{goal} under {', then '.join(report['inputs']['perturbations'])}",
        "Likely": "at no strength that was tried"
        if likely is None
        else f"at {exact(likely)}{unit}, {guarantee(report, 'keeps that')}",
        "Exceeded": "at no strength that was tried"
        if exceeded is None
        else f"at {exact(exceeded)}{unit}, by draws that were run",
    }


def probe_bounds(probe: Probe, names: Names = None) -> str:
    seen = "; ".join(filter(None, [probe["reason"], observation(probe["observed"], names) or "no draw ended in time"]))
    if not (likely := probe["likely"]):
        return seen
    together = f", of {TOGETHER}" if len(parts_in(likely)) > 1 else ""
    dice = f"Dice at least {down(likely['dice_at_least'])} {AGAINST}{together}"
    return f"envelope {likely['envelope']:,} voxels, {dice}; {seen}"
