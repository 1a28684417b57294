"""How strong an artefact a model tolerates on one image."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from unet_star.clock import Clock, OutOfTime, seconds_left, task_start
from unet_star.errors import InputError, is_out_of_memory
from unet_star.execution import journal
from unet_star.execution.alarm import alarm
from unet_star.execution.budget import task_memory
from unet_star.execution.interrupts import until_interrupted
from unet_star.files.atomic import check_destination, result_folder
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source
from unet_star.options import Options
from unet_star.results.result import Report, write_report
from unet_star.results.tolerance_plot import draw_tolerance
from unet_star.results.wording import down
from unet_star.search import decide_voxels, staying_connected
from unet_star.search.falsify.sampling import members
from unet_star.search.outcomes import Progress, Verdict
from unet_star.study.deployment import Deployment
from unet_star.study.measures import dice
from unet_star.tasks.segmentation.analyze import save
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.guarantee import Sampling
from unet_star.tasks.segmentation.assessment.tolerance import LikelySearch
from unet_star.tasks.segmentation.case import Case
from unet_star.tasks.segmentation.observed import seconds_for
from unet_star.tasks.segmentation.probe import Probe
from unet_star.tasks.segmentation.record import as_texts, nothing_segmented
from unet_star.tasks.segmentation.strengths import Bisection, Template

_SAMPLES = 5  # plain inferences of each kind in a set, which refute most strengths without the engine
_REBUILT = "case", "input_set", "reference"  # of a probe, so not for the journal
_SHARE = 0.25  # of the time left, for one strength


def tolerance(
    model: Any,
    image: Source,
    perturb: str | Sequence[str],
    search: Sequence[float],
    out: Path | str | None = None,
    *,
    max_fragility: float | None = None,
    min_dice: float | None = None,
    assess: Sampling | None = None,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    mask: Source | None = None,
    region: Source | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    on_probe: Callable[[Report], None] | None = None,
) -> Report:
    """Search the value written `?` for the largest strength proved to keep a limit and the smallest shown to break it.

    Returns the contents of report.json. The timeout covers the whole search. With `assess`, each strength gets a
    statistical guarantee in place of a proof.
    """
    begun, options, template = task_start(), options or Options(), Template(as_texts(perturb))
    limit = _limit(max_fragility, min_dice)
    if len(search) != 2 or not search[0] <= search[1]:
        raise InputError("--search takes LOW,HIGH, with the lower strength first")
    if out is not None:
        check_destination(out, force)
    with task_memory(options):
        if assess:
            clock, texts = Clock(seconds_left(options.timeout, begun)), template.at(float(search[1]))
            experiment = Experiment.open(model, image, texts, assess.seed, options, preprocessing, mask, deployment)
            likely = LikelySearch(experiment.within(region), template, limit, assess, options, clock)
            report = likely.run(float(search[0]), float(search[1]), on_probe)
            if out is not None:
                likely.write(report, out, force)
            return report
        case = Case.open(model, image, options, preprocessing, mask, deployment).within(region)
        for end in search:
            case.input_set(template.at(end))
        earlier = journal.inherited()
        with nullcontext() if earlier else staying_connected(options):
            started = time.perf_counter()
            deadline = started + seconds_left(options.timeout, begun - 2 * seconds_for(options.timeout))
            run = _Search(case, template, limit, options, deadline, earlier[0] if earlier else case.segment())
            if max_fragility is not None and not case.subject.inside(run.reference).any():
                raise nothing_segmented(case.subject)
            bisection = Bisection(float(search[0]), float(search[1]), template.whole)
            if earlier:
                run.recall(earlier[1:], bisection)
            else:
                journal.note(run.reference)
                try:
                    run.close_in(bisection, on_probe)
                except Exception as error:
                    if not (run.history and is_out_of_memory(error)):  # the strengths that were judged still count
                        raise
        report = {
            "task": "tolerance",
            "status": "complete" if bisection.next() is None else "timeout",
            "tolerance": {"proved": bisection.proved, "refuted": bisection.refuted},
            "observed": run.observed(),
            "nested": template.nested,
            "limit": limit,
            "search": [bisection.low, bisection.high],
            "probes": list(run.history.values()),
            "parts": list(run.best),
            "seconds": {"analysis": time.perf_counter() - started, "total": time.perf_counter() - case.started},
            **case.asked(template.texts, options),
        }
        if out is not None:
            with result_folder(out, force) as folder:
                for name, probe in run.best.items():
                    (folder / name).mkdir()
                    found = replace(probe.found, observed=probe.observed)
                    save(case.conclude(probe.texts, probe.input_set, found, options, not earlier), folder / name)
                draw_tolerance(report, folder / "tolerance.png")
                write_report(report, folder)
        return report


def _limit(max_fragility: float | None, min_dice: float | None) -> dict[str, float]:
    if max_fragility is not None and min_dice is None and max_fragility >= 0:
        return {"max_fragility": max_fragility}
    if min_dice is not None and max_fragility is None and 0 <= min_dice <= 1:
        return {"min_dice": min_dice}
    raise InputError("give either --max-fragility, of 0 or more, or --min-dice, from 0 to 1")


@dataclass(eq=False)
class _Search:
    case: Case
    template: Template
    limit: dict[str, float]
    options: Options
    deadline: float
    reference: np.ndarray
    best: dict[str, Probe] = field(default_factory=dict)  # the latest "proved" and "refuted"
    lowest: float = -np.inf  # of the strengths that were asked about
    history: dict[float, Report] = field(default_factory=dict)

    def close_in(self, bisection: Bisection, on_probe: Callable[[Report], None] | None) -> None:
        self.lowest = bisection.low
        with until_interrupted() as interrupted, alarm(self._time_left()):
            while (strength := bisection.next()) is not None and self._time_left() > 0 and not interrupted.is_set():
                probe = self._probe(strength)
                is_refuted = self._judge(probe)["outcome"] == "refuted"
                for one in *([] if is_refuted else self._analyse(probe, hasty=True)), probe:
                    bounds = self._judge(one)
                    if bounds["outcome"] != "undecided":
                        self.best[bounds["outcome"]] = one
                    bisection.record(one.strength, bounds["outcome"])
                    journal.note((bounds, {key: value for key, value in vars(one).items() if key not in _REBUILT}))
                    if on_probe:
                        on_probe(bounds)
            if (refuted := self.best.get("refuted")) and not refuted.analysed and not interrupted.is_set():
                self._analyse(refuted)  # so that its folder shows where the model fails and where it holds
                self._judge(refuted)

    def _probe(self, strength: float) -> Probe:
        texts = self.template.at(strength)
        probe = Probe(self.case, strength, texts, self.case.input_set(texts), self.reference)
        probe.observe(self._guesses(probe))
        return probe

    def recall(self, probes: list[tuple[Report, dict[str, Any]]], bisection: Bisection) -> None:
        """Take over what a process had found before it was killed."""
        states = {bounds["outcome"]: state for bounds, state in probes if bounds["outcome"] != "undecided"}
        for outcome, state in states.items():
            members = self.case.input_set(state["texts"])
            self.best[outcome] = Probe(self.case, state["strength"], state["texts"], members, self.reference)
            vars(self.best[outcome]).update(state)
        for bounds, _ in probes:
            self.history[bounds["strength"]] = bounds
            bisection.record(bounds["strength"], bounds["outcome"])

    def observed(self) -> Report | None:
        """What real inputs did at the refuted strength, or else at the highest that was tried."""
        strength = self.best["refuted"].strength if "refuted" in self.best else max(self.history, default=None)
        return None if strength is None else self.history[strength]["observed"] | {"strength": strength}

    def _time_left(self) -> float:
        return self.deadline - time.perf_counter()

    def _judge(self, probe: Probe) -> Report:
        bounds = probe.bounds()
        if "min_dice" in self.limit:
            holds, fails = bounds["dice"][0] >= self.limit["min_dice"], bounds["dice"][1] < self.limit["min_dice"]
        else:
            most = self.limit["max_fragility"]
            holds, fails = bounds["fragility"][1] <= most, bounds["fragility"][0] > most
        bounds["outcome"] = "refuted" if fails else "proved" if holds and probe.analysed else "undecided"
        self.history[probe.strength] = bounds
        return bounds

    def _stop_if_settled(self, progress: Progress) -> None:
        size, most = progress.of_interest, progress.fragile + progress.unknown
        if "min_dice" in self.limit:
            settled = dice(max(size - most, 0), most) >= self.limit["min_dice"]
        else:
            settled = not progress.fragile / size <= self.limit["max_fragility"] < most / size
        if settled and progress.unknown:
            raise OutOfTime

    def _start(self, probe: Probe) -> float | None:
        """The low end of a set that is a line of images whose high end is the strength."""
        start = self.template.start
        return start if probe.input_set.parameters == 1 and start is not None and start < probe.strength else None

    def _guesses(self, probe: Probe) -> Iterator[np.ndarray]:
        """The diagonal, random members, and the witnesses of the strengths on either side."""
        yield from (np.full(probe.input_set.parameters, at) for at in np.linspace(1, 0, _SAMPLES))
        if (count := probe.input_set.parameters) > 1:
            yield from ((1 + point) / 2 for point in islice(members(count, 2 + _SAMPLES), 2, None))  # past the ends
        for other in self.best.values():
            if (start := self._start(probe)) is not None and other.input_set.parameters == 1:
                points = other.found.witnesses * (other.strength - start) / (probe.strength - start)
                yield from points[points[:, 0] <= 1]
            elif other.input_set.parameters == probe.input_set.parameters:
                yield from other.found.witnesses

    def _analyse(self, probe: Probe, hasty: bool = False) -> list[Probe]:
        """Run the engine; on a line of images, only on the stretch beyond the strength that is already proved.

        A `hasty` run ends once it settles the limit. A stretch never does, since later strengths build on it. If time
        cuts it short, the lower strength up to which it came is returned, if that keeps the limit.
        """
        if self._time_left() <= 0:
            return []
        options = replace(self.options, timeout=self._time_left() * _SHARE)
        proved, start = self.best.get("proved"), self._start(probe)
        if proved and start is not None:
            pieces, floor = [proved.found], proved.bounds()["dice"][0]
            part = self.case.input_set(self.template.between(proved.strength, probe.strength))
            joint = (proved.strength - start) / (probe.strength - start)
        else:
            pieces, floor, part, joint = [], 1.0, probe.input_set, 0.0
        watch = self._stop_if_settled if hasty and start is None and part.affine else None
        subject = self.case.subject
        found = decide_voxels(self.case.network, subject.image, part, options, watch, self.reference, subject.asked)
        probe.learn([*pieces, found], min(floor, self.case.measure(part, found, distances=False)["dice_at_least"]))
        probe.observe(np.clip(joint + (1 - joint) * found.witnesses, 0, 1))
        done = found.proved_part
        if start is None or not (hasty and done and done.low == 0 and done.high < 1) or self.template.whole:
            return []
        if self._judge(probe)["outcome"] != "undecided":
            return []
        first = start + joint * (probe.strength - start)
        if (strength := float(down(first + done.high * (probe.strength - first), 6))) <= max(first, self.lowest):
            return []
        verdicts = np.where(np.isin(found.verdicts, (Verdict.ROBUST, Verdict.UNKNOWN)), Verdict.ROBUST, Verdict.UNKNOWN)
        verdicts.flat[done.ties] = Verdict.UNKNOWN
        shorter = self._probe(strength)
        shorter.learn([*pieces, replace(found, verdicts=verdicts.astype(np.uint8))], 0.0)
        if self._judge(shorter)["outcome"] == "proved":
            return [shorter]
        del self.history[strength]
        return []
