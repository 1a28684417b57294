"""A verdict for every voxel of one image."""

import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specs.families import FAMILIES
from specs.input_set import InputSet
from specs.perturbations import phrases_of
from star_check.maps import Rejected
from star_check.network import read_network
from unet_star.clock import seconds_left, task_start
from unet_star.errors import InputError
from unet_star.execution import journal
from unet_star.execution.budget import task_memory
from unet_star.files.atomic import check_destination, result_folder
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source
from unet_star.options import Options
from unet_star.results.pictures import draw_slices
from unet_star.results.result import Report, Result, differences, read_report
from unet_star.search import decide_voxels, staying_connected
from unet_star.search.outcomes import Progress
from unet_star.study.deployment import Deployment
from unet_star.tasks.scope import certifying, check_alike, in_scope
from unet_star.tasks.segmentation.case import Case
from unet_star.tasks.segmentation.observed import seconds_for
from unet_star.tasks.segmentation.record import as_texts
from unet_star.tasks.segmentation.witness import witness_image, write_image

_CHECKPOINT = "checkpoint"
VOXEL_SECONDS, PARAMETER_SECONDS = 1e-7, 5e-7  # for each, to write the result and its witnesses within the timeout


def analyze(
    model: Any,
    image: Source,
    perturb: str | Sequence[str],
    out: Path | str | None = None,
    *,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    mask: Source | None = None,
    region: Source | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    resume: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Prove for each voxel whether the perturbations can change its label, and write a result folder to `out`.

    `model` is an ONNX file, its bytes, a `ModelProto` or a `torch.nn.Module`. `image` is an array, a `.npy` file or a
    scan, and `mask` its ground truth. After a timeout or Ctrl-C the result is still sound, with more voxels unknown.
    `resume` continues such a run, or one that was killed. `region` limits the question to a mask, or to a box such as
    "10:20,:,32:64".
    """
    started, options, texts = task_start(), options or Options(), as_texts(perturb)
    stopped = journal.cause() if journal.inherited() else None
    with task_memory(options):
        if out is not None:
            check_destination(out := Path(out).resolve(), force or resume)
        case = Case.open(model, image, options, preprocessing, mask, deployment).within(region)
        if out is None:
            return decide(case, texts, options, started, on_progress)
        if resume and not force and (out / "report.json").exists():
            _check_resumable(out, case.asked(texts, options))
        return decide_into(case, texts, options, started, out, force or resume, resume, on_progress, stopped)


def decide_into(
    case: Case,
    texts: Sequence[str],
    options: Options,
    started: float,
    out: Path,
    force: bool,
    resume: bool,
    on_progress: Callable[[Progress], None] | None = None,
    stopped: str | None = None,
) -> Result:
    """`decide`, with a result folder that keeps the checkpoint of a run that did not finish."""
    if options.certificate and resume:
        raise InputError("--certificate: a checkpoint keeps no evidence, so the run cannot be resumed")
    checkpoint = None if options.certificate else options.checkpoint or checkpoint_beside(out, resume, bool(stopped))
    if not stopped:
        journal.note("the checkpoint is of this run")
    result = decide(case, texts, replace(options, checkpoint=checkpoint), started, on_progress, stopped)
    with result_folder(out, force) as folder:
        save(result, folder)
        if checkpoint and checkpoint.exists() and result.report["status"] != "complete":
            try:
                os.link(checkpoint, folder / _CHECKPOINT)  # it may have gigabytes, and is never changed in place
            except OSError:
                shutil.copy(checkpoint, folder / _CHECKPOINT)
    if checkpoint and not options.checkpoint:
        checkpoint.unlink(missing_ok=True)
    return result


def _check_resumable(out: Path, asked: Report) -> None:
    if changes := differences(read_report(out), asked):
        raise InputError(f"cannot resume {out}, which differs in {' and '.join(changes)}")


def checkpoint_beside(out: Path, resume: bool, is_ours: bool) -> Path | None:
    """It lies outside the folder while the analysis runs, so that a killed run leaves no half-written result."""
    home = next(folder for folder in out.parents if folder.exists())
    if not os.access(home, os.W_OK):
        return None
    checkpoint = home / f".{'-'.join(out.relative_to(home).parts)}.{_CHECKPOINT}"
    if not (resume or is_ours):
        checkpoint.unlink(missing_ok=True)
    elif resume and not checkpoint.exists() and (out / _CHECKPOINT).exists():
        shutil.copy(out / _CHECKPOINT, checkpoint)
    return checkpoint


def decide(
    case: Case,
    texts: Sequence[str],
    options: Options,
    started: float,
    on_progress: Callable[[Progress], None] | None = None,
    stopped: str | None = None,
) -> Result:
    """The timeout counts from `started`. If an earlier process was `stopped`, its checkpoint is the result."""
    loaded = time.perf_counter()
    input_set = case.input_set(texts)
    if options.certificate:
        with in_scope():
            options = certifying(options)
            _check_scope(case, texts, input_set)
    building, local = time.perf_counter() - loaded, replace(options, ray=None, timeout=-math.inf)
    with staying_connected(local if stopped else options):
        writing = VOXEL_SECONDS * case.subject.image.size + PARAMETER_SECONDS * input_set.parameters
        left = seconds_left(options.timeout, started - writing - seconds_for(options.timeout))
        timed = local if stopped else replace(options, timeout=left)
        found = decide_voxels(case.network, case.subject.image, input_set, timed, on_progress, None, case.subject.asked)
    advice = (*found.advice, stopped) if stopped and found.status != "complete" else found.advice
    found = replace(found, seconds=building + found.seconds, advice=advice)
    return case.conclude(texts, input_set, found, options, may_run=not stopped)


def _check_scope(case: Case, texts: Sequence[str], input_set: InputSet) -> None:
    nodes = read_network(case.onnx, case.subject.image.shape, case.inputs["deployment"].get("output"))
    check_alike(nodes, case.network.graph)
    if motions := [phrase.word for phrase in phrases_of(texts) if phrase.word not in FAMILIES]:
        raise Rejected(f"the perturbation {motions[0]} is out of scope: it is not linear")
    if not input_set.affine:
        raise Rejected("these perturbations are out of scope together, since they multiply their parameters")


def save(result: Result, folder: Path) -> None:
    result.write(folder)
    draw_slices(result, folder / "slices.png")
    if result.subject.placement and len(result.witnesses):
        write_image(witness_image(result, result.main_witness), result.subject, folder / "witness.nii.gz")
