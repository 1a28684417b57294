"""Perturbations of a chosen difficulty. It grows with the kinks, and as the strength nears the first flip."""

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

CANDIDATES = 12  # perturbations that are tried for one instance
HALVINGS = 10  # of the logarithm of the strength, in the search for the first flip
WEAKEST = 1e-4  # the least strength that is tried, as a share of a kind's greatest
GRADIENT_ROUNDS = 3


@dataclass(frozen=True)
class Tier:
    """One level of difficulty in a generated benchmark."""

    name: str
    kinks: int  # about how many kinks an instance should have
    nearness: float  # its strength is this share of the first that flips a label, or that share's inverse
    sides: tuple[int, ...]  # the side lengths of its patches
    distance: int  # of their centres from the kidneys, in steps between voxels; further off, more kinks precede a flip


TIERS = (
    Tier("easy", 15, 0.5, (1, 2), 2),
    Tier("medium", 120, 0.7, (2, 3), 4),
    Tier("hard", 700, 0.9, (3, 4), 7),
    Tier("open", 3000, 0.98, (5, 6), 11),
)


@dataclass(frozen=True)
class Candidate:
    """A perturbation whose strength is still to be chosen."""

    kind: str
    text: Callable[[float], str]  # the perturbation's text, at a strength from 0 to 1
    first_flip: float = 1.0  # the least strength at which a flip was seen
    corner: np.ndarray | None = None  # the parameters that gave it


@dataclass(frozen=True)
class Choice:
    """The perturbation that was chosen for an instance, at its strength."""

    kind: str
    text: str
    kinks: int
    nearness: float  # its strength over the least at which a flip was seen


class Phantom:
    """One image with the network's labels on it, for which perturbations of a given difficulty are chosen."""

    def __init__(self, network: Network, image: np.ndarray) -> None:
        self.network = network
        self.image = image[None].astype(np.float32)
        self.labels, _ = network.segment(self.image)

    def choose(self, tier: Tier, is_flipped: bool, is_line: bool, random: np.random.Generator) -> Choice:
        """Of some random perturbations, the one whose kinks are nearest to the tier's.

        A line has one parameter. Below the first flip that was seen, a better attack may still find one.
        """
        nearness = 1 / tier.nearness if is_flipped else tier.nearness
        ranked: list[tuple[float, Candidate]] = []
        while len(ranked) < CANDIDATES and not any(misfit < math.log(2) for misfit, _ in ranked):
            candidate = (self._beam_hardening if is_line else self._patch)(tier, random)
            count = perturb(self.image, [candidate.text(1)]).parameters
            for end in np.zeros(count), np.ones(count):
                candidate = self._weakest(candidate, end)
            if candidate.corner is not None and candidate.first_flip > 2 * WEAKEST:
                kinks = self._kinks(candidate.text(nearness * candidate.first_flip))
                ranked.append((abs(math.log((kinks + 1) / tier.kinks)), candidate))
        _, best = min(ranked, key=lambda entry: entry[0])
        for _ in range(0 if is_line else GRADIENT_ROUNDS):
            best = self._weakest(best, self._steepest_corner(best))
        text = best.text(nearness * best.first_flip)
        return Choice(best.kind, text, self._kinks(text), nearness)

    def _beam_hardening(self, tier: Tier, random: np.random.Generator) -> Candidate:
        middle = random.choice(np.nonzero(self.labels)[0])
        reach = random.integers(2 * max(tier.sides) - 3)
        slices = f"{max(middle - reach, 0)},{min(middle + reach, len(self.labels) - 1)}"
        return Candidate("beam-hardening", lambda s: f"beam-hardening low=0 high={100 * s:.5g} slices={slices}")

    def _patch(self, tier: Tier, random: np.random.Generator) -> Candidate:
        """A random patch perturbation: a cube near the kidneys, whose voxels range about its mean."""
        side = int(random.choice(tier.sides))
        near = np.argwhere(abs(ndimage.distance_transform_cdt(self.labels == 0, "taxicab") - tier.distance) <= 1)
        corner = (random.choice(near) - side // 2).clip(0, np.subtract(self.labels.shape, side))
        level = self.image[0][tuple(map(slice, corner, corner + side))].mean()
        start = f"patch corner={','.join(map(str, corner))} size={side}"
        return Candidate("patch", lambda s: f"{start} low={level - 255 * s:.3f} high={level + 255 * s:.3f}")

    def _member(self, candidate: Candidate, strength: float, corner: np.ndarray) -> np.ndarray:
        return perturb(self.image, [candidate.text(strength)]).realise(corner)

    def _weakest(self, candidate: Candidate, corner: np.ndarray) -> Candidate:
        """The candidate with a lower first flip, if this corner of its parameters has one."""

        def flips(strength: float) -> bool:
            labels, _ = self.network.segment(self._member(candidate, strength, corner))
            return not np.array_equal(labels, self.labels)

        low = WEAKEST
        high = candidate.first_flip
        if not flips(high):
            return candidate
        for _ in range(HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if flips(middle) else (middle, high)
        return replace(candidate, first_flip=high, corner=corner)

    def _steepest_corner(self, candidate: Candidate) -> np.ndarray:
        """The corner of a patch that most lowers the margin of the voxel that flips first."""
        assert candidate.corner is not None
        member = self._member(candidate, candidate.first_flip, candidate.corner)
        image = torch.tensor(member[None], dtype=torch.float32, requires_grad=True)
        with torch.enable_grad():
            background, kidney = evaluate(self.network.graph, image)[0]
            margins = torch.where(torch.tensor(self.labels > 0), kidney - background, background - kidney)
            (gradient,) = torch.autograd.grad(margins.min(), image)
        is_patch = self._member(candidate, 1, 1 - candidate.corner) != self._member(candidate, 1, candidate.corner)
        return 1.0 * (gradient[0].numpy()[is_patch] < 0)

    def _kinks(self, text: str) -> int:
        """Count the ReLUs whose sign differs between the two ends of a perturbation's range."""
        members = perturb(self.image, [text])
        ends = np.array([members.realise(np.full(members.parameters, end)) for end in (0.0, 1.0)])
        graph = self.network.graph
        with torch.no_grad():
            tensors = zip(graph.nodes, trace(graph, torch.tensor(ends, dtype=torch.float32)), strict=True)
            return sum(int(((y[0] > 0) != (y[1] > 0)).sum()) for node, y in tensors if isinstance(node.layer, Relu))
