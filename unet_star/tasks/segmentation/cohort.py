"""Many scans against one model. Each scan is a job that writes its own result folder, so a run can be resumed."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnx_ops import Model, ModelError, load_model
from onnx_ops.black_box import ports_of
from onnx_ops.loading import is_module, load_proto
from specs import SpecError
from unet_star.clock import Clock
from unet_star.errors import Contradiction, InputError, bad_input_errors, one_line
from unet_star.execution import journal
from unet_star.execution.budget import RUNTIME_BYTES, free_bytes, task_memory
from unet_star.execution.interrupts import until_interrupted
from unet_star.execution.pool import Journalled, Pool, pool_for
from unet_star.execution.processes import Processes
from unet_star.files.atomic import check_destination, result_folder
from unet_star.files.pipelines.pipeline import Pipeline
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.region import RegionError, is_box
from unet_star.files.scans.subject import Source
from unet_star.options import LEAST_SHARE, Options
from unet_star.results.cohort import find_scans, mask_for, masks_open_to, write_table
from unet_star.results.gates import Limits
from unet_star.results.result import Report, differences, read_report, write_report
from unet_star.results.rows import ASSESSED_COLUMNS, COLUMNS, cells_of, warnings_of
from unet_star.study.deployment import Deployment
from unet_star.tasks.segmentation.analyze import checkpoint_beside, decide, save
from unet_star.tasks.segmentation.assessment.assess import Run, limits_only
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.guarantee import Sampling
from unet_star.tasks.segmentation.case import Case
from unet_star.tasks.segmentation.record import as_texts, digest, identify, provenance
from unet_star.tasks.segmentation.staging import saved_pipeline

_Source = bytes | Pipeline  # a pipeline is compiled for each scan


@dataclass(frozen=True)
class _Job:
    scan: Path
    masks: list[Path]
    region: Source | list[Path] | None  # for all scans, or masks that are named like them
    texts: list[str]
    out: Path
    options: Options
    preprocessing: Preprocessing | None
    deployment: Deployment
    force: bool
    origin: Report  # the model's name and the command, which a worker does not know
    sampling: Sampling | None  # for an assessment in place of a proof
    limits: Limits
    is_second: bool = False  # the first attempt was killed, so this one only writes what that had found

    def open(self, onnx: _Source) -> Case:
        mask = mask_for(self.scan, self.masks)
        case = Case.open(onnx, self.scan, self.options, self.preprocessing, mask, self.deployment)
        case.inputs["model"] |= self.origin["model"]
        return case.within(self._region())

    def experiment(self, onnx: _Source, seed: int) -> Experiment:
        settings = self.options, self.preprocessing, mask_for(self.scan, self.masks), self.deployment
        experiment = Experiment.open(onnx, self.scan, self.texts, seed, *settings)
        experiment.inputs["model"] |= self.origin["model"]
        return experiment.within(self._region())

    def _region(self) -> Source | None:
        if not isinstance(self.region, list):
            return self.region
        if not (found := mask_for(self.scan, self.region)):
            raise RegionError(f"no mask of the --region folder is named like {self.scan.name}")
        return found

    def row(self, status: str, **cells: object) -> Report:
        row = {"scan": self.scan.name, "status": status, "perturbation": ", then ".join(self.texts)}
        return row | ({"gate": "undecided", "gate_reason": "it has no result"} if self.limits else {}) | cells


def cohort(
    model: Any,
    folder: Path | str,
    perturb: str | Sequence[str],
    out: Path | str,
    *,
    separately: bool = False,
    fail_above: float | None = None,
    min_dice: float | None = None,
    max_volume_change: float | None = None,
    max_hausdorff: float | None = None,
    max_hausdorff95: float | None = None,
    assess: Sampling | None = None,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    masks: Path | str | None = None,
    region: Path | str | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    on_row: Callable[[Report], None] | None = None,
) -> Report:
    """Analyse every scan in a folder, under the perturbations together or `separately`. Returns report.json's contents.

    Finished scans in `out` are kept unless `force` is given. The work runs in new processes, so a script that calls
    this needs Python's `if __name__ == "__main__":` guard. With `assess`, each scan gets a statistical guarantee
    in place of a proof. `fail_above` is a limit on fragility; those on volume and distance are in mL and mm.
    `region` is a box or a mask for all scans, or a folder of masks.
    """
    started, options, texts, out = time.perf_counter(), options or Options(), as_texts(perturb), Path(out).absolute()
    deployment = deployment or Deployment()
    limits = Limits(fail_above, min_dice, max_volume_change, max_hausdorff, max_hausdorff95)
    onnx: _Source
    if pipeline := saved_pipeline(model, preprocessing, deployment):
        onnx = pipeline
    elif not assess or isinstance(model, Model) or is_module(model):  # assess takes files that `load_model` refuses
        loaded = load_model(model)
        onnx, deployment = loaded.proto.SerializeToString(), deployment.completed_by(loaded)
    else:
        onnx = load_proto(model).SerializeToString()
    channels = ports_of(load_proto(onnx))[0].image_channels if isinstance(onnx, bytes) else onnx.channels
    scans = find_scans(Path(folder).absolute(), channels)
    paths = list(scans.values())
    truths = masks_open_to(paths, list(find_scans(Path(masks).absolute()).values()) if masks else [])
    regions = _regions(region, paths) if region else None
    inputs = {
        "model": identify(model) | {"verified_sha256": digest(onnx) if isinstance(onnx, bytes) else onnx.sha256},
        "perturbations": texts,
        "separately": separately,
        "region": region and {"name": Path(region).name},  # each scan's folder has the hash of its own
        "preprocessing": (preprocessing or Preprocessing()).stated(),
        "deployment": deployment.stated(),
    }
    report: Report = {"task": "cohort", "inputs": inputs, "fail_above": limits.max_fragility, "limits": limits.stated()}
    report |= provenance(options)
    if assess:
        report |= {"task": "assess-cohort", "risk": assess.risk, "confidence": assess.confidence}
        report |= {"inputs": inputs | {"seed": assess.seed}, **limits_only(provenance(options))}
    trials = {f"-{number}": [text] for number, text in enumerate(texts, 1)} if separately else {"": texts}
    # One scan's draws keep all cores busy, and what fits in memory must not depend on the workers.
    local = _local_pool(options, 1 if assess else len(scans) * len(trials))
    each = replace(options, ray=None, workers=1) if options.ray else local.options
    origin = {"model": identify(model), "command": report["command"]}
    jobs = [
        _Job(
            scan,
            truths[scan],
            regions[scan] if isinstance(regions, dict) else regions,
            trial,
            out / f"{name}{suffix}",
            each,
            preprocessing,
            deployment,
            force,
            origin,
            assess,
            limits,
        )
        for name, scan in scans.items()
        for suffix, trial in trials.items()
    ]
    rows, warnings = [job.row("pending") for job in jobs], dict[str, list[str]]()

    def publish() -> None:
        report.update(_tally(rows), seconds={"total": time.perf_counter() - started})
        with result_folder(out, force=True) as staged:
            write_table(rows, staged / "cohort.csv", ASSESSED_COLUMNS if assess else COLUMNS)
            write_report(report, staged)

    check_destination(out, force or _is_resumable(out, report))
    with task_memory(options):
        for first in range(len(trials)):
            report["warnings"] = _check_some_scan_fits(onnx, jobs[first :: len(trials)])
    waiting, where = deque(jobs), pool_for(options) if options.ray else nullcontext(local)
    with where as pool, closing(pool.each(_run, onnx, lambda: waiting.popleft() if waiting else None)) as finished:
        publish()
        for job, row in finished:
            if not (row or job.is_second or job.sampling):
                waiting.appendleft(replace(job, is_second=True))
                continue
            position = jobs.index(replace(job, is_second=False))
            if row and (own := row.pop("warnings", None)) is not None:
                warnings.setdefault(job.scan.name, []).extend(own)
                report["warnings"] = warnings_of(warnings)
            rows[position] = row or job.row("error", cause="its process died, perhaps for lack of memory")
            publish()
            if on_row:
                on_row(rows[position])
    return report


def _regions(region: Path | str, scans: list[Path]) -> Source | dict[Path, list[Path]]:
    if is_box(region):
        return region
    path = Path(region).resolve(strict=True)
    return masks_open_to(scans, list(find_scans(path).values())) if path.is_dir() else path


def _local_pool(options: Options, jobs: int) -> Pool:
    """This process and the server that forks the others each hold a runtime. One job at a time needs neither."""
    room = (free_bytes(options) - RUNTIME_BYTES) / 1e9
    count = min(options.workers, jobs, int(room / LEAST_SHARE))
    if count > 1:
        return Processes(replace(options, workers=options.workers // count, memory=room / count), count, isolated=True)
    return Journalled(options) if journal.is_kept() else Processes(options, 1, isolated=True)


def _tally(rows: list[Report]) -> Report:
    failing = [row["scan"] for row in rows if row.get("gate", "passed") != "passed"]
    return {
        "status": "timeout" if any(row["status"] in ("pending", "timeout") for row in rows) else "complete",
        "rows": rows,
        "failing": list(dict.fromkeys(failing)),
        "parts": [row["folder"] for row in rows if "folder" in row],
    }


def _is_resumable(out: Path, report: Report) -> bool:
    if not (out / "cohort.csv").is_file():
        return False
    earlier = read_report(out)
    if changes := differences(earlier, report) if earlier.get("task") == report["task"] else ["--assess"]:
        raise InputError(f"{out} holds a cohort that differs in {' and '.join(changes)}; give --force to replace it")
    return True


def _check_some_scan_fits(onnx: _Source, jobs: list[_Job]) -> list[str]:
    """A model, a perturbation or a region that fits none of the scans is bad input, and not a table of errors.

    Returns the warnings of the first scan that fits, which stand until a scan has a result.
    """
    misfits = []
    for job in jobs:
        try:
            if job.sampling:
                return list(job.experiment(onnx, job.sampling.seed).warnings)
            case = job.open(onnx)
            case.input_set(job.texts)
            return list(case.warnings)
        except (ModelError, SpecError, RegionError) as error:
            misfits.append(f"{job.scan.name}: {error}")
        except Exception:  # its row will give the cause
            continue
    if misfits:
        raise InputError(misfits[0])
    return []


def _run(onnx: _Source, job: _Job) -> Report:
    try:
        with task_memory(job.options), until_interrupted() if journal.is_kept() else nullcontext() as pressed:
            report = _assess(onnx, job, job.sampling) if job.sampling else _analyse(onnx, job)
        if pressed and pressed.is_set():  # in the command's own process, a search took it for a timeout
            raise KeyboardInterrupt
    except bad_input_errors() as error:
        return job.row("error", cause=one_line(error))
    except Contradiction:
        raise
    except Exception as error:  # whatever one scan does, the others go on
        return job.row("error", cause=f"{type(error).__name__}: {one_line(error)}")
    warnings = report.get("warnings")  # a stored result of format 1 has none
    return job.row(report["status"], **cells_of(report, job.limits), folder=job.out.name, warnings=warnings)


def _assess(onnx: _Source, job: _Job, sampling: Sampling) -> Report:
    """Earlier draws for the same question are kept, so a finished scan costs only its reference pass."""
    clock, record = Clock(job.options.timeout), {"command": job.origin["command"]}
    run = Run(
        job.experiment(onnx, sampling.seed),
        sampling,
        job.options,
        clock,
        job.out,
        True,
        record,
        "Run it again to continue.",
    )
    if not job.force:
        with suppress(InputError):  # there are none, or the scan has changed
            run.resume()
    return run.finish().report


def _analyse(onnx: _Source, job: _Job) -> Report:
    started, case = time.perf_counter(), job.open(onnx)
    if not job.force and (earlier := _finished(job, case)):
        return earlier
    checkpoint = checkpoint_beside(job.out, False, job.is_second)
    stopped = "its process was killed, for lack of time or of memory" if job.is_second else None
    result = decide(case, job.texts, replace(job.options, checkpoint=checkpoint), started, stopped=stopped)
    result.report["command"] = job.origin["command"]
    with result_folder(job.out, force=True) as staged:
        save(result, staged)
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    return result.report


def _finished(job: _Job, case: Case) -> Report | None:
    """An earlier answer to the same question, unless it was interrupted or had less time than there is now."""
    try:
        earlier = read_report(job.out)
    except InputError:
        return None
    if "distance" not in earlier and (job.limits.max_hausdorff, job.limits.max_hausdorff95) != (None, None):
        return None
    had_its_time = earlier["status"] == "complete" or earlier["seconds"]["total"] >= 0.9 * job.options.timeout
    return earlier if had_its_time and not differences(earlier, case.asked(job.texts, job.options)) else None
