"""A unit's stars, from the cheapest stage to the costliest. Each stage sees only the goals that the last left open."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from unet_star import tuning
from unet_star.bounds.dual_ascent import minimise
from unet_star.bounds.line_sweep import can_sweep
from unet_star.bounds.relaxation import Relaxation
from unet_star.errors import NoEnclosure
from unet_star.properties.goals import Goals
from unet_star.search.branching import input_splitting
from unet_star.search.branching.domain_slack import has_domain_slack
from unet_star.search.branching.portfolio import close
from unet_star.search.falsify.cover import covering
from unet_star.search.falsify.descent import descend
from unet_star.search.falsify.pgd import pgd
from unet_star.search.findings import Findings
from unet_star.search.stages import boxes
from unet_star.search.stages.crown import refute_by_crown
from unet_star.search.stages.effort import Effort, efforts
from unet_star.search.stages.solver import solve
from unet_star.search.stages.star import centre_slack, is_precise, output_star, working_memory
from unet_star.search.stages.sweep import decide_on_line
from unet_star.search.stops import TIE, Stop


def run(found: Findings, may_hand_over: Callable[[], bool]) -> None:
    """If it `may_hand_over`, a star that proves little leaves the unit to the certified gain."""
    _Cascade(found, may_hand_over).run()


class _Cascade:
    def __init__(self, found: Findings, may_hand_over: Callable[[], bool]) -> None:
        self.may_hand_over = may_hand_over
        self.found, self.clock, self.problem = found, found.clock, found.problem
        self.unit = replace(found.unit, is_new=False)
        self.options, self.parameters = self.problem.options, self.problem.input_set.parameters
        self.tied = np.zeros(0, np.int64)
        self.bound = -np.inf
        self.influence: np.ndarray | None = None  # of each parameter on the open goals

    def run(self) -> None:
        found = self.found
        left = replace(self.unit, questions=found.open)
        if self.options.branches and (
            pieces := input_splitting.pieces(self.problem, left)
            or input_splitting.pieces_if_crowded(self.problem, left, found.enclosure)
        ):
            found.outcome.splits = [pieces]
            return
        if self.options.branches and boxes.applies(found):
            with found.stage("branching"), suppress(NoEnclosure):
                boxes.refute_on_boxes(found)
        shortfall = -np.inf
        for effort in efforts(self.problem, found.enclosure):
            if found.is_settled or not shortfall < effort.within:
                break
            if (gap := self._with_star(effort)) is None:
                self._without_star()
                return
            shortfall = gap
        if not found.is_settled:
            self._divide(self.options.branches)

    def _with_star(self, effort: Effort) -> float | None:
        """None if the set gets no star. Otherwise how far its LPs fell short, where that is known."""
        found, self.tied = self.found, self.tied[:0]
        try:
            net, goals = self._screen(effort)
        except NoEnclosure as error:
            found.outcome.stop = Stop.of(error)
            return None
        if found.is_settled or goals is None or not len(goals):
            return np.inf
        if not (self.options.branches or self.options.certificate):
            with found.stage("solver"):
                return solve(found, net, goals, max(3 * effort.steps, 30))
        if self.options.branches and input_splitting.branches_inside(self.problem, net):
            self._note_ties(close(found, net, goals, working_memory(self.problem)))
        return np.inf

    def _screen(self, effort: Effort) -> tuple[Relaxation, Goals | None]:
        """The stages that cost little for each goal, on as many goals at a time as memory allows."""
        found = self.found
        with found.stage("star"):
            star = output_star(found, effort)
            shortlist = found.screen(star)
            net = Relaxation(star.predicate, star.anchor.new_zeros((), dtype=star.dtype))
        batch, left = shortlist.goals_within(working_memory(self.problem) / 24), list[Goals]()
        for start in range(0, len(shortlist), batch):
            if found.is_settled:
                break
            goals = self._screen_batch(net, shortlist.read(slice(start, start + batch)))
            if sum(map(len, left)) < 2 * batch:  # the others stay open, for smaller boxes
                left.append(goals)
        return net, found.wanted(Goals.joined(left)) if left else None

    def _screen_batch(self, net: Relaxation, goals: Goals) -> Goals:
        found = self.found
        with found.stage("star"):
            found.prove(goals.margins((goals.rows.anchor - goals.rows.radius).amax(1)))
            goals = found.wanted(goals)
        if found.is_settled or not len(goals):
            return goals
        if self.problem.input_set.affine and can_sweep(net.predicate) and not self.options.is_published:
            with found.stage("sweep"):
                decide_on_line(found, net, goals)
            self._note_ties(found.wanted(goals))
            return goals[np.zeros(0, np.int64)]
        most_steps = 60 if net.predicate.halfspaces or goals.rows.anchor.shape[1] > 1 else 12
        # If one goal that is far from a proof means new stars or defeat anyway, more steps on this one are wasted.
        needs_all = self.problem.aim.needs_all and not self.problem.input_set.affine
        for steps, descent in ((3, 2), (most_steps, 12)):
            with found.stage("dual"):
                bound = minimise(net, net.root, goals.rows[None], steps, self.clock)
                if hints := found.outcome.hints:  # only the last step's multipliers are known
                    bound = replace(bound, value=bound.last)
                    hints.note_roots(self.problem, net, goals, bound)
                found.prove(goals.margins(bound.value[0]))
                is_open = found.is_wanted(goals)
                goals, bounds = goals[is_open], bound.value[0, is_open]
            if found.is_settled or not len(goals):
                return goals
            self.bound = float(bounds.min())
            self.influence = bound.cost[: self.parameters, 0, is_open].abs().sum(1).numpy(force=True)
            with found.stage("witness"):
                least = self._descend(net, goals, bound.point[: self.parameters, 0, is_open], descent)
            is_tied = (least <= goals.slack) & (bounds > -3 * goals.slack) & (steps == most_steps)
            if steps == most_steps and self._is_slack_wide(goals[least <= tuning.NEAR_SLACKS * goals.slack]).any():
                # Branching needs a slack for each domain; without one, smaller boxes are better.
                return found.wanted(goals[np.full(len(goals), has_domain_slack(found))])
            self._note_ties(goals[is_tied])
            goals = found.wanted(goals[~is_tied])
            if found.is_settled or not len(goals) or (needs_all and (bounds < -least / 2).any()):
                return goals
        return goals

    def _note_ties(self, goals: Goals) -> None:
        self.tied = np.union1d(self.tied, goals.questions[~self._is_slack_wide(goals)])

    def _is_slack_wide(self, goals: Goals) -> np.ndarray:
        """For each goal: its slack comes from the star's loose ranges, and new stars on smaller boxes will lower it."""
        if not (len(goals) and self.options.branches and input_splitting.may_help(self.problem, self.unit)):
            return np.zeros(len(goals), bool)
        return (goals.slack > tuning.WIDE_SLACK * self._least_slack).numpy(force=True)

    @cached_property
    def _least_slack(self) -> float:
        return centre_slack(self.found)

    def _descend(self, net: Relaxation, goals: Goals, corners: Tensor, steps: int) -> Tensor:
        one, affine = corners.new_ones(()), self.problem.input_set.affine
        points, least = descend(net, goals.rows, corners, -one, one, steps, self.clock, affine)
        promising = least <= goals.slack
        if promising.any():
            points = points[:, promising][:, :512]
            self.found.falsify(covering(self.found, goals, points, goals.values(net.evaluate(points)[0])))
        if not net.is_exact(self.parameters) and steps > 2:
            # The errors that the descent took for zero may be what tips a goal.
            self.found.falsify([corners[:, least.argmin()].double().numpy(force=True)])
        return least

    def _without_star(self) -> None:
        found, halving_helps = self.found, self.options.branches and input_splitting.may_help(self.problem, self.unit)
        if not self.unit.depth:
            with found.stage("witness"):
                found.falsify(pgd(found, range(3, 19), 40 if self.problem.aim.needs_all else 10))
        if not (found.is_settled or halving_helps) and self.problem.may_go_backward:
            with found.stage("backward"), suppress(NoEnclosure):
                refute_by_crown(found)
        if not found.is_settled:
            self._divide(halving_helps)

    def _divide(self, halving_helps: bool) -> None:
        """Ties get one more try in float64; the rest goes to smaller boxes, if those can help."""
        found, unit, outcome = self.found, self.unit, self.found.outcome
        most = max(tuning.LITTLE_PROVED * len(unit.questions), tuning.FEW_LEFT * self.problem.questions)
        if len(np.setdiff1d(found.open, self.tied)) > most and self.may_hand_over():
            outcome.splits.append([replace(unit, questions=found.open, is_for_gain=True)])
            return
        # Towards a count, ties and reached questions use up the allowance, so they stay with the others.
        tied = np.intersect1d(found.open, self.tied) if not self.problem.aim.allowed else self.tied[:0]
        if len(tied) and not is_precise(self.problem, unit):
            outcome.splits.append([replace(unit, questions=tied, precise=True)])
        elif len(tied):
            outcome.ties = tied
            outcome.stop = TIE
        if halving_helps and len(rest := np.setdiff1d(found.open, tied)):
            child = replace(unit, questions=rest, bound=self.bound)
            outcome.splits.append(input_splitting.halves(self.problem, child, self.influence))
