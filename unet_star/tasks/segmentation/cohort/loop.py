"""The loop over a cohort. Each job writes a result folder of its own, so a run can be resumed."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from onnx_ops import ModelError
from specs import SpecError
from specs.perturbations import field_files
from unet_star.clock import Clock
from unet_star.errors import Contradiction, InputError, bad_input_errors, one_line
from unet_star.execution import journal
from unet_star.execution.budget import RUNTIME_BYTES, free_bytes, task_memory
from unet_star.execution.interrupts import until_interrupted
from unet_star.execution.opening import pool_for
from unet_star.execution.pool import Journalled, Pool
from unet_star.execution.processes import Processes
from unet_star.files.atomic import MANIFEST, WriteError, check_destination, result_folder
from unet_star.files.scans.region import RegionError
from unet_star.options import LEAST_SHARE, Options, Resources
from unet_star.results.folder import SHARED_MODEL, read_report
from unet_star.results.provenance import without_folders
from unet_star.results.reports import Asked
from unet_star.results.rows import CohortRow
from unet_star.study.limits import UnknownStructureError
from unet_star.study.patients import Patient
from unet_star.study.perturbation import PerturbationItem
from unet_star.study.segmenter import DeployedModel
from unet_star.tasks.segmentation.destination import Destination, not_repeatable
from unet_star.tasks.segmentation.evaluations import Evaluation
from unet_star.tasks.segmentation.plan import NO_WORK, OnPlan, Plan, stop_at_plan
from unet_star.tasks.segmentation.protocol.battery import ProtocolError

PUBLISHING_SHARE = 0.1  # of the time, at most, that goes to writing the table of a cohort that is under way
_WAITING = "waiting"  # the key under which the journal lists the rows that this command set out to make
_SHARED_MODELS = SHARED_MODEL, f"{SHARED_MODEL}-versus"


@dataclass(frozen=True, eq=False)
class ScanJob(ABC):
    """One question about one scan. Its answer is a row, which has a `status`, and a `folder` if it has a result."""

    number: int  # the index of its row
    patient: Patient
    steps: Sequence[PerturbationItem]  # all perturbations that it applies
    destination: Destination
    options: Options
    _: KW_ONLY
    model: int = 0  # 0, or 1 for the model that the first is compared with
    question: int = 0  # jobs of one model and one question differ only in their scans
    is_second: bool = False  # the first attempt was killed

    @abstractmethod
    def evaluation(self, model: DeployedModel) -> Evaluation: ...

    @abstractmethod
    def row(self, status: str, **cells: object) -> CohortRow:
        """This job's row when it has no result, with the given status and cells."""

    @abstractmethod
    def row_of(self, report: Any) -> CohortRow: ...

    @property
    def may_retry(self) -> bool:
        """Whether a second attempt can do anything that the first could not."""
        return not self.is_second

    def finished_row(self, model: DeployedModel) -> CohortRow | None:
        """The row of an earlier answer to the same question, or None if there is none or more time may add to it."""
        if not (self.destination.resume and (self.destination.folder / "report.json").exists()):
            return None
        with suppress(*bad_input_errors()):  # its new row will give the cause
            evaluation = self.evaluation(model)
            if (earlier := self.destination.earlier(evaluation.asked())) and evaluation.is_finished(
                earlier, self.options.timeout
            ):
                return self.row_of(earlier)
        return None

    def failed(self, cause: str) -> CohortRow:
        fields = field_files([step for step in self.steps if isinstance(step, str)])
        return self.row("error", cause=without_folders(cause, [*self.patient.paths, self.destination.folder, *fields]))


class Workers:
    """Where the jobs run. The user's own code stays in this process."""

    def __init__(self, options: Options, most_at_once: int, runs_users_code: bool) -> None:
        self.options = options
        self._local = Pool(options.resources) if runs_users_code else _local_pool(options.resources, most_at_once)
        self._is_on_ray = bool(options.ray) and not runs_users_code
        share = options.resources.for_worker(options.memory) if self._is_on_ray else self._local.resources
        self.each = options.using(share)  # the options of one job

    def pool(self) -> AbstractContextManager[Pool]:
        return pool_for(self.options.resources) if self._is_on_ray else nullcontext(self._local)


def resumable(out: Path, force: bool, asked: Asked) -> Destination:
    """The destination of a cohort, which resumes an earlier one of the same question unless it is forced."""
    destination = Destination(out.resolve(), force, resume=not force and (out / MANIFEST).exists())
    check_destination(destination.folder, destination.may_replace)
    destination.earlier(asked)
    if destination.resume and not_repeatable(asked) and not journal.inherited():
        raise InputError(f"{out} holds a result, which your own code cannot resume; give --force to replace it")
    return destination


@dataclass(eq=False)
class Loop:
    """Runs the jobs that are not finished. `write` puts the files about all rows in a folder, and gives a report."""

    models: Sequence[DeployedModel]
    jobs: Sequence[ScanJob]
    destination: Destination
    workers: Workers
    write: Callable[[list[CohortRow], Path], Any]
    started: float

    def __post_init__(self) -> None:
        self.rows = [job.row("pending") for job in self.jobs]
        self._due = -math.inf  # when the table is next written

    def run(self, on_plan: OnPlan | None, on_row: Callable[[CohortRow], None] | None) -> Any:
        self._check_same_cohort()
        with _memory(self.models, self.workers.options):
            waiting = self._unfinished()
            self._prepare(waiting, on_plan)
        with self.workers.pool() as pool:
            return self._finish(pool, waiting, on_row or (lambda _: None))

    def _check_same_cohort(self) -> None:
        """Refuse to resume a folder that holds only other scans' results. Single scans may be withdrawn, with their
        results."""
        folder = self.destination.folder
        if self.destination.resume and (folder / "report.json").exists():
            earlier = read_report(folder)["parts"]
            if earlier and not any(job.destination.folder.exists() for job in self.jobs):
                raise InputError(
                    f"{folder} holds results of other scans, such as {earlier[0]}; give --force to replace them"
                )

    def _unfinished(self) -> list[ScanJob]:
        """The jobs that still have to run, after taking over the rows that an earlier run finished. It reads scans, and
        runs nothing."""
        begun = dict(journal.inherited()).get(_WAITING, ())  # the journal counts jobs, so it needs the same ones
        waiting = []
        for job in self.jobs:
            if job.number not in begun and (row := job.finished_row(self.models[job.model])):
                self.rows[job.number] = row
            else:
                waiting.append(job)
        return waiting

    def _prepare(self, waiting: list[ScanJob], on_plan: OnPlan | None) -> None:
        """Refuse a question that fits none of the scans, and plan each by the first scan that it fits."""
        alike: dict[tuple[int, int], list[ScanJob]] = {}
        for job in waiting:
            alike.setdefault((job.model, job.question), []).append(job)
        plans = []
        for (model, _), jobs in alike.items():
            evaluation = _first_that_fits(self.models[model], jobs)
            if isinstance(evaluation, InputError):
                if len(waiting) == len(self.jobs) or isinstance(evaluation, UnknownStructureError):
                    raise InputError(f"--versus: {evaluation}") if model else evaluation
            elif evaluation and on_plan:
                plans += [evaluation.plan(on_plan is stop_at_plan)] * len(jobs)
        if on_plan and (plans or on_plan is stop_at_plan):
            on_plan(self._together(plans) if plans else NO_WORK)

    def _together(self, plans: list[Plan]) -> Plan:
        at_once = self.workers.options.workers // max(self.workers.each.workers, 1)
        runs = -(-len(plans) // at_once)
        return replace(
            plans[0],
            draws=sum(plan.draws for plan in plans),
            gb=max(plan.gb for plan in plans) * at_once,
            seconds=time.perf_counter() - self.started + runs * sum(plan.seconds for plan in plans) / len(plans),
            runs=runs,
        )

    def _finish(self, pool: Pool, jobs: list[ScanJob], on_row: Callable[[CohortRow], None]) -> Any:
        for finished_row in (row for row in self.rows if "folder" in row):
            on_row(finished_row)
        if self.destination.force and not journal.inherited():
            self._publish(keeps_parts=False)
        report = self._publish()
        if not journal.inherited():
            journal.note((_WAITING, [job.number for job in jobs]))
        if not jobs:
            return report
        homes = [
            replace(self.destination.sharing(*pair), resume=True)
            for pair in zip(self.models, _SHARED_MODELS, strict=False)
        ]
        waiting = deque(replace(job, destination=homes[job.model].part(job.destination.folder.name)) for job in jobs)
        models = tuple(self.models)  # a pool may keep them by their hash
        try:
            with closing(pool.each(_work, models, lambda: waiting.popleft() if waiting else None)) as finished:
                for job, row in finished:
                    if not row and job.may_retry:
                        waiting.appendleft(replace(job, is_second=True))
                        continue
                    self.rows[job.number] = row or job.failed("its process died, perhaps for lack of memory")
                    if time.perf_counter() >= self._due:
                        self._publish()
                    on_row(self.rows[job.number])
        except KeyboardInterrupt:
            self._publish()
            raise
        return self._publish()

    def _publish(self, keeps_parts: bool = True) -> Any:
        began = time.perf_counter()
        parts = [job.destination.folder.name for job in self.jobs]  # a scan that cannot be read now keeps its result
        kept = [*parts, *_SHARED_MODELS[: len(self.models)]] if keeps_parts else []
        with result_folder(self.destination.folder, True, kept) as staged:
            report = self.write(self.rows, staged)
        self._due = began + (time.perf_counter() - began) / PUBLISHING_SHARE
        return report


def _memory(models: Sequence[DeployedModel], options: Options) -> AbstractContextManager[None]:
    return nullcontext() if any(model.is_users_code for model in models) else task_memory(options.resources)


def _local_pool(resources: Resources, jobs: int) -> Pool:
    """The pool that runs a cohort's jobs on this machine, with as many processes as cores, jobs and memory allow.

    This process and the server that forks the others each hold a runtime. One job at a time needs neither.
    """
    room = (free_bytes(resources) - RUNTIME_BYTES) / 1e9
    count = min(resources.workers, jobs, int(room / LEAST_SHARE))
    if count > 1:
        return Processes(resources.for_worker(room / count, resources.workers // count), count, isolated=True)
    return Journalled(resources) if journal.is_kept() else Processes(resources, 1, isolated=True)


def _first_that_fits(model: DeployedModel, jobs: list[ScanJob]) -> Evaluation | InputError | None:
    """The `Evaluation` of the first job whose scan fits the model, perturbation and region.

    If none fits, it returns the `InputError`, since that is bad input; or None if all failed for other reasons.
    """
    misfits = []
    for job in jobs:
        try:
            evaluation = job.evaluation(model)
            evaluation.check()
            return evaluation
        except UnknownStructureError as error:  # no other scan gives the model that structure
            return error
        except (ModelError, SpecError, RegionError, ProtocolError) as error:
            misfits.append(f"{job.patient.scan.name}: {error}")
        except Exception:  # its row will give the cause
            continue
    return InputError(misfits[0]) if misfits else None


def _work(models: Sequence[DeployedModel], job: ScanJob) -> CohortRow:
    try:
        with _memory(models, job.options), until_interrupted() if journal.is_kept() else nullcontext() as pressed:
            clock = Clock(job.options.timeout)
            report = job.evaluation(models[job.model]).answer(job.destination, clock)
        if pressed and pressed.is_set():  # in the command's own process, a search took it for a timeout
            raise KeyboardInterrupt
    except (Contradiction, WriteError):
        raise
    except bad_input_errors() as error:
        return job.failed(one_line(error))
    except Exception as error:  # whatever one scan does, the others go on
        return job.failed(f"{type(error).__name__}: {one_line(error)}")
    return job.row_of(report)
