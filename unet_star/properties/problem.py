"""What is asked of a network and a set of inputs, as numbered questions: can some input make this happen?"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from onnx_ops import Network
from onnx_ops.graph import Graph
from onnx_ops.layers import Relu
from specs.input_set import InputSet
from star_check.zonotope import LAYER
from unet_star import tuning
from unet_star.bounds.crown import is_shallow
from unet_star.graph.rewrite import simplified
from unet_star.options import Algorithm, Resources
from unet_star.properties.evidence import Evidence
from unet_star.properties.goals import OutputGoals
from unet_star.star.passes import kinks
from unet_star.star.tensor_star import TensorStar


@dataclass(frozen=True)
class Aim:
    """What to decide: each question by itself (`is_each`), or whether one input reaches more than `allowed`."""

    is_each: bool = False
    allowed: int = 0

    @property
    def needs_all(self) -> bool:
        """Whether the property holds only if every question is proved, so that one open question is as bad as many."""
        return not (self.is_each or self.allowed)


EACH = Aim(is_each=True)


@dataclass(frozen=True, eq=False)
class Witness:
    """One input that was run in onnxruntime, and what it showed."""

    point: np.ndarray  # parameters in [0, 1]
    reached: np.ndarray  # the questions that onnxruntime answered with yes on it
    # The foreground's voxels, less the reference's count: in the expected labels, in those seen, and in both.
    foreground: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Kinks:
    """How many ReLUs are active at one of a box's two extreme corners and not at the other."""

    by_node: dict[int, int]
    pass_seconds: float  # of one pass through the graph

    @property
    def count(self) -> int:
        return sum(self.by_node.values())


class Problem(ABC):
    """A network, a set of inputs, and numbered questions of the form: can some input make this happen?

    A question is proved once each of its goals is refuted. A problem is picklable, and the search never changes it.
    """

    questions: int
    goals_each: int = 1  # the most goals of one question

    def __init__(
        self, network: Network, input_set: InputSet, algorithm: Algorithm, resources: Resources, aim: Aim
    ) -> None:
        self.network = network
        self.input_set = input_set
        self.algorithm = algorithm
        self.resources = resources
        self.aim = aim
        self._kinks: dict[bytes, Kinks] = {}

    @cached_property
    def graph(self) -> Graph:
        plain = self.algorithm.is_published or self.algorithm.concat == "rename"
        return self.network.graph if plain else simplified(self.network.graph)

    @cached_property
    def neurons(self) -> int:
        return sum(math.prod(node.shape) for node in self.graph.nodes if isinstance(node.layer, Relu))

    @cached_property
    def may_go_backward(self) -> bool:
        """Whether CROWN may replace a star: on a shallow graph, unless a certificate or a star variant is wanted."""
        algorithm = self.algorithm
        needs_star = algorithm.is_published or algorithm.looser_variants or algorithm.certificate
        return not needs_star and is_shallow(self.graph)

    @property
    def centre(self) -> np.ndarray:
        return np.full(self.input_set.parameters, 0.5)

    def image(self, point: np.ndarray) -> np.ndarray:
        """The input image for the parameters `point`, in the model's precision."""
        with np.errstate(over="ignore"):
            return self.input_set.realise(point).astype(self.network.precision)

    def kinks(self, low: np.ndarray, high: np.ndarray) -> Kinks:
        """Count the ReLUs that switch between the inputs at `low` and at `high`. The last few counts are cached."""
        if (key := low.tobytes() + high.tobytes()) not in self._kinks:
            ends = [torch.tensor(self.image(end), device=self.resources.device) for end in (low, high)]
            self._kinks = dict(list(self._kinks.items())[-tuning.GRID_PARAMETERS :])
            self._kinks[key] = Kinks(*kinks(self.graph, *ends))
        return self._kinks[key]

    def neuron_names(self, node: int, neurons: np.ndarray) -> np.ndarray:
        """The numbers by which a certificate names some flat `neurons` of the ReLU layer at `node`."""
        return LAYER * sum(isinstance(one.layer, Relu) for one in self.graph.nodes[: node + 1]) + neurons

    def output_names(self, outputs: np.ndarray) -> np.ndarray:
        """The numbers by which a certificate names some flat entries of the graph's output."""
        return outputs

    def goal_counts(self, questions: np.ndarray) -> np.ndarray:
        return np.full(len(questions), self.goals_each)

    def voxels_read(self, questions: np.ndarray) -> np.ndarray:
        """A mask `[z, y, x]` that holds each voxel of the graph's output on which a goal of these questions depends."""
        return np.ones(self.graph.shape(self.graph.output)[1:], bool)

    def unmoved(self, star: TensorStar, questions: np.ndarray) -> Evidence | None:
        """Evidence for those `questions` whose outputs no parameter can affect, or None if this problem cannot tell.

        A subclass may give it only where the clean image is known not to reach the question.
        """
        return None

    @abstractmethod
    def largest_slack(self, slack: np.ndarray) -> np.ndarray:
        """The largest slack that any goal has, for each column of the outputs' slacks `[outputs, columns]`."""

    @abstractmethod
    def goals(self, star: TensorStar, low: np.ndarray, high: np.ndarray, questions: np.ndarray) -> OutputGoals:
        """The goals of some `questions` on the box from `low` to `high`, whose output `star` encloses.

        Goals that are refuted on the way may be left out, with their evidence in `screened`.
        """

    @abstractmethod
    def replay(self, point: np.ndarray) -> Witness:
        """Run the input at `point` in onnxruntime, and return the questions that it reaches."""

    @abstractmethod
    def distances(self, output: Tensor, point: np.ndarray, questions: np.ndarray) -> Tensor:
        """How far each of a batch of outputs is from reaching each question, as a differentiable `[batch, questions]`.

        A distance of at most zero reaches the question. The outputs are those of inputs near `point`.
        """
