"""One model's answers for each structure under one artefact: on each scan, and over all scans."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from unet_star.printing import counted, listed
from unet_star.results.cohort_protocol.entry import ScanResult
from unet_star.results.reports import ArtefactEntry, GridCell, Kind, ProtocolRow, ScanFinding, StructureRow
from unet_star.results.signing import worst_row
from unet_star.study.figures import name_of
from unet_star.study.limits import FOREGROUND, GRAVITY, MEASURES, NEW_LABEL, NO_LIMIT, Limits, gravest, normalised_name

UNKNOWN_STRUCTURE = "any structure"  # stands for the structures of a model that has no result yet
_LISTED = 3  # the most scans that a reason names


@dataclass(frozen=True)
class CohortStructure:
    """One of a model's structures, by which its rows are matched over the scans."""

    name: str
    number: int | None  # 0 for the foreground of several, and None for a label that is no known structure's

    def row_in(self, row: ProtocolRow) -> StructureRow | None:
        if self.number is None:
            return next((one for one in row["structures"] if one["name"] == self.name), None)
        known = [row["foreground"], *_known(row)]
        return known[self.number] if self.number < len(known) else None


def structures_of(entries: Sequence[ScanResult]) -> list[CohortStructure]:
    """The structures in one model's results, matched by number, since only some scans' masks may name them.

    The foreground of several is among them only if it fares worse than all of them somewhere.
    """
    rows = [row for entry in entries if entry.report for row in entry.report["rows"]]
    names: dict[int, str] = {}
    for row in rows:
        for number, one in enumerate(_known(row), 1):
            if names.get(number) in (None, _unnamed(number)):
                names[number] = one["name"]
    structures = [CohortStructure(name, number) for number, name in names.items()]
    if any(map(_has_worse_foreground, rows)):
        structures.append(CohortStructure(FOREGROUND, 0))
    if any(len(_known(row)) < len(row["structures"]) for row in rows):
        structures.append(CohortStructure(NEW_LABEL, None))
    return structures or [CohortStructure(UNKNOWN_STRUCTURE, None)]


def findings_of(
    entries: Sequence[ScanResult], artefact: ArtefactEntry, structure: CohortStructure, is_pooled: bool
) -> tuple[GridCell, list[ScanFinding]]:
    """One structure's outcome under one artefact: the cell for the whole cohort, and a finding for each scan.

    Pooled draws guarantee something only if every scan kept the limits in all of its share.
    """
    findings = [_on_scan(entry, artefact["name"], structure, is_pooled) for entry in entries]
    cell = _over_scans(findings)
    limits = Limits.of(artefact["limits"])
    if structure.number and not limits.for_structure(structure.name):
        for unlimited in cell, *findings:
            if cell["outcome"] == "passed" or unlimited.get("is_kept"):
                unlimited["outcome"] = "passed"
                unlimited["kind"] = None
                unlimited["reason"] = NO_LIMIT
        return cell, findings
    is_absent = not any(one["voxels"] for one in findings)
    if cell["outcome"] == "passed" and is_absent and limits.names_structure(structure.name):
        cell["outcome"] = "undecided"
        cell["kind"] = None
        cell["bounds"] = None
        cell["reason"] = f"{structure.name} has limits of its own, and the model segments it on no scan"
    for one in findings:
        if is_pooled and one["is_kept"] and cell["outcome"] == "passed":
            one["outcome"] = "passed"
            one["kind"] = "statistical"
            one["scope"] = "cohort"
            one["reason"] = f"this holds for a random one of the {len(entries)} scans, and is not shown of this one"
        elif is_pooled and one["is_kept"]:
            one["reason"] = f"no input of its share broke a limit, but there is no guarantee: {cell['reason']}"
    return cell, findings


def weakest(kinds: Iterable[Kind | None]) -> Kind:
    """The weakest kind among answers that passed: "proved" if all that have a limit are, else "statistical"."""
    return "proved" if set(kinds) - {None} == {"proved"} else "statistical"


def _unnamed(label: int) -> str:
    return name_of({"label": label}, None)


def _known(row: ProtocolRow) -> list[StructureRow]:
    return [one for one in row["structures"] if one["name"] != NEW_LABEL]


def _has_worse_foreground(row: ProtocolRow) -> bool:
    parts = gravest(one["outcome"] for one in row["structures"])
    return row["foreground"] is not None and GRAVITY.index(row["foreground"]["outcome"]) > GRAVITY.index(parts)


def _on_scan(entry: ScanResult, artefact: str, structure: CohortStructure, is_pooled: bool) -> ScanFinding:
    """One structure's finding on one scan under one artefact. By itself, a share of pooled draws can fail but not
    pass."""
    finding: ScanFinding = {
        "model": entry.model,
        "scan": entry.scan,
        "artefact": artefact,
        "structure": structure.name,
        "outcome": "undecided",
        "kind": None,
        "scope": "scan",
        "is_kept": False,
        "reason": entry.cause or "it has not been run",
        "bounds": None,
        "observed": {},
        "draws": 0,
        "voxels": None,
        "page": entry.folder,
    }
    if not (row := entry.row(artefact)):
        return finding
    finding["draws"] = row["draws"] or 0
    if entry.report and row is worst_row(entry.report):
        finding["page"] = f"{entry.folder}/{row['folder']}"
    if own := structure.row_in(row):
        if structure.number and normalised_name(own["name"]) not in (
            normalised_name(structure.name),
            _unnamed(structure.number),
        ):
            names = f"{own['name']!r}, and another's {structure.name!r}"
            return finding | {"reason": f"its mask calls label {structure.number} {names}; give the model's --names"}
        finding["observed"], finding["voxels"] = own["observed"], own["voxels"]
    if own and (own["outcome"] != "passed" or not is_pooled):
        finding["is_kept"] = own["outcome"] == "passed"
        finding["reason"] = own["reason"]
    else:
        finding["is_kept"] = row["outcome"] == "passed"
        finding["reason"] = row["reason"]
    if own and own["outcome"] == "failed":
        finding["outcome"] = "failed"
        finding["kind"] = "observed"
    elif finding["is_kept"] and not is_pooled:
        finding["outcome"] = "passed"
        finding["kind"] = (own or row)["kind"]
        finding["bounds"] = own and own["bounds"]
    elif finding["observed"]:
        finding["kind"] = "observed"
    return finding


def _over_scans(findings: Sequence[ScanFinding]) -> GridCell:
    failed = [one["scan"] for one in findings if one["outcome"] == "failed"]
    cell: GridCell = {
        "model": findings[0]["model"],
        "artefact": findings[0]["artefact"],
        "structure": findings[0]["structure"],
        "outcome": "undecided",
        "kind": None,
        "reason": "",
        "bounds": None,
        "observed": _worst([one["observed"] for one in findings]),
        "draws": sum(one["draws"] for one in findings),
        "failed": failed,
    }
    if failed:
        cell["outcome"] = "failed"
        cell["kind"] = "observed"
        cell["reason"] = f"real inputs break a limit on {counted(len(failed), 'scan')} ({listed(failed, _LISTED)})"
    elif short := [one for one in findings if not one["is_kept"]]:
        cell["reason"] = listed([f"{one['scan']}: {one['reason']}" for one in short], 1, "; ")
    else:
        cell["outcome"] = "passed"
        cell["kind"] = weakest(one["kind"] for one in findings)
        bounds = [one["bounds"] or {} for one in findings]
        everywhere = [key for key in bounds[0] if all(own.get(key) is not None for own in bounds)]
        cell["bounds"] = {**_worst([{key: own[key] or 0.0 for key in everywhere} for own in bounds])} or None
    return cell


def _worst(figures: Sequence[dict[str, float]]) -> dict[str, float]:
    return {
        measure.key: (min if measure.is_least else max)(values)
        for measure in MEASURES.values()
        if (values := [own[measure.key] for own in figures if measure.key in own])
    }
