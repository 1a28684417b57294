"""structures.csv: a row for each model, scan, artefact and structure."""

from pathlib import Path
from typing import Any

from unet_star.results.reports import CohortProtocolReport
from unet_star.results.tables import write_table
from unet_star.study.limits import MEASURES, Limits

_ANSWER = ("model", "scan", "artefact", "structure", "outcome", "kind", "scope", "reason", "voxels", "draws")


def write_structures(report: CohortProtocolReport, path: Path) -> None:
    """Write structures.csv. Each measure has one column for the worst observed value, and one for its bound."""
    limits = {one["name"]: Limits.of(one["limits"]) for one in report["artefacts"]}
    rows = []
    for finding in report["rows"]:
        stated: Any = finding
        row = {name: stated[name] for name in _ANSWER}
        for measure in MEASURES.values():
            row[f"observed_{measure.column}"] = finding["observed"].get(measure.key)
            row[f"bound_{measure.column}"] = (finding["bounds"] or {}).get(measure.key)
        own = limits[finding["artefact"]]
        row["surface_tolerance_mm"] = own.tolerance_for(finding["structure"])
        row["limits"] = str(Limits.of(own.for_structure(finding["structure"])))
        row |= {f"group_{heading}": groups[finding["scan"]] for heading, groups in report["groups"].items()}
        rows.append(row | {"page": finding["page"] and f"{finding['page']}/report.html"})
    write_table(rows, path, list(rows[0]))
