"""One proof, from the question to its result folder."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from specs.families import FAMILIES
from specs.input_set import InputSet
from specs.perturbations import phrases_of, strength_range
from star_check.maps import Rejected
from star_check.network import read_network
from unet_star import native
from unet_star.clock import NO_TIME, seconds_left
from unet_star.errors import InputError
from unet_star.execution import journal
from unet_star.execution.device import device_name
from unet_star.files.atomic import CERTIFICATE, check_certificate_stays, result_folder
from unet_star.files.scans.export import series_of
from unet_star.files.scans.images import write_image
from unet_star.options import Options
from unet_star.results.analysis import Result
from unet_star.results.pictures import draw_slices
from unet_star.results.provenance import asking
from unet_star.results.reports import AnalysisReport, Asked, Stored
from unet_star.search import staying_connected
from unet_star.search.checkpoint import is_outdated
from unet_star.search.outcomes import Progress, Verdict, VoxelVerdicts
from unet_star.study.figures import Observed
from unet_star.study.hashes import digest
from unet_star.study.limits import Limits
from unet_star.study.perturbation import Perturbation
from unet_star.study.study import Study
from unet_star.tasks.scope import certifying, check_alike, in_scope
from unet_star.tasks.segmentation.destination import MADE_AGAIN, Destination
from unet_star.tasks.segmentation.proof.engine import StudyEngine, with_flips
from unet_star.tasks.segmentation.proof.sides import decide_for_limits, tighten
from unet_star.tasks.segmentation.witness import witness_image

CHECKPOINT = "checkpoint"
SEG = "verdicts.dcm"
# Time that is set aside, for each voxel and parameter, to write the result and its witnesses within the timeout
VOXEL_SECONDS = 1e-7
PARAMETER_SECONDS = 5e-7
OBSERVING_SHARE = 0.02  # the share of the timeout for running real inputs after the search
STEPS_SHARE = 0.1  # that share if there are label steps, behind which only real inputs show flips
LEAST_OBSERVING = 0.5  # the fewest seconds for those runs
MOST_OBSERVING = 30.0  # the most seconds that are set aside for them
OnProgress = Callable[[Progress], None]


@dataclass(eq=False)
class Prover:
    """Runs proofs on one study, and keeps the lowered network and the clean segmentation for all perturbations."""

    study: Study
    writes_seg: bool = False  # whether the verdicts are also written as a DICOM SEG
    # Whether the command is run again if it is killed, to write a result from its checkpoint.
    has_successor: bool = False

    def __post_init__(self) -> None:
        self.engine = StudyEngine(self.study)
        if self.writes_seg:
            series_of(self.study.subject)  # refuse a scan that is not DICOM before any work

    def asked(self, perturbation: Perturbation, options: Options) -> Asked:
        return asking("analyze", self.study.inputs_under(perturbation), options)

    def answer(
        self,
        perturbation: Perturbation,
        options: Options,
        started: float,
        destination: Destination | None = None,
        on_progress: OnProgress | None = None,
        stopped: str | None = None,
        limits: Limits | None = None,
    ) -> Result:
        """Run or resume the analysis of one perturbation, write it to any destination, and return the result.

        The timeout counts from `started`. If an earlier process was `stopped`, its checkpoint is the result.
        The `limits` by which it will be judged may call for a tighter bound on the Dice.
        """
        if destination is None:
            return self._decide(perturbation, options, started, None, on_progress, stopped, limits)
        if options.certificate and destination.resume:
            raise InputError("--certificate: a checkpoint keeps no evidence, so the run cannot be resumed")
        earlier = destination.earlier(self.asked(perturbation, options))
        if (
            earlier
            and earlier["status"] == "complete"
            and _is_final(earlier, destination.folder)
            and not self.writes_seg
        ):
            return Result.read(destination.folder)
        if not options.certificate:
            check_certificate_stays(destination.folder)
        checkpoint = None if options.certificate else options.checkpoint or _checkpoint(destination, earlier, stopped)
        is_made_again = destination.is_outdated() or bool(checkpoint and is_outdated(checkpoint))
        if self.has_successor and not stopped:
            journal.note("the checkpoint is of this run")
        options = replace(options, checkpoint=checkpoint)
        result = self._decide(perturbation, options, started, destination, on_progress, stopped, limits)
        if is_made_again:
            result.report["advice"].append(MADE_AGAIN)
        with result_folder(destination.folder, destination.may_replace) as folder:
            save(result, folder)
            if self.writes_seg:
                result.write_seg(folder / SEG)
            if checkpoint and checkpoint.exists() and result.report["status"] != "complete":
                try:
                    os.link(checkpoint, folder / CHECKPOINT)  # it may have gigabytes, and is never changed in place
                except OSError:
                    shutil.copy(checkpoint, folder / CHECKPOINT)
        if checkpoint and checkpoint == _beside(destination.folder):
            checkpoint.unlink(missing_ok=True)
        return result

    def _decide(
        self,
        perturbation: Perturbation,
        options: Options,
        started: float,
        destination: Destination | None,
        on_progress: OnProgress | None,
        stopped: str | None,
        limits: Limits | None,
    ) -> Result:
        study = self.study
        engine = self.engine
        _ = study.segmenter.network  # loading the model is no part of the analysis
        loaded = time.perf_counter()
        members = engine.members(perturbation)
        if options.certificate:
            with in_scope():
                options = certifying(options)
                _check_scope(study, perturbation, members)
        building = time.perf_counter() - loaded
        observing = self.observing_seconds(options.timeout)
        searching = options.without_ray() if stopped else options
        with staying_connected(searching.resources):
            writing = VOXEL_SECONDS * study.subject.image.size + PARAMETER_SECONDS * members.parameters
            # A stopped run only reads its checkpoint, so it gets no time at all, not even the search's overtime.
            left = NO_TIME if stopped else seconds_left(options.timeout, started - writing - observing)
            wanted = Limits() if stopped or options.certificate else limits or Limits()
            found, dice_floor = decide_for_limits(engine, members, wanted, searching.within(left), on_progress)
        advice = (*found.advice, stopped) if stopped and found.status != "complete" else found.advice
        found = replace(found, seconds=building + found.seconds, advice=advice)
        if study.label_steps:
            observing = max(observing, seconds_left(options.timeout, started - writing))
        may_run = not stopped and (found.observed or study.label_steps)
        seen = (
            engine.observe(members, found, max(observing, LEAST_OBSERVING)) if may_run else engine.observations(members)
        )
        observed = seen.stated(found.observed)
        found = with_flips(found, seen) if study.label_steps else found
        found = engine.as_deployed(members, found, may_run=not stopped)
        result = self.result(perturbation, members, found, observed, options, started, destination)
        tighten(result.report, dice_floor)
        return result

    def observing_seconds(self, timeout: float) -> float:
        return min((STEPS_SHARE if self.study.label_steps else OBSERVING_SHARE) * timeout, MOST_OBSERVING)

    def result(
        self,
        perturbation: Perturbation,
        members: InputSet,
        found: VoxelVerdicts,
        observed: Observed | None,
        options: Options,
        started: float,
        destination: Destination | None = None,
    ) -> Result:
        """Assemble the report and the arrays of one analysis from its verdicts and observations."""
        study = self.study
        part = found.proved_part
        ends = strength_range(perturbation.texts) if members.parameters == 1 else None
        asked = self.asked(perturbation, options)
        warnings = study.warnings(found.labels)
        shared = destination.shared_model if destination and not options.certificate else None
        model = None if shared else study.segmenter.network.model.proto.SerializeToString()
        stored: Stored = {
            "model": shared or "model.onnx",
            "is_whole": not shared,
            "image": (shared and destination and destination.shared_image) or ".",
        }
        if model:
            asked["inputs"]["model"] = {**study.inputs["model"], "verified_sha256": digest(model)}
        report: AnalysisReport = {  # type: ignore[typeddict-item]
            "task": "analyze",
            "status": found.status,
            **self.engine.proved(members, found.verdicts),
            "observed": observed,
            "error_probability": found.error_probability,
            "probe_seed": found.seed if found.error_probability else None,
            "generators": {"initial": int(found.initial_generators), "final": int(found.final_generators)},
            "seconds": {"analysis": found.seconds, "total": time.perf_counter() - started},
            "stages": found.stages,
            "units": found.units,
            "witnesses": len(found.witnesses),
            "strength_range": ends,
            "proved_range": [(1 - at) * ends[0] + at * ends[1] for at in (part.low, part.high)]
            if ends and part
            else None,
            "forecast": {"kinks": found.forecast.kinks, "seconds": found.forecast.seconds} if found.forecast else None,
            "rechecked": False,
            "slack": float(found.slack) if np.isfinite(found.slack) else None,
            "advice": [*map(str, found.advice), *(line for line in warnings if line not in study.segmenter.warnings)],
            "warnings": [*warnings, *native.warnings()],
            "output_shape": study.shape_in_report(found.verdicts.shape),
            "device": device_name(options.resources),
            "stored": stored,
            **asked,
        }
        planes = enumerate(found.verdicts)
        unstable = np.concatenate([np.argwhere(plane[None] == Verdict.UNSTABLE) + (z, 0, 0) for z, plane in planes])
        return Result(
            report,
            found.verdicts,
            found.labels,
            found.witnesses.reshape(len(found.witnesses), members.parameters),
            unstable,
            found.witness_of[*unstable.T].astype(np.int32),
            replace(study.subject, fields=perturbation.fields),
            model,
            found.certificate,
        )


def save(result: Result, folder: Path) -> None:
    """Write a result into `folder`, with a picture of its slices and, for a scan, its main witness."""
    result.write(folder)
    draw_slices(result, folder / "slices.png")
    if result.subject.placement and len(result.witnesses):
        write_image(witness_image(result, result.main_witness), result.subject, folder / "witness.nii.gz")


def _is_final(report: AnalysisReport, folder: Path) -> bool:
    """Whether a finished result is not to be rerun: it has no unknown voxel, or a certificate that a rerun would
    lose."""
    return not report["counts"]["unknown"] or (folder / CERTIFICATE).exists()


def _beside(folder: Path) -> Path | None:
    """The path of a running analysis's checkpoint, or None if it cannot be written.

    It lies outside the result folder, so that a killed run leaves no half result.
    """
    home = next(parent for parent in folder.parents if parent.exists())
    return home / f".{'-'.join(folder.relative_to(home).parts)}.{CHECKPOINT}" if os.access(home, os.W_OK) else None


def _checkpoint(destination: Destination, earlier: AnalysisReport | None, stopped: str | None) -> Path | None:
    """The file that keeps this run's progress. It starts as that of the run that is resumed."""
    if not (checkpoint := _beside(destination.folder)) or stopped:
        return checkpoint
    if not destination.resume or (destination.force and not earlier):
        checkpoint.unlink(missing_ok=True)
    elif earlier and not checkpoint.exists():
        with suppress(FileNotFoundError):
            shutil.copy(destination.folder / CHECKPOINT, checkpoint)
    return checkpoint


def _check_scope(study: Study, perturbation: Perturbation, members: InputSet) -> None:
    """Raise `Rejected` if the checker of certificates cannot take this model or perturbation."""
    if study.label_steps:
        raise Rejected("the checker knows no post-processing; give --no-postprocessing")
    network = study.segmenter.network
    model = network.model.proto.SerializeToString()
    check_alike(read_network(model, study.subject.image.shape, study.inputs["deployment"].get("output")), network.graph)
    if motions := [phrase.word for phrase in phrases_of(perturbation.texts) if phrase.word not in FAMILIES]:
        raise Rejected(f"the perturbation {motions[0]} is out of scope: it is not linear")
    if not members.affine:
        raise Rejected("these perturbations are out of scope: the image is not linear in their parameters")
