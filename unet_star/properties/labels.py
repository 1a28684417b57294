"""Questions about the labels of a segmentation, or of a classifier, which counts as one voxel."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from onnx_ops import Network
from specs.conditions import AnyOf
from specs.input_set import VARIES, InputSet
from unet_star import rounding
from unet_star.options import Algorithm, Resources
from unet_star.properties import evidence
from unet_star.properties.goals import OutputGoals
from unet_star.properties.margins import Margins
from unet_star.properties.problem import Aim, Problem, Witness
from unet_star.star.tensor_star import TensorStar


class LabelProblem(Problem):
    """One question for each voxel: can some input change its label?

    A voxel keeps its label while all its margins are positive, so it has a goal for each margin: that it falls to zero.
    A voxel in `lost` has lost its label on a known input, and is asked instead whether some input keeps it. Its one
    goal is that all margins reach zero.
    """

    def __init__(
        self,
        network: Network,
        input_set: InputSet,
        algorithm: Algorithm,
        resources: Resources,
        labels: np.ndarray,
        aim: Aim,
        lost: np.ndarray | None = None,
    ) -> None:
        super().__init__(network, input_set, algorithm, resources, aim)
        self.labels = labels
        self.questions = labels.size
        self.goals_each = Margins.count(network)
        self.asked = np.broadcast_to(True, labels.shape)  # replays ignore the voxels that are not asked about
        self.lost = np.zeros(labels.size, bool)
        if lost is not None:
            self.lost[lost] = True
        self._latest_box: tuple[np.ndarray, np.ndarray] | None = None

    def segment(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.network.segment(image)

    def goal_counts(self, questions: np.ndarray) -> np.ndarray:
        return np.where(self.lost[questions], 1, self.goals_each)

    def voxels_read(self, questions: np.ndarray) -> np.ndarray:
        is_read = np.zeros(self.questions, bool)
        is_read[questions] = True
        return is_read.reshape(self.graph.shape(self.graph.output)[1:])

    def goals(self, star: TensorStar, low: np.ndarray, high: np.ndarray, questions: np.ndarray) -> OutputGoals:
        expected = self._expected_on(low, high)[questions].astype(np.int64)
        is_steady = expected != VARIES
        varies = questions[~is_steady]
        voxels = questions[is_steady]
        margins = Margins.of(self.network, expected[is_steady])
        centre, radius, slack = (
            margins.terms(tensor.flatten(1).numpy(force=True), voxels).astype(np.float64)
            for tensor in (star.anchor, star.radius, star.slack())
        )
        slack = slack.sum(0) + self._tie(centre, radius + slack)  # [slots, voxels]
        middle = (margins.signs * centre).sum(0)
        least = middle - radius.sum(0) - slack
        closest = slack.flat[np.abs(middle).argmin()] if len(voxels) else 0
        least[:, self.lost[voxels]] = -np.inf
        screened = evidence.margins(voxels, np.arange(self.goals_each)[:, None], least)
        which, slot = np.nonzero(~screened.holds.T)
        voxel = voxels[which]
        lost = self.lost[voxels[which]]
        terms = len(margins.signs)
        columns = margins.channels[:, slot, which] * self.questions + voxel
        signs = margins.signs[:, slot, which] * np.where(lost, -1.0, 1.0)
        entries = signs.T.ravel(), columns.T.ravel(), terms * np.arange(len(voxel) + 1)
        starts = np.flatnonzero(~lost | (slot == 0))
        # A voxel whose expected label varies gets an empty conjunction, which nothing refutes.
        condition = AnyOf(
            sparse.csr_array(entries, (len(voxel), star.anchor.numel())),
            np.zeros(len(voxel)),
            np.append(starts, np.full(len(varies) + 1, len(voxel))),
        )
        slots = np.append(slot[starts], np.zeros_like(varies))
        return OutputGoals(
            condition, slack[slot, which], np.append(voxel[starts], varies), slots, screened, float(closest)
        )

    def largest_slack(self, slack: np.ndarray) -> np.ndarray:
        """The largest slack of any margin, for each column.

        It is infinite behind a Sigmoid, whose ties depend on the scores.
        """
        saturates = self.network.labels and self.network.labels.saturates
        return 2 * slack.max(0) + (np.inf if saturates else self._tie(slack, slack))

    def _tie(self, centre: np.ndarray, reach: np.ndarray) -> np.ndarray | float:
        """The extra margin that keeps the final Softmax or Sigmoid from rounding two scores to a tie.

        The scores are within `reach` of `centre`. Where no margin is enough, this is the widest that they can have.
        """
        eps = float(np.finfo(self.network.precision).eps)
        assert self.network.labels
        if not self.network.labels.saturates:
            return rounding.HEAD_TIE * eps * self.network.labels.has_head
        lower, upper = centre - reach, centre + reach
        gap = rounding.sigmoid_gap(upper.min(0), lower.max(0), eps)
        return rounding.HEAD_TIE * eps + np.minimum(gap, upper.max(0) - lower.min(0))

    def _expected_on(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The flat labels that are expected on a box of parameters.

        The last box's are cached, since each preview asks again.
        """
        if self._latest_box is None or not np.array_equal(self._latest_box[0], [low, high]):
            self._latest_box = np.array([low, high]), self.input_set.expected_labels(self.labels, low, high).ravel()
        return self._latest_box[1]

    def replay(self, point: np.ndarray) -> Witness:
        """Segment the input at `point` in onnxruntime, and return the questions that it reaches.

        Overflowed voxels reach none.
        """
        seen, scores = self.segment(self.image(point))
        expected = self.input_set.expected_labels(self.labels, point, point)
        is_finite = np.isfinite(scores).all(0)
        expected = np.where(expected == VARIES, seen, expected) if expected is not self.labels else expected
        flipped = self.flipped((seen != expected) & self.asked, scores).ravel()
        counts = self.labels, expected, seen, np.logical_and(expected, seen)
        size, *sizes = (np.count_nonzero(np.logical_and(one, self.asked)) for one in counts)
        wanted, got, shared = (one - size for one in sizes)
        foreground = (int(wanted), int(got), int(shared)) if is_finite.all() else None
        return Witness(point, np.flatnonzero((flipped != self.lost) & is_finite.ravel()), foreground)

    def flipped(self, differs: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Of the voxels whose label `differs` from the expected one, those that were flipped by the perturbation."""
        return differs

    def distances(self, output: Tensor, point: np.ndarray, questions: np.ndarray) -> Tensor:
        expected = self.input_set.expected_labels(self.labels, point, point).ravel()[questions].astype(np.int64)
        margins = Margins.of(self.network, expected.clip(min=0))
        terms = output.flatten(2)[:, torch.tensor(margins.channels), torch.tensor(questions)]
        least = (terms * torch.tensor(margins.signs).to(terms)).sum(1).amin(1)
        return least * torch.tensor(np.where(self.lost[questions], -1, 1)).to(least)
