"""Projected gradient descent (Madry et al. 2018) on the model itself, which needs no star."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from onnx_ops.evaluate import evaluate
from specs.input_set import Enclosure, Voxels
from unet_star import tuning
from unet_star.execution.budget import RUNTIME_BYTES
from unet_star.search.findings import Findings
from unet_star.tiling.memory import gradient_bytes


def pgd(found: Findings, seeds: range, steps: int) -> Iterator[np.ndarray]:
    """Yield candidate witnesses from one run of PGD for each seed.

    It stops early if a run reaches no new question, unless one question is enough; towards a count it runs once.
    """
    problem = found.problem
    if (
        not problem.input_set.parameters
        or gradient_bytes(problem.graph) > problem.resources.memory * 1e9 - RUNTIME_BYTES
    ):
        return
    for seed in seeds:
        if not len(wanted := found.open[~found.reached[found.open]]):
            return
        yield from _run(found, wanted, seed, steps)
        if problem.aim.allowed or (problem.aim.is_each and not found.reached[wanted].any()):
            return


def _run(found: Findings, questions: np.ndarray, seed: int, steps: int) -> Iterator[np.ndarray]:
    """Run PGD from random starts, and yield the best point met if it seems to reach some of the `questions`."""
    problem = found.problem
    enclosure = found.enclosure
    middle = (found.unit.low + found.unit.high) / 2
    device = problem.resources.device
    count = problem.input_set.parameters
    size = max(problem.neurons, math.prod(problem.input_set.shape))
    restarts = min(max(tuning.PGD_NEURONS // size, 1), tuning.MOST_PGD_RESTARTS)
    points = torch.tensor(
        np.random.default_rng(seed).uniform(-1, 1, (restarts, count)), dtype=torch.float32, device=device
    )
    record = (0, 0.0)
    best = None
    for step in range(steps):
        found.clock.check()
        points.requires_grad_()
        with torch.enable_grad():
            distances = problem.distances(
                evaluate(problem.network.graph, _images(enclosure, points)), middle, questions
            )
            if problem.aim.needs_all:  # one question is enough, so each restart follows one of the nearest
                nearest = distances.topk(min(tuning.PGD_TARGETS, len(questions)), 1, largest=False).values
                loss = nearest[torch.arange(restarts), torch.arange(restarts) % nearest.shape[1]].sum()
            else:
                rank = max(distances.numel() // tuning.PGD_SCALE_RANK, 1)
                scale = distances.detach().abs().flatten().kthvalue(rank).values
                loss = torch.sigmoid(distances / scale.clamp(min=1e-12)).sum()
            (gradient,) = torch.autograd.grad(loss, points)
        points, distances = points.detach(), distances.detach()
        reached, depth = (distances <= 0).sum(1).tolist(), (-distances.amin(1)).tolist()
        leader = max(range(restarts), key=lambda restart: (reached[restart], depth[restart]))  # noqa: B023
        if (reached[leader], depth[leader]) > record:
            record = (reached[leader], depth[leader])
            best = points[leader]
        points = (points - tuning.LAST_PGD_STEP ** (step / steps) * gradient.nan_to_num().sign()).clamp(-1, 1)
    if best is not None:
        yield best.double().numpy(force=True)


def _images(enclosure: Enclosure, points: Tensor) -> Tensor:
    """The input images at `points`, `[batch, parameters]`, by the enclosure's linear terms alone."""
    images = torch.tensor(enclosure.anchor).to(points).repeat(len(points), 1, 1, 1, 1)
    for term in enclosure.terms:
        if isinstance(term, Voxels):
            own, points = points[:, : len(term.index)], points[:, len(term.index) :]
            index = torch.tensor(term.index[: own.shape[1]], device=points.device)
            images = (
                images.flatten(1)
                .index_add(1, index, own * torch.tensor(term.radius[: own.shape[1]]).to(own))
                .view_as(images)
            )
        else:
            own, points = points[:, : len(term.values)], points[:, len(term.values) :]
            z, y, x = (
                slice(start, start + size) for start, size in zip(term.origin, term.values.shape[2:], strict=True)
            )
            images[..., z, y, x] += torch.tensordot(own, torch.tensor(term.values[: own.shape[1]]).to(own), 1)
    return images
