"""Questions whose answer is known to be yes, because onnxruntime gave it. None of them may be proved."""

import itertools

import numpy as np
import torch
from scipy import sparse

from specs.conditions import AnyOf
from tests.engine.cases import Span, settings
from tests.onnx_ops.sketch import Sketch
from unet_star import rounding
from unet_star.clock import Clock, OutOfTime
from unet_star.execution.pool import Pool
from unet_star.properties.labels import LabelProblem
from unet_star.properties.outputs import OutputProblem
from unet_star.properties.problem import EACH
from unet_star.search.frontier import Frontier
from unet_star.search.ledger import Ledger
from unet_star.search.scheduler import search
from unet_star.search.unit import Unit
from unet_star.star.drift import Drift
from unet_star.star.predicate import Predicate
from unet_star.star.propagation import reach
from unet_star.star.tensor_star import TensorStar

MOST_STEPS = 12  # of a search; a question that can be reached would be split without end
SECONDS = 1  # only a backstop: time that runs out proves nothing
MIXED = np.where(np.arange(27) % 4 == 1, -1, 1).reshape(3, 3, 3) / 13  # 20 weights against 7


def needs(monkeypatch, name, is_right, without=0):
    """Asserts that something is right with an allowance, and wrong without it."""
    assert is_right()
    monkeypatch.setattr(rounding, name, without)
    assert not is_right()


def segment(network, low, high):
    """The set of the inputs from `low` to `high`, with one parameter."""
    low, high = (np.resize(end, network.graph.input_shape).astype(np.float64) for end in (low, high))
    return Span((low + high) / 2, (high - low)[None] / 2)


def some_members(parameters, count=32):
    """Points of the box: corners, and as many inside."""
    inside = np.random.default_rng(0).random((2 * count, parameters))
    return np.concatenate([np.tile([[0.0], [1.0]], parameters), inside[:count].round(), inside[count:]])


def proved(problem, seconds=SECONDS):
    """Which questions a short search closes."""
    unit, steps = Unit.whole(problem.input_set.parameters, problem.questions), itertools.count()
    frontier = Frontier(Ledger(problem.questions, problem.aim, [unit]))

    def observe(stage):
        if next(steps) > MOST_STEPS:
            raise OutOfTime

    search(problem, [frontier], Pool(problem.resources), Clock(seconds), observe)
    assert not frontier.ledger.witnesses, "a witness could hide a wrong proof"
    return ~frontier.ledger.is_open


def limits_proved(network, members, room=0.0, count=32, seconds=SECONDS, **choices):
    """For each output and direction, whether it is proved never to come to the furthest value seen, plus `room`."""
    points = some_members(members.parameters, count)
    seen = np.array([network.run(members.realise(point)).ravel() for point in points], np.float64)
    assert np.isfinite(seen).all()
    identity = sparse.eye_array(seen.shape[1])
    limit = np.concatenate([seen.min(0), -seen.max(0)]) - room
    condition = AnyOf(sparse.csr_array(sparse.vstack([identity, -identity])), limit, np.arange(len(limit) + 1))
    problem = OutputProblem(network, members, *settings(**choices), condition)
    problem.aim = EACH  # so that the search does not give up at the first that stays open
    return proved(problem, seconds)


def is_sound(sketch, low, high=None, count=4):
    """Whether nothing that a model does from `low` to `high` is proved impossible."""
    network = sketch.model().function()
    return not limits_proved(network, segment(network, low, low if high is None else high), count=count).any()


def labels_proved(network, members, labels, **choices):
    """Which voxels are proved to keep `labels`, and which some member was seen to change."""
    seen = [network.segment(members.realise(point))[0] != labels for point in some_members(members.parameters)]
    return proved(LabelProblem(network, members, *settings(**choices), labels, EACH)), np.any(seen, 0).ravel()


def slack_at(network, image):
    """Of each output, for the set of this one input."""
    anchor = torch.tensor(image, dtype=torch.float64).view(network.graph.input_shape)
    drift = Drift.of_input(anchor, torch.zeros_like(anchor), network.precision)
    return reach(network.graph, TensorStar(anchor, {}, Predicate(), anchor.dtype, drift=drift)).slack().numpy()


def behind_a_long_sum():
    """A model and a nearly flat image. Its kernels keep the error of the normalisation, and shrink independent ones."""
    s = Sketch(1, 1, 40, 40, 40)
    x = s.InstanceNormalization("x", np.ones(1), np.ones(1))
    for _ in range(7):
        x = s.Conv(s.Relu(x), MIXED[None, None])
    s.Slice(x, [20, 0, 0], [21, 1, 2], [2, 3, 4])
    image = np.full((40, 40, 40), 1.1)
    image[:8] = 0.3
    return s, image
