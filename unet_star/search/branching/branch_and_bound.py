"""Branch and bound for one goal on the network of crossings, with many domains in each batch."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from star_check.crossings import PLAIN, TIGHTENING
from unet_star import tuning
from unet_star.bounds.domain_ranges import clip, is_empty, retighten
from unet_star.bounds.dual_ascent import minimise
from unet_star.bounds.lagrangian import Bound, Multipliers
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.clock import Clock
from unet_star.lp import Polytope
from unet_star.properties import evidence
from unet_star.properties.goals import Goals
from unet_star.search.branching.domain_slack import DomainSlack
from unet_star.search.branching.scores import gaps, parameter_scores
from unet_star.search.certificate import Tree
from unet_star.search.falsify.cover import covering
from unet_star.search.falsify.descent import descend
from unet_star.search.findings import Findings
from unet_star.star.predicate import Rows

NODE, CHOSEN, AT = -3, -2, -1  # a table's last rows: a domain's number, and how its parent was split


class Branching:
    """Branch and bound on one goal, until it is refuted or an input reaches it.

    It is complete, except where the goal is within rounding of holding. Domains are stored in tables, with one column
    for each: its ranges, its splits, its parent's multipliers, and its place in the tree.
    """

    def __init__(self, found: Findings, net: Relaxation, goal: Goals, slacks: DomainSlack | None) -> None:
        net, goal = goal.restricted(net, found.problem.input_set.parameters)
        self.found = found
        self.net = net
        self.goal = goal
        self.clock = found.clock
        self.slacks = slacks
        self.parameters = found.problem.input_set.parameters
        self.variables = net.predicate.variables
        self.on_parameters = self.parameters <= tuning.FEW_PARAMETERS
        self.slack = float(goal.slack)
        self.least = torch.inf  # the lowest value met
        self.tie = 0.0  # the slack at a point that has come within it of holding
        self.splits = self.refuted = 0  # inner nodes, and leaves
        self.batches = 0
        halfspaces = len(net.halfspaces.limit) if net.halfspaces else 0
        self.sizes = [self.variables] * 5 + [halfspaces, goal.rows.anchor.shape[1], 3]
        self.notes = Tree.on(found.problem, net) if found.outcome.hints else None
        lower, upper = net.root.lower, net.root.upper
        shares = lower.new_full((self.sizes[6], 1), 1 / self.sizes[6])
        splits = lower.new_zeros((sum(self.sizes[4:6]), 1))
        place = lower.new_zeros((3, 1))
        self.stack = [torch.cat([lower, upper, 0 * lower, net.slope, splits, shares, place])]

    @property
    def is_done(self) -> bool:
        return self.found.is_settled or bool(self.found.reached[self.goal.questions[0]])

    @property
    def nbytes(self) -> int:
        tensors = *self.stack, *(weights for _, weights in self.net.layers)
        return sum(tensor.nbytes for tensor in tensors) + (self.notes.nbytes if self.notes else 0)

    def run(self, turn: Clock, memory: float) -> bool:
        """Continue the search for one `turn`. Returns False if the turn ends first, and True if the search is over.

        The search is also over when its domains outgrow `memory` bytes.
        """
        size = max(tuning.BRANCHING_ENTRIES // self.variables // 32, 1) * 32
        start = self.batches
        while self.stack and not self.is_done and (self.batches == start or self.nbytes <= memory):
            self.clock.check()
            if turn.left <= 0:
                return False
            children = self._examine(_pop(self.stack, size))
            self.splits += children.shape[1] // 2
            if self.notes:
                children[NODE] = torch.tensor(self.notes.split(*children[NODE:, ::2].numpy(force=True).copy()))
            self.stack += [children] if children.shape[1] else []
        found = self.found
        goal = self.goal
        if found.outcome.hints and self.notes and self.refuted == self.splits + 1:
            kind = TIGHTENING if self.on_parameters else PLAIN
            found.outcome.hints.trees.append(self.notes.record(found.problem, kind, goal.outputs[0]))
        found.prove(evidence.trees(goal.questions, goal.slots, np.array([self.splits]), np.array([self.refuted])))
        return True

    def _unpack(self, table: Tensor) -> tuple[Domains, Multipliers]:
        lower, upper, side, *multipliers, _ = table.split(self.sizes)
        return Domains(lower, upper, side), Multipliers(*(tensor[..., None] for tensor in multipliers))

    def _slack_of(self, domains: Domains) -> Tensor:
        if not self.slacks:
            return self.goal.slack.expand(len(domains))
        return self.slacks(self.net, domains, self.slack)

    def _rows(self, slack: Tensor) -> Rows:
        """The goal's rows, repeated for each domain with that domain's `slack`.

        A network with a slack for each domain has no remainder, so a row's noise is all slack.
        """
        rows = self.goal.rows
        anchor, weights, noise = (t.expand(len(slack), *t.shape) for t in (rows.anchor, rows.weights, rows.noise))
        return Rows(anchor, weights, noise.minimum(slack[:, None, None]) if self.slacks else noise)

    def _bound(self, table: Tensor, steps: int, slack: Tensor) -> Bound:
        domains, start = self._unpack(table)
        return minimise(self.net, domains, self._rows(slack), steps, self.clock, start, rate=tuning.BRANCHING_RATE)

    def _refute(self, table: Tensor, steps: int, slack: Tensor) -> tuple[Bound, Tensor]:
        """Bound a table of domains, and count those that are refuted.

        Returns the bound, and a mask of the open domains.

        For a certificate only the last step counts, since only its multipliers are known.
        """
        bound = self._bound(table, steps, slack)
        domains, _ = self._unpack(table)
        if self.notes:
            bound = replace(bound, value=bound.last)
            width = self.net.root.upper - self.net.root.lower
            is_refuted = (bound.last[:, 0] > 0) | (domains.lower - domains.upper > tuning.PLAINLY_EMPTY * width).any(0)
            self.notes.close(table[NODE], self.net, domains, bound.multipliers, is_refuted)
        else:
            is_refuted = (bound.value[:, 0] > 0) | is_empty(domains)
        self.refuted += int(is_refuted.sum())
        return bound, ~is_refuted

    def _examine(self, table: Tensor) -> Tensor:
        net = self.net
        domains, _ = self._unpack(table)
        if self.on_parameters or not (self.batches or self.notes):
            retighten(net, domains, self._tightening_steps(), self.clock)
        self.batches += 1
        slack = self._slack_of(domains)
        bound, is_open = self._refute(table, tuning.BRANCHING_STEPS, slack)
        if not is_open.any():
            return table[:, is_open]
        if self.batches % tuning.BATCHES_PER_DESCENT == 0:
            self._seek(domains, bound, is_open)
        # A bound this near zero is a tie, which no split decides.
        is_open &= ~(bound.value[:, 0] > -tuning.TIE_DEPTH * self.tie)
        gap = gaps(net, domains, bound)
        is_linear = is_open & (gap.amax(0) <= tuning.LINEAR_GAP * slack)
        table[3 * self.variables : NODE] = torch.cat(bound.multipliers.tensors())[..., 0]
        is_open = is_open & ~is_linear
        linear = is_linear.nonzero()[:, 0]
        if self.notes and len(linear):
            linear = linear[self._refute(table[:, linear], tuning.STEPS_FOR_AN_LP, slack[linear])[1]]
        for index in linear.tolist():
            self._solve(domains[index : index + 1], slack[index : index + 1])
        if not self.notes:
            clip(domains, bound, self.parameters)
        if self.on_parameters:
            by_parameter = parameter_scores(net, domains, bound, gap, self.parameters).argmax(0)
            chosen = torch.where(net.unstable(domains).sum(0) > tuning.FEW_UNSTABLE, by_parameter, gap.argmax(0))
            return self._split(table[:, is_open], chosen[is_open])
        return self._best_split(table[:, is_open], gap[:, is_open], bound.value[is_open, 0])

    def _tightening_steps(self) -> int | None:
        """The steps of ascent for narrowing a batch's ranges. A certificate takes none: see `lower_bounds`."""
        if self.notes:
            return None
        return tuning.TIGHTENING_STEPS if self.batches else tuning.FIRST_TIGHTENING_STEPS

    def _best_split(self, table: Tensor, gap: Tensor, parent: Tensor) -> Tensor:
        """Split each domain on the best of the few ReLUs with the largest gaps, and return the table of children."""
        count = min(tuning.SPLIT_CANDIDATES, self.variables)
        scores, candidates = gap.topk(count, 0)
        if count == 1 or not table.shape[1]:
            return self._split(table, candidates[0])
        candidates = candidates.where(scores > 0, candidates[:1])
        children = self._split(table.repeat(1, count), candidates.flatten())
        values = self._bound(children, 1, self.goal.slack.expand(children.shape[1])).value.view(count, -1, 2)
        gains = (values.clamp(max=0) - parent[:, None]).clamp(min=0) - 1e-3 * parent[:, None]
        best = gains.prod(2).argmax(0)
        return children.view(len(table), count, -1, 2)[:, best, torch.arange(len(best))].flatten(1)

    def _seek(self, domains: Domains, bound: Bound, is_open: Tensor) -> None:
        """Look for a witness by gradient descent, from the worst corners of the open domains with the lowest bounds."""
        count = min(len(domains), tuning.DESCENDING_DOMAINS)
        which = bound.value[:, 0].where(is_open, torch.inf).topk(count, largest=False).indices
        box = domains[which]
        low, high = box.lower[: self.parameters], box.upper[: self.parameters]
        rows = self.goal.rows[torch.zeros_like(which)]
        corners = bound.point[: self.parameters, which, 0]
        steps = tuning.DOMAIN_DESCENT_STEPS
        points, values = descend(self.net, rows, corners, low, high, steps=steps, clock=self.clock, guarded=True)
        least = float(values.min())
        own = self.slack
        if self.slacks and least <= own:
            inputs = self.net.evaluate(best := points[:, values.argmin(), None])[1]
            inputs[: self.parameters] = best
            own = float(self.slacks(self.net, Domains(inputs, inputs), own))
        if least <= own and least < self.least - own / 4:
            self.found.falsify(covering(self.found, self.goal, points, values[None]))
        if least <= own:
            self.tie = max(self.tie, own)
        self.least = min(self.least, least)

    def _solve(self, domain: Domains, slack: Tensor) -> None:
        """Decide a domain with no relaxation gap by one exact LP, which refutes the goal or gives a point to replay."""
        self.clock.check()
        if self.is_done:
            return
        rows = self._rows(slack)[0, 0]
        polytope = Polytope(self.found.problem.algorithm.solver, *self.net.inequalities(domain), self.clock.left)
        bound, point = polytope.least_excess(
            rows.weights.numpy(force=True), (rows.noise - rows.anchor).numpy(force=True)
        )
        if 0 < bound < np.inf:
            if not self.notes:  # a certificate cannot record a solver's proof
                self.refuted += 1
            return
        self.clock.check()
        if point is not None:
            self.found.falsify([point[: self.parameters]])

    def _split(self, table: Tensor, chosen: Tensor) -> Tensor:
        children = table.repeat_interleave(2, 1)
        domains, _ = self._unpack(children)
        assert domains.side is not None
        below = 2 * torch.arange(len(chosen), device=chosen.device)
        is_relu = self.net.is_crossing[chosen, 0]
        at = torch.where(is_relu, 0, (domains.lower[chosen, below] + domains.upper[chosen, below]) / 2)
        domains.upper[chosen, below] = at
        domains.lower[chosen, below + 1] = at
        domains.side[chosen, below], domains.side[chosen, below + 1] = -is_relu.to(at), is_relu.to(at)
        children[CHOSEN, below] = chosen.to(at)
        children[AT, below] = at
        return children


def _pop(stack: list[Tensor], size: int) -> Tensor:
    """Take up to `size` of the newest domains off the stack, as one table. Depth first keeps the stack short."""
    parts = []
    while stack and size:
        top = stack.pop()
        if top.shape[1] > size:
            stack.append(top[:, :-size].clone())
        parts.append(top[:, -size:])
        size -= parts[-1].shape[1]
    return torch.cat(parts, 1)
