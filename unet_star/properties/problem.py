"""What is asked of a network and a set of inputs, as numbered questions: can some input make this happen?"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from onnx_ops import Network
from onnx_ops.graph import Graph
from onnx_ops.layers import Relu
from specs.conditions import AnyOf
from specs.input_set import VARIES, InputSet
from unet_star.bounds.crown import is_shallow
from unet_star.graph.rewrite import simplified
from unet_star.options import Options
from unet_star.properties.goals import GENERATOR_ULPS, OutputGoals
from unet_star.star.passes import value
from unet_star.star.tensor_star import TensorStar

OUTPUT_ULPS = 4
SMALLEST_SCORE = 2.0  # a final Sigmoid or Softmax rounds as if scores were at least this large
SMALL_NETWORK = 2500  # neurons: float64 costs little here, and such networks are asked about very wide sets
WIDE = 4.0  # a set is wide if the images at its ends are this many times as large as its centre's


@dataclass(frozen=True, eq=False)
class Witness:
    point: np.ndarray  # parameters in [0, 1]
    reached: np.ndarray  # the questions that onnxruntime answered with yes on it


@dataclass(frozen=True, eq=False)
class Baseline:
    """What onnxruntime's labels at a set's centre showed."""

    slack: float
    lost: np.ndarray  # the voxels that have lost their label there
    tied: np.ndarray  # those within a few slacks of a tie


class Problem(ABC):
    """Picklable, and unchanged by the search."""

    questions: int
    allowed: int | None  # one input must reach more than this many questions; or None, to decide each by itself

    def __init__(self, network: Network, input_set: InputSet, options: Options) -> None:
        self.network, self.input_set, self.options = network, input_set, options

    @cached_property
    def graph(self) -> Graph:
        plain = self.options.method == "paper" or self.options.concat == "rename"
        return self.network.graph if plain else simplified(self.network.graph)

    @cached_property
    def neurons(self) -> int:
        return sum(math.prod(node.shape) for node in self.graph.nodes if isinstance(node.layer, Relu))

    @cached_property
    def is_shallow(self) -> bool:
        return is_shallow(self.graph)

    @property
    def centre(self) -> np.ndarray:
        return np.full(self.input_set.parameters, 0.5)

    def image(self, point: np.ndarray) -> np.ndarray:
        """As the model gets it."""
        with np.errstate(over="ignore"):
            return self.input_set.realise(point).astype(self.network.precision)

    def output(self, image: np.ndarray) -> np.ndarray:
        """onnxruntime's value of `graph`."""
        return self.network.run(image)

    def rounding(self, at_centre: np.ndarray, smallest: float = 0.0) -> np.ndarray:
        """How far onnxruntime may be from real arithmetic on each output: twice the most seen, and a few ulps.

        The centre stands for a narrow set. A few more members are run where it may not, or where they cost little.
        """
        rounding, count = self._rounding_at(self.centre, at_centre, smallest), self.input_set.parameters
        if count and ((self.input_set.affine and self.neurons <= SMALL_NETWORK) or self._is_wide()):
            inner = np.random.default_rng(0).random(count)
            for point in (np.zeros(count), np.ones(count), inner, 1 - inner):
                np.maximum(rounding, self._rounding_at(point, self.output(self.image(point)), smallest), out=rounding)
        return rounding

    def _is_wide(self) -> bool:
        low, middle, high = (np.abs(self.input_set.realise(at * self.centre)).max() for at in range(3))
        return bool(max(low, high) > WIDE * middle)

    def _rounding_at(self, point: np.ndarray, output: np.ndarray, smallest: float) -> np.ndarray:
        exact = value(self.graph, torch.tensor(self.input_set.realise(point), device=self.options.device))
        seen = (exact - torch.tensor(output, device=exact.device)).abs_()
        ulps = exact.abs_().clamp_(min=smallest).mul_(OUTPUT_ULPS * float(np.finfo(self.network.precision).eps))
        return ulps.add_(seen, alpha=2).nan_to_num_(torch.inf, torch.inf).numpy(force=True).ravel()

    @abstractmethod
    def goals(self, star: TensorStar, low: np.ndarray, high: np.ndarray, questions: np.ndarray) -> OutputGoals:
        """Goals for some questions on a box. A question that gets none is refuted there."""

    @abstractmethod
    def replay(self, point: np.ndarray) -> Witness:
        """What onnxruntime says."""

    @abstractmethod
    def distances(self, output: Tensor, point: np.ndarray, questions: np.ndarray) -> Tensor:
        """`[batch, questions]`, differentiable: at most zero where an output near `point`'s reaches a question."""


class OutputProblem(Problem):
    """One question for each conjunction of a condition."""

    allowed = 0

    def __init__(self, network: Network, input_set: InputSet, options: Options, condition: AnyOf) -> None:
        super().__init__(network, input_set, options)
        self.condition, self.questions = condition, len(condition.starts) - 1
        self.owner = np.repeat(np.arange(self.questions), np.diff(condition.starts))
        at_limit = OUTPUT_ULPS * np.finfo(network.precision).eps * np.abs(condition.limit)
        self.slack = abs(condition.matrix) @ self.rounding(self.output(self.image(self.centre))) + at_limit

    def goals(self, star: TensorStar, low: np.ndarray, high: np.ndarray, questions: np.ndarray) -> OutputGoals:
        rows = np.flatnonzero(np.isin(self.owner, questions))
        starts = np.append(np.searchsorted(self.owner[rows], questions), len(rows))
        return OutputGoals(
            AnyOf(self.condition.matrix[rows], self.condition.limit[rows], starts), self.slack[rows], questions
        )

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
        return rows.new_zeros((len(rows), self.questions)).scatter_reduce(1, owner, rows, "amax", include_self=False)[
            :, questions
        ]


class LabelProblem(Problem):
    """One question for each voxel: can it lose its label? For a voxel that is `lost` already: can it keep it?"""

    def __init__(
        self,
        network: Network,
        input_set: InputSet,
        options: Options,
        labels: np.ndarray,
        allowed: int | None,
        baseline: Baseline | None = None,
    ) -> None:
        super().__init__(network, input_set, options)
        self.labels, self.allowed, self.questions = labels, allowed, labels.size
        self.baseline = baseline or self._baseline()
        self.slack, self.lost = self.baseline.slack, np.zeros(labels.size, bool)
        self.lost[self.baseline.lost] = True
        self._latest_box: tuple[np.ndarray, np.ndarray] | None = None

    def segment(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.network.segment(image)

    def output(self, image: np.ndarray) -> np.ndarray:
        return self.segment(image)[1]

    def _baseline(self) -> Baseline:
        seen, scores = self.segment(self.image(self.centre))
        slack, best = float(self.rounding(scores, SMALLEST_SCORE).max()), scores.max(0)
        lost = self._flipped(self.centre, seen, scores) & (self.allowed is None)
        near = scores >= best - 4 * (slack + self._blur(scores, best))
        return Baseline(slack, np.flatnonzero(lost), np.flatnonzero(near.sum(0) > 1))

    def _blur(self, lesser: np.ndarray, greater: np.ndarray) -> np.ndarray | float:
        """The gap that a final Sigmoid needs to tell a score of at most `lesser` from one of at least `greater`.

        Somewhere between them it is no further than `far` from zero, and within 1 of there its slope is above
        `exp(-far - 1) / 4`.
        """
        if not (self.network.labels and self.network.labels.saturates):
            return 0.0
        far = np.maximum(lesser, -greater).clip(0, 50)
        gap = OUTPUT_ULPS * float(np.finfo(self.network.precision).eps) * 4 * np.exp(far + 1)
        return np.where(gap < 1, gap, np.inf)

    def goals(self, star: TensorStar, low: np.ndarray, high: np.ndarray, questions: np.ndarray) -> OutputGoals:
        expected = self._expected_on(low, high)[questions].astype(np.int64)
        anchor, radius = (tensor.flatten(1).numpy(force=True) for tensor in (star.anchor, star.radius))
        classes, voxels = anchor.shape
        varies, questions, own = (
            questions[expected == VARIES],
            questions[expected != VARIES],
            expected[expected != VARIES],
        )
        widening = 1 + GENERATOR_ULPS * torch.finfo(star.dtype).eps
        lower, upper = (anchor[:, questions] + sign * widening * radius[:, questions] for sign in (-1, 1))
        own_lower, own_upper = (end[own, np.arange(len(own))] for end in (lower, upper))
        slack = np.broadcast_to(self._pair_slack(lower, upper, own_lower, own_upper), lower.shape)
        # [voxel, rival]: a voxel that is lost needs all its rivals, and any other only those that may overtake it.
        needed = ~(own_lower - upper > slack).T | self.lost[questions, None]
        needed[np.arange(len(own)), own] = False
        which, rival = np.nonzero(needed)
        voxel, lost = questions[which], self.lost[questions[which]]
        columns = np.stack([own[which], rival], 1) * voxels + voxel[:, None]
        signs = np.where(lost, -1.0, 1.0)[:, None] * [1, -1]
        matrix = sparse.csr_array(
            (signs.ravel(), columns.ravel(), 2 * np.arange(len(voxel) + 1)), (len(voxel), classes * voxels)
        )
        starts = np.flatnonzero(~lost | (np.diff(voxel, prepend=-1) != 0))
        # A voxel whose expected label varies gets an empty conjunction, which nothing refutes.
        condition = AnyOf(matrix, np.zeros(len(voxel)), np.append(starts, np.full(len(varies) + 1, len(voxel))))
        return OutputGoals(condition, slack[rival, which], np.append(voxel[starts], varies))

    def _expected_on(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The latest box's are kept, since each preview asks again."""
        if self._latest_box is None or not np.array_equal(self._latest_box[0], [low, high]):
            self._latest_box = np.array([low, high]), self.input_set.expected_labels(self.labels, low, high).ravel()
        return self._latest_box[1]

    def _pair_slack(
        self, lower: np.ndarray, upper: np.ndarray, own_lower: np.ndarray, own_upper: np.ndarray
    ) -> np.ndarray | float:
        """`[rival, voxel]`. Where no gap is enough, the widest that the two scores can have keeps the slack finite."""
        if not (self.network.labels and self.network.labels.saturates):
            return self.slack
        blur = self._blur(np.minimum(upper, own_upper), np.maximum(lower, own_lower))
        return self.slack + np.minimum(blur, np.maximum(own_upper - lower, upper - own_lower))

    def replay(self, point: np.ndarray) -> Witness:
        seen, scores = self.segment(self.image(point))
        return Witness(point, np.flatnonzero((self._flipped(point, seen, scores) != self.lost) & self._finite(scores)))

    def distances(self, output: Tensor, point: np.ndarray, questions: np.ndarray) -> Tensor:
        expected = self.input_set.expected_labels(self.labels, point, point).ravel()[questions].astype(np.int64)
        scores = output.flatten(2)[:, :, questions]
        own = torch.tensor(expected, device=output.device).clamp(min=0).expand(len(scores), 1, -1)
        margins = scores.gather(1, own)[:, 0] - scores.scatter(1, own, -torch.inf).amax(1)
        return margins * torch.tensor(np.where(self.lost[questions], -1, 1)).to(margins)

    def _flipped(self, point: np.ndarray, seen: np.ndarray, scores: np.ndarray) -> np.ndarray:
        expected = self.input_set.expected_labels(self.labels, point, point)
        return ((seen != expected) & (expected != VARIES)).ravel() & self._finite(scores)

    @staticmethod
    def _finite(scores: np.ndarray) -> np.ndarray:
        return np.isfinite(scores).all(0).ravel()
