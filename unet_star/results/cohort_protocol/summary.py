"""The findings of all models, scans and artefacts, as the report states them."""

from collections.abc import Mapping, Sequence
from typing import Any

from unet_star.printing import listed
from unet_star.results.cohort_protocol import versus
from unet_star.results.cohort_protocol.entry import ScanResult
from unet_star.results.cohort_protocol.findings import findings_of, structures_of
from unet_star.results.reports import ArtefactEntry, ModelEntry
from unet_star.results.rows import warnings_of
from unet_star.study.identity import Inputs
from unet_star.study.limits import gravest

_OF_THE_MODEL = ("model", "preprocessing", "deployment", "pipeline", "postprocessing")


def summary_of(
    entries: Sequence[ScanResult], models: Mapping[str, Inputs], artefacts: Sequence[ArtefactEntry], is_pooled: bool
) -> dict[str, Any]:
    """The findings of a cohort's report, over all models, scans and artefacts. `models` has each model's inputs by
    name, the first model first."""
    artefacts = [_with_fields(artefact, entries) for artefact in artefacts]
    by_model = {name: [entry for entry in entries if entry.model == name] for name in models}
    sides: dict[str, list[list[versus.Side]]] = {}  # of each model, by artefact and then by structure
    for name, own in by_model.items():
        structures = structures_of(own)
        sides[name] = [
            [versus.Side(one, own, *findings_of(own, artefact, one, is_pooled)) for one in structures]
            for artefact in artefacts
        ]
    flat = [side for own in sides.values() for row in own for side in row]
    grid = [side.cell for side in flat]
    described: list[ModelEntry] = [
        {
            "name": name,
            "outcome": gravest(cell["outcome"] for cell in grid if cell["model"] == name),
            "inputs": _described(inputs, by_model[name]),
        }
        for name, inputs in models.items()
    ]
    comparison = None
    if len(models) > 1:
        comparison = versus.overall(
            [cell for pair in zip(*sides.values(), strict=True) for cell in versus.compared(*pair)]
        )
    places = {(entry.model, entry.scan): place for own in by_model.values() for place, entry in enumerate(own)}
    rows = [
        one
        for name in models
        for one in sorted(
            (one for side in flat if side.cell["model"] == name for one in side.findings),
            key=lambda one: places[one["model"], one["scan"]],
        )
    ]
    return {
        "status": "timeout" if any(entry.status in ("pending", "timeout") for entry in entries) else "complete",
        "outcome": described[0]["outcome"],
        "is_pooled": is_pooled,
        "models": described,
        "artefacts": artefacts,
        "scans": [entry.stated() for entry in entries],
        "grid": grid,
        "versus": comparison,
        "rows": rows,
        "parts": [entry.folder for entry in entries if entry.folder],
        "error_probability": sum(entry.report["error_probability"] for entry in entries if entry.report),
        "warnings": _warnings(by_model),
    }


def _with_fields(artefact: ArtefactEntry, entries: Sequence[ScanResult]) -> ArtefactEntry:
    """The artefact's entry with the hashes of its field files, taken from the first scan that used them."""
    rows = filter(None, (entry.row(artefact["name"]) for entry in entries))
    return {**artefact, "fields": next((row["fields"] for row in rows if row["fields"]), [])}


def _described(inputs: Inputs, entries: Sequence[ScanResult]) -> Inputs:
    """A model's record of inputs, without those of any one scan. A pipeline's steps come from its first result."""
    found: Any = next((entry.report["inputs"] for entry in entries if entry.report), inputs)
    described: Any = {key: found[key] for key in _OF_THE_MODEL if key in found}
    if "pipeline" in described:
        described["pipeline"] = {key: value for key, value in described["pipeline"].items() if key != "geometry"}
    return described


def _warnings(by_model: Mapping[str, Sequence[ScanResult]]) -> list[str]:
    each = {
        name: warnings_of({entry.scan: entry.report["warnings"] for entry in own if entry.report})
        for name, own in by_model.items()
    }
    warnings = warnings_of(each)
    pairs = zip(*by_model.values(), strict=True) if len(by_model) > 1 else ()
    if apart := [first.scan for first, second in pairs if first.image and second.image and first.image != second.image]:
        warnings.append(
            f"The two models take {listed(apart, 10)} on different grids, so the draws differ and are not compared."
        )
    return warnings
