"""The role of a result within the protocol, cohort or tolerance search that it is a part of."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from unet_star.results.reports import CohortReport, Kind, ProtocolReport, ToleranceReport
from unet_star.study.limits import Limits, Outcome

_OF_TOLERANCE: dict[str, tuple[Outcome, Kind]] = {
    "proved": ("passed", "proved"),
    "refuted": ("failed", "observed"),
    "likely": ("passed", "statistical"),
    "exceeded": ("failed", "observed"),
}


class Role(NamedTuple):
    """What a result stands for in the protocol, cohort or tolerance search that holds it."""

    name: str  # of a protocol's row
    answer: str  # the outcome, in the words of the enclosing result
    outcome: Outcome
    kind: Kind | None
    reason: str
    limits: Limits
    is_settled: bool = False  # the work stops once the limits are decided, so what it leaves open is no shortfall
    decided_by: str | None = None  # the folder beside this one, if that gave the answer
    strength: float | None = None


def role_of(folder: str, report: Mapping[str, Any], whole: Any) -> Role | None:
    """What the result in `folder` stands for in the protocol, tolerance or cohort `whole`; None if that sets it no
    limits."""
    match whole["task"].removeprefix("assess-"):
        case "protocol":
            return _in_protocol(folder, report, whole)
        case "tolerance" if folder in _OF_TOLERANCE:
            return _in_tolerance(folder, whole)
        case "cohort":
            return _in_cohort(folder, whole)
    return None


def as_part(folder: str, report: Any, whole: Any) -> Any:
    """A part's report as it is shown. Draws that were stopped by what they showed carry no guarantee."""
    if whole and (whole["task"], folder) == ("assess-tolerance", "exceeded"):
        return report | {"status": "complete", "risk": 1.0, "likely": None, "advice": []}
    return report


def kind_in_cohort(gate: str | None, cohort: CohortReport) -> Kind | None:
    if gate == "passed":
        return "statistical" if cohort["task"] == "assess-cohort" else "proved"
    return "observed" if gate == "failed" else None


def _in_protocol(folder: str, report: Mapping[str, Any], protocol: ProtocolReport) -> Role | None:
    """The role of a result in a protocol. A row's proof and assessment have folders whose names differ in the last
    word."""
    stem = folder.rpartition("-")[0]
    if not (row := next((row for row in protocol["rows"] if (row["folder"] or "").rpartition("-")[0] == stem), None)):
        return None
    role = Role(row["name"], row["outcome"], row["outcome"], row["kind"], row["reason"], Limits.of(row["limits"]))
    if row["outcome"] == "passed" and report.get("design", {}).get("scans", 1) > 1:
        return role._replace(answer="no draw broke the limits", outcome="undecided", kind="observed")
    if row["folder"] != folder:
        return role._replace(decided_by=row["folder"])
    return role._replace(is_settled=row["outcome"] != "undecided")


def _in_tolerance(folder: str, search: ToleranceReport) -> Role:
    strength = search["tolerance"][folder]
    reason = next((probe["reason"] for probe in search["probes"] if probe["strength"] == strength), "")
    return Role("", folder, *_OF_TOLERANCE[folder], reason, Limits.of(search["limit"]), True, strength=strength)


def _in_cohort(folder: str, cohort: CohortReport) -> Role | None:
    row = next((row for row in cohort["rows"] if row.get("folder") == folder), {})
    if not (gate := row.get("gate")):
        return None
    return Role("", gate, gate, kind_in_cohort(gate, cohort), row.get("gate_reason", ""), Limits.of(cohort["limits"]))
