"""Running a protocol: each artefact is proved where the forecast fits the time, and assessed otherwise."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from onnx_ops import ModelError
from specs import SpecError
from specs.geometry.words import MOTIONS
from specs.perturbations import phrases_of
from unet_star.clock import Clock, OutOfTime, seconds_left, task_start
from unet_star.errors import InputError, is_out_of_memory, one_line
from unet_star.execution import journal
from unet_star.execution.budget import task_memory
from unet_star.execution.interrupts import interrupts_held, until_interrupted
from unet_star.files.atomic import check_destination, result_folder
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source
from unet_star.options import Options
from unet_star.results.pages import write_page
from unet_star.results.result import Report, differences, read_report, write_report
from unet_star.results.units import AIR_OR_FAT
from unet_star.search import staying_connected
from unet_star.search.outcomes import Progress
from unet_star.study.deployment import Deployment
from unet_star.tasks.segmentation.analyze import decide_into
from unet_star.tasks.segmentation.assessment.assess import Run, asked
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.case import Case
from unet_star.tasks.segmentation.protocol.battery import Battery, blaming
from unet_star.tasks.segmentation.protocol.row import Row, Way
from unet_star.tasks.segmentation.record import output_spacing, provenance
from unet_star.tasks.segmentation.report import write_pages

PROOF_SHARE = 0.7  # of a row's time, while it may still need an assessment
FORECAST_ROOM = 3  # times its forecast, that a proof may take of the time that is left over
_KILLED = "its process was killed, for lack of time or of memory"
_NEED_SPACING = {"max_volume_change", "max_hausdorff", "max_hausdorff95"}


def protocol(
    model: Any,
    image: Source,
    protocol: Path | str,
    out: Path | str,
    *,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    mask: Source | None = None,
    region: Source | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    resume: bool = False,
    on_row: Callable[[Report], None] | None = None,
) -> Report:
    """Hold one image to a battery of artefacts: "ct", "mr" or a TOML file. Returns report.json's contents.

    `out` gets a result folder for each artefact, and `report.html` with a row for each. The timeout covers all of
    them, and `resume` goes on from where it ended.
    """
    options, battery, out = options or Options(), Battery.read(protocol), Path(out).resolve()
    clock, steps = Clock(seconds_left(options.timeout, task_start())), _in_units(preprocessing, battery)
    # Each attempt is noted at its start and at its end.
    begun = Counter(note for note in journal.inherited() if isinstance(note, tuple))
    check_destination(out, force or resume or bool(begun))
    with task_memory(options):
        # A motion takes the most memory, so the tiles that suit it suit all.
        first = max(battery.artefacts, key=lambda one: any(each.word in MOTIONS for each in phrases_of(one.texts)))
        settings = options, steps, mask, deployment
        experiment = Experiment.open(model, image, first.texts, battery.sampling.seed, *settings).within(region)
        run = _Run(battery, experiment, lambda: Case.open(model, image, *settings).within(region), options, clock, out)
        run.check()
        if (begun or (resume and not force)) and (out / "report.json").exists():
            run.recall()
        for (number, way), notes in begun.items():
            if notes % 2:
                run.rows[number - 1].obstacles[way] = _KILLED
        run.publish()
        with until_interrupted() as run.interrupted, staying_connected(options):
            run.work(on_row)
        return run.publish()


def _in_units(steps: Preprocessing | None, battery: Battery) -> Preprocessing | None:
    """An artefact in the scan's units comes before the window."""
    if not (steps and battery.units and (steps.clip or steps.normalise)):
        return steps
    return replace(steps, hounsfield=battery.units != "model")


@dataclass(eq=False)
class _Run:
    battery: Battery
    experiment: Experiment
    open_case: Callable[[], Case]
    options: Options
    clock: Clock
    out: Path
    interrupted: Event = field(default_factory=Event)

    def __post_init__(self) -> None:
        self.rows = [Row(number, artefact) for number, artefact in enumerate(self.battery.artefacts, 1)]

    @cached_property
    def case(self) -> Case | ModelError:
        """A model that cannot be verified can still be assessed."""
        try:
            case = self.open_case()
        except ModelError as error:
            return error
        return replace(case, subject=replace(case.subject, fields=self.experiment.subject.fields))

    def check(self) -> None:
        """Refuse now what a later row would."""
        if self.battery.units == "model" and "pipeline" in self.experiment.inputs:
            raise InputError('a pipeline perturbs the scan itself, so the protocol cannot have units = "model"')
        has_spacing = output_spacing(self.experiment.subject, self.experiment.reference) is not None
        for row in self.rows:
            with blaming(f"{row.artefact.name}"):
                self._experiment(row)
                if not has_spacing and _NEED_SPACING & row.artefact.limits.stated().keys():
                    raise InputError("a limit in mL or mm needs --spacing, and an output on the image's own grid")

    def recall(self) -> None:
        """Take over the parts in `out` that answer the same question. The limits may have changed."""
        earlier, now = read_report(self.out), self._record()
        if changes := differences(earlier, now) if earlier["task"] == "protocol" else ["--protocol"]:
            raise InputError(f"cannot resume {self.out}, which differs in {' and '.join(changes)}")
        for row in self.rows:
            with suppress(InputError):
                stored, sampling = read_report(self.out / row.folder("assessment")), self.battery.sampling
                is_same = (stored["risk_asked"], stored["confidence"]) == (sampling.risk, sampling.confidence)
                if is_same and not differences(stored, asked(self._experiment(row), self.options)):
                    row.reports["assessment"] = stored
            with suppress(InputError):
                stored = read_report(self.out / row.folder("proof"))
                if isinstance(case := self.case, Case) and not differences(
                    stored, case.asked(row.artefact.texts, self.options)
                ):
                    row.reports["proof"] = stored

    def work(self, on_row: Callable[[Report], None] | None) -> None:
        for waiting in self._rounds():
            for place, row in enumerate(waiting):
                if self._is_over():
                    return
                if self._visit(row, self.clock.left / (len(waiting) - place)):
                    self.publish()
                    if on_row:
                        on_row(row.stated())

    def _rounds(self) -> Iterator[list[Row]]:
        """What one row leaves of its time goes to the next. The rest goes to the undecided, and then to proofs."""
        for _ in range(2):
            open_rows = (row for row in self.rows if row.is_open("proof") or row.is_open("assessment"))
            yield [row for row in open_rows if row.answer[0].outcome == "undecided"]
        unproved = (row for row in self.rows if not row.is_settled and row.is_open("proof"))
        yield sorted(unproved, key=lambda row: row.forecast or np.inf)

    def _visit(self, row: Row, seconds: float) -> bool:
        """Whether there was anything to try."""
        clock, tried = Clock(seconds), False
        if row.is_open("assessment"):
            seconds *= PROOF_SHARE
        elif row.forecast:
            seconds = max(seconds, min(FORECAST_ROOM * row.forecast, self.clock.left))
        if row.is_open("proof") and (row.forecast or 0) <= seconds:
            tried = self._attempt(row, "proof", self._prove, seconds)
        if row.is_open("assessment") and row.answer[0].outcome == "undecided" and not self._is_over():
            tried = self._attempt(row, "assessment", self._assess, max(clock.left, (1 - PROOF_SHARE) * clock.seconds))
        if tried and (way := row.answer[1]):
            write_pages(self.out / row.folder(way), {"task": "protocol"})
        return tried

    def _attempt(self, row: Row, way: Way, attempt: Callable[[Row, float], Report], seconds: float) -> bool:
        journal.note((row.number, way))
        try:
            row.reports[way] = attempt(row, min(seconds, self.clock.left))
        except (InputError, ModelError, SpecError) as error:
            row.obstacles[way] = one_line(error).partition("; assess")[0]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            row.obstacles[way] = f"it needs more than --memory {self.options.memory:g}"
        journal.note((row.number, way))
        return True

    def _prove(self, row: Row, seconds: float) -> Report:
        def watch(progress: Progress) -> None:
            if progress.forecast and progress.forecast.seconds > seconds:
                raise OutOfTime

        clock = Clock()
        if isinstance(self.case, ModelError):
            raise self.case
        options, out = replace(self.options, timeout=seconds), self.out / row.folder("proof")
        case = replace(self.case, started=clock.started)
        resume = "proof" in row.reports
        return decide_into(case, row.artefact.texts, options, clock.started, out, True, resume, watch).report

    def _assess(self, row: Row, seconds: float) -> Report:
        clock, out = Clock(seconds), self.out / row.folder("assessment")
        run = Run(self._experiment(row), self.battery.sampling, self.options, clock, out, force=True)
        if "assessment" in row.reports:
            run.resume()
        return run.finish().report

    def _experiment(self, row: Row) -> Experiment:
        return self.experiment.under(row.artefact.texts, self.battery.sampling.seed)

    def _is_over(self) -> bool:
        return self.interrupted.is_set() or self.clock.left <= 0

    def publish(self) -> Report:
        rows, battery = [row.stated() for row in self.rows], self.battery
        outcomes = {row["outcome"] for row in rows}
        is_cut = any(row.answer[0].outcome == "undecided" and row.is_open("assessment") for row in self.rows)
        report = {
            "task": "protocol",
            "status": "timeout" if is_cut else "complete",
            "outcome": next(one for one in ("failed", "undecided", "passed") if one in outcomes),
            "protocol": battery.file | {"title": battery.name, "units": self._units()},
            "risk": battery.sampling.risk,
            "confidence": battery.sampling.confidence,
            "seed": battery.sampling.seed,
            "rows": rows,
            "clean": self._clean(),
            "parts": [row.folder(way) for row in self.rows for way in row.reports],
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": {"total": self.clock.elapsed},
            **self._record(),
        }
        with interrupts_held(), result_folder(self.out, force=True) as staged:
            write_report(report, staged)
            write_page(staged, report)
        return report

    def _record(self) -> Report:
        # What a pipeline holds fixed is in doubt for some artefacts only, so that is left to the rows.
        record = asked(replace(self.experiment, held=()), self.options) | provenance(self.options)
        record["warnings"] += self._row_warnings(record["warnings"])
        inputs = {
            key: value for key, value in record["inputs"].items() if key not in ("perturbations", "fields", "seed")
        }
        if self.battery.units == "HU" != self._units():
            low, high = self.experiment.subject.image.min(), self.experiment.subject.image.max()
            record["warnings"].append(
                f"This protocol's strengths are meant in HU, and were applied to an image that runs from {low:.4g} to "
                f"{high:.4g}, so is probably not in HU. Give the CT scan itself, with --preprocessing."
            )
        return record | {"inputs": inputs}

    def _row_warnings(self, shared: list[str]) -> list[str]:
        """Those of the parts that decide the rows, each after the names of its rows."""
        names: dict[str, list[str]] = {}
        for row in self.rows:
            for warning in row.reports[way]["warnings"] if (way := row.answer[1]) else ():
                names.setdefault(warning, []).append(row.artefact.name)
        return [f"{', '.join(rows)}: {warning}" for warning, rows in names.items() if warning not in shared]

    def _units(self) -> str:
        """Those in which the strengths were applied."""
        subject, steps = self.experiment.subject, self.experiment.subject.preprocessing
        is_own = steps.hounsfield or not (steps.scale or steps.normalise)
        if is_own and self.battery.units == "HU" and subject.image.min() <= AIR_OR_FAT:
            return "HU"
        return "scan" if is_own and subject.placement else "model"

    def _clean(self) -> Report:
        subject, reference = self.experiment.subject, self.experiment.reference
        voxels, spacing = int(np.count_nonzero(subject.inside(reference))), output_spacing(subject, reference)
        return {"voxels": voxels, "ml": spacing and voxels * float(np.prod(spacing)) / 1000}
