"""Perturbations of a chosen difficulty. It grows with the kinks, and as the strength nears the first violation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage

from onnx_ops import Network
from onnx_ops.evaluate import evaluate, trace
from onnx_ops.layers import Relu
from specs import perturb

CANDIDATES = 8  # perturbations that are tried for one instance
HALVINGS = 10  # of the logarithm of the strength, in the search for the first violation
WEAKEST = 1e-4  # of a kind's greatest strength
GRADIENT_ROUNDS = 3


@dataclass(frozen=True)
class Tier:
    name: str
    kinks: int  # that an instance should have, about
    nearness: float  # its strength is this share of the first that violates, or that share's inverse
    sides: tuple[int, ...]  # of its patches
    shares: tuple[float, ...]  # of the labels that may change


TIERS = (
    Tier("easy", 15, 0.5, (1, 2), (0.0,)),
    Tier("medium", 150, 0.7, (2, 3), (0.0,)),
    Tier("hard", 1000, 0.9, (3, 4), (0.0, 0.02)),
    Tier("open", 6000, 0.98, (5, 6), (0.0, 0.02)),
)


@dataclass(frozen=True)
class Candidate:
    kind: str
    text: Callable[[float], str]  # of the perturbation, at a strength from 0 to 1
    share: float
    first_violation: float = 1.0  # the least strength at which one was seen
    corner: np.ndarray | None = None  # the parameters that gave it


@dataclass(frozen=True)
class Choice:
    kind: str
    text: str
    share: float
    kinks: int
    nearness: float  # its strength over the least at which a violation was seen


class Phantom:
    """One image and the network's labels on it."""

    def __init__(self, network: Network, image: np.ndarray) -> None:
        self.network = network
        self.image = image[None].astype(np.float32)
        self.labels, _ = network.segment(self.image)

    def choose(self, tier: Tier, is_violated: bool, is_line: bool, random: np.random.Generator) -> Choice:
        """Of some random perturbations, the one whose kinks are nearest to the tier's.

        A line has one parameter. Below the first violation that was seen, a better attack may still find one.
        """
        nearness = 1 / tier.nearness if is_violated else tier.nearness
        ranked: list[tuple[float, Candidate]] = []
        while len(ranked) < CANDIDATES and not any(misfit < math.log(2) for misfit, _ in ranked):
            candidate = (self._beam_hardening if is_line else self._patch)(tier, random)
            count = perturb(self.image, [candidate.text(1)]).parameters
            for end in np.zeros(count), np.ones(count):
                candidate = self._weakest(candidate, end)
            if candidate.corner is not None and candidate.first_violation > 2 * WEAKEST:
                kinks = self._kinks(candidate.text(nearness * candidate.first_violation))
                ranked.append((abs(math.log((kinks + 1) / tier.kinks)), candidate))
        _, best = min(ranked, key=lambda entry: entry[0])
        for _ in range(0 if is_line else GRADIENT_ROUNDS):
            best = self._weakest(best, self._steepest_corner(best))
        text = best.text(nearness * best.first_violation)
        return Choice(best.kind, text, best.share, self._kinks(text), nearness)

    def _beam_hardening(self, tier: Tier, random: np.random.Generator) -> Candidate:
        middle = random.choice(np.nonzero(self.labels)[0])
        reach = random.integers(2 * max(tier.sides) - 3)
        slices = f"{max(middle - reach, 0)},{min(middle + reach, len(self.labels) - 1)}"
        share = float(random.choice(tier.shares))
        return Candidate("beam-hardening", lambda s: f"beam-hardening low=0 high={100 * s:.5g} slices={slices}", share)

    def _patch(self, tier: Tier, random: np.random.Generator) -> Candidate:
        """A cube near the kidneys, whose voxels range about its mean."""
        side = int(random.choice(tier.sides))
        near = np.argwhere(ndimage.binary_dilation(self.labels > 0, iterations=side + 2))
        corner = (random.choice(near) - side // 2).clip(0, np.subtract(self.labels.shape, side))
        level = self.image[0, *map(slice, corner, corner + side)].mean()
        start = f"patch corner={','.join(map(str, corner))} size={side}"
        share = float(random.choice(tier.shares))
        return Candidate("patch", lambda s: f"{start} low={level - 255 * s:.3f} high={level + 255 * s:.3f}", share)

    def _member(self, candidate: Candidate, strength: float, corner: np.ndarray) -> np.ndarray:
        return perturb(self.image, [candidate.text(strength)]).realise(corner)

    def _allowed(self, candidate: Candidate) -> int:
        return int(candidate.share * np.count_nonzero(self.labels))

    def _weakest(self, candidate: Candidate, corner: np.ndarray) -> Candidate:
        """The candidate with a lower first violation, if this corner of its parameters has one."""

        def violates(strength: float) -> bool:
            labels, _ = self.network.segment(self._member(candidate, strength, corner))
            return np.count_nonzero(labels != self.labels) > self._allowed(candidate)

        low, high = WEAKEST, candidate.first_violation
        if not violates(high):
            return candidate
        for _ in range(HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if violates(middle) else (middle, high)
        return replace(candidate, first_violation=high, corner=corner)

    def _steepest_corner(self, candidate: Candidate) -> np.ndarray:
        """The corner of a patch that most lowers the margins of the voxels that its first violation flips."""
        assert candidate.corner is not None
        member = self._member(candidate, candidate.first_violation, candidate.corner)
        image = torch.tensor(member[None], dtype=torch.float32, requires_grad=True)
        with torch.enable_grad():
            background, kidney = evaluate(self.network.graph, image)[0]
            margins = torch.where(torch.tensor(self.labels > 0), kidney - background, background - kidney)
            lowest = margins.flatten().topk(self._allowed(candidate) + 1, largest=False).values
            (gradient,) = torch.autograd.grad(lowest.sum(), image)
        is_patch = self._member(candidate, 1, 1 - candidate.corner) != self._member(candidate, 1, candidate.corner)
        return 1.0 * (gradient[0].numpy()[is_patch] < 0)

    def _kinks(self, text: str) -> int:
        """The ReLUs that differ between the two ends of a set."""
        members = perturb(self.image, [text])
        ends = np.array([members.realise(np.full(members.parameters, end)) for end in (0.0, 1.0)])
        graph = self.network.graph
        with torch.no_grad():
            tensors = zip(graph.nodes, trace(graph, torch.tensor(ends, dtype=torch.float32)), strict=True)
            return sum(int(((y[0] > 0) != (y[1] > 0)).sum()) for node, y in tensors if isinstance(node.layer, Relu))
