"""Results of earlier releases, brought to today's keys as they are read. Their files on disk stay as they are.

Version 1 is release 6754da9, and version 2 is release de2e212. Neither states its number.
"""

from typing import Any

import numpy as np

from unet_star.results.reports import VERSION
from unet_star.revision import REVISION

EARLIER_RULES = (
    "An earlier release made this result, by rules that have since been corrected. Its bounds may be unsound, or about "
    "another function than the one that is deployed. Run the command again before you rely on it."
)
_Json = dict[str, Any]


def migrated(report: _Json) -> _Json:
    """A report of any version so far, as one of today's."""
    version = report.get("version", 2 if "warnings" in report else 1)
    report.setdefault("revision", version)
    if version < 2:
        _from_1(report)
    if version < 3:
        _from_2(report)
    if report["revision"] < REVISION and EARLIER_RULES not in report["warnings"]:
        report["warnings"].insert(0, EARLIER_RULES)
    return report | {"version": VERSION}


def _from_1(report: _Json) -> None:
    report["warnings"] = []
    match report["task"]:
        case "analyze":
            report |= {"observed": None, "forecast": None, "proved_range": None}
            report.setdefault("units", 0)
            if report["volume"]:
                _count_sides(report)
        case "tolerance":
            report["observed"] = None
            for probe in report["probes"]:
                probe["observed"] = None
        case "cohort":
            report["limits"] = {} if report["fail_above"] is None else {"max_fragility": report["fail_above"]}
            for row in report["rows"]:
                row["class_dice"] = row.get("dice_at_least")
                if report["limits"]:
                    is_broken = (row.get("fragility_low") or 0) > report["fail_above"]
                    row["gate"] = (
                        "failed" if is_broken else "undecided" if row["scan"] in report["failing"] else "passed"
                    )


def _count_sides(report: _Json) -> None:
    def flips(counts: _Json) -> list[int]:
        known = counts["misclassified"] + counts["unstable"]
        return [known, known + counts["unknown"]]

    report["lost"] = [sum(ends) for ends in zip(*(flips(one["counts"]) for one in report["classes"]), strict=True)]
    report["gained"] = [whole - lost for whole, lost in zip(flips(report["counts"]), report["lost"], strict=True)]


def _from_2(report: _Json) -> None:
    inputs, task = report["inputs"], report["task"]
    model = inputs["model"]
    model["content_sha256"] = inputs.get("pipeline", {}).get("sha256") or model["sha256"] or model["verified_sha256"]
    if inputs["preprocessing"].keys() & {"clip", "scale", "normalise"} and "image" in inputs:
        inputs["preprocessing"].setdefault("hounsfield", False)
    inputs.setdefault("region", None)
    report["identity"] = ""
    if task in ("analyze", "assess"):
        report["stored"] = {"model": "model.onnx", "is_whole": task == "analyze" or "pipeline" in inputs, "image": "."}
    match task:
        case "analyze":
            # Its mark of a recheck covered neither the Dice nor the NIfTI copies.
            report |= {"error_probability": 0.0, "probe_seed": None, "device": "cpu", "rechecked": False}
        case "assess":
            report |= {"design": {"purpose": "bounds", "limits": None, "scans": 1, "ends": 0}, "not_repeatable": []}
            report["is_fixed"] = False
        case "tolerance" | "assess-tolerance":
            for probe in report["probes"]:
                probe["reason"] = ""
        case "protocol":
            report |= {"error_probability": 0.0, "scans": 1}
            for row in report["rows"]:
                row |= {"voxels": report["clean"]["voxels"], "foreground": None, "structures": []}


def migrated_sample(stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert a stored sample's arrays to the current format.

    Formats 1 and 2 hold whole volumes, and the figures of format 1 end before the distances.
    """
    if stored["format"] >= 3:
        return stored
    flipped = np.flatnonzero(stored["times"])
    return {
        "shape": np.array(stored["times"].shape),
        "flipped": flipped,
        "times": stored["times"].flat[flipped],
        "flipped_by": stored["flipped_by"].flat[flipped],
        "margins": np.stack([stored["least"], stored["most"]]),
        "figures": stored["figures"],
        "counts": np.pad(stored["counts"].reshape(-1, 2), [(0, 0), (0, 1)]),
    }
