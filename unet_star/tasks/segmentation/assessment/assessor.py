"""One assessment, from its plan to its result folder."""

import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from unet_star.clock import Clock
from unet_star.errors import InputError
from unet_star.execution.interrupts import interrupts_held
from unet_star.files.atomic import check_certificate_stays, result_folder
from unet_star.files.scans.images import write_image
from unet_star.printing import duration
from unet_star.results.assessment import Assessment, is_lean, read_reference
from unet_star.results.folder import intact
from unet_star.results.provenance import asking
from unet_star.results.reports import Asked, AssessmentReport
from unet_star.results.sample import Sample
from unet_star.tasks.segmentation.assessment.conclusion import all_keep_limits, conclude, scores_for
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.running import at_once, draws
from unet_star.tasks.segmentation.destination import MADE_AGAIN, Destination, not_repeatable
from unet_star.tasks.segmentation.plan import Plan

SAVE_EVERY = 20.0  # the least seconds between two saves, and their least multiple of what saving takes
QUICK_RUN = 1.0  # a plan times a whole draw only if one input takes at most this many seconds
DRAW_SECONDS = 5e-8  # for each voxel, to make and measure a draw
WRITING_SECONDS = 3e-7  # for each voxel, to write the result
PATIENCE = 60.0  # seconds that the clean run may take beyond twice the timeout, since it cannot be cut short


@dataclass(eq=False)
class Assessor:
    """Runs or resumes the draws of one experiment, and writes their result."""

    experiment: Experiment
    clock: Clock
    destination: Destination | None = None
    continuation: str = "Continue with --resume and a longer --timeout."
    sample: Sample = field(init=False)
    _notes: list[str] = field(default_factory=list)

    def asked(self) -> Asked:
        experiment = self.experiment
        inputs = experiment.study.inputs_under(experiment.perturbation)
        inputs["seed"] = experiment.design.sampling.seed
        return asking("assess", inputs, experiment.study.options, experiment.design.record(experiment.ends))

    def answer(self, on_progress: Callable[[int, int], None] | None = None) -> Assessment:
        """Draw until there are enough, until a limit breaks, or until the time is up or Ctrl-C is pressed."""
        self.begin()
        due = self.clock.elapsed + SAVE_EVERY
        with suppress(KeyboardInterrupt), closing(self.steps()) as steps:
            for made in steps:
                if on_progress:
                    on_progress(made, self.needed)
                if self.destination and (started := self.clock.elapsed) > due:
                    self._publish()
                    due = self.clock.elapsed + SAVE_EVERY * max(1, self.clock.elapsed - started)
        return self._publish()

    def begin(self) -> None:
        """Segment the clean image, and load any earlier draws, which serve for any risk and confidence."""
        experiment = self.experiment
        destination = self.destination
        earlier = destination and destination.earlier(self.asked())
        if destination:
            check_certificate_stays(destination.folder)
        self._started = self.clock.elapsed
        clean = experiment.study.clean
        if experiment.distribution.moves:
            experiment.member(0).moved(clean.reference)  # refuses an output of another size
        self.needed = experiment.inputs_for(scores_for(clean.structures.parts))
        margins = clean.margins if experiment.design.purpose == "bounds" else None
        self.sample = Sample.empty(clean.reference.shape, margins)
        if destination and earlier:
            self._take_over(destination, earlier)
        elif destination and destination.is_outdated():
            self._notes.append(MADE_AGAIN)

    def steps(self) -> Generator[int, None, None]:
        """Add draws to the sample, and yield its size after each."""
        experiment = self.experiment
        sample = self.sample
        if len(sample) and not all_keep_limits(experiment, sample):
            return
        with closing(draws(experiment, range(len(sample), max(self.needed, len(sample))), self.clock)) as made:
            for draw in made:
                with interrupts_held():  # half a draw would be neither counted nor left out
                    sample.add(draw)
                yield len(sample)
                if not all_keep_limits(experiment, sample, since=-1):
                    return

    def result(self) -> Assessment:
        experiment = self.experiment
        study = self.experiment.study
        figures, envelope = conclude(experiment, self.sample)
        asked = self.asked()
        reference = study.clean.reference
        destination = self.destination
        own_code = not_repeatable(asked)
        report: Any = {
            "task": "assess",
            **figures,
            "device": study.segmenter.device,
            "seconds": {"analysis": self.clock.elapsed - self._started, "total": self.clock.elapsed},
            "advice": self._advice(figures),
            "warnings": study.warnings(reference),
            "not_repeatable": own_code,
            "output_shape": study.shape_in_report(reference.shape),
            "stored": {
                "model": destination and destination.shared_model,
                "is_whole": False,
                "image": (destination and destination.shared_image) or ".",
            },
            **asked,
        }
        if own_code:
            report["warnings"].append(
                f"This result does not hold its {' or its '.join(own_code)}, which was the user's own code. So replay "
                "cannot run its draws again, and it is never resumed."
            )
        subject = replace(study.subject, fields=experiment.perturbation.fields)
        return Assessment(report, reference, envelope, self.sample, subject)

    def save(self, result: Assessment, folder: Path) -> None:
        report = result.report
        report["stored"]["model"] = report["stored"]["model"] or self.experiment.study.model.save(folder)
        result.write(folder)
        if result.subject.placement and report["worst_draw"] is not None and not is_lean(report):
            write_image(self.experiment.member(report["worst_draw"]).image, result.subject, folder / "witness.nii.gz")

    def _take_over(self, destination: Destination, earlier: AssessmentReport) -> None:
        with intact(destination.folder):
            if np.array_equal(read_reference(destination.folder, earlier), self.experiment.study.clean.reference):
                self.sample = Sample.read(destination.folder / "sample.npz")
            elif not destination.force:
                raise InputError(
                    f"cannot resume {destination.folder}, which differs in the labels that this machine gives the "
                    "clean image"
                )

    def _publish(self) -> Assessment:
        """Build the result so far, write it to any destination, and return it. The folder thus doubles as the
        checkpoint."""
        result = self.result()
        if destination := self.destination:
            with interrupts_held(), result_folder(destination.folder, destination.may_replace) as folder:
                self.save(result, folder)
            self.destination = replace(destination, force=True)
        return result

    def _advice(self, figures: dict[str, Any]) -> list[str]:
        advice = list(self._notes)
        options = self.experiment.study.options
        if figures["status"] == "timeout":
            design = self.experiment.design
            goal = "The run" if design.inputs else f"A risk of {design.sampling.risk:g}"
            advice.append(f"{goal} takes {self.needed:,} draws, and {len(self.sample):,} are made. {self.continuation}")
            running = at_once(self.experiment)
            if running < options.workers and not (options.ray or self.experiment.study.model.is_users_code):
                more = self.experiment.cost.bytes_each / 1e9
                advice.append(f"Memory let {running} of {options.workers} workers run; each takes {more:.1f} GB.")
        if figures["broken_draws"]:
            advice.append(
                f"The model gave NaN or infinity in {figures['broken_draws']:,} draws. Those voxels count as flipped, "
                "and against every bound."
            )
        return advice


def plan_of(experiment: Experiment, started: float) -> Plan:
    """Estimate an assessment's time and memory.

    A quick model's draw is timed. A slow model is not run at all, and its classes are counted by their names.
    """
    study, cost = experiment.study, experiment.cost
    voxels = study.subject.image.size
    clean_seconds = 0.0
    if (whole := study.segmenter.cost().seconds) <= QUICK_RUN or study.model.is_users_code:
        parts = study.clean.structures.parts
        each = cost.seconds + DRAW_SECONDS * voxels
        if whole <= QUICK_RUN and not (study.model.is_users_code or experiment.perturbation.is_users_code):
            each = _timed(experiment)
    else:
        parts = len(study.names or ())
        each = cost.seconds + DRAW_SECONDS * voxels
        clean_seconds = 0.0 if study.has_clean else whole / study.options.workers
    scores = scores_for(parts)
    running = at_once(experiment)
    each /= 1 if study.model.is_users_code else study.options.workers
    seconds = time.perf_counter() - started + clean_seconds + experiment.inputs_for(scores) * each
    gigabytes = (cost.shared_bytes + running * cost.bytes_each) / 1e9
    draws = 1 if experiment.is_fixed else experiment.design.draws(scores)
    return Plan(cost.windows, cost.inferences, draws, gigabytes, seconds + WRITING_SECONDS * voxels, each)


def check_clean_fits(experiment: Experiment) -> None:
    """Refuse a run whose clean segmentation alone would far outlast the timeout."""
    study = experiment.study
    seconds = study.segmenter.cost().seconds / study.options.workers
    timeout = study.options.timeout
    if not study.has_clean and not study.model.is_users_code and seconds > 2 * timeout + PATIENCE:
        raise InputError(f"the clean image alone takes about {duration(seconds)}, and --timeout is {timeout:g}")


def _timed(experiment: Experiment) -> float:
    """The seconds of one draw. The first may load libraries, so a quick one is timed twice."""
    times: list[float] = []
    while not times or (len(times) < 2 and times[0] < QUICK_RUN):
        clock = Clock()
        experiment.draw(len(times) + 1)
        times.append(clock.elapsed)
    return min(times)
