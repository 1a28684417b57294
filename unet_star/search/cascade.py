"""One unit, from the cheapest stage to the dearest. Each stage sees only the goals that the last left open."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from specs.input_set import Enclosure
from unet_star.bounds.dual_ascent import minimise
from unet_star.bounds.line_sweep import can_sweep
from unet_star.bounds.relaxation import Relaxation
from unet_star.clock import Clock, OutOfTime
from unet_star.errors import NoEnclosure
from unet_star.properties.goals import Goals
from unet_star.properties.problem import Problem
from unet_star.search.branching import input_splitting
from unet_star.search.branching.portfolio import close
from unet_star.search.falsify.descent import descend
from unet_star.search.falsify.pgd import attack
from unet_star.search.findings import Findings
from unet_star.search.stages.crown import refute_backward
from unet_star.search.stages.effort import Effort, efforts
from unet_star.search.stages.solver import solve
from unet_star.search.stages.star import is_precise, number_like, output_star, working_memory
from unet_star.search.stages.sweep import decide_on_line
from unet_star.search.unit import Outcome, Unit

TIE = "some margins are within rounding of zero, where no proof is possible"
SAMPLES = 96


def examine(
    problem: Problem, unit: Unit, clock: Clock, observe: Callable[[Findings, str], None] | None = None
) -> Outcome:
    """What was proved before a timeout or Ctrl-C is kept, and the rest comes back as a child."""
    found = Findings(problem, unit, observe)
    try:
        with torch.no_grad():
            _Cascade(found, clock).run()
    except (OutOfTime, KeyboardInterrupt):
        found.outcome.children = [] if found.is_settled else [replace(unit, questions=found.open)]
        found.outcome.interrupted = True
    return found.outcome


class _Cascade:
    def __init__(self, found: Findings, clock: Clock) -> None:
        self.found, self.clock, self.problem, self.unit = found, clock, found.problem, found.unit
        self.method, self.parameters = self.problem.options.method, self.problem.input_set.parameters
        self.deferred = np.zeros(0, np.int64)  # open questions whose goals are not in hand
        self.tied = np.zeros(0, np.int64)
        self.bound = -np.inf
        self.influence: np.ndarray | None = None  # of each parameter on the open goals

    def run(self) -> None:
        found, unit = self.found, self.unit
        self.clock.check()
        if (
            self.method == "exact"
            and self.problem.allowed is None
            and not (self.problem.input_set.affine or unit.depth)
        ):
            self._sample()
        if found.is_settled:
            return
        left = replace(unit, questions=found.open)
        if self.method == "exact" and (pieces := input_splitting.pieces(self.problem, left)):
            found.outcome.children = pieces
            return
        found.enclosure = self.problem.input_set.enclose(unit.low, unit.high)
        if self.method == "exact" and (
            pieces := input_splitting.pieces_if_crowded(self.problem, left, found.enclosure)
        ):
            found.outcome.children = pieces
            return
        shortfall = -np.inf
        for effort in efforts(self.problem, found.enclosure):
            if found.is_settled or not shortfall < effort.within:
                break
            if (gap := self._with_star(found.enclosure, effort)) is None:
                self._without_star(found.enclosure)
                return
            shortfall = gap
        if not found.is_settled:
            self._divide(True)

    def _with_star(self, enclosure: Enclosure, effort: Effort) -> float | None:
        """None if the set gets no star. Otherwise how far its LPs fell short, where that is known."""
        found, self.deferred, self.tied = self.found, self.deferred[:0], self.tied[:0]
        try:
            net, goals = self._screen(enclosure, effort)
        except NoEnclosure as error:
            found.outcome.advice = str(error)
            return None
        if found.is_settled or goals is None or not len(goals):
            return np.inf
        others = np.append(self.deferred, self.tied)
        if self.method != "exact":
            with found.stage("solver"):
                return solve(found, net, goals, others, max(3 * effort.steps, 30), self.clock)
        if input_splitting.branches_inside(self.problem, net):
            memory = working_memory(self.problem)
            self.tied = np.union1d(self.tied, close(found, net, goals, others, memory, self.clock))
        return np.inf

    def _sample(self) -> None:
        """Stars for moved volumes are slow, so real images go first: a third of their parameters at an end."""
        with self.found.stage("witness"):
            points = np.random.default_rng(0).uniform(-1.5, 1.5, (SAMPLES, self.parameters)).clip(-1, 1)
            points[::3] = np.sign(points[::3])
            for point in np.unique(points, axis=0):
                self.clock.check()
                self.found.replay(point)

    def _screen(self, enclosure: Enclosure, effort: Effort) -> tuple[Relaxation, Goals | None]:
        """The stages that cost little for each goal, on as many goals at a time as memory allows."""
        found = self.found
        with found.stage("star"):
            star = output_star(found, enclosure, effort, self.clock)
            shortlist = found.shortlist(star)
            net = Relaxation(star.predicate, star.anchor.new_zeros((), dtype=star.dtype))
            found.keep_only(shortlist.questions)
        batch, left = shortlist.goals_within(working_memory(self.problem) / 24), list[Goals]()
        for start in range(0, len(shortlist), batch):
            if found.is_settled:
                break
            others = [
                self.deferred,
                self.tied,
                shortlist.questions[start + batch :],
                *(part.questions for part in left),
            ]
            goals = self._screen_batch(net, shortlist.read(slice(start, start + batch)), np.concatenate(others))
            if sum(map(len, left)) < 2 * batch:
                left.append(goals)
            else:
                self.deferred = np.append(self.deferred, goals.questions)
        return net, found.wanted(Goals.joined(left)) if left else None

    def _screen_batch(self, net: Relaxation, goals: Goals, others: np.ndarray) -> Goals:
        found = self.found
        with found.stage("star"):
            goals = found.wanted(goals[~(goals.rows.anchor > goals.rows.radius).any(1)])
            found.keep_only(others, goals.questions)
        if found.is_settled or not len(goals):
            return goals
        if self.problem.input_set.affine and can_sweep(net.predicate) and self.method != "paper":
            with found.stage("sweep"):
                tied = decide_on_line(found, net, goals)
                found.keep_only(others, tied)
            self.tied = np.union1d(self.tied, tied)
            return goals[np.zeros(0, np.int64)]
        most_steps = 60 if net.predicate.halfspaces or goals.rows.anchor.shape[1] > 1 else 12
        # If one goal that is far from a proof means new stars or defeat anyway, more steps on this one are wasted.
        needs_all = self.problem.allowed == 0 and not self.problem.input_set.affine
        for steps, descent in ((3, 2), (most_steps, 12)):
            with found.stage("dual"):
                bound = minimise(net, net.root, goals.rows[None], steps, self.clock)
                is_open = ~(bound.value[0] > 0)
                goals, bounds, corners = (
                    goals[is_open],
                    bound.value[0, is_open],
                    bound.point[: self.parameters, 0, is_open],
                )
                found.keep_only(others, goals.questions)
            if found.is_settled or not len(goals):
                return goals
            self.bound = float(bounds.min())
            self.influence = bound.cost[: self.parameters, 0, is_open].abs().sum(1).numpy(force=True)
            with found.stage("witness"):
                least = self._descend(net, goals, corners, descent)
            is_tied = (least <= goals.slack) & (bounds > -3 * goals.slack) & (steps == most_steps)
            self.tied = np.union1d(self.tied, goals[is_tied].questions)
            goals = found.wanted(goals[~is_tied])
            if found.is_settled or not len(goals) or (needs_all and (bounds < -least / 2).any()):
                return goals
        return goals

    def _descend(self, net: Relaxation, goals: Goals, corners: Tensor, steps: int) -> Tensor:
        one, affine = corners.new_ones(()), self.problem.input_set.affine
        points, least = descend(net, goals.rows, corners, -one, one, steps, self.clock, affine)
        promising = least <= goals.slack
        if promising.any():
            points = points[:, promising][:, :512]
            self.found.cover(goals, points, goals.values(net.evaluate(points)[0]))
        if not net.is_exact(self.parameters) and not self.found.is_settled and steps > 2:
            # The errors that the descent took for zero may be what tips a goal.
            self.found.replay(corners[:, least.argmin()].double().numpy(force=True))
        return least

    def _without_star(self, enclosure: Enclosure) -> None:
        found, halving_helps = self.found, self.method == "exact" and input_splitting.may_help(self.problem, self.unit)
        self._attack(enclosure)
        if not (found.is_settled or halving_helps or self.method == "paper") and self.problem.is_shallow:
            with found.stage("backward"), suppress(NoEnclosure):
                refute_backward(found, enclosure, number_like(self.problem, self.unit), self.clock)
        if not found.is_settled:
            self._divide(halving_helps)

    def _attack(self, enclosure: Enclosure) -> None:
        found, unit = self.found, self.unit
        with found.stage("witness"):
            for seed in range(0 if unit.depth or not self.parameters or self.problem.neurons > 2e7 else 16):
                wanted = found.open[~found.reached[found.open]]
                if found.is_settled or not len(wanted):
                    break
                for point in attack(self.problem, enclosure, wanted, (unit.low + unit.high) / 2, seed, self.clock):
                    found.replay(point)
                if not found.reached[wanted].any() if self.problem.allowed is None else self.problem.allowed:
                    break  # more starts help only while they add voxels, or where one question is enough

    def _divide(self, worthwhile: bool) -> None:
        """Ties get one more try in float64; the rest goes to smaller boxes, if the method allows them."""
        found, unit, outcome = self.found, self.unit, self.found.outcome
        # Towards a count, ties and reached questions use up the allowance, so they stay with the others.
        tied = np.intersect1d(found.open, self.tied) if not self.problem.allowed else self.tied[:0]
        rest = np.setdiff1d(found.open, tied)
        if len(tied) and not is_precise(self.problem, unit):
            outcome.children.append(replace(unit, questions=tied, precise=True))
        elif len(tied):
            outcome.abandoned, outcome.advice = tied, TIE
        child = replace(unit, questions=rest, bound=self.bound)
        halves = (
            input_splitting.halves(self.problem, child, self.influence) if worthwhile and self.method == "exact" else []
        )
        if len(rest) and halves:
            outcome.children += halves
        else:
            outcome.abandoned = np.union1d(outcome.abandoned, rest)
