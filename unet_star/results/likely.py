"""An assessment's figures in plain words. None of them is a word that a proof uses."""

from decimal import ROUND_CEILING, Context

from unet_star.results.wording import (
    Report,
    between,
    down,
    exact,
    heading_of,
    observation,
    parts_in,
    places_for,
    region,
    surface,
)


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
    lines = region(report) | {"Observed": observation(report) or "nothing: no draw ended in time"}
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
    if clean["voxels"] and "distance" in likely:
        moved = surface(likely["distance"])
        lines["Surface"] = f"moves by at most {moved} (Hausdorff distances)" if moved else "not bounded"
    for part, own in zip(parts := parts_in(likely), parts_in(clean), strict=True):
        if len(parts) > 1 and (own["voxels"] or part["voxels"][1]):
            lines[heading_of(part, report)] = _part(part, own)
    return lines


def effort(report: Report) -> str:
    ending = "complete" if report["status"] == "complete" else "stopped early (timeout)"
    counts = f"{report['draws']:,}, of which {report['pilot']:,} are the pilot"
    return f"{counts}; {ending}; {report['seconds']['analysis']:.2f} s"


def _volume(likely: Report, clean: Report) -> str:
    if "ml" in likely:
        places = places_for(clean["ml"])
        return f"{between(likely['ml'], places)} mL ({clean['ml']:.{places}f} on the clean image)"
    return f"{between(likely['voxels'], 0)} voxels ({clean['voxels']} on the clean image)"


def _part(likely: Report, clean: Report) -> str:
    parts = [f"Dice at least {down(likely['dice_at_least'])}"] if clean["voxels"] else []
    if clean["voxels"] and "dice_with_mask" in likely:
        parts.append(f"Dice with the mask {between(likely['dice_with_mask'])}")
    parts.append(f"volume {_volume(likely, clean)}")
    if clean["voxels"] and (moved := surface(likely.get("distance"))):
        parts.append(f"surface moves by at most {moved}")
    return "; ".join(parts)


def tolerance_findings(report: Report) -> dict[str, str]:
    """What a statistical search for the tolerance shows, by heading."""
    likely, exceeded, limit = report["tolerance"]["likely"], report["tolerance"]["exceeded"], report["limit"]
    if "min_dice" in limit:
        goal = f"Dice is at least {exact(limit['min_dice'])}"
    else:
        goal = f"all flips lie in an envelope of at most {exact(limit['max_fragility'])} times the segmented voxels"
    return region(report) | {
        "Property": f"{goal} under {', then '.join(report['inputs']['perturbations'])}",
        "Likely": "at no strength that was tried" if likely is None else f"at {exact(likely)}, {guarantee(report)}",
        "Exceeded": "at no strength that was tried"
        if exceeded is None
        else f"at {exact(exceeded)}, by draws that were run",
    }


def probe_bounds(probe: Report) -> str:
    seen = observation(probe) or "no draw ended in time"
    if not (likely := probe["likely"]):
        return seen
    return f"envelope {likely['envelope']:,} voxels, Dice at least {down(likely['dice_at_least'])}; {seen}"
