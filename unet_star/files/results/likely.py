"""An assessment's figures in plain words. None of them is a word that a proof uses."""

from collections import Counter
from decimal import ROUND_CEILING, Context

from unet_star.files.results.wording import Report, between, down, observation, row_observation, up


def percent(share: float) -> str:
    return f"{100 * share:.10g}%"


def guarantee(report: Report) -> str:
    """What every bound of the report means."""
    risk = float(Context(3, ROUND_CEILING).create_decimal(f"{report['risk']:.12g}"))
    return (
        f"with confidence {percent(report['confidence'])}, a random input meets all of the bounds with probability at "
        f"least {percent(1 - risk)}"
    )


def findings(report: Report) -> dict[str, str]:
    """What an assessment shows, by heading."""
    likely, clean = report["likely"], report["clean"]
    lines = {"Observed": observation(report) or "nothing: no draw ended in time"}
    if not likely:
        return lines | {"Guarantee": "none: there are too few draws"}
    lines["Guarantee"] = guarantee(report)
    lines["Envelope"] = f"{likely['envelope']:,} voxels, and no flip outside them; {clean['voxels']:,} are segmented"
    if clean["voxels"]:
        lines["Dice"] = f"at least {down(likely['dice_at_least'])} with the clean segmentation"
    lines["Volume"] = _volume(likely, clean)
    if "dice_with_mask" in likely:
        ends = between(likely["dice_with_mask"])
        lines["Dice with the mask"] = f"{ends}; {clean['dice_with_mask']:.4f} on the clean image"
    kind, key = ("regions", "region") if "regions" in likely else ("classes", "label")
    for part, own in zip(likely[kind], clean[kind], strict=True):
        if len(likely[kind]) > 1 and (own["voxels"] or part["voxels"][1]):
            lines[f"{'Region' if key == 'region' else 'Class'} {part[key]}"] = _part(part, own)
    return lines


def effort(report: Report) -> str:
    ending = "complete" if report["status"] == "complete" else "stopped early (timeout)"
    counts = f"{report['draws']:,}, of which {report['pilot']:,} are the pilot"
    return f"{counts}; {ending}; {report['seconds']['analysis']:.2f} s"


def _volume(likely: Report, clean: Report) -> str:
    if "ml" in likely:
        places = 1 if clean["ml"] >= 10 else 3
        return f"{between(likely['ml'], places)} mL; {clean['ml']:.{places}f} mL on the clean image"
    return f"{between(likely['voxels'], 0)} voxels; {clean['voxels']} on the clean image"


def _part(likely: Report, clean: Report) -> str:
    parts = [f"Dice at least {down(likely['dice_at_least'])}"] if clean["voxels"] else []
    if clean["voxels"] and "dice_with_mask" in likely:
        parts.append(f"Dice with the mask {between(likely['dice_with_mask'])}")
    return ", ".join([*parts, _volume(likely, clean)])


def tolerance_findings(report: Report) -> dict[str, str]:
    """What a statistical search for the tolerance shows, by heading."""
    likely, exceeded, limit = report["tolerance"]["likely"], report["tolerance"]["exceeded"], report["limit"]
    if "min_dice" in limit:
        goal = f"Dice is at least {limit['min_dice']:g}"
    else:
        goal = f"all flips lie in an envelope of at most {limit['max_fragility']:g} times the segmented voxels"
    return {
        "Property": f"{goal} under {', then '.join(report['inputs']['perturbations'])}",
        "Likely": "at no strength that was tried" if likely is None else f"at {likely:g}, {guarantee(report)}",
        "Exceeded": "at no strength that was tried" if exceeded is None else f"at {exceeded:g}, by draws that were run",
    }


def probe_bounds(probe: Report) -> str:
    seen = observation(probe) or "no draw ended in time"
    if not (likely := probe["likely"]):
        return seen
    return f"envelope {likely['envelope']:,} voxels, Dice at least {down(likely['dice_at_least'])}; {seen}"


def cohort_findings(report: Report) -> dict[str, str]:
    rows = report["rows"]
    lines = {"Assessments": ", ".join(f"{n} {name}" for name, n in Counter(row["status"] for row in rows).items())}
    lines["Guarantee"] = f"for each complete scan by itself, {guarantee(report)}"
    if bounded := [row for row in rows if row.get("envelope_share") is not None]:
        worst = max(bounded, key=lambda row: row["envelope_share"])
        lines["Largest envelope"] = f"{worst['scan']}: {row_outcome(worst)}, under {worst['perturbation']}"
    if (limit := report["fail_above"]) is not None:
        goal = f"envelope of at most {limit:g} times the segmented voxels at this risk"
        failing = ", ".join(report["failing"])
        lines["Gate"] = f"failed: no {goal} on {failing}" if failing else f"passed: an {goal} on every scan"
    return lines


def row_outcome(row: Report) -> str:
    if row.get("envelope_share") is None:
        return row.get("cause") or "the model segments nothing"
    envelope = f"envelope {up(row['envelope_share'])} times the segmented voxels, at a risk of {up(row['risk'])}"
    return f"{envelope}; {row_observation(row)}"
