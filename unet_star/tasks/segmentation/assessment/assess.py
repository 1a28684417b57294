"""What random inputs do to one image's segmentation, with a guarantee about the next one."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unet_star.clock import Clock, seconds_left, task_start
from unet_star.errors import InputError
from unet_star.execution.budget import task_memory
from unet_star.execution.interrupts import interrupts_held
from unet_star.files.atomic import check_destination, result_folder
from unet_star.files.scans.images import write_image
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, is_flat
from unet_star.options import Options
from unet_star.results.assessment import Assessment, read_sample
from unet_star.results.result import Report, differences, read_report
from unet_star.results.sample import Sample, draws_for
from unet_star.study.deployment import Deployment
from unet_star.tasks.segmentation.assessment.conclusion import conclude, scores_of
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.guarantee import Sampling
from unet_star.tasks.segmentation.assessment.running import connected, draws, lanes
from unet_star.tasks.segmentation.assessment.stored import drawn_image
from unet_star.tasks.segmentation.record import as_texts, placement_advice, provenance

SAVE_EVERY = 20.0  # seconds at least, and at least as many times what saving takes
_OPTIONS = ("timeout", "workers", "device", "memory", "ray")


def assess(
    model: Any,
    image: Source,
    perturb: str | Sequence[str],
    out: Path | str | None = None,
    *,
    risk: float = Sampling.risk,
    confidence: float = Sampling.confidence,
    seed: int = Sampling.seed,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    mask: Source | None = None,
    region: Source | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    resume: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> Assessment:
    """Bound the flips, Dice and volume of a random input by running many, and write a result folder to `out`.

    With that `confidence`, an input meets all bounds with probability at least `1 - risk`. After a timeout or Ctrl-C
    the report has the larger risk that was reached. `resume` continues such a run, or one that was killed.
    `on_progress` gets the draws made and the draws needed.
    """
    options, sampling = options or Options(), Sampling(risk, confidence, seed)
    clock = Clock(seconds_left(options.timeout, task_start()))
    if out is not None:
        check_destination(out, force or resume)
    with task_memory(options):
        experiment = Experiment.open(
            model, image, as_texts(perturb), sampling.seed, options, preprocessing, mask, deployment
        ).within(region)
        with connected(experiment, options):
            run = Run(
                experiment, sampling, options, clock, None if out is None else Path(out).resolve(), force or resume
            )
            if resume and not force and run.out and (run.out / "report.json").exists():
                run.resume()
            return run.finish(on_progress)


@dataclass(eq=False)
class Run:
    experiment: Experiment
    sampling: Sampling
    options: Options
    clock: Clock
    out: Path | None = None
    force: bool = False
    record: Report = field(default_factory=dict)  # for the report, in place of what this process would say
    continuation: str = "Continue with --resume and a longer --timeout."
    sample: Sample = field(init=False)

    def __post_init__(self) -> None:
        self.sample = Sample.empty(self.experiment.margins)
        self.started = self.clock.elapsed - self.experiment.seconds  # without loading, or starting Ray
        self._count_needed()

    def _count_needed(self) -> None:
        self.needed = draws_for(self.sampling.calibration(scores_of(self.experiment, self.sample)))

    def resume(self) -> None:
        """Take over the draws in `out`. They serve for any risk and confidence."""
        assert self.out
        earlier = read_report(self.out)
        changes = differences(earlier, self._asked()) if earlier.get("task") == "assess" else ["its command"]
        if changes or (sample := read_sample(self.out, self.experiment.reference)) is None:
            what = " and ".join(changes) or "the labels that this machine gives the clean image"
            raise InputError(f"cannot resume {self.out}, which differs in {what}")
        self.sample = sample
        self._count_needed()

    def finish(self, on_progress: Callable[[int, int], None] | None = None) -> Assessment:
        """Draw until there are enough, or until the time is up or Ctrl-C is pressed."""
        due = self.clock.elapsed + SAVE_EVERY
        with suppress(KeyboardInterrupt), closing(self.steps()) as steps:
            for made in steps:
                if on_progress:
                    on_progress(made, self.needed)
                if self.out and (started := self.clock.elapsed) > due:
                    self._publish()
                    due = self.clock.elapsed + SAVE_EVERY * max(1, self.clock.elapsed - started)
        return self._publish()

    def steps(self) -> Generator[int, None, None]:
        """Add draws to the sample, and yield its size after each."""
        indices = range(len(self.sample), max(self.needed, len(self.sample)))
        with closing(draws(self.experiment, indices, self.options, self.clock)) as made:
            for draw in made:
                with interrupts_held():  # half a draw would be neither counted nor left out
                    self.sample.add(draw)
                yield len(self.sample)

    def result(self) -> Assessment:
        experiment, box = self.experiment, self.experiment.segmenter.box
        figures, envelope = conclude(experiment, self.sample, self.sampling)
        shape = experiment.reference.shape
        report = {
            "task": "assess",
            **figures,
            "device": box.session.device,
            "seconds": {"analysis": self.clock.elapsed - self.started, "total": self.clock.elapsed},
            "advice": self._advice(figures),
            "output_shape": shape[1:] if is_flat(box.ports[0]) and shape[0] == 1 else shape,
            **self._asked(),
        }
        model = box.proto.SerializeToString()
        return Assessment(report, experiment.reference, envelope, self.sample, experiment.subject, model)

    def _publish(self) -> Assessment:
        """What is in `out` is always a whole result, so it is the checkpoint too."""
        result = self.result()
        if self.out:
            with interrupts_held(), result_folder(self.out, self.force) as folder:
                save(result, folder)
                self.force = True
        return result

    def _asked(self) -> Report:
        return asked(self.experiment, self.options) | self.record

    def _advice(self, figures: Report) -> list[str]:
        advice, budget = [], self.experiment.budget
        if figures["status"] == "timeout":
            advice.append(
                f"A risk of {self.sampling.risk:g} takes {self.needed:,} draws, and {len(self.sample):,} are made. "
                + self.continuation
            )
            if (running := lanes(self.experiment, self.options)) < self.options.workers and not self.options.ray:
                more = budget.lane / 1e9
                advice.append(f"Memory let {running} of {self.options.workers} workers run; each takes {more:.1f} GB.")
        if figures["broken_draws"]:
            advice.append(
                f"The model gave NaN or infinity in {figures['broken_draws']:,} draws. Those voxels count as flipped, "
                "and against every bound."
            )
        return advice


def save(result: Assessment, folder: Path) -> None:
    result.write(folder)
    if result.subject.placement and len(result.sample):
        write_image(drawn_image(result), result.subject, folder / "witness.nii.gz")


def asked(experiment: Experiment, options: Options) -> Report:
    """The part of a report that says what was asked."""
    warnings = [*experiment.warnings, *experiment.doubts, *placement_advice(experiment.subject, experiment.reference)]
    return {"warnings": warnings, "inputs": experiment.inputs, **limits_only(provenance(options))}


def limits_only(record: Report) -> Report:
    """Without the engine's options, which have no effect here."""
    return record | {"options": {name: record["options"][name] for name in _OPTIONS}}
