"""Linear conditions on a network's outputs."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from onnx_ops import Network
from specs.conditions import AnyOf
from specs.input_set import InputSet
from unet_star.options import Algorithm, Resources
from unet_star.properties.goals import OutputGoals
from unet_star.properties.problem import Aim, Problem, Witness
from unet_star.star.tensor_star import TensorStar


class OutputProblem(Problem):
    """One question for each conjunction of inequalities in `condition`: can some input make the output meet it?"""

    def __init__(
        self, network: Network, input_set: InputSet, algorithm: Algorithm, resources: Resources, condition: AnyOf
    ) -> None:
        super().__init__(network, input_set, algorithm, resources, Aim())
        self.condition = condition
        self.questions = len(condition.starts) - 1
        self.owner = np.repeat(np.arange(self.questions), np.diff(condition.starts))

    def goals(self, star: TensorStar, low: np.ndarray, high: np.ndarray, questions: np.ndarray) -> OutputGoals:
        rows = np.flatnonzero(np.isin(self.owner, questions))
        starts = np.append(np.searchsorted(self.owner[rows], questions), len(rows))
        condition = AnyOf(self.condition.matrix[rows], self.condition.limit[rows], starts)
        slack = abs(condition.matrix) @ star.slack().numpy(force=True).ravel()
        return OutputGoals(condition, slack, questions, np.zeros_like(questions))

    def largest_slack(self, slack: np.ndarray) -> np.ndarray:
        return (abs(self.condition.matrix) @ slack).max(0, initial=0)

    def replay(self, point: np.ndarray) -> Witness:
        output = self.network.run(self.image(point)).ravel().astype(np.float64)
        fails = ~(self.condition.matrix @ output <= self.condition.limit) | ~np.isfinite(output).all()
        return Witness(point, np.flatnonzero(np.bincount(self.owner[fails], minlength=self.questions) == 0))

    def distances(self, output: Tensor, point: np.ndarray, questions: np.ndarray) -> Tensor:
        entries = sparse.coo_array(self.condition.matrix)
        coords = torch.tensor(np.array(entries.coords))
        matrix = torch.sparse_coo_tensor(coords, entries.data, entries.shape, check_invariants=False)
        rows = (matrix.to(output) @ output.flatten(1).T).T - torch.tensor(self.condition.limit).to(output)
        owner = torch.tensor(self.owner, device=output.device).expand_as(rows)
        largest = rows.new_zeros((len(rows), self.questions)).scatter_reduce(1, owner, rows, "amax", include_self=False)
        return largest[:, questions]
