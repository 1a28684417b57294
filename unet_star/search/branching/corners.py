"""Refuting goals on the corners of the box. A split fixes a parameter, where a halving would only narrow it."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from star_check.crossings import CORNERS, Record
from unet_star import tuning
from unet_star.bounds.convex_bound import ConvexBound
from unet_star.bounds.dual_ascent import minimise
from unet_star.bounds.relaxation import Relaxation
from unet_star.properties import evidence
from unet_star.properties.goals import Goals
from unet_star.search.certificate import Tree
from unet_star.search.falsify.cover import covering
from unet_star.search.falsify.descent import descend
from unet_star.search.findings import Findings
from unet_star.star.predicate import Rows


def search_corners(found: Findings, net: Relaxation, goals: Goals) -> Iterator[None]:
    """Refute goals by branching on the box's corners, where their convex upper bounds are largest.

    It yields often, so that it can share time with branch and bound.
    """
    parameters = found.problem.input_set.parameters
    clock = found.clock
    net, goals = goals.restricted(net, parameters)
    root = minimise(net, net.root, goals.rows[None], tuning.DUAL_STEPS, clock)
    # Where all of a conjunction's rows are at most zero, so is their average.
    shares = root.multipliers.shares[:, 0].T
    rows = goals.rows
    weights = (shares[:, None] @ rows.weights)[:, 0]
    negated = Rows(-(shares * rows.anchor).sum(1), -weights, (shares * rows.noise).sum(1))
    one = weights.new_ones(())
    worst, _ = descend(
        net, rows, root.point[:parameters, 0], -one, one, steps=tuning.CORNER_DESCENT_STEPS, clock=clock, guarded=False
    )

    def attempt(chosen: np.ndarray, reference: Tensor) -> Iterator[None]:
        small, part = replace(goals[chosen], rows=negated[chosen][:, None]).restricted(net, parameters)
        convex = ConvexBound.above(small, part.rows[:, 0], reference)
        yield
        corners, heights = convex.climb(worst[:, chosen])
        # The gap that splits must close, in margins. Goals of like hardness share a tree, and easy ones go first.
        hardness = (root.value[0, chosen] / heights).log1p().div(tuning.HARDNESS_STEP).floor().numpy(force=True)
        hardness[~(heights < 0).numpy(force=True)] = np.inf
        failures = [corners[:, ~(heights < 0)]]
        for level in np.unique(hardness[np.isfinite(hardness)]):
            group = np.flatnonzero((hardness == level) & found.is_wanted(goals)[chosen])
            tree = _Tree(found, goals[chosen[group]], failures, Tree.on(found.problem, small))
            yield from tree.search(convex, torch.tensor(group).to(one.device))
            if found.outcome.hints:
                is_active = (small.evaluate(reference[:, None])[1] > 0).numpy(force=True)
                found.outcome.hints.trees += tree.records(is_active, shares.numpy(force=True)[chosen[group]])
            found.prove(tree.proofs)
        if (points := torch.cat(failures, 1)).shape[1]:
            found.falsify(covering(found, goals, points, goals.values(net.evaluate(points)[0])))

    yield from attempt(np.arange(len(goals)), torch.zeros_like(worst[:, 0]))
    # The convex bound is exact at its reference, so a goal with little margin gets one near its own worst point.
    for towards in tuning.REFERENCE_MOVES:
        for goal in range(len(goals)):
            if found.is_wanted(goals)[goal]:
                yield from attempt(np.array([goal]), towards * worst[:, goal])


class _Tree:
    """A depth-first search of the box's faces, to show that some goals' convex bounds are negative at every corner."""

    def __init__(self, found: Findings, goals: Goals, failures: list[Tensor], notes: Tree) -> None:
        self.found = found
        self.goals = goals
        self.failures = failures
        self.notes = notes
        self.splits, self.refuted = np.zeros((2, len(goals)), np.int64)  # inner nodes, and leaves
        self.failed = np.zeros(len(goals), bool)

    def search(self, convex: ConvexBound, rows: Tensor) -> Iterator[None]:
        everything = torch.ones_like(convex.outputs[0], dtype=torch.bool)
        whole = convex.outputs.new_zeros((convex.parameters, 1))
        if len(rows):
            free = torch.arange(convex.parameters, device=rows.device)
            yield from self._visit(convex.restricted(rows, everything), np.arange(len(rows)), whole, free, np.zeros(1))

    @property
    def proofs(self) -> evidence.Evidence:
        return evidence.trees(self.goals.questions, self.goals.slots, self.splits, self.refuted)

    def records(self, is_active: np.ndarray, shares: np.ndarray) -> list[Record]:
        """A certificate's record for each refuted goal.

        Its leaves share one hint: the ReLUs' sides, and the goal's shares.
        """
        records = []
        for goal in np.flatnonzero(self.proofs.holds):
            own = copy.deepcopy(self.notes)
            own.add_leaves(np.zeros(0), is_active, 0 * is_active, shares[goal, :, None])
            records.append(own.record(self.found.problem, CORNERS, self.goals.outputs[goal]))
        return records

    def _visit(
        self, convex: ConvexBound, members: np.ndarray, faces: Tensor, free: Tensor, nodes: np.ndarray
    ) -> Iterator[None]:
        yield
        self.found.clock.check()
        planes, columns = convex.planes(faces, free)
        tops = (planes[:, 0] + planes[:, 1:].abs().sum(1)).nan_to_num(torch.inf, neginf=torch.inf)  # [rows, faces]
        if len(free) % 2 == 0:
            self._probe(convex, members, faces, free, planes, tops)
        wanted = torch.tensor((self.found.is_wanted(self.goals) & ~self.failed)[members], device=tops.device)
        undecided = (tops >= 0) & wanted[:, None]
        rows, kept = undecided.any(1), undecided.any(0)
        self.refuted[members] += ((tops < 0) & ~(rows[:, None] & kept)).sum(1).numpy(force=True)
        members = members[rows.numpy(force=True)]
        self.splits[members] += int(kept.sum())
        if not len(free):
            self.failed[members] = True
        if not len(free) or not len(members):
            return
        columns = columns[..., kept]
        sizes = columns.abs().sum(2)  # [columns, 1 + free]
        alive = sizes.sum(1) != 0
        shares = 0.25 * (columns[:, 0] != 0).to(sizes).mean(1)
        weights = convex.sensitivities(undecided.sum(1).to(sizes), shares)
        start = 1 + convex.parameters
        choice = int(
            (weights[start:] @ sizes[start:, 1:] + 0.1 * weights[1 + free].abs() * len(columns[0, 0])).argmax()
        )
        matters = alive & (convex.sensitivities(rows.to(sizes), alive.to(sizes)) != 0)
        if matters.sum() < tuning.PRUNED_SHARE * len(matters):
            convex = convex.restricted(rows, matters)
        else:
            convex = ConvexBound(convex.parameters, convex.layers, convex.outputs[rows])
        del planes, columns
        children = faces[:, kept].repeat_interleave(2, 1)
        children[free[choice], 0::2], children[free[choice], 1::2] = -1, 1
        if self.found.outcome.hints:
            nodes = nodes[kept.numpy(force=True)]
            nodes = self.notes.split(nodes, np.full(len(nodes), int(free[choice])), 0 * nodes)
        for start in range(0, children.shape[1], tuning.FACES_AT_ONCE):
            part = slice(start, start + tuning.FACES_AT_ONCE)
            yield from self._visit(convex, members, children[:, part], free[free != free[choice]], nodes[part])

    def _probe(
        self, convex: ConvexBound, members: np.ndarray, faces: Tensor, free: Tensor, planes: Tensor, tops: Tensor
    ) -> None:
        """Give up each goal whose convex bound reaches zero at the corner that its highest plane points to."""
        rows = (tops.amax(1) >= 0).nonzero()[:, 0]
        face = tops[rows].argmax(1)
        corners = faces[:, face]
        corners[free] = torch.where(planes[rows, 1:, face] < 0, -1, 1).T.to(corners)
        fails = ~(convex.values(corners)[rows].diagonal() < 0)
        self.failures.append(corners[:, fails & ~torch.tensor(self.failed[members], device=rows.device)[rows]])
        self.failed[members[rows[fails].numpy(force=True)]] = True
