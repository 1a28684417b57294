"""What is known of one artefact of a protocol, and the kind of answer that this makes."""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

from unet_star.results.gates import Judgement, figures_of, judge
from unet_star.results.outlook import duration
from unet_star.results.wording import Report
from unet_star.tasks.segmentation.protocol.battery import Artefact

Way = Literal["proof", "assessment"]
_KINDS: dict[Way, str] = {"proof": "proved", "assessment": "statistical"}


@dataclass(eq=False)
class Row:
    number: int
    artefact: Artefact
    reports: dict[Way, Report] = field(default_factory=dict)
    obstacles: dict[Way, str] = field(default_factory=dict)  # why a way is not to be tried again

    def folder(self, way: Way) -> str:
        words = re.findall("[a-z0-9]+", self.artefact.name.lower()[:40])
        return "-".join([f"{self.number:02}", *words, way])

    def is_open(self, way: Way) -> bool:
        """Whether more time may tell more."""
        return way not in self.obstacles and self.reports.get(way, {}).get("status") != "complete"

    @property
    def forecast(self) -> float | None:
        """The seconds that the proof is expected to take."""
        return (self.reports.get("proof", {}).get("forecast") or {}).get("seconds")

    @property
    def answer(self) -> tuple[Judgement, Way | None]:
        """A real input that breaks a limit outweighs all else, and a proof outweighs an assessment."""
        judged = [(judge(self.reports[way], self.artefact.limits), way) for way in _KINDS if way in self.reports]
        for outcome in "failed", "passed":
            if found := [pair for pair in judged if pair[0].outcome == outcome]:
                return found[0]
        return judged[-1] if judged else (Judgement("undecided", ""), None)

    @property
    def is_settled(self) -> bool:
        (outcome, _), way = self.answer
        return outcome == "failed" or (outcome, way) == ("passed", "proof")

    def stated(self) -> Report:
        """Its entry in report.json. It has bounds only if they pass it, so their kind is the row's."""
        ((outcome, reason), way), artefact = self.answer, self.artefact
        kind = "observed" if outcome == "failed" else _KINDS[way] if way and outcome == "passed" else None
        return {
            "name": artefact.name,
            "perturbations": artefact.texts,
            "source": artefact.source,
            "limits": artefact.limits.stated(),
            "outcome": outcome,
            "kind": kind,
            "reason": self._shortfall(reason) if outcome == "undecided" else reason,
            "not_proved": None if self.is_settled else self._not_proved(),
            "bounds": {key: one.bound for key, one in figures_of(self.reports[way]).items()}
            if way and outcome == "passed"
            else None,
            "observed": self._observed(),
            "draws": self.reports.get("assessment", {}).get("draws"),
            "fields": next((report["inputs"].get("fields", []) for report in self.reports.values()), []),
            "folder": way and self.folder(way),
        }

    def _observed(self) -> Report:
        """The worst of each figure over both ways. A distance is none once a class has vanished."""
        seen: dict[str, list[float]] = {}
        for report in self.reports.values():
            for key, figure in figures_of(report).items():
                seen.setdefault(key, []).extend([] if figure.seen is None else [figure.seen])
        worst = {key: (min if key == "dice" else max)(values) for key, values in seen.items() if values}
        return {key: value for key, value in worst.items() if value < math.inf}

    def _shortfall(self, reason: str) -> str:
        if cause := self.obstacles.get("assessment"):
            return cause
        if not (drawn := self.reports.get("assessment")):
            return "the time ran out before it was assessed"
        return reason if drawn["status"] == "complete" else f"the time ran out after {drawn['draws']:,} draws"

    def _not_proved(self) -> str:
        if cause := self.obstacles.get("proof"):
            return cause
        if not (proof := self.reports.get("proof")):
            return "there was no time to try"
        if proof["status"] == "complete":
            return judge(proof, self.artefact.limits).reason
        if self.forecast and self.forecast > proof["seconds"]["analysis"]:
            return f"the forecast is {duration(self.forecast)}"
        return "the time ran out"
