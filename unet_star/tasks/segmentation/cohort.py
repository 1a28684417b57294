"""Many scans against one model. Each scan is a job that writes its own result folder, so a run can be resumed."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx_ops import ModelError
from specs import SpecError
from specs.own_code import as_perturbations
from specs.perturbations import field_files
from unet_star.clock import Clock, task_start
from unet_star.errors import Contradiction, InputError, bad_input_errors, one_line
from unet_star.execution import journal
from unet_star.execution.budget import RUNTIME_BYTES, free_bytes, task_memory
from unet_star.execution.interrupts import until_interrupted
from unet_star.execution.pool import Journalled, Pool, pool_for
from unet_star.execution.processes import Processes
from unet_star.files.atomic import MANIFEST, WriteError, check_destination, result_folder
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.region import RegionError
from unet_star.options import LEAST_SHARE, Options
from unet_star.results.folder import SHARED_MODEL, write_report
from unet_star.results.provenance import asking, without_folders
from unet_star.results.reports import Asked, CohortReport, OnOneImage
from unet_star.results.rows import ASSESSED_COLUMNS, COLUMNS, Row, cells_of, warnings_of
from unet_star.results.tables import write_table
from unet_star.study.deployment import Deployment
from unet_star.study.limits import Limits
from unet_star.study.patients import Patient, patients_in
from unet_star.study.perturbation import Perturb, Perturbation, Step, texts_of
from unet_star.study.segmenter import DeployedModel, open_model
from unet_star.tasks.segmentation.assessment.design import Design, Sampling, check_no_engine_options
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.destination import Destination
from unet_star.tasks.segmentation.plan import OnPlan, stop_at_plan
from unet_star.tasks.segmentation.proof.prover import Prover
from unet_star.tasks.segmentation.ways import Draws, Proof, Way

_WAITING = "waiting"  # the key under which the journal lists the rows that this command set out to make


@dataclass(frozen=True, eq=False)
class _Job:
    number: int  # of its row
    patient: Patient
    steps: Sequence[Step]
    destination: Destination
    options: Options
    design: Design | None  # for an assessment in place of a proof
    limits: Limits
    is_second: bool = False  # the first attempt was killed, so this one only writes what that had found

    def way(self, model: DeployedModel) -> Way:
        study = self.patient.study(model, self.options, proves=not self.design)
        perturbation = Perturbation.on(study.subject, self.steps)
        if self.design:
            return Draws(Experiment.of(study, perturbation, self.design))
        stopped = "its process was killed, for lack of time or of memory" if self.is_second else None
        return Proof(Prover(study), perturbation, stopped=stopped)

    def row(self, status: str, **cells: object) -> Row:
        row = {"scan": self.patient.scan.name, "status": status, "perturbation": ", then ".join(texts_of(self.steps))}
        return row | ({"gate": "undecided", "gate_reason": "it has no result"} if self.limits else {}) | cells

    def row_of(self, report: OnOneImage) -> Row:
        more = {"warnings": report["warnings"], "error_probability": report.get("error_probability", 0.0)}
        return self.row(report["status"], **cells_of(report, self.limits), folder=self.destination.folder.name, **more)

    def finished_row(self, model: DeployedModel) -> Row | None:
        """That of an earlier answer to the same question, unless more time may add to it."""
        if not (self.destination.resume and (self.destination.folder / "report.json").exists()):
            return None
        with suppress(*bad_input_errors()):  # its new row will give the cause
            way = self.way(model)
            if (earlier := self.destination.earlier(way.asked())) and way.is_finished(earlier, self.options.timeout):
                return self.row_of(earlier)
        return None

    def failed(self, cause: str) -> Row:
        fields = field_files([step for step in self.steps if isinstance(step, str)])
        return self.row("error", cause=without_folders(cause, [*self.patient.paths, self.destination.folder, *fields]))


def cohort(
    model: Any,
    folder: Path | str,
    perturb: Perturb,
    out: Path | str,
    *,
    separately: bool = False,
    fail_above: float | None = None,
    min_dice: float | None = None,
    max_volume_change: float | None = None,
    max_hausdorff: float | None = None,
    max_hausdorff95: float | None = None,
    min_dice_with_mask: float | None = None,
    assess: Sampling | None = None,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    masks: Path | str | None = None,
    region: Path | str | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    on_plan: OnPlan | None = None,
    on_row: Callable[[Row], None] | None = None,
) -> CohortReport:
    """Analyse every scan in a folder, under the perturbations together or `separately`. Returns report.json's contents.

    Finished scans in `out` are kept unless `force` is given. The work runs in new processes, so a script that calls
    this needs Python's `if __name__ == "__main__":` guard. With `assess`, each scan gets a statistical guarantee
    in place of a proof. `fail_above` is a limit on fragility; those on volume and distance are in mL and mm.
    `region` is a box or a mask for all scans, or a folder of masks.
    """
    started, options, steps = task_start(), (options or Options()).seeded(), as_perturbations(perturb)
    limits = Limits(fail_above, min_dice, max_volume_change, max_hausdorff, max_hausdorff95, min_dice_with_mask)
    if assess:
        check_no_engine_options(options)
    if min_dice_with_mask is not None and not masks:
        raise InputError("a limit on the Dice with the mask needs --masks")
    deployed = open_model(model, preprocessing, deployment)
    patients = patients_in(Path(folder), deployed, masks, region)
    inputs: Any = {
        "model": deployed.record,
        "perturbations": texts_of(steps),
        "separately": separately,
        "region": region and {"name": Path(region).name},  # each scan's folder has the hash of its own
        "preprocessing": (preprocessing or Preprocessing()).stated(),
        "deployment": deployed.deployment.stated(),
    }
    asked = asking("assess-cohort" if assess else "cohort", inputs | ({"seed": assess.seed} if assess else {}), options)
    destination = resumable(Path(out), force, asked)
    trials = {f"-{number}": [step] for number, step in enumerate(steps, 1)} if separately else {"": steps}
    is_here = deployed.is_users_code or not all(isinstance(step, str) for step in steps)
    # One scan's draws keep all cores busy, and what fits in memory must not depend on the workers.
    local = Pool(options) if is_here else _local_pool(options, 1 if assess else len(patients) * len(trials))
    each = replace(options, ray=None, workers=1) if options.ray and not is_here else local.options
    design = Design.for_limits(assess, limits) if assess else None
    pairs = [(patient, suffix, trial) for patient in patients for suffix, trial in trials.items()]
    jobs = [
        _Job(number, patient, trial, destination.part(patient.name + suffix), each, design, limits)
        for number, (patient, suffix, trial) in enumerate(pairs)
    ]
    run = _Run(deployed, jobs, destination, asked, started)
    with _memory(deployed, options):
        waiting = run.unfinished()
        for first in range(len(trials)):
            way = _first_that_fits(deployed, [job for job in waiting if job.number % len(trials) == first])
            if isinstance(way, InputError):
                if len(waiting) == len(jobs):
                    raise way
                continue
            if way and on_plan:
                one, at_once = way.plan(on_plan is stop_at_plan), options.workers // max(each.workers, 1)
                runs = -(-len(waiting) // at_once)
                seconds = time.perf_counter() - started + one.seconds * runs
                on_plan(replace(one, draws=one.draws * len(waiting), gb=one.gb * at_once, seconds=seconds, runs=runs))
                on_plan = None
    with pool_for(options) if options.ray and not is_here else nullcontext(local) as pool:
        return run.finish(pool, waiting, on_row)


def resumable(out: Path, force: bool, asked: Asked) -> Destination:
    """A cohort goes on from an earlier one of the same question, unless it is forced."""
    destination = Destination(out.resolve(), force, resume=not force and (out / MANIFEST).exists())
    check_destination(destination.folder, destination.may_replace)
    destination.earlier(asked)
    return destination


class _Run:
    """The table of a cohort, which is written anew after each row."""

    def __init__(
        self, model: DeployedModel, jobs: list[_Job], destination: Destination, asked: Asked, started: float
    ) -> None:
        self.model = model
        self.jobs = jobs
        self.destination = destination
        self.asked = asked
        self.started = started
        self.rows = [job.row("pending") for job in jobs]
        self.warnings: dict[str, list[str]] = {}
        self.error_probability = 0.0

    def unfinished(self) -> list[_Job]:
        """Takes over the rows that an earlier run finished. That reads their scans, and runs nothing."""
        begun = dict(journal.inherited()).get(_WAITING, ())  # the journal counts jobs, so it needs the same ones
        waiting = []
        for job in self.jobs:
            if job.number not in begun and (row := job.finished_row(self.model)):
                self._enter(job, row)
            else:
                waiting.append(job)
        return waiting

    def finish(self, pool: Pool, jobs: list[_Job], on_row: Callable[[Row], None] | None) -> CohortReport:
        for finished_row in self.rows:
            if on_row and "folder" in finished_row:
                on_row(finished_row)
        if self.destination.force and not journal.inherited():
            self._publish(keeps_parts=False)
        report = self._publish()
        if not journal.inherited():
            journal.note((_WAITING, [job.number for job in jobs]))
        if not jobs:
            return report
        shared = self.destination.sharing(self.model)
        waiting = deque(
            replace(job, destination=replace(shared, resume=True).part(job.destination.folder.name)) for job in jobs
        )
        with closing(pool.each(_work, self.model, lambda: waiting.popleft() if waiting else None)) as finished:
            for job, row in finished:
                if not (row or job.is_second or job.design):
                    waiting.appendleft(replace(job, is_second=True))
                    continue
                self._enter(job, row or job.failed("its process died, perhaps for lack of memory"))
                report = self._publish()
                if on_row:
                    on_row(self.rows[job.number])
        return report

    def _enter(self, job: _Job, row: Row) -> None:
        if "folder" in row:
            self.warnings.setdefault(job.patient.scan.name, []).extend(row.pop("warnings"))
            self.error_probability += row.pop("error_probability")
        self.rows[job.number] = row

    def _publish(self, keeps_parts: bool = True) -> CohortReport:
        rows, limits, design = self.rows, self.jobs[0].limits, self.jobs[0].design
        failing = [row["scan"] for row in rows if row.get("gate", "passed") != "passed"]
        report: Any = {
            "task": self.asked["task"],
            "status": "timeout" if any(row["status"] in ("pending", "timeout") for row in rows) else "complete",
            "rows": rows,
            "failing": list(dict.fromkeys(failing)),
            "parts": [row["folder"] for row in rows if "folder" in row],
            "fail_above": limits.max_fragility,
            "limits": limits.stated(),
            "warnings": warnings_of(self.warnings),
            "seconds": {"total": time.perf_counter() - self.started},
            **self.asked,
        }
        if design:
            report |= {"risk": design.sampling.risk, "confidence": design.sampling.confidence}
        else:
            report["error_probability"] = self.error_probability
        parts = [
            job.destination.folder.name for job, row in zip(self.jobs, rows, strict=True) if row["status"] != "error"
        ]
        with result_folder(self.destination.folder, True, [*parts, SHARED_MODEL] if keeps_parts else ()) as staged:
            write_table(rows, staged / "cohort.csv", ASSESSED_COLUMNS if design else COLUMNS)
            write_report(report, staged)
        return report


def _memory(model: DeployedModel, options: Options) -> AbstractContextManager[None]:
    return nullcontext() if model.is_users_code else task_memory(options)


def _local_pool(options: Options, jobs: int) -> Pool:
    """This process and the server that forks the others each hold a runtime. One job at a time needs neither."""
    room = (free_bytes(options) - RUNTIME_BYTES) / 1e9
    count = min(options.workers, jobs, int(room / LEAST_SHARE))
    if count > 1:
        return Processes(replace(options, workers=options.workers // count, memory=room / count), count, isolated=True)
    return Journalled(options) if journal.is_kept() else Processes(options, 1, isolated=True)


def _first_that_fits(model: DeployedModel, jobs: list[_Job]) -> Way | InputError | None:
    """A model, a perturbation or a region that fits none of the scans is bad input, and not a table of errors."""
    misfits = []
    for job in jobs:
        try:
            way = job.way(model)
            way.check()
            return way
        except (ModelError, SpecError, RegionError) as error:
            misfits.append(f"{job.patient.scan.name}: {error}")
        except Exception:  # its row will give the cause
            continue
    return InputError(misfits[0]) if misfits else None


def _work(model: DeployedModel, job: _Job) -> Row:
    try:
        with _memory(model, job.options), until_interrupted() if journal.is_kept() else nullcontext() as pressed:
            clock = Clock(job.options.timeout)
            report = job.way(model).answer(job.destination, clock)
        if pressed and pressed.is_set():  # in the command's own process, a search took it for a timeout
            raise KeyboardInterrupt
    except (Contradiction, WriteError):
        raise
    except bad_input_errors() as error:
        return job.failed(one_line(error))
    except Exception as error:  # whatever one scan does, the others go on
        return job.failed(f"{type(error).__name__}: {one_line(error)}")
    return job.row_of(report)
