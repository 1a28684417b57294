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
from unet_star.options import Options
from unet_star.properties.evidence import Evidence
from unet_star.properties.goals import OutputGoals
from unet_star.star.passes import kinks
from unet_star.star.tensor_star import TensorStar


@dataclass(frozen=True)
class Aim:
    """To decide each question by itself, or whether one input can reach more than `allowed` of them."""

    is_each: bool = False
    allowed: int = 0

    @property
    def needs_all(self) -> bool:
        """Whether one open question is as bad as many."""
        return not (self.is_each or self.allowed)


EACH = Aim(is_each=True)


@dataclass(frozen=True, eq=False)
class Witness:
    point: np.ndarray  # parameters in [0, 1]
    reached: np.ndarray  # the questions that onnxruntime answered with yes on it
    foreground: tuple[int, int, int] | None = None  # voxels more than the reference's: expected, seen, and in both


@dataclass(frozen=True)
class Kinks:
    """The ReLUs that switch between the two ends of a box."""

    by_node: dict[int, int]
    pass_seconds: float  # that one of the two passes took

    @property
    def count(self) -> int:
        return sum(self.by_node.values())


class Problem(ABC):
    """Picklable, and unchanged by the search. A question is answered with no once each of its goals is refuted."""

    questions: int
    goals_each: int = 1  # at most

    def __init__(self, network: Network, input_set: InputSet, options: Options, aim: Aim) -> None:
        self.network, self.input_set, self.options, self.aim = network, input_set, options, aim
        self._kinks: dict[bytes, Kinks] = {}

    @cached_property
    def graph(self) -> Graph:
        plain = self.options.is_published or self.options.concat == "rename"
        return self.network.graph if plain else simplified(self.network.graph)

    @cached_property
    def neurons(self) -> int:
        return sum(math.prod(node.shape) for node in self.graph.nodes if isinstance(node.layer, Relu))

    @cached_property
    def may_go_backward(self) -> bool:
        """Whether CROWN can stand in for a star. It is no published variant of one, and it leaves no hints."""
        options = self.options
        is_variant = options.is_published or (options.relu, options.concat) != (Options.relu, Options.concat)
        return not (is_variant or options.certificate) and is_shallow(self.graph)

    @property
    def centre(self) -> np.ndarray:
        return np.full(self.input_set.parameters, 0.5)

    def image(self, point: np.ndarray) -> np.ndarray:
        """As the model gets it."""
        with np.errstate(over="ignore"):
            return self.input_set.realise(point).astype(self.network.precision)

    def kinks(self, low: np.ndarray, high: np.ndarray) -> Kinks:
        """The latest are kept: those of a box, and of each side by which it is cut into a grid."""
        if (key := low.tobytes() + high.tobytes()) not in self._kinks:
            ends = [torch.tensor(self.image(end), device=self.options.device) for end in (low, high)]
            self._kinks = dict(list(self._kinks.items())[-tuning.GRID_PARAMETERS :])
            self._kinks[key] = Kinks(*kinks(self.graph, *ends))
        return self._kinks[key]

    def neuron_names(self, node: int, neurons: np.ndarray) -> np.ndarray:
        """What a certificate calls some neurons of a ReLU."""
        return LAYER * sum(isinstance(one.layer, Relu) for one in self.graph.nodes[: node + 1]) + neurons

    def output_names(self, outputs: np.ndarray) -> np.ndarray:
        """What a certificate calls some entries of the graph's output."""
        return outputs

    def goal_counts(self, questions: np.ndarray) -> np.ndarray:
        return np.full(len(questions), self.goals_each)

    def unmoved(self, star: TensorStar, questions: np.ndarray) -> Evidence | None:
        """Against those of some questions that no parameter can touch, if the clean image is known to say no."""
        return None

    @abstractmethod
    def largest_slack(self, slack: np.ndarray) -> np.ndarray:
        """Of any goal, for each column of the slacks `[outputs, columns]`."""

    @abstractmethod
    def goals(self, star: TensorStar, low: np.ndarray, high: np.ndarray, questions: np.ndarray) -> OutputGoals:
        """The goals of some questions on a box, less any against which there is evidence already."""

    @abstractmethod
    def replay(self, point: np.ndarray) -> Witness:
        """What onnxruntime says."""

    @abstractmethod
    def distances(self, output: Tensor, point: np.ndarray, questions: np.ndarray) -> Tensor:
        """`[batch, questions]`, differentiable: at most zero where an output near `point`'s reaches a question."""
