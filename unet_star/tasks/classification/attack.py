"""A quick search for a counterexample, by inference alone."""

import itertools
import time
from dataclasses import dataclass, field

import numpy as np

from onnx_ops import Network
from specs.input_set import InputSet
from unet_star.search.falsify.sampling import members

SAMPLES = 56  # points tried before the local steps
STEPS = 0.2 * 0.9 ** np.arange(24)  # each as a share of the parameters' range


@dataclass(eq=False)
class Attack:
    """A search for a misclassified input. Every point runs in onnxruntime, so a counterexample needs no further
    replay."""

    network: Network
    images: InputSet
    label: int
    points: list[np.ndarray] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)  # the label's score less its best rival's, at each point

    def run(self, deadline: float) -> np.ndarray | None:
        """Try members of the set, then random steps from the worst. Returns a counterexample's parameters, or None."""
        random = np.random.default_rng(0)
        count = self.images.parameters
        sampled = ((1 + point) / 2 for point in members(count, SAMPLES))
        steps = ((self.points[np.argmin(self.margins)] + random.normal(0, step, count)).clip(0, 1) for step in STEPS)
        for point in itertools.chain(sampled, steps):
            labels, scores = self.network.segment(self.images.realise(point))
            is_finite = np.isfinite(scores).all()
            if is_finite and labels.item() != self.label:
                return point
            self.points.append(point)
            self.margins.append(
                float(scores.flat[self.label] - np.delete(scores, self.label).max()) if is_finite else 0
            )
            if time.perf_counter() > deadline:
                break
        return None
