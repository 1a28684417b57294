"""One unit, from the cheapest stage to the dearest. Each stage sees only the goals that the last left open."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from specs.input_set import Enclosure
from unet_star.bounds.ascent import minimise
from unet_star.bounds.relaxation import Relaxation
from unet_star.bounds.sweep import Sweep, can_sweep, where_all_hold
from unet_star.clock import Clock, OutOfTime
from unet_star.errors import NoEnclosure
from unet_star.search import splitting
from unet_star.search.attack import attack
from unet_star.search.backward import refute_backward
from unet_star.search.closing import close
from unet_star.search.descent import descend
from unet_star.search.findings import Findings
from unet_star.search.first_star import is_precise, number_like, output_star, working_memory
from unet_star.search.goals import Goals
from unet_star.search.problem import Problem
from unet_star.search.unit import Outcome, Unit
from unet_star.solvers import Polytope

TIE = "some margins are within rounding of zero, where no proof is possible"
NEAR = 0.02  # of a goal's radius: a dual bound further below zero than this is not worth a solver
SAMPLES = 96
SOLVER_ENTRIES = 2e6  # of the predicate, past which a solver is too slow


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
        if self.method == "exact" and (pieces := splitting.pieces(self.problem, replace(unit, questions=found.open))):
            found.outcome.children = pieces
            return
        found.enclosure = self.problem.input_set.enclose(unit.low, unit.high)
        try:
            net, goals = self._screen(found.enclosure)
        except NoEnclosure as error:
            found.outcome.advice = str(error)
            net = None
        if net is None:  # outside the handler, whose traceback would keep the failed star alive
            self._without_star(found.enclosure)
            return
        if found.is_settled or goals is None:
            return
        if len(goals) and self.method != "exact":
            self._solve(net, goals)
        elif len(goals) and splitting.branches_inside(self.problem, net):
            others, memory = np.append(self.deferred, self.tied), working_memory(self.problem)
            self.tied = np.union1d(self.tied, close(found, net, goals, others, memory, self.clock))
        if not found.is_settled:
            self._divide(True)

    def _sample(self) -> None:
        """Stars for moved volumes are slow, so real images go first: a third of their parameters at an end."""
        with self.found.stage("witness"):
            points = np.random.default_rng(0).uniform(-1.5, 1.5, (SAMPLES, self.parameters)).clip(-1, 1)
            points[::3] = np.sign(points[::3])
            for point in np.unique(points, axis=0):
                self.clock.check()
                self.found.replay(point)

    def _screen(self, enclosure: Enclosure) -> tuple[Relaxation, Goals | None]:
        """The stages that cost little for each goal, on as many goals at a time as memory allows."""
        found = self.found
        with found.stage("star"):
            star = output_star(found, enclosure, self.clock)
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
                tied = self._sweep(net, goals)
                found.keep_only(others, tied)
            self.tied = np.union1d(self.tied, tied)
            return goals[np.zeros(0, np.int64)]
        effort = 60 if net.halfspaces or goals.rows.anchor.shape[1] > 1 else 12
        # If one goal that is far from a proof means new stars anyway, more steps on this one are wasted.
        needs_all = self.problem.allowed == 0 and self.method == "exact" and not self.problem.input_set.affine
        for steps, descent in ((3, 2), (effort, 12)):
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
            is_tied = (least <= goals.slack) & (bounds > -3 * goals.slack) & (steps == effort)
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

    def _sweep(self, net: Relaxation, goals: Goals) -> np.ndarray:
        """Exact: a goal can be met only on a piece where all its rows, less their noise, reach zero together."""
        sweep = Sweep(goals.rows.weights)
        sweep.follow(net.predicate)
        line, values = sweep.variables[:, 0].double(), sweep.values(goals.rows)
        eased = values - goals.rows.noise
        if cuts := net.predicate.halfspaces:
            outside = line[:, None] * torch.tensor(cuts.matrix.toarray()[:, 0]).to(line) - torch.tensor(cuts.limit).to(
                line
            )
            eased = torch.cat([eased, outside[:, None].expand(-1, len(goals), -1)], 2)
        start, stop = where_all_hold(eased.nan_to_num(-torch.inf))
        possible = ~(start > stop)
        is_open = possible.any(0)
        goals, values = goals[is_open], values[:, is_open]
        if len(goals):
            # Kinks hold each row's extremes, but a conjunction may hold only between them.
            piece = torch.where(possible, (stop - start) * line.diff()[:, None], -1).argmax(0)[is_open]
            share = ((start + stop) / 2)[:, is_open][piece, torch.arange(len(goals))].nan_to_num()
            self.found.cover(goals, line[None], values.amax(2).T)
            for goal, point in enumerate(line[piece].lerp(line[piece + 1], share).tolist()):
                if not self.found.reached[goals.questions[goal]] and not self.found.is_settled:
                    self.found.replay(np.array([point]))
        return self.found.wanted(goals).questions

    def _solve(self, net: Relaxation, goals: Goals) -> None:
        """The star's own LPs by a solver, for the goals that ascent leaves just short."""
        found, options = self.found, self.problem.options
        with found.stage("solver"):
            bounds = minimise(net, net.root, goals.rows[None], 30, self.clock).value[0]
            is_open = ~(bounds > 0).numpy(force=True)
            is_small = sum(weights.numel() for _, weights in net.layers) < SOLVER_ENTRIES
            # A solver's point can be a witness, but not if the halfspaces only describe an enclosure.
            always = self.method == "paper" or (bool(net.halfspaces) and self.problem.input_set.affine)
            near = (bounds > -NEAR * goals.rows.radius.amax(1)) | always
            if self.problem.allowed == 0 and not near.all():
                near[:] = False  # one open goal is as bad as many
            chosen = np.flatnonzero(is_open & near.numpy(force=True) & (is_small or self.method == "paper"))
            inequalities = net.predicate.inequalities() if len(chosen) else None
            for goal in chosen:
                self.clock.check()
                assert inequalities
                rows = goals.rows[int(goal)]
                polytope = Polytope(options.solver, *inequalities, seconds=self.clock.left)
                bound, point = polytope.least_excess(
                    rows.weights.numpy(force=True), (rows.noise - rows.anchor).numpy(force=True)
                )
                is_open[goal] = not bound > 0
                if is_open[goal] and point is not None:
                    found.replay(point[: self.parameters])
                    if self.problem.allowed == 0:
                        break
            found.keep_only(self.deferred, self.tied, goals.questions[is_open])

    def _without_star(self, enclosure: Enclosure) -> None:
        found, halving_helps = self.found, self.method == "exact" and splitting.may_help(self.problem, self.unit)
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
        halves = splitting.halves(self.problem, child, self.influence) if worthwhile and self.method == "exact" else []
        if len(rest) and halves:
            outcome.children += halves
        else:
            outcome.abandoned = np.union1d(outcome.abandoned, rest)
