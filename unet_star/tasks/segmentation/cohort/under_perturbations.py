"""A cohort under given perturbations: a proof or an assessment of each scan, and cohort.csv."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unet_star.options import Options
from unet_star.results.folder import write_report
from unet_star.results.provenance import asking
from unet_star.results.reports import CohortReport, OnOneImage
from unet_star.results.rows import ASSESSED_COLUMNS, COLUMNS, CONTOUR_COLUMNS, CohortRow, cells_of, warnings_of
from unet_star.results.tables import write_table
from unet_star.study.identity import Inputs
from unet_star.study.limits import Limits
from unet_star.study.patients import Patient
from unet_star.study.perturbation import Perturbation, PerturbationItem, texts_of
from unet_star.study.segmenter import DeployedModel
from unet_star.tasks.segmentation.assessment.design import Design, Sampling
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.cohort.loop import Loop, ScanJob, Workers, resumable
from unet_star.tasks.segmentation.evaluations import Draws, Evaluation, Proof
from unet_star.tasks.segmentation.proof.prover import Prover


@dataclass(frozen=True, eq=False)
class _Job(ScanJob):
    design: Design | None  # for an assessment in place of a proof
    limits: Limits

    def evaluation(self, model: DeployedModel) -> Evaluation:
        study = self.patient.study(model, self.options, proves=not self.design)
        if self.limits.ask_for_contours:
            study = study.with_contours(self.limits)
        perturbation = Perturbation.on(study.subject, self.steps)
        if self.design:
            return Draws(Experiment.of(study, perturbation, self.design))
        stopped = "its process was killed, for lack of time or of memory" if self.is_second else None
        return Proof(Prover(study), perturbation, self.limits, stopped=stopped)

    @property
    def may_retry(self) -> bool:
        """Whether to try again after the process died: only a proof, once, to write what the first attempt had
        found."""
        return not (self.is_second or self.design)

    def row(self, status: str, **cells: object) -> CohortRow:
        row = {"scan": self.patient.scan.name, "status": status, "perturbation": ", then ".join(texts_of(self.steps))}
        return row | ({"gate": "undecided", "gate_reason": "it has no result"} if self.limits else {}) | cells

    def row_of(self, report: OnOneImage) -> CohortRow:
        more = {"warnings": report["warnings"], "error_probability": report.get("error_probability", 0.0)}
        return self.row(report["status"], **cells_of(report, self.limits), folder=self.destination.folder.name, **more)


@dataclass(frozen=True)
class UnderPerturbations:
    """A cohort's question, if it is about given perturbations."""

    steps: Sequence[PerturbationItem]
    separately: bool
    limits: Limits
    sampling: Sampling | None  # for assessments in place of proofs

    def loop(
        self,
        model: DeployedModel,
        patients: Sequence[Patient],
        inputs: Inputs,
        options: Options,
        out: Path,
        force: bool,
        started: float,
    ) -> Loop:
        steps = self.steps
        sampling = self.sampling
        limits = self.limits
        inputs = {**inputs, "perturbations": texts_of(steps), "separately": self.separately}
        if sampling:
            inputs["seed"] = sampling.seed
        asked = asking("assess-cohort" if sampling else "cohort", inputs, options)
        destination = resumable(out, force, asked)
        trials = {f"-{number}": [step] for number, step in enumerate(steps, 1)} if self.separately else {"": steps}
        runs_users_code = model.is_users_code or not all(isinstance(step, str) for step in steps)
        # One scan's draws keep all cores busy, and what fits in memory must not depend on the workers.
        workers = Workers(options, 1 if sampling else len(patients) * len(trials), runs_users_code)
        design = Design.for_limits(sampling, limits) if sampling else None
        jobs: list[ScanJob] = []
        for patient in patients:
            for question, (suffix, trial) in enumerate(trials.items()):
                part = destination.part(patient.name + suffix)
                jobs.append(
                    _Job(len(jobs), patient, trial, part, workers.each, design=design, limits=limits, question=question)
                )

        def write(rows: list[CohortRow], folder: Path) -> CohortReport:
            report: Any = {**self._figures(rows), "seconds": {"total": time.perf_counter() - started}, **asked}
            columns = ASSESSED_COLUMNS if sampling else COLUMNS
            write_table(
                report["rows"],
                folder / "cohort.csv",
                (*columns, *CONTOUR_COLUMNS) if limits.ask_for_contours else columns,
            )
            write_report(report, folder)
            return report

        return Loop([model], jobs, destination, workers, write, started)

    def _figures(self, rows: list[CohortRow]) -> dict[str, Any]:
        warnings: dict[str, list[str]] = {}
        for row in (row for row in rows if "folder" in row):
            warnings.setdefault(row["scan"], []).extend(row["warnings"])
        figures = {
            "status": "timeout" if any(row["status"] in ("pending", "timeout") for row in rows) else "complete",
            "rows": [{key: row[key] for key in row if key not in ("warnings", "error_probability")} for row in rows],
            "failing": list(dict.fromkeys(row["scan"] for row in rows if row.get("gate", "passed") != "passed")),
            "parts": [row["folder"] for row in rows if "folder" in row],
            "fail_above": self.limits.max_fragility,
            "limits": self.limits.stated(),
            "warnings": warnings_of(warnings),
        }
        if self.sampling:
            return figures | {"risk": self.sampling.risk, "confidence": self.sampling.confidence}
        return figures | {"error_probability": sum(row.get("error_probability", 0.0) for row in rows)}
