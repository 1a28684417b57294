"""What is known of one artefact of a protocol, and the kind of answer that this makes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from unet_star.printing import duration
from unet_star.results.judging import standings_of
from unet_star.results.reports import Kind, ProtocolRow, StructureRow
from unet_star.study.limits import FOREGROUND, MEASURES, NO_LIMIT, Judgement, Standing, judge, worst_figures
from unet_star.study.perturbation import texts_of
from unet_star.tasks.segmentation.protocol.battery import Artefact

EvaluationName = Literal["proof", "assessment"]
_ENDED_EARLY = "the work ended when another structure broke its limit"
_KINDS: dict[EvaluationName, Kind] = {"proof": "proved", "assessment": "statistical"}


@dataclass(eq=False)
class ArtefactRow:
    """The results so far of one artefact's proof and assessment."""

    number: int
    artefact: Artefact
    reports: dict[EvaluationName, Any] = field(default_factory=dict)
    obstacles: dict[EvaluationName, str] = field(default_factory=dict)  # why an evaluation is not to be tried again
    expected_proof: float | None = None  # seconds, by the plan, until the engine has made a forecast

    def folder(self, evaluation: EvaluationName) -> str:
        words = re.findall("[a-z0-9]+", self.artefact.name.lower()[:40])
        return "-".join([f"{self.number:02}", *words, evaluation])

    def is_open(self, evaluation: EvaluationName) -> bool:
        """Whether this row's proof or assessment is unfinished and may still be tried."""
        return evaluation not in self.obstacles and self.reports.get(evaluation, {}).get("status") != "complete"

    @property
    def forecast(self) -> float | None:
        """The seconds that the proof is expected to take."""
        return (self.reports.get("proof", {}).get("forecast") or {}).get("seconds", self.expected_proof)

    @property
    def answer(self) -> tuple[Judgement, EvaluationName | None]:
        return self._answer(self._standings())

    @property
    def is_settled(self) -> bool:
        (outcome, _), evaluation = self.answer
        return outcome == "failed" or (outcome, evaluation) == ("passed", "proof")

    def stated(self) -> ProtocolRow:
        """This row's entry in report.json."""
        artefact = self.artefact
        standings = self._standings()
        whole = self._stated(artefact.name, standings)
        evaluation = self._answer(standings)[1]
        structures = self._structures(standings)
        for one in whole, *structures.values():
            if one["outcome"] == "undecided":
                is_cut_short = whole["outcome"] == "failed"
                one["reason"] = _ENDED_EARLY if is_cut_short else self._shortfall(one["reason"])
        return {
            **whole,
            "perturbations": texts_of(artefact.texts),
            "source": artefact.source,
            "limits": artefact.limits.stated(),
            "not_proved": None if self.is_settled or self._not_proved() == whole["reason"] else self._not_proved(),
            "draws": self.reports.get("assessment", {}).get("draws"),
            "fields": next((report["inputs"].get("fields", []) for report in self.reports.values()), []),
            "folder": evaluation and self.folder(evaluation),
            "foreground": structures.pop(None, None),
            "structures": list(structures.values()),
        }

    def _standings(self) -> dict[EvaluationName, list[Standing]]:
        return {
            evaluation: standings_of(self.reports[evaluation]) for evaluation in _KINDS if evaluation in self.reports
        }

    def _answer(self, standings: dict[EvaluationName, list[Standing]]) -> tuple[Judgement, EvaluationName | None]:
        """The deciding judgement, and the evaluation that gave it. A real failure outweighs all else, and a proof an
        assessment."""
        judged = [(judge(own, self.artefact.limits), evaluation) for evaluation, own in standings.items()]
        for outcome in "failed", "passed":
            if found := [pair for pair in judged if pair[0].outcome == outcome]:
                return found[0]
        return judged[-1] if judged else (Judgement("undecided", ""), None)

    def _stated(self, name: str, standings: dict[EvaluationName, list[Standing]]) -> StructureRow:
        """The report's entry for an artefact or a structure, with the bounds of an evaluation that it passed."""
        (outcome, reason), evaluation = self._answer(standings)
        passing = evaluation if outcome == "passed" else None
        seen = [standing for own in standings.values() for standing in own]
        return {
            "name": name,
            "outcome": outcome,
            "kind": "observed" if outcome == "failed" else passing and _KINDS[passing],
            "reason": reason,
            "bounds": passing and {key: one.bound for key, one in worst_figures(standings[passing]).items()},
            "observed": _observed(seen),
            "voxels": seen[0].voxels if seen else None,
        }

    def _structures(self, standings: dict[EvaluationName, list[Standing]]) -> dict[str | None, StructureRow]:
        """The report's entry for each structure, by name. The foreground of several has the key None."""
        rows = {}
        for name in dict.fromkeys(standing.name for own in standings.values() for standing in own):
            chosen = {evaluation: [one for one in own if one.name == name] for evaluation, own in standings.items()}
            rows[name] = self._stated(
                name or FOREGROUND, {evaluation: own for evaluation, own in chosen.items() if own}
            )
            if rows[name]["outcome"] == "passed" and not self.artefact.limits.for_structure(name):
                rows[name] |= {"kind": None, "reason": NO_LIMIT, "bounds": None}
        return rows

    def _shortfall(self, reason: str) -> str:
        if cause := self.obstacles.get("assessment"):
            return cause
        if not (drawn := self.reports.get("assessment")):
            return "the time ran out before it was assessed"
        return reason if drawn["status"] == "complete" else f"the time ran out after {drawn['draws']:,} draws"

    def _not_proved(self) -> str:
        if cause := self.obstacles.get("proof"):
            return cause
        proof = self.reports.get("proof")
        if proof and proof["status"] == "complete":
            return judge(standings_of(proof), self.artefact.limits).reason
        if self.forecast and not (proof and self.forecast <= proof["seconds"]["analysis"]):
            return f"the forecast is {duration(self.forecast)}"
        return "the time ran out" if proof else "there was no time to try"


def _observed(standings: Sequence[Standing]) -> dict[str, float]:
    """The worst observed value of each figure. The infinite distance of a vanished structure is left out."""
    worst = worst_figures(standings)
    seen = {measure.key: worst[measure.key].seen for measure in MEASURES.values()}
    return {key: value for key, value in seen.items() if value is not None and value < math.inf}
