"""The units in which a page states intensities and strengths."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from specs.perturbations import phrases_of, strength_range
from specs.phrase import Phrase
from unet_star.files.scans.subject import Subject, is_in_hounsfield
from unet_star.study.perturbation import is_code

Units = Literal["HU", "scan", "model"]  # of the intensities that are perturbed
_INTENSITY: dict[Units, str] = {"HU": "HU", "scan": "scan units", "model": "input units"}
_ADDING = ("offset", "beam-hardening", "ring", "streak", "patch")  # their low and high are intensities, not factors
_OF_INTENSITY = ("sigma", "threshold", "offset", "about", "zero", "fill")
_OF_SETTING = {
    **dict.fromkeys(("degrees", "angle"), "degrees"),
    **dict.fromkeys(("percent", "contrast"), "%"),
    **dict.fromkeys(("pixels", "size", "shift", "width", "radius", "length"), "voxels"),
    "mm": "mm",
}


def units_of(report: Mapping[str, Any], subject: Subject | None = None) -> Units:
    """The units of the perturbed intensities: HU, the scan's or the model's. HU can be told only from the `subject`."""
    inputs = report["inputs"]
    steps = inputs["preprocessing"]
    is_as_scanned = report.get("placement") and not steps.keys() & {"scale", "normalise"}
    if not (is_as_scanned or steps.get("hounsfield") or inputs["model"].get("files")):
        return "model"
    return "HU" if subject and is_in_hounsfield(subject) else "scan"


def unit_of(texts: Sequence[str], units: Units) -> str:
    """The unit to print after a strength: that of the value written `?`, or else of the only range. Empty for a
    factor."""
    phrases = phrases_of([text for text in texts if not is_code(text)])
    settings = [(phrase, key) for phrase in phrases for key in phrase.settings if key != "file"]
    searched = [(phrase, key) for phrase, key in settings if "?" in phrase.settings[key]]
    chosen = searched or [(phrase, key) for phrase, key in settings if _is_range(phrase, key)]
    found = {_unit(phrase, key, units) for phrase, key in chosen}
    return f" {found.pop()}".rstrip() if len(found) == 1 else ""


def _is_range(phrase: Phrase, key: str) -> bool:
    own = {name: phrase.settings[name] for name in (("low", "high") if key == "high" else (key,))}
    return bool(strength_range([Phrase(phrase.word, own).text()]))


def _unit(phrase: Phrase, key: str, units: Units) -> str:
    if stated := [unit for unit in ("mm", "%") if phrase.settings[key].endswith(unit)]:
        return stated[0]
    if (phrase.word, key) == ("blur", "sigma"):
        return "voxels"
    is_added = (key in ("low", "high") and phrase.word in _ADDING) or (phrase.word, key) == ("noise", "eps")
    return _INTENSITY[units] if is_added or key in _OF_INTENSITY else _OF_SETTING.get(key, "")
