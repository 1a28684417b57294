"""Goals: conjunctions of linear rows that some input would have to meet to answer a question with yes."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from specs.conditions import AnyOf
from unet_star.bounds.relaxation import Relaxation
from unet_star.properties import evidence
from unet_star.properties.evidence import Evidence
from unet_star.star.predicate import Rows
from unet_star.star.tensor_star import TensorStar


@dataclass(frozen=True, eq=False)
class OutputGoals:
    """Goals as linear conditions on the graph's output.

    A row is refuted if it exceeds its limit by more than its slack.
    """

    condition: AnyOf
    slack: np.ndarray  # [rows]
    questions: np.ndarray  # [conjunctions]
    slots: np.ndarray  # [conjunctions]
    # Evidence against the goals that were refuted beforehand, and so are left out here.
    screened: Evidence | None = None
    closest_slack: float = 0.0  # the slack of the margin that is nearest to zero, for the report


@dataclass(frozen=True, eq=False)
class Goals:
    """Goals as linear rows over a star's variables. A goal is met where all of its rows are at most zero.

    The rows' noise includes the slack, so a positive lower bound on any row refutes the goal.
    """

    rows: Rows  # [goals, conjuncts]
    slack: Tensor  # float64 [goals]
    questions: np.ndarray  # [goals]
    slots: np.ndarray  # [goals]
    outputs: np.ndarray  # [goals, conjuncts, 2]: the output that each row adds and the one that it subtracts, or -1

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, which: Tensor | np.ndarray) -> "Goals":
        chosen = which.numpy(force=True) if isinstance(which, Tensor) else which
        names = self.questions[chosen], self.slots[chosen], self.outputs[chosen]
        return Goals(self.rows[chosen], self.slack[chosen], *names)

    def margins(self, least: Tensor | np.ndarray) -> Evidence:
        """Evidence against those of the goals whose lower bound in `least` is positive."""
        return evidence.margins(self.questions, self.slots, least)

    @staticmethod
    def joined(parts: list["Goals"]) -> "Goals":
        fields = zip(*((p.rows.anchor, p.rows.weights, p.rows.noise, p.slack) for p in parts), strict=True)
        anchor, weights, noise, slack = map(torch.cat, fields)
        questions, slots = np.concatenate([(part.questions, part.slots) for part in parts], 1)
        return Goals(Rows(anchor, weights, noise), slack, questions, slots, np.concatenate([p.outputs for p in parts]))

    def restricted(self, net: Relaxation, parameters: int) -> tuple[Relaxation, "Goals"]:
        """The relaxation and the goals, cut down to the parameters and the variables that the goals depend on."""
        used = self.rows.weights.flatten(0, 1).any(0)
        used[:parameters] = True
        predicate, kept = net.predicate.restricted(used)
        rows = replace(self.rows, weights=self.rows.weights[..., kept])
        return Relaxation(predicate, rows.weights), replace(self, rows=rows)

    def values(self, variables: Tensor) -> Tensor:
        """The value of each goal's largest row at `[variables, points]`, as `[goals, points]`.

        At most zero meets the goal.
        """
        return (self.rows.weights @ variables + self.rows.anchor[..., None]).amax(1)


class Shortlist:
    """The goals that a star's intervals fail to refute, and in `evidence` the proofs against all others.

    Reading a goal's rows from the star is costly, so `read` does that on demand, for these goals only.
    """

    def __init__(self, goals: OutputGoals, star: TensorStar) -> None:
        self.star = star
        self.closest_slack = goals.closest_slack
        matrix = goals.condition.matrix
        limit = goals.condition.limit
        starts = goals.condition.starts
        # A last row that always holds stands in for a conjunction that is empty, or whose rows all hold.
        self.matrix = sparse.csr_array(sparse.vstack([matrix, sparse.csr_array((1, matrix.shape[1]))]))
        self.centre = np.append(matrix @ star.anchor.numpy(force=True).ravel() - limit, -1)
        self.slack = np.append(goals.slack, 0)
        reach = abs(matrix) @ star.radius.numpy(force=True).ravel() + goals.slack
        owner = np.repeat(np.arange(len(goals.questions)), np.diff(starts))
        least = np.full(len(goals.questions), -np.inf)
        np.fmax.at(least, owner, self.centre[:-1] - reach)
        self.evidence = [evidence.margins(goals.questions, goals.slots, least), *filter(None, [goals.screened])]
        is_open = ~self.evidence[0].holds
        rows = np.flatnonzero(is_open[owner] & ~(self.centre[:-1] < -reach))
        goal = np.cumsum(is_open)[owner[rows]] - 1
        place = np.arange(len(rows)) - np.searchsorted(goal, goal)
        members = np.full((is_open.sum(), place.max(initial=0) + 1), len(limit))
        members[goal, place] = rows
        self.members = np.where(members == len(limit), members[:, :1], members)  # [goals, conjuncts]
        self.questions, self.slots = goals.questions[is_open], goals.slots[is_open]

    def __len__(self) -> int:
        return len(self.questions)

    def goals_within(self, memory: float) -> int:
        """How many goals' rows fit in `memory` bytes, and at least one."""
        row_bytes = self.star.predicate.variables * self.star.dtype.itemsize + 64
        return max(int(memory / (row_bytes * self.members.shape[1])), 1)

    def read(self, part: slice) -> Goals:
        """A slice of the shortlisted goals, as rows over the star's variables."""
        members = self.members[part]
        entries = sparse.coo_array(self.matrix[members.ravel()])
        outputs, column = np.unique(entries.coords[1], return_inverse=True)
        sources = self.star.rows(torch.tensor(outputs, dtype=torch.int64, device=self.star.anchor.device))
        coords = torch.tensor(np.stack([entries.coords[0], column]))
        shape = (members.size, len(outputs))
        mixer = torch.sparse_coo_tensor(coords, entries.data, shape, check_invariants=False).to(sources.anchor)
        weights = (mixer.to(sources.weights) @ sources.weights).view(*members.shape, sources.weights.shape[1])
        noise = (mixer.abs() @ sources.noise[:, None]).view(members.shape)
        slack = torch.tensor(self.slack[members]).to(noise)
        rows = Rows(torch.tensor(self.centre[members]).to(noise), weights, noise + slack)
        pairs = np.full((members.size, 2), -1)
        pairs[entries.coords[0], (entries.data < 0).astype(int)] = entries.coords[1]
        return Goals(rows, slack.amax(1), self.questions[part], self.slots[part], pairs.reshape(*members.shape, 2))
