"""A unit's stars, from the cheapest stage to the costliest. Each stage sees only the goals that the last left open."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from unet_star import tuning
from unet_star.bounds.dual_ascent import minimise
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
from unet_star.search.stops import TIE, Stop
from unet_star.search.unit import Unit


def run(found: Findings, may_hand_over: Callable[[], bool]) -> None:
    """Bound a unit's open goals with stars, and hand what is left on to smaller units.

    If `may_hand_over()` is true, a star that proves little leaves the unit to the certified gain.
    """
    _Cascade(found, may_hand_over).run()


class _Cascade:
    """The state of one unit's way through the stages."""

    def __init__(self, found: Findings, may_hand_over: Callable[[], bool]) -> None:
        self.may_hand_over = may_hand_over
        self.found = found
        self.clock = found.clock
        self.problem = found.problem
        self.unit = replace(found.unit, is_new=False)
        self.algorithm = self.problem.algorithm
        self.parameters = self.problem.input_set.parameters
        self.tied = np.zeros(0, np.int64)  # questions whose margins are within the slack of zero
        self.bound = -np.inf  # the least lower bound on any open goal, by which smaller boxes are ranked
        self.shortfall: float | None = None  # how far the last star's LPs fell short, in radii, if they were solved
        self.influence: np.ndarray | None = None  # each parameter's influence on the open goals

    def run(self) -> None:
        found = self.found
        if self.algorithm.branches and (pieces := self._pieces()):
            found.outcome.splits = [pieces]
            return
        if self.algorithm.branches and boxes.applies(found):
            with found.stage("boxes"), suppress(NoEnclosure):
                boxes.refute_on_boxes(found)
        if not self._try_stars():
            self._without_star()
        elif not found.is_settled:
            self._divide(self.algorithm.branches)

    def _pieces(self) -> list[Unit]:
        """The smaller boxes to analyse instead, if a star for the whole unit would be wasted; else an empty list."""
        rest = replace(self.unit, questions=self.found.open)
        by_kinks = input_splitting.pieces(self.problem, rest)
        return by_kinks or input_splitting.pieces_if_crowded(self.problem, rest, self.found.enclosure)

    def _try_stars(self) -> bool:
        """Try ever tighter stars, as long as the last one came near a proof. Returns False if a star failed."""
        for attempt, effort in enumerate(efforts(self.problem, self.found.enclosure)):
            came_near = self.shortfall is not None and self.shortfall < effort.within
            if self.found.is_settled or (attempt > 0 and not came_near):
                break
            if not self._with_star(effort):
                return False
        return True

    def _with_star(self, effort: Effort) -> bool:
        """Compute one star, and run all stages on its goals. Returns False if the star cannot be computed."""
        found = self.found
        self.tied = self.tied[:0]
        self.shortfall = None
        try:
            net, goals = self._screen(effort)
        except NoEnclosure as error:
            found.outcome.stop = Stop.of(error)
            return False
        if found.is_settled or goals is None or not len(goals):
            return True
        if not (self.algorithm.branches or self.algorithm.certificate):
            steps = max(tuning.SOLVER_STEP_FACTOR * effort.steps, tuning.FEWEST_SOLVER_STEPS)
            with found.stage("solver"):
                self.shortfall = solve(found, net, goals, steps)
        elif self.algorithm.branches and input_splitting.branches_inside(self.problem, net):
            self._note_ties(close(found, net, goals, working_memory(self.problem)))
        return True

    def _screen(self, effort: Effort) -> tuple[Relaxation, Goals | None]:
        """Compute the output's star and run the cheap stages on its goals, in batches that fit in memory.

        Returns the star's relaxation, and the goals that are left; None if no batch was needed.
        """
        found = self.found
        with found.stage("star"):
            star = output_star(found, effort)
            shortlist = found.screen(star)
            net = Relaxation(star.predicate, star.anchor.new_zeros((), dtype=star.dtype))
        batch = shortlist.goals_within(working_memory(self.problem) / tuning.GOAL_ROW_COPIES)
        left: list[Goals] = []
        for start in range(0, len(shortlist), batch):
            if found.is_settled:
                break
            goals = self._screen_batch(net, shortlist.read(slice(start, start + batch)))
            if sum(map(len, left)) < tuning.KEPT_GOAL_BATCHES * batch:  # the others stay open, for smaller boxes
                left.append(goals)
        return net, found.wanted(Goals.joined(left)) if left else None

    def _screen_batch(self, net: Relaxation, goals: Goals) -> Goals:
        """Bound some goals by their radii, then by dual ascent. Returns those that are worth branching on."""
        found = self.found
        with found.stage("star"):
            found.prove(goals.margins((goals.rows.anchor - goals.rows.radius).amax(1)))
            goals = found.wanted(goals)
        if found.is_settled or not len(goals):
            return goals
        return self._ascend(net, goals)

    def _ascend(self, net: Relaxation, goals: Goals) -> Goals:
        """Bound goals by a short and then a long dual ascent, and look for witnesses after each.

        Returns the goals that are worth branching on.
        """
        found = self.found
        has_constraints = net.predicate.halfspaces or goals.rows.anchor.shape[1] > 1
        most_steps = tuning.CONSTRAINED_DUAL_STEPS if has_constraints else tuning.DUAL_STEPS
        # If one goal that is far from a proof means new stars or defeat anyway, more steps on this one are wasted.
        needs_all = self.problem.aim.needs_all and not self.problem.input_set.affine
        rounds = (tuning.FIRST_DUAL_STEPS, tuning.FIRST_DESCENT_STEPS), (most_steps, tuning.DESCENT_STEPS)
        for steps, descent in rounds:
            is_last = steps == most_steps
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
            is_tied = (least <= goals.slack) & (bounds > -tuning.TIE_DEPTH * goals.slack) & is_last
            if is_last and self._is_slack_wide(goals[least <= tuning.NEAR_SLACKS * goals.slack]).any():
                # Branching needs a slack for each domain; without one, smaller boxes are better.
                return found.wanted(goals[np.full(len(goals), has_domain_slack(found))])
            self._note_ties(goals[is_tied])
            goals = found.wanted(goals[~is_tied])
            is_hopeless = needs_all and (bounds < -least * tuning.HOPELESS_DEPTH).any()
            if found.is_settled or not len(goals) or is_hopeless:
                return goals
        return goals

    def _note_ties(self, goals: Goals) -> None:
        """Record these goals' questions as too close to call, unless smaller boxes would lower their slack."""
        self.tied = np.union1d(self.tied, goals.questions[~self._is_slack_wide(goals)])

    def _is_slack_wide(self, goals: Goals) -> np.ndarray:
        """A mask of the goals whose slack comes from the star's loose ranges, so that smaller boxes would lower it."""
        if not (len(goals) and self.algorithm.branches and input_splitting.may_help(self.problem, self.unit)):
            return np.zeros(len(goals), bool)
        return (goals.slack > tuning.WIDE_SLACK * self._least_slack).numpy(force=True)

    @cached_property
    def _least_slack(self) -> float:
        return centre_slack(self.found)

    def _descend(self, net: Relaxation, goals: Goals, corners: Tensor, steps: int) -> Tensor:
        """Look for witnesses by gradient descent from each goal's worst corner. Returns each goal's least value."""
        one = corners.new_ones(())
        guarded = self.problem.input_set.affine
        points, least = descend(net, goals.rows, corners, -one, one, steps=steps, clock=self.clock, guarded=guarded)
        promising = least <= goals.slack
        if promising.any():
            points = points[:, promising][:, : tuning.MOST_CANDIDATES]
            self.found.falsify(covering(self.found, goals, points, goals.values(net.evaluate(points)[0])))
        if not net.is_exact(self.parameters) and steps > tuning.FIRST_DESCENT_STEPS:
            # The errors that the descent took for zero may be what tips a goal.
            self.found.falsify([corners[:, least.argmin()].double().numpy(force=True)])
        return least

    def _without_star(self) -> None:
        """Do what needs no star: PGD on the whole set, and then smaller boxes or, if those cannot help, CROWN."""
        found = self.found
        halving_helps = self.algorithm.branches and input_splitting.may_help(self.problem, self.unit)
        if not self.unit.depth:
            seeds = range(tuning.MOST_PGD_RUNS, tuning.MOST_PGD_RUNS + tuning.STARLESS_PGD_RUNS)  # not yet tried
            steps = tuning.LONG_PGD_STEPS if self.problem.aim.needs_all else tuning.FIRST_PGD_STEPS
            with found.stage("witness"):
                found.falsify(pgd(found, seeds, steps))
        if not (found.is_settled or halving_helps) and self.problem.may_go_backward:
            with found.stage("backward"), suppress(NoEnclosure):
                refute_by_crown(found)
        if not found.is_settled:
            self._divide(halving_helps)

    def _divide(self, halving_helps: bool) -> None:
        """Hand the open questions on to new units.

        If a star proved little, all go to the certified gain. Otherwise ties get one more try in float64, and the rest
        go to the box's halves if `halving_helps`.
        """
        found = self.found
        unit = self.unit
        outcome = self.found.outcome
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
