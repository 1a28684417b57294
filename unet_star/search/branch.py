"""Branch and bound on the network of crossings, with many domains in each batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unet_star.bounds.ascent import minimise
from unet_star.bounds.dual import Bound, Multipliers
from unet_star.bounds.narrow import clip, is_empty, retighten
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.clock import Clock
from unet_star.search.choice import gaps, parameter_scores
from unet_star.search.descent import descend
from unet_star.search.findings import Findings
from unet_star.search.goals import Goals
from unet_star.search.splitting import FEW_PARAMETERS
from unet_star.solvers import Polytope

ENTRIES_AT_ONCE = 2**18


@dataclass(frozen=True, eq=False)
class _Batch:
    """Domains that wait for their bound, each with one goal and its parent's multipliers."""

    goal: Tensor  # [domains]
    table: Tensor  # [lower, upper, side and the multipliers one after another, domains]

    def __len__(self) -> int:
        return len(self.goal)

    def __getitem__(self, which: Tensor | slice) -> "_Batch":
        return _Batch(self.goal[which], self.table[:, which])


def branch_and_bound(found: Findings, net: Relaxation, goals: Goals, clock: Clock, others: np.ndarray) -> np.ndarray:
    """Work until every goal is refuted or reached. Returns the questions that no further split can decide."""
    return _Branching(found, net, goals, clock).run(others)


class _Branching:
    def __init__(self, found: Findings, net: Relaxation, goals: Goals, clock: Clock) -> None:
        self.found, self.net, self.goals, self.clock = found, net, goals, clock
        self.parameters, self.variables = found.problem.input_set.parameters, net.predicate.variables
        self.on_parameters = self.parameters <= FEW_PARAMETERS
        self.least = torch.full_like(goals.slack, torch.inf)  # the best value met for each goal
        self.stuck = np.zeros(len(goals), bool)
        self.sizes = [self.variables] * 5 + [
            len(net.halfspaces.limit) if net.halfspaces else 0,
            goals.rows.anchor.shape[1],
        ]

    def run(self, others: np.ndarray) -> np.ndarray:
        net, goals, found = self.net, self.goals, self.found
        lower, upper = net.root.lower, net.root.upper
        shares = lower.new_full((self.sizes[6], 1), 1 / self.sizes[6])
        root = torch.cat(
            [lower, upper, 0 * lower, net.slope, lower.new_zeros((self.sizes[4] + self.sizes[5], 1)), shares]
        )
        stack = [_Batch(torch.arange(len(goals), device=root.device), root.repeat(1, len(goals)))]
        waiting = np.ones(len(goals), np.int64)
        size = max(ENTRIES_AT_ONCE // (self.variables * (12 if self.on_parameters else 1)), 4)
        while stack and not found.is_settled:
            self.clock.check()
            batch = _pop(stack, size)
            waiting -= np.bincount(batch.goal.numpy(force=True), minlength=len(goals))
            batch = batch[torch.tensor(~found.reached[goals.questions], device=root.device)[batch.goal]]
            if len(batch) and len(children := self._examine(batch)):
                stack.append(children)
                waiting += np.bincount(children.goal.numpy(force=True), minlength=len(goals))
            found.keep_only(others, goals.questions[(waiting > 0) | self.stuck])
        return goals.questions[self.stuck]

    def _unpack(self, batch: _Batch) -> tuple[Domains, Multipliers]:
        lower, upper, side, *multipliers = batch.table.split(self.sizes)
        return Domains(lower, upper, side), Multipliers(*(tensor[..., None] for tensor in multipliers))

    def _examine(self, batch: _Batch) -> _Batch:
        net, slack = self.net, self.goals.slack[batch.goal]
        domains, start = self._unpack(batch)
        if self.on_parameters:
            retighten(net, domains, 0, self.clock)
        bound = minimise(net, domains, self.goals.rows[batch.goal][:, None], 8, self.clock, start, 0.3)
        is_open = ~(bound.value[:, 0] > 0) & ~is_empty(domains)
        if not is_open.any():
            return batch[is_open]
        self._seek(batch, domains, bound, is_open)
        is_tied = is_open & (self.least[batch.goal] <= slack) & (bound.value[:, 0] > -3 * slack)
        self.stuck[batch.goal[is_tied].numpy(force=True)] = True
        is_open &= ~is_tied
        gap = gaps(net, domains, bound)
        is_linear = is_open & (gap.amax(0) <= 1e-3 * slack)
        for index in is_linear.nonzero()[:, 0].tolist():
            self._solve(domains[index : index + 1], int(batch.goal[index]))
        is_open &= ~is_linear
        batch.table[3 * self.variables :] = torch.cat(bound.multipliers.tensors())[..., 0]
        clip(domains, bound, self.parameters)
        chosen = gap.argmax(0)
        if self.on_parameters:
            by_parameter = parameter_scores(net, domains, bound, gap, self.parameters).argmax(0)
            chosen = torch.where(net.unstable(domains).sum(0) > 4, by_parameter, chosen)
        return self._split(batch[is_open], chosen[is_open])

    def _seek(self, batch: _Batch, domains: Domains, bound: Bound, is_open: Tensor) -> None:
        """Descend from the corners of the domains with the lowest bounds."""
        count = min(int(is_open.sum()), max(len(batch) // 4, 8))
        which = bound.value[:, 0].where(is_open, torch.inf).topk(count, largest=False).indices
        goal, corners = batch.goal[which], bound.point[: self.parameters, which, 0]
        low, high = domains.lower[: self.parameters, which], domains.upper[: self.parameters, which]
        points, values = descend(self.net, self.goals.rows[goal], corners, low, high, 3, self.clock, guarded=True)
        slack = self.goals.slack[goal]
        better = (values <= slack) & (values < self.least[goal] - slack / 4)
        self.least.scatter_reduce_(0, goal, values, "amin")
        if better.any():
            points = points[:, better]
            self.found.cover(self.goals, points, self.goals.values(self.net.evaluate(points)[0]))

    def _solve(self, domain: Domains, goal: int) -> None:
        """On a domain without gaps the LP is exact, so it refutes the goal or gives a witness, however thin."""
        self.clock.check()
        if self.found.reached[self.goals.questions[goal]] or self.found.is_settled:
            return
        rows = self.goals.rows[goal]
        polytope = Polytope(self.found.problem.options.solver, *self.net.inequalities(domain), self.clock.left)
        bound, point = polytope.least_excess(
            rows.weights.numpy(force=True), (rows.noise - rows.anchor).numpy(force=True)
        )
        if not bound > 0:
            self.stuck[goal] = True
            if point is not None:
                self.found.replay(point[: self.parameters])

    def _split(self, batch: _Batch, chosen: Tensor) -> _Batch:
        children = _Batch(batch.goal.repeat_interleave(2), batch.table.repeat_interleave(2, 1))
        domains, _ = self._unpack(children)
        assert domains.side is not None
        below = 2 * torch.arange(len(batch), device=chosen.device)
        is_relu = self.net.is_crossing[chosen, 0]
        at = torch.where(is_relu, 0, (domains.lower[chosen, below] + domains.upper[chosen, below]) / 2)
        domains.upper[chosen, below], domains.lower[chosen, below + 1] = at, at
        domains.side[chosen, below], domains.side[chosen, below + 1] = -is_relu.to(at), is_relu.to(at)
        return children


def _pop(stack: list[_Batch], size: int) -> _Batch:
    """The newest domains, so that the stack stays as short as the tree is deep."""
    parts: list[_Batch] = []
    while stack and size:
        top = stack.pop()
        if len(top) > size:
            stack.append(top[:-size])
        parts.append(top[-size:])
        size -= len(parts[-1])
    return _Batch(torch.cat([part.goal for part in parts]), torch.cat([part.table for part in parts], 1))
