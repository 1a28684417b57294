"""The search for a witness where bounds cannot help. It proposes inputs, and the judge replays each of them."""

import itertools
import math
import time
from collections.abc import Iterator

import numpy as np
import torch

from onnx_ops.evaluate import evaluate
from specs.vnnlib.region import Region
from unet_star import tuning
from unet_star.options import Options
from unet_star.properties.outputs import OutputProblem
from unet_star.tasks.competition.queries.judge import Judge
from unet_star.tasks.competition.queries.query import LinearQuery

Proposals = Iterator[np.ndarray | None]  # one for each step: parameters that seem to violate, if it found any


def random_search(judge: Judge, case: np.ndarray, region: Region) -> Proposals:
    """Hill climbing on the model in onnxruntime, so it works with any operator. It never ends.

    Each step draws a share of the parameters anew, and keeps the change unless the violation is further away.
    """
    random = np.random.default_rng(0)
    count = len(region.middle)
    distance_of = judge.distance_to(case)
    for restart in itertools.count(1):
        best = region.middle
        least = np.inf
        for step in range(restart * tuning.CLIMB_STEPS):
            share = (count + 1.0) ** -random.random() if step else 1.0
            fresh = (
                random.uniform(-1, 2, count)
                if step % 2
                else best + random.normal(0, 0.1 ** random.uniform(0, 4), count)
            )
            point = region.towards(np.where(random.random(count) < share, fresh.clip(0, 1), best))
            distance = distance_of(region.point(point))
            if distance <= least:
                best = point
                least = distance
            yield point if distance <= 0 else None


def gradient_search(query: LinearQuery, options: Options, case: np.ndarray, region: Region) -> Proposals:
    """Projected gradient descent with momentum from random starts, each after one clause. It never ends.

    A jump has no gradient, so `evaluate` gives it that of a ramp (Bengio et al. 2013, the straight-through estimator).
    """
    members = query.input_set(region)
    condition = query.condition(case, region, 0.0, np.inf)
    problem = OutputProblem(query.network, members, options.algorithm, options.resources, condition)
    clauses = np.arange(problem.questions)
    starts = int(
        np.clip(
            tuning.ATTACK_ENTRIES // sum(math.prod(node.shape) for node in query.network.graph.nodes),
            tuning.FEWEST_ATTACK_STARTS,
            64,
        )
    )
    random = np.random.default_rng(0)
    for restart in itertools.count():
        points = random.random((starts, members.parameters))
        momentum = np.zeros_like(points)
        steps = tuning.ATTACK_STEPS * 2 ** (restart % 4)
        for step in range(steps):
            images = torch.tensor(np.array([members.realise(point) for point in points]), dtype=torch.float32)
            with torch.enable_grad():
                outputs = evaluate(query.network.graph, images.requires_grad_())
                distances = problem.distances(outputs, region.middle, clauses)
                if not step:
                    ranks = np.arange(starts) % min(len(clauses), restart + 2)
                    targets = distances.argsort(1)[np.arange(starts), ranks]
                (gradient,) = torch.autograd.grad(distances[np.arange(starts), targets].sum(), images)
            nearest = distances.detach().nan_to_num(torch.inf).amin(1)
            yield points[int(nearest.argmin())] if nearest.min() <= 0 else None
            slopes = gradient.nan_to_num().flatten(1).numpy()[:, members.order] @ region.generators
            momentum = tuning.ATTACK_MOMENTUM * momentum + slopes / (abs(slopes).mean(1, keepdims=True) + 1e-30)
            moved = points - 0.25 * 0.04 ** (step / steps) * np.sign(momentum)
            points = np.array([region.towards(point) for point in moved.clip(0, 1)])


def proposed(proposals: Proposals, until: float) -> Iterator[np.ndarray]:
    """What a search proposes before a moment of `time.monotonic`."""
    while time.monotonic() < until:
        if (point := next(proposals)) is not None:
            yield point
