"""The strongest artefact at which a limit is proved, and the weakest at which real inputs break it."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from unet_star.clock import seconds_left
from unet_star.errors import is_out_of_memory
from unet_star.execution import journal
from unet_star.execution.alarm import alarm
from unet_star.execution.interrupts import until_interrupted
from unet_star.options import Options
from unet_star.printing import down
from unet_star.results import reports
from unet_star.results.tolerance_plot import draw_tolerance
from unet_star.search import staying_connected
from unet_star.search.falsify.sampling import members
from unet_star.study.limits import Limits
from unet_star.study.perturbation import Perturbation
from unet_star.study.study import Study
from unet_star.tasks.segmentation.plan import Plan
from unet_star.tasks.segmentation.proof.engine import StudyEngine
from unet_star.tasks.segmentation.proof.outlook import Settling, plan_of
from unet_star.tasks.segmentation.proof.probe import StrengthProbe
from unet_star.tasks.segmentation.proof.prover import Prover, save
from unet_star.tasks.segmentation.proof.sides import decide_for_limits, dice_of, tighten
from unet_star.tasks.segmentation.strengths import Bisection, Template
from unet_star.verdict import Verdict

_SAMPLES = 5  # plain inferences of each kind in a set, which refute most strengths without the engine
_SHARE = 0.25  # the share of the time left that one strength gets
_USUAL_PROOFS = 2  # the usual cost of a whole search, in proofs at its middle strength


class ProvedSearch:
    """A tolerance search by bisection, in which the engine proves strengths and real inputs refute them."""

    task = "tolerance"

    def __init__(self, study: Study, template: Template, limits: Limits, options: Options, started: float) -> None:
        self.prover = Prover(study)
        self.template = template
        self.limits = limits
        self.options = options
        self.started = started
        self.best: dict[str, StrengthProbe] = {}  # the latest probe with each of the outcomes "proved" and "refuted"
        self.history: dict[float, reports.Probe] = {}
        self.error_probability = 0.0
        self._deadline = -np.inf  # a `time.perf_counter()`, which `run` sets
        self._lowest = -np.inf  # the low end of the searched strengths, which `_close_in` sets

    @property
    def engine(self) -> StudyEngine:
        return self.prover.engine

    def plan(self, low: float, high: float, forecasts: bool) -> Plan:
        middle = Perturbation.on(
            self.engine.study.subject, self.template.at(high if self.template.whole else (low + high) / 2)
        )
        one = plan_of(self.engine, middle, self.options, self.started, forecasts)
        return replace(one, seconds=_USUAL_PROOFS * one.seconds)

    def run(self, low: float, high: float, on_probe: Callable[[reports.Probe], None] | None) -> dict[str, Any]:
        """Bisect the strengths from `low` to `high` with proofs, and return the report's findings."""
        study = self.engine.study
        earlier = journal.inherited()
        for end in low, high:
            self.engine.members(Perturbation.on(study.subject, self.template.at(end)))
        if earlier:
            self.prover.engine = StudyEngine(study, earlier[0])
        bisection = Bisection(low, high, self.template.whole)
        with nullcontext() if earlier else staying_connected(self.options.resources):
            begun = time.perf_counter()
            spare = 2 * self.prover.observing_seconds(self.options.timeout)
            self._deadline = begun + seconds_left(self.options.timeout, self.started - spare)
            if not study.subject.inside(self.engine.reference).any():
                raise study.nothing_segmented()
            if earlier:
                self._recall(earlier[1:], bisection)
            else:
                journal.note(self.engine.raw_reference)
                try:
                    self._close_in(bisection, on_probe)
                except Exception as error:
                    if not (self.history and is_out_of_memory(error)):  # the strengths that were judged still count
                        raise
        shown = self.best["refuted"].strength if "refuted" in self.best else max(self.history, default=None)
        observed = None if shown is None else self.history[shown]["observed"]
        return {
            "status": "complete" if bisection.next() is None else "timeout",
            "tolerance": {"proved": bisection.proved, "refuted": bisection.refuted},
            "observed": observed and {**observed, "strength": shown},
            "nested": self.template.nested,
            "error_probability": self.error_probability,
            "probes": list(self.history.values()),
            "parts": list(self.best),
            "warnings": study.warnings(self.engine.reference),
            "seconds": {"analysis": time.perf_counter() - begun, "total": time.perf_counter() - self.started},
        }

    def write_parts(self, report: reports.ToleranceReport, folder: Path) -> None:
        for name, probe in self.best.items():
            (folder / name).mkdir()
            found = self.engine.as_deployed(probe.members, probe.found)
            observed = probe.seen.stated()
            result = self.prover.result(probe.perturbation, probe.members, found, observed, self.options, self.started)
            result.report["error_probability"] = self.error_probability
            tighten(result.report, probe.dice_floor)
            save(result, folder / name)
        draw_tolerance(report, folder / "tolerance.png")

    def _close_in(self, bisection: Bisection, on_probe: Callable[[reports.Probe], None] | None) -> None:
        """Probe the strengths that the bisection asks for, until it ends, time runs out or the user interrupts."""
        self._lowest = bisection.low
        with until_interrupted() as interrupted, alarm(self._time_left()):
            while (strength := bisection.next()) is not None and self._time_left() > 0 and not interrupted.is_set():
                probe = self._probe(strength)
                is_refuted = self._judge(probe)["outcome"] == "refuted"
                for one in *([] if is_refuted else self._analyse(probe, hasty=True)), probe:
                    judged = self._judge(one)
                    if judged["outcome"] != "undecided":
                        self.best[judged["outcome"]] = one
                    bisection.record(one.strength, judged["outcome"])
                    journal.note((judged, one.state(), self.error_probability))
                    if on_probe:
                        on_probe(judged)
            if (refuted := self.best.get("refuted")) and not refuted.is_analysed and not interrupted.is_set():
                self._analyse(refuted)  # so that its folder shows where the model fails and where it holds
                self._judge(refuted)

    def _probe(self, strength: float) -> StrengthProbe:
        probe = StrengthProbe(self.engine, strength, self.template.at(strength))
        probe.observe(self._guesses(probe))
        return probe

    def _recall(self, notes: list[tuple[reports.Probe, dict[str, Any], float]], bisection: Bisection) -> None:
        """Restore the probes and the bisection from the journal's `notes`, which a killed process left."""
        latest = {judged["outcome"]: (judged["strength"], state) for judged, state, _ in notes}
        for outcome in latest.keys() - {"undecided"}:
            strength, state = latest[outcome]
            self.best[outcome] = StrengthProbe(self.engine, strength, self.template.at(strength))
            self.best[outcome].restore(state)
        for judged, _, self.error_probability in notes:  # noqa: B020
            self.history[judged["strength"]] = judged
            bisection.record(judged["strength"], judged["outcome"])

    def _time_left(self) -> float:
        return self._deadline - time.perf_counter()

    def _judge(self, probe: StrengthProbe) -> reports.Probe:
        self.history[probe.strength] = probe.judged(self.limits)
        return self.history[probe.strength]

    def _start(self, probe: StrengthProbe) -> float | None:
        """The range's fixed low end, if the set has one parameter and the strength is its high end; otherwise None."""
        start = self.template.start
        return start if probe.members.parameters == 1 and start is not None and start < probe.strength else None

    def _guesses(self, probe: StrengthProbe) -> Iterator[np.ndarray]:
        """Yield parameter points to try first: the diagonal, random members, and the witnesses of neighbouring
        strengths."""
        count = probe.members.parameters
        yield from (np.full(count, at) for at in np.linspace(1, 0, _SAMPLES))
        if count > 1:
            # The first two are the ends.
            yield from ((1 + point) / 2 for point in islice(members(count, 2 + _SAMPLES), 2, None))
        for other in self.best.values():
            if (start := self._start(probe)) is not None and other.members.parameters == 1:
                points = other.seen.witnesses * (other.strength - start) / (probe.strength - start)
                yield from points[points[:, 0] <= 1]
            elif other.members.parameters == count:
                yield from other.seen.witnesses

    def _analyse(self, probe: StrengthProbe, hasty: bool = False) -> list[StrengthProbe]:
        """Run the engine at the probe's strength, and record its proofs and witnesses in `probe`.

        If the set is a range of one parameter with a fixed low end, only the part beyond the strength already proved is
        analysed. For other affine sets, a `hasty` run ends once it settles the limits. A range is never ended early,
        since later strengths build on it. If time cuts a `hasty` run on a range short, a probe at the lower strength
        that it reached is returned, provided that the limits are proved there. Otherwise the list is empty.
        """
        if self._time_left() <= 0:
            return []
        engine = self.engine
        proved = self.best.get("proved")
        start = self._start(probe)
        pieces = []
        floor = np.ones(len(probe.dice_floor))
        part = probe.members
        joint = 0.0
        if proved and start is not None:
            pieces = [proved.found]
            floor = proved.dice_floor
            stretch = self.template.between(proved.strength, probe.strength)
            part = engine.members(Perturbation.on(engine.study.subject, stretch))
            joint = (proved.strength - start) / (probe.strength - start)
        watch = (
            Settling(engine.study, engine.structures, engine.reference, self.limits)
            if hasty and start is None and part.affine
            else None
        )
        options = self.options.within(self._time_left() * _SHARE)
        found, by_sides = decide_for_limits(engine, part, self.limits, options, watch)
        self.error_probability += found.error_probability
        probe.learn([*pieces, found], np.minimum(floor, np.maximum(by_sides, dice_of(engine, part, found.verdicts))))
        probe.observe(np.clip(joint + (1 - joint) * found.witnesses, 0, 1))
        done = found.proved_part
        if start is None or not (hasty and done and done.low == 0 and done.high < 1) or self.template.whole:
            return []
        if self._judge(probe)["outcome"] != "undecided":
            return []
        first = start + joint * (probe.strength - start)
        if (strength := float(down(first + done.high * (probe.strength - first), 6))) <= max(first, self._lowest):
            return []
        verdicts = np.where(np.isin(found.verdicts, (Verdict.ROBUST, Verdict.UNKNOWN)), Verdict.ROBUST, Verdict.UNKNOWN)
        verdicts.flat[done.ties] = Verdict.UNKNOWN
        if engine.study.subject.asked is not None:
            verdicts[~engine.study.subject.asked] = Verdict.UNKNOWN
        verdicts = verdicts.astype(np.uint8)
        shorter = self._probe(strength)
        shorter.learn([*pieces, replace(found, verdicts=verdicts)], np.minimum(floor, dice_of(engine, part, verdicts)))
        if self._judge(shorter)["outcome"] == "proved":
            return [shorter]
        del self.history[strength]
        return []
