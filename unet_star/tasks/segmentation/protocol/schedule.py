"""The order of a protocol's work. Rows are decided one after the other, and the time that is left goes to proofs."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from threading import Event
from typing import Any, get_args

from onnx_ops import ModelError
from specs import SpecError
from specs.perturbations import phrases_of, unprovable
from unet_star.clock import Clock, OutOfTime
from unet_star.errors import InputError, is_out_of_memory, one_line
from unet_star.execution import journal
from unet_star.execution.interrupts import interrupts_held, until_interrupted
from unet_star.execution.opening import staying_connected
from unet_star.files.atomic import WriteError, result_folder
from unet_star.files.scans.subject import is_in_hounsfield
from unet_star.results.folder import SHARED_IMAGE, SHARED_MODEL, write_image_files, write_report, write_volume
from unet_star.results.pages import write_page
from unet_star.results.provenance import asking, without_folders
from unet_star.results.reports import ProtocolReport, ProtocolRow
from unet_star.results.rows import warnings_of
from unet_star.results.signing import worst_row
from unet_star.search.outcomes import Progress
from unet_star.study.figures import name_of
from unet_star.study.limits import IN_SPACE, gravest
from unet_star.study.measures import LEAST_VOXELS
from unet_star.study.perturbation import Perturbation
from unet_star.study.study import Study
from unet_star.tasks.segmentation.assessment.assessor import QUICK_RUN, check_clean_fits
from unet_star.tasks.segmentation.assessment.design import Design
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.destination import Destination
from unet_star.tasks.segmentation.evaluations import Draws, Evaluation, Proof
from unet_star.tasks.segmentation.plan import Plan
from unet_star.tasks.segmentation.proof.outlook import Settling
from unet_star.tasks.segmentation.proof.prover import Prover
from unet_star.tasks.segmentation.protocol.battery import Battery, ProtocolError, blaming
from unet_star.tasks.segmentation.protocol.row import ArtefactRow, EvaluationName
from unet_star.tasks.segmentation.report import parts_with_pages, write_pages

LEAST_PROOF_PASSES = 60  # runs of the model that lowering it and forecasting a proof may cost
FORECAST_ROOM = 3  # a proof may take this multiple of its forecast, out of the time that is left over
PROOF_WORTH = 4  # times its row's draws that a proof may cost, in a run that has no time for all rows
SPARE = 0.9  # the share of the remaining time that proofs may fill
SETTLE_AFTER = 5.0  # seconds, after which a proof ends as soon as it keeps the limits; a quicker one is finished
_NOT_TESTED = "not tested, since the image is no volume with a spacing"
_KILLED = "its process was killed, for lack of time or of memory"


class ProtocolSchedule:
    """Runs a protocol's rows on one scan. With several `scans`, this one gets its share of a cohort's draws, and no
    proofs.

    A row's page holds the whole scan, so in a cohort only the worst row gets one.
    """

    def __init__(self, battery: Battery, study: Study, clock: Clock, destination: Destination, scans: int = 1) -> None:
        self.battery = battery
        self.study = study.with_contours(battery.artefacts[0].limits)
        self.clock = clock
        self.destination = destination
        self.scans = scans
        self.interrupted = Event()
        self._note: Callable[[object], None] = lambda _: None
        self._provers: dict[str, Prover] = {}  # by the tolerances of their contour measures
        self.all_rows = [ArtefactRow(number, one) for number, one in enumerate(battery.artefacts, 1)]
        self.rows = [row for row in self.all_rows if row.artefact.suits(study.subject)]
        for row in (row for row in self.all_rows if row not in self.rows):
            row.obstacles = dict.fromkeys(get_args(EvaluationName), _NOT_TESTED)
        self.asked = asking("protocol", study.inputs, study.options)
        self._check()
        for row in self.rows:
            causes = ["the draws are pooled" if scans > 1 else "", *map(unprovable, phrases_of(row.artefact.texts))]
            if cause := next(filter(None, causes), None):
                row.obstacles["proof"] = cause

    def recall(self) -> None:
        """Load the rows' earlier results from the destination, where they answer the same question."""
        if self.destination.earlier(self.asked):
            for row in self.rows:
                for name, evaluation in ("proof", self._proof(row)), ("assessment", self._draws(row)):
                    earlier = self._destination(row, name).earlier(evaluation.asked())  # type: ignore[arg-type]
                    if earlier and (
                        name == "proof" or earlier["status"] != "complete" or evaluation.is_finished(earlier, 0)
                    ):
                        row.reports[name] = earlier  # type: ignore[index]

    def keep_journal(self, notes: Sequence[object]) -> None:
        """Start journalling each attempt's beginning and end. An attempt that a killed process left open in `notes` is
        not repeated."""
        self._note = journal.note
        for (number, name), count in Counter(note for note in notes if isinstance(note, tuple)).items():
            if count % 2:
                self.all_rows[number - 1].obstacles[name] = _KILLED

    def give_up_proofs(self) -> None:
        """Rule out all further proofs, after a process was killed at an unknown point."""
        for row in self.rows:
            row.obstacles.setdefault("proof", _KILLED)

    def check_model(self) -> None:
        """Refuse early any limits that do not fit the model's structures, if the clean run is quick or only it can tell
        them."""
        has_own_limits = any(row.artefact.limits.structures for row in self.rows)
        are_named = self.study.segmenter.pipeline and self.study.names
        if (has_own_limits and not are_named) or self.study.segmenter.cost().seconds <= QUICK_RUN:
            self._check_structures()

    def plan(self) -> Plan:
        """Estimate the cost of the assessments, and of forecasting the proofs. A proof takes only spare time."""
        plans = [self._plans[row] for row in self._undecided()] or [
            replace(self._plans[self.rows[0]], draws=0, seconds=0)
        ]
        work = sum(self._assessing_seconds(row) for row in self._undecided())
        provable = sum(row.is_open("proof") for row in self._undecided())
        work += min(provable * self._forecasting_seconds(), max(self.study.options.timeout - work, 0))
        first = plans[0]
        return replace(
            first,
            draws=sum(plan.draws for plan in plans),
            seconds=work + first.seconds - first.draws * first.seconds_each,
        )

    def work(self, on_row: Callable[[ProtocolRow], None] | None = None) -> ProtocolReport:
        check_clean_fits(self._draws(self.rows[0]).experiment)
        self._check_structures()
        if not (self.destination.resume and (self.destination.folder / "report.json").exists()):
            self._publish(keeps_parts=False)
        self._remove_stale_pages()
        self._share_inputs()
        self._publish()
        with until_interrupted() as self.interrupted, staying_connected(self.study.options.resources):
            for row in self._undecided():
                self._visit(row, self._decide, on_row)
            for row in [row for row in self.rows if not row.is_settled and row.is_open("proof")]:
                self._visit(row, self._prove_in_spare_time, on_row)
            report = self._publish()
            shown = [worst_row(report)] if self.destination.is_part else report["rows"]
            paged = parts_with_pages(self.destination.folder, report)
            for stated in (
                one for one in shown if one and one["folder"] not in paged and not self.interrupted.is_set()
            ):
                self._write_page(stated)
        return self._publish()

    def _write_page(self, row: ProtocolRow) -> None:
        if row["folder"]:
            write_pages(self.destination.folder / row["folder"], {"task": "protocol", "rows": [row]})

    def _remove_stale_pages(self) -> None:
        """Delete the pages of resumed rows whose entry has changed since the page was written."""
        earlier = self.destination.earlier(self.asked)
        for row in self.rows:
            if not earlier or row.stated() not in earlier["rows"]:
                for name in row.reports:
                    (self.destination.folder / row.folder(name) / "report.html").unlink(missing_ok=True)

    def _undecided(self) -> list[ArtefactRow]:
        is_open = (row for row in self.rows if row.is_open("proof") or row.is_open("assessment"))
        return [row for row in is_open if row.answer[0].outcome == "undecided"]

    def _visit(
        self, row: ArtefactRow, act: Callable[[ArtefactRow], bool], on_row: Callable[[ProtocolRow], None] | None
    ) -> None:
        if self._is_over() or not act(row):
            return
        if not self.destination.is_part:
            self._write_page(row.stated())
        self._publish()
        if on_row:
            on_row(row.stated())

    def _decide(self, row: ArtefactRow) -> bool:
        """Decide a row by a proof, and then by draws if it is still undecided. Always returns True."""
        if row.is_open("proof"):
            self._prove(row, self._seconds_before_draws(row))
        if row.is_open("assessment") and row.answer[0].outcome == "undecided" and not self._is_over():
            self._attempt(row, "assessment", self._draws(row), self.clock.left)
        return True

    def _seconds_before_draws(self, row: ArtefactRow) -> float:
        """The time that a row's proof may take before its draws: as much as they, or its share of what all draws leave.

        If all rows' draws do not fit, this run cannot pass anyway, and the stronger answer is worth more time. The
        row's own draws must then still fit after it.
        """
        left = self.clock.left
        waiting = self._undecided()
        own = self._assessing_seconds(row)
        of_all = sum(map(self._assessing_seconds, waiting))
        usual = min(max(own, (SPARE * left - of_all) / max(len(waiting), 1)), left / 2)
        return usual if of_all <= left else max(usual, min(PROOF_WORTH * own, left - own))

    def _prove_in_spare_time(self, row: ArtefactRow) -> bool:
        waiting = sum(not one.is_settled and one.is_open("proof") for one in self.all_rows[row.number - 1 :])
        left = SPARE * self.clock.left
        return self._prove(row, max(left / max(waiting, 1), min(FORECAST_ROOM * (row.forecast or 0), left)))

    def _prove(self, row: ArtefactRow, seconds: float) -> bool:
        """Try to prove a row within `seconds`, and return whether a proof was started. It ends at once if its forecast
        is longer."""
        if not row.is_open("proof") or ("proof" in row.reports and (row.forecast or 0) > seconds):
            return False
        if self._forecasting_seconds() > seconds:
            if self.study.segmenter.pipeline:
                row.expected_proof = self._proof(row).plan().seconds
            return False
        clean = self.study.clean
        stop_if_settled = Settling(self.study, clean.structures, clean.reference, row.artefact.limits)

        def watch(progress: Progress) -> None:
            if progress.forecast and progress.forecast.seconds > seconds:
                raise OutOfTime
            if progress.seconds > SETTLE_AFTER:
                stop_if_settled(progress)

        self._attempt(row, "proof", replace(self._proof(row), watch=watch), seconds)
        return True

    def _attempt(self, row: ArtefactRow, name: EvaluationName, evaluation: Evaluation, seconds: float) -> None:
        self._note((row.number, name))
        destination = replace(self._destination(row, name), resume=name in row.reports or self.destination.resume)
        try:
            row.reports[name] = evaluation.answer(destination, Clock(min(seconds, self.clock.left)))
        except WriteError:
            raise
        except (InputError, ModelError, SpecError) as error:
            row.obstacles[name] = without_folders(one_line(error).partition("; assess")[0], [destination.folder])
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            row.obstacles[name] = f"it needs more than --memory {self.study.options.memory:g}"
        self._note((row.number, name))

    def _prover(self, row: ArtefactRow) -> Prover:
        """The prover for a row. Rows with the same surface tolerances share one, and its study."""
        limits = row.artefact.limits
        if (key := json.dumps(limits.tolerances())) not in self._provers:
            is_first = limits.tolerances() == self.study.inputs["tolerances"]
            self._provers[key] = Prover(self.study if is_first else self.study.with_contours(limits))
        return self._provers[key]

    def _proof(self, row: ArtefactRow) -> Proof:
        perturbation = Perturbation.on(self.study.subject, row.artefact.texts)
        return Proof(self._prover(row), perturbation, row.artefact.limits)

    def _draws(self, row: ArtefactRow) -> Draws:
        design = Design.for_limits(self.battery.sampling, row.artefact.limits, self.scans)
        perturbation = Perturbation.on(self.study.subject, row.artefact.texts)
        return Draws(
            Experiment.of(self._prover(row).study, perturbation, design),
            "Continue with --resume and a longer --timeout.",
        )

    def _destination(self, row: ArtefactRow, name: EvaluationName) -> Destination:
        return self.destination.part(row.folder(name), shares_image=True)

    @cached_property
    def _plans(self) -> dict[ArtefactRow, Plan]:
        return {row: self._draws(row).plan() for row in self.rows}

    def _assessing_seconds(self, row: ArtefactRow) -> float:
        plan = self._plans[row]
        return (
            plan.seconds_each * max(plan.draws - row.reports.get("assessment", {}).get("draws", 0), 0)
            if row.is_open("assessment")
            else 0.0
        )

    def _forecasting_seconds(self) -> float:
        """The expected time until a row's proof has its forecast."""
        return LEAST_PROOF_PASSES * self.study.segmenter.cost().seconds / self.study.options.workers

    def _is_over(self) -> bool:
        return self.interrupted.is_set() or self.clock.left <= 0

    def _check(self) -> None:
        """Check the protocol's units, perturbations and limits against the scan, so that no later row is refused."""
        study = self.study
        subject = self.study.subject
        units = self.battery.units
        if units == "model" and study.segmenter.pipeline:
            raise ProtocolError('a pipeline perturbs the scan itself, so the protocol cannot have units = "model"')
        if units == "HU" and not is_in_hounsfield(subject):
            raise ProtocolError(
                f"this protocol's strengths are in HU, and an image from {subject.image.min():.4g} to "
                f"{subject.image.max():.4g} is not; give the CT scan itself, with --preprocessing"
            )
        study.prepare(any(Perturbation.on(subject, row.artefact.texts).moves for row in self.rows))
        for row in self.rows:
            with blaming(row.artefact.name):
                self._draws(row)
                if "min_dice_with_mask" in row.artefact.limits.names() and subject.mask is None:
                    raise InputError("a limit on the Dice with the mask needs a mask")
                if study.segmenter.pipeline and study.names:  # all of them, so the model need not run first
                    row.artefact.limits.check_structures(study.names)

    def _check_structures(self) -> None:
        structures = self.study.clean.structures
        names = [name_of(structures.part(number), self.study.names) for number in range(1, structures.parts + 1)]
        for row in self.rows:
            with blaming(row.artefact.name):
                row.artefact.limits.check_structures(names)
                if not structures.spacing and row.artefact.limits.names() & IN_SPACE:
                    raise InputError(
                        "a limit in mL or mm needs --spacing, and an output on the image's own square grid"
                    )

    def _share_inputs(self) -> None:
        """Store the model, the image and its clean segmentation once, for all rows."""
        if not self.destination.shared_model:
            self.destination = self.destination.sharing(self.study.model)
        with result_folder(self.destination.folder / SHARED_IMAGE, force=True) as staged:
            write_image_files(self.study.subject, staged, self.destination.is_part)
            write_volume(staged, "reference", self.study.clean.reference, self.destination.is_part)

    def _publish(self, keeps_parts: bool = True) -> ProtocolReport:
        study = self.study
        battery = self.battery
        rows = [row.stated() for row in self.all_rows]
        voxels = int(study.clean_figures[0, LEAST_VOXELS])
        spacing = study.clean.structures.spacing
        is_cut = any(row.answer[0].outcome == "undecided" and row.is_open("assessment") for row in self.rows)
        deciding = {row.artefact.name: row.reports[name]["warnings"] for row in self.rows if (name := row.answer[1])}
        parts = [row.folder(name) for row in self.rows for name in row.reports]
        report: Any = {
            "task": "protocol",
            "status": "timeout" if is_cut else "complete",
            "outcome": gravest(row["outcome"] for row in rows),
            "protocol": {**battery.file, "title": battery.name, "units": self._units()},
            "risk": battery.sampling.risk,
            "confidence": battery.sampling.confidence,
            "seed": battery.sampling.seed,
            "scans": self.scans,
            "error_probability": sum(row.reports.get("proof", {}).get("error_probability", 0.0) for row in self.rows),
            "rows": rows,
            "clean": {"voxels": voxels, "ml": spacing and voxels * math.prod(spacing) / 1000},
            "parts": parts,
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": {"total": self.clock.elapsed},
            "warnings": list(dict.fromkeys([*study.warnings(study.clean.reference), *warnings_of(deciding)])),
            **self.asked,
        }
        # Parts to come are listed now, so that one which a killed run leaves behind is known to be ours.
        names = [
            SHARED_MODEL,
            SHARED_IMAGE,
            *(row.folder(name) for row in self.rows for name in get_args(EvaluationName)),
        ]
        kept = [name for name in names if not (self.destination.folder / name).exists()]
        kept += [*parts, SHARED_MODEL, SHARED_IMAGE] if keeps_parts else []
        with interrupts_held(), result_folder(self.destination.folder, True, kept) as staged:
            write_report(report, staged)
            paged = parts_with_pages(self.destination.folder, report)
            write_page(staged, report, links_back=self.destination.is_part, paged=paged)
        return report

    def _units(self) -> str:
        """The units in which the strengths were applied: "HU", "scan" or "model"."""
        subject = self.study.subject
        steps = self.study.subject.preprocessing
        if self.battery.units == "HU":
            return "HU"
        return "scan" if subject.placement and (steps.hounsfield or not (steps.scale or steps.normalise)) else "model"
