"""The certified gain on one unit: a tube for each branch, evidence from their sum, and finer steps where needed."""

import hashlib
import itertools
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from specs.input_set import Enclosure, Fields, Voxels
from unet_star import tuning
from unet_star.errors import NoEnclosure
from unet_star.gain.branches import Branch
from unet_star.gain.course import Course, Strand
from unet_star.gain.kernels import channels_last
from unet_star.gain.network import Line, LinearisedNetwork
from unet_star.gain.scope import gain_applies
from unet_star.gain.slack import blended, box_star, drifted, with_box
from unet_star.gain.tube import NoTube, Tube, TubeSegment
from unet_star.properties.goals import Shortlist
from unet_star.properties.problem import Problem
from unet_star.search.branching.input_splitting import halves
from unet_star.search.by_gain.planning import RadiusPlan
from unet_star.search.findings import Findings
from unet_star.search.forecast import gain_pieces, needed_branches
from unet_star.search.near_goals import NearGoals
from unet_star.search.stops import TIE, TOO_LONG, Stop
from unet_star.search.unit import Unit
from unet_star.star.drift import OVERFLOW
from unet_star.star.layers.linear import forget_kernels
from unet_star.star.passes import value


def applies(problem: Problem, unit: Unit) -> bool:
    """Whether the certified gain can take this unit. It cannot give ties their second try in float64."""
    return not unit.precise and gain_applies(problem.graph, problem.input_set, problem.algorithm)


def run(found: Findings) -> None:
    """Bound a unit's open goals by the certified gain, or cut it into pieces; what stays open goes to its halves."""
    unit = replace(found.unit, questions=found.open, is_new=False)
    if not unit.is_for_gain and (count := gain_pieces(found.problem, unit)) > 1:
        found.outcome.splits = [_pieces(found.problem, replace(unit, is_for_gain=True), count)]
        return
    tied = found.open[:0]
    try:
        with found.stage("gain"):
            tied = _Attempt(found).run()
        unit = replace(unit, bound=0.0)  # the margins of the goals that stay open are near zero
    except NoTube:
        pass
    except NoEnclosure as error:
        found.outcome.stop = Stop.of(error)
    if found.is_settled:
        return
    # Where some flips are allowed, ties count towards them and so stay open.
    if len(tied) and not found.problem.aim.allowed:
        found.outcome.ties = tied
        found.outcome.stop = TIE
    rest = found.open if found.problem.aim.allowed else np.setdiff1d(found.open, tied)
    if not len(np.setdiff1d(rest, tied)):
        return
    if unit.depth < tuning.GAIN_HALVINGS:
        child = replace(unit, questions=rest, depth=unit.depth + 1, is_for_gain=True)
        found.outcome.splits = [_pieces(found.problem, child, 2)]
    else:
        found.outcome.stop = found.outcome.stop or TOO_LONG


def _pieces(problem: Problem, unit: Unit, count: int) -> list[Unit]:
    """Cut a unit into `count` equal pieces. A set that is not affine is halved at its kinks, into about so many."""
    if not problem.input_set.affine:
        parts = [unit]
        while len(parts) < count and all(cuts := [halves(problem, part, None) for part in parts]):
            parts = [half for pair in cuts for half in pair]
        return [replace(part, depth=unit.depth) for part in parts]
    moves = problem.input_set.moving()
    edges = np.linspace(unit.low, unit.high, count + 1)
    return [
        replace(unit, low=np.where(moves, low, unit.low), high=np.where(moves, high, unit.high))
        for low, high in itertools.pairwise(edges)
    ]


class _Attempt:
    """One try of the certified gain on a unit whose box has one moving parameter.

    Positions run from 0 to 1 along the box's diagonal, which therefore meets every image of the unit.
    """

    def __init__(self, found: Findings) -> None:
        self.found = found
        self._passes = 0  # the passes of the branches that are finished
        self.problem = found.problem
        self.line = Line(self._next_image, None if self.problem.input_set.affine else self._bend)
        self.branches, self.others = needed_branches(self.problem, found.open)
        self._look_out()
        # The star's kernels and onnxruntime's sessions now idle for minutes, and can hold as much memory as the probes.
        forget_kernels()
        self.problem.network.model.close_sessions()

    def run(self) -> np.ndarray:
        """Build the tubes, enter what they prove or reach, and return the questions that are too close to call."""
        strands: list[Strand] = []
        lower = upper = self._image(0).new_zeros(())
        # No open goal reads the other branches, so any value may stand for theirs.
        blanks = {branch.leaf: lower.new_zeros(branch.graph.shape(branch.end)) for branch in self.others}
        leaves = {leaf: box_star(zeros, zeros, self.problem.network.precision) for leaf, zeros in blanks.items()}
        for branch, seed in zip(self.branches, self._seed().spawn(len(self.branches)), strict=True):
            tube = self._swept(branch, seed)
            strands.append(Strand(tube.steps, tube.of_watched(tube.rows)))
            leaves[branch.leaf] = drifted(tube, branch.end, self.found.enclosure, self.problem.network.precision)
            lower = lower + tube.lower[0].sub(tube.rows[0], alpha=tube.radius)
            upper = upper + tube.upper[0].add(tube.rows[0], alpha=tube.radius)
            if len(self.branches) > 1:  # only one tube at a time fits in memory
                self._passes += tube.network.passes
                del tube
        star, constant = blended(self.problem.graph, leaves)
        shortlist = self.found.screen(with_box(star, lower + constant, upper + constant))
        goals = NearGoals.of(shortlist)
        goals = replace(goals, offset=goals.offset + goals.matrix @ constant.numpy(force=True).ravel())
        goals = self._judge(goals.over(self.watched), strands)
        for price in tuning.PRICES if len(self.branches) == 1 else ():
            if self.found.is_settled:
                break
            if (plan := RadiusPlan(tube, strands[0], goals, price, tube.allowance, self._spare_passes(tube))).goals:
                tube.sweep(plan.wanted)
                strands = [replace(strands[0], steps=tube.steps)]
                goals = self._judge(goals, strands)
        least = goals.lowest(Course.of(strands))[1]
        # These include the goals that were not followed step by step.
        others = NearGoals.of(shortlist)[self.found.is_wanted(shortlist)]
        return np.union1d(goals.tied(least), others.tied(shortlist.centre[others.members].max(1)))

    def _look_out(self) -> None:
        """Choose, from a few plain passes, the goals that come near enough to zero to be followed step by step."""
        found = self.found
        problem = self.problem
        places = np.linspace(0, 1, tuning.OUTLOOK_STEPS + 1).tolist()
        outputs = torch.stack([value(problem.graph, self._image(at)[0]) for at in places])
        if not outputs.isfinite().all():
            raise NoEnclosure(OVERFLOW)
        # Goals that are not followed stay this far from zero.
        self.reach = tuning.NEAR_SHARE * float(outputs.square().mean().sqrt())
        centre = outputs[len(places) // 2]
        radius = outputs.amax(0) - outputs.amin(0) + self.reach
        box = box_star(centre, radius, problem.network.precision)
        goals = NearGoals.of(Shortlist(problem.goals(box, found.unit.low, found.unit.high, found.open), box))
        values = outputs.flatten(1).numpy(force=True)
        if len(goals) > tuning.NEAR_GOALS:
            least = (goals.matrix @ values.T + goals.offset[:, None]).min(1)[goals.members].max(1)
            order = np.where(goals.is_empty, np.inf, least).argsort()
            self.reach = min(self.reach, float(least[order[tuning.NEAR_GOALS]]) / 2)
            goals = goals[order[: tuning.NEAR_GOALS]]
        self.watched = goals.outputs
        self.near = goals.over(self.watched)
        self.outlook = [
            TubeSegment(*ends, 1.0, *pair)
            for ends, pair in zip(itertools.pairwise(places), itertools.pairwise(values[:, self.watched]), strict=True)
        ]

    def _swept(self, branch: Branch, seed: np.random.SeedSequence) -> Tube:
        """A certified tube for one branch, with steps over the whole piece.

        If the steps find ranges that the survey missed, the tube is certified once more.
        """
        tube = Tube(LinearisedNetwork(branch.graph, self.line, self.found.clock, branch.end), self.watched)
        first, second = seed.spawn(2)
        self._certify(tube, first)
        with suppress(NoTube):  # a handler would keep the failed sweep's tensors alive
            self._sweep(tube)
            return tube
        self._certify(tube, second)
        self._sweep(tube)
        return tube

    def _certify(self, tube: Tube, seed: np.random.SeedSequence) -> None:
        """Certify the tube, and add its error probability to the unit's outcome even if that fails."""
        before = tube.risk
        try:
            tube.certify(seed)
        finally:
            self.found.outcome.error_probability += tube.risk - before

    def _sweep(self, tube: Tube) -> None:
        """Cover the piece with the tube's first steps, which are finer where the first passes showed small margins."""
        sharing = min(len(self.branches), tuning.OVERLAPPING)  # so many branches' errors add up at a voxel
        # At this radius, the goals that are not followed stay clear of zero.
        far = self.reach / (2 * sharing * float(tube.rows.amax()) or 1)
        widest = min(tube.allowance, max(far, tube.allowance / 8))
        outlook = Strand([replace(step, radius=widest) for step in self.outlook], sharing * tube.of_watched(tube.rows))
        price = tuning.PRICES[0] * 4**self.found.unit.depth / sharing
        spare = self._spare_passes(tube) - tube.steps_for(widest)
        tube.sweep(RadiusPlan(tube, outlook, self.near, price, widest, spare).wanted)

    def _spare_passes(self, tube: Tube) -> float:
        """How many passes finer steps may take, so that all branches and the pieces that wait still get their time."""
        clock = self.found.clock
        done = self._passes + tube.network.passes
        affordable = done * tuning.PLANNED_TIME * clock.fair_seconds / clock.elapsed / len(self.branches)
        return min(affordable - tube.network.passes, tuning.MOST_REFINED)

    def _judge(self, goals: NearGoals, strands: list[Strand]) -> NearGoals:
        """Record the goals that the tubes refute, replay inputs that may reach others, and return those left open."""
        found = self.found
        course = Course.of(strands)
        found.prove(*goals.evidence(course))
        goals = goals[found.is_wanted(goals)]
        places, least = goals.lowest(course)
        slack = goals.slack[goals.members].max(1)
        order = np.flatnonzero(least <= slack)
        order = order[least[order].argsort()]
        ties = np.unique(places[order[least[order] > 0]])[tuning.MOST_TIE_REPLAYS :]
        order = order[(least[order] <= 0) | ~np.isin(places[order], ties)]
        ones = np.ones(self.problem.input_set.parameters)
        found.falsify((2 * places[at] - 1) * ones for at in order if not found.reached[goals.questions[at]])
        return goals[found.is_wanted(goals)]

    def _seed(self) -> np.random.SeedSequence:
        """A seed for this attempt's probes alone. Attempts depend on earlier probes, so they must not share any.

        Without a seed in the options, NumPy draws a fresh one.
        """
        unit = self.found.unit
        digest = hashlib.sha256(repr((unit.depth, unit.is_for_gain)).encode())
        for array in unit.low, unit.high, self.found.open, self.problem.image(unit.low), self.problem.image(unit.high):
            digest.update(array.tobytes())
        return np.random.SeedSequence(self.problem.algorithm.seed, spawn_key=tuple(digest.digest()))

    def _point(self, at: float) -> np.ndarray:
        unit = self.found.unit
        return (1 - at) * unit.low + at * unit.high

    def _next_image(self, at: float) -> Tensor:
        """The image at a position, after letting the caller see the progress and stop, since a tube takes minutes."""
        self.found.prove()
        return self._image(at)

    def _image(self, at: float) -> Tensor:
        return torch.tensor(self.problem.image(self._point(at))[None], device=self.problem.resources.device)

    def _bend(self, start: float, stop: float) -> Tensor:
        """A bound on how far each voxel is from its chord between two positions.

        The image and the chord both lie within the enclosure's errors of one line.
        """
        members = self.problem.input_set
        enclosure = members.enclose(self._point(start), self._point(stop))
        bend = 2 * (_errors(enclosure, members.parameters).radius + enclosure.tolerance)
        return channels_last(
            torch.tensor(bend[None].astype(self.problem.network.precision), device=self.problem.resources.device)
        )


def _errors(enclosure: Enclosure, parameters: int) -> Enclosure:
    """The enclosure without its first variables, which are the parameters."""
    terms: list[Voxels | Fields] = []
    for term in enclosure.terms:
        if isinstance(term, Voxels):
            terms.append(Voxels(term.index[parameters:], term.radius[parameters:]))
        else:
            terms.append(replace(term, values=term.values[parameters:]))
        parameters = max(parameters - len(term.index if isinstance(term, Voxels) else term.values), 0)
    return replace(enclosure, terms=tuple(terms))
