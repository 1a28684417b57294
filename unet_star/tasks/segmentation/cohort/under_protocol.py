"""A cohort under a protocol: every artefact on every scan for one model or two, structures.csv and the document."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from unet_star.clock import Clock
from unet_star.options import Options
from unet_star.results.cohort_protocol.entry import ScanResult, read_dices
from unet_star.results.cohort_protocol.summary import summary_of
from unet_star.results.cohort_protocol.table import write_structures
from unet_star.results.folder import write_report
from unet_star.results.pages import write_page
from unet_star.results.provenance import asking
from unet_star.results.reports import ArtefactEntry, Asked, CohortProtocolReport, ProtocolReport
from unet_star.results.rows import CohortRow
from unet_star.results.signing import worst_row
from unet_star.study.groups import Groups
from unet_star.study.hashes import digest
from unet_star.study.identity import Inputs
from unet_star.study.patients import Patient
from unet_star.study.perturbation import Perturbation, texts_of
from unet_star.study.segmenter import DeployedModel
from unet_star.study.study import Study
from unet_star.tasks.segmentation.assessment.design import Design
from unet_star.tasks.segmentation.cohort.loop import Loop, ScanJob, Workers, resumable
from unet_star.tasks.segmentation.destination import Destination
from unet_star.tasks.segmentation.plan import Plan
from unet_star.tasks.segmentation.protocol.battery import Artefact, Battery, blaming
from unet_star.tasks.segmentation.protocol.schedule import ProtocolSchedule

_SEED_DIGITS = 13  # hexadecimal; any reader of JSON keeps 52 bits


@dataclass(frozen=True, eq=False)
class _Job(ScanJob):
    battery: Battery
    model_name: str
    scans: int  # the number of scans that share the draws

    def evaluation(self, model: DeployedModel) -> "_Protocol":
        return _Protocol(self, self.patient.study(model, self.options, proves=False))

    def row(self, status: str, **cells: object) -> CohortRow:
        return {"model": self.model_name, "scan": self.patient.scan.name, "status": status, **cells}

    def row_of(self, report: ProtocolReport) -> CohortRow:
        folder = self.destination.folder
        return self.row(report["status"], folder=folder.name, report=report, dices=read_dices(folder, report))


@dataclass(eq=False)
class _Protocol:
    """A whole protocol as a `Way`."""

    job: _Job
    study: Study

    def asked(self) -> Asked:
        return asking("protocol", self.study.inputs, self.study.options)

    def check(self) -> None:
        self._planned.check_model()

    def plan(self, forecasts: bool = False) -> Plan:
        return self._planned.plan()

    def is_finished(self, earlier: Any, seconds: float) -> bool:
        """Whether an earlier report is of this very protocol, is whole, and cannot gain from `seconds` of work."""
        battery = self.job.battery
        rows = earlier["rows"]
        stored = [earlier[key] for key in ("risk", "confidence", "seed", "scans")], earlier["protocol"]["sha256"]
        sampling = battery.sampling
        if stored != ([sampling.risk, sampling.confidence, sampling.seed, self.job.scans], battery.file["sha256"]):
            return False
        artefacts = [_stated(one) | {"fields": self._fields(one)} for one in battery.artefacts]
        if artefacts != [{key: row[key] for key in ArtefactEntry.__annotations__} for row in rows]:
            return False
        files = [f"{part}/report.json" for part in earlier["parts"]]
        files += [f"{worst['folder']}/report.html"] if (worst := worst_row(earlier)) else []
        is_whole = all((self.job.destination.folder / file).is_file() for file in files)
        tested = [row for row, one in zip(rows, battery.artefacts, strict=True) if one.suits(self.study.subject)]
        is_decided = all(row["outcome"] != "undecided" for row in tested) or not earlier["clean"]["voxels"]
        may_prove_more = self.job.scans == 1 and seconds > earlier["options"]["timeout"]
        may_prove_more &= any(row["kind"] == "statistical" for row in rows)
        return earlier["status"] == "complete" and is_whole and is_decided and not may_prove_more

    def answer(self, destination: Destination, clock: Clock) -> ProtocolReport:
        schedule = ProtocolSchedule(self.job.battery, self.study, clock, destination, self.job.scans)
        schedule.recall()
        if self.job.is_second:
            schedule.give_up_proofs()
        report = schedule.work()
        if schedule.interrupted.is_set():
            raise KeyboardInterrupt
        return report

    @cached_property
    def _planned(self) -> ProtocolSchedule:
        """The schedule used for checks and plans. It ignores earlier work on this scan, since it stands for all waiting
        ones."""
        return ProtocolSchedule(self.job.battery, self.study, Clock(), self.job.destination, self.job.scans)

    def _fields(self, artefact: Artefact) -> list[Any]:
        return self.study.inputs_under(Perturbation.on(self.study.subject, artefact.texts)).get("fields", [])


@dataclass(frozen=True)
class UnderProtocol:
    """A cohort's question, if it is about a protocol."""

    battery: Battery
    is_pooled: bool
    groups: Groups

    def loop(
        self,
        models: Sequence[DeployedModel],
        patients: Sequence[Patient],
        inputs: Inputs,
        options: Options,
        out: Path,
        force: bool,
        started: float,
    ) -> Loop:
        battery = self.battery
        scans = len(patients) if self.is_pooled else 1
        for artefact in battery.artefacts:
            with blaming(artefact.name):
                Design.for_limits(battery.sampling, artefact.limits, scans)
        steps = [text for artefact in battery.artefacts for text in artefact.texts]
        inputs = {**inputs, "perturbations": texts_of(steps), "seed": battery.sampling.seed, "pooled": self.is_pooled}
        if len(models) > 1:
            inputs["versus"] = models[1].record
        asked = asking("cohort-protocol", inputs, options)
        destination = resumable(out, force, asked)
        workers = Workers(options, 1, any(model.is_users_code for model in models))  # one scan's draws use all cores
        names = _names(models)
        jobs: list[ScanJob] = []
        for patient in patients:
            own = battery.sampled(seed=_seed_of(patient, patients, battery.sampling.seed)) if scans > 1 else battery
            for model, name in enumerate(names):
                part = destination.part(_versus_folder(patient, patients) if model else patient.name)
                jobs.append(
                    _Job(
                        len(jobs),
                        patient,
                        steps,
                        part,
                        workers.each,
                        battery=own,
                        model_name=name,
                        scans=scans,
                        model=model,
                    )
                )
        described: dict[str, Any] = {
            name: {
                "model": model.record,
                "preprocessing": inputs["preprocessing"],
                "deployment": model.deployment.stated(),
            }
            for name, model in zip(names, models, strict=True)
        }

        def write(rows: list[CohortRow], folder: Path) -> CohortProtocolReport:
            entries = [ScanResult(**row) for row in rows]
            summary = summary_of(entries, described, list(map(_stated, battery.artefacts)), is_pooled=scans > 1)
            units = next((one.report["protocol"]["units"] for one in entries if one.report), battery.units or "scan")
            report: Any = {
                **summary,
                "protocol": {**battery.file, "title": battery.name, "units": units},
                "risk": battery.sampling.risk,
                "confidence": battery.sampling.confidence,
                "seed": battery.sampling.seed,
                "groups": self.groups.by_column,
                "warnings": [*summary["warnings"], *self.groups.warnings],
                "date": datetime.now(UTC).isoformat(timespec="seconds"),
                "seconds": {"total": time.perf_counter() - started},
                **asked,
            }
            write_structures(report, folder / "structures.csv")
            write_report(report, folder)
            write_page(folder, report)
            return report

        return Loop(models, jobs, destination, workers, write, started)


def _seed_of(patient: Patient, patients: Sequence[Patient], seed: int) -> int:
    """The seed of one scan's share of pooled draws, which must be independent of the other shares.

    It depends on all scans' names. Otherwise a cohort would pass for certain once its failing scans were withdrawn.
    """
    names = [str(seed), patient.scan.name, *sorted(one.scan.name for one in patients)]
    return int(digest(os.fsencode("/".join(names)))[:_SEED_DIGITS], 16)


def _names(models: Sequence[DeployedModel]) -> list[str]:
    first, *others = (model.record["name"] for model in models)
    return [first, *(f"{name} (versus)" if name == first else name for name in others)]


def _versus_folder(patient: Patient, patients: Sequence[Patient]) -> str:
    """The folder name for the second model's result on a scan, with an ending that no scan's own folder has."""
    ending = ".versus"
    while any(one.name.casefold().endswith(ending) for one in patients):
        ending += "2"
    return patient.name + ending


def _stated(artefact: Artefact) -> ArtefactEntry:
    return {
        "name": artefact.name,
        "perturbations": texts_of(artefact.texts),
        "source": artefact.source,
        "limits": artefact.limits.stated(),
        "fields": [],
    }
