"""The verdict for one image."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnx_ops import Network
from specs import perturb
from specs.conditions import LabelsChanged
from specs.geometry import Constraints, MovedSet
from specs.input_set import InputSet
from unet_star.options import Options
from unet_star.search import find_violation
from unet_star.search.outcomes import Answer
from unet_star.tasks.certify.attack import Attack
from unet_star.tasks.certify.grid import Box, Grid

Word = Literal["certified", "falsified", "misclassified", "unknown"]


@dataclass(frozen=True, eq=False)
class Outcome:
    verdict: Word
    counterexample: np.ndarray | None = None  # parameters in [0, 1]
    timed_out: bool = False
    seconds: float = 0.0


@dataclass(frozen=True, eq=False)
class Certifier:
    """All that is the same for every image. It is picklable."""

    network: Network
    texts: Sequence[str]
    constraints: Constraints
    rank: int
    splits: int | None
    options: Options

    def input_set(self, image: np.ndarray) -> InputSet:
        images = perturb(image, self.texts)
        return images.with_constraints(self.constraints, self.rank) if isinstance(images, MovedSet) else images

    def decide(self, image: np.ndarray, label: int) -> Outcome:
        started = time.perf_counter()
        if self.network.segment(image)[0].item() != label:
            return Outcome("misclassified", seconds=time.perf_counter() - started)
        answer = _Search(self, self.input_set(image), label, started + self.options.timeout).run()
        words: dict[str, Word] = {"unsat": "certified", "sat": "falsified"}
        verdict = words.get(answer.result, "unknown")
        return Outcome(verdict, answer.witness, answer.result == "timeout", time.perf_counter() - started)


@dataclass(frozen=True, eq=False)
class _Search:
    certifier: Certifier
    images: InputSet
    label: int
    deadline: float

    def run(self) -> Answer:
        attack, splits = Attack(self.certifier.network, self.images, self.label), self.certifier.splits
        if (witness := attack.run(self.deadline)) is not None:
            return Answer("sat", witness)
        if splits is None:
            return self._ask(self.images, None)
        grid = Grid.of(self.images, splits)
        tried: dict[Box, Answer] = {}
        for cell in grid.cells(attack.points, attack.margins):
            if (answer := self._settle(list(grid.boxes_around(cell)), tried)).result != "unsat":
                return answer
        return Answer("unsat")

    def _settle(self, boxes: list[Box], tried: dict[Box, Answer]) -> Answer:
        """A proof on any box around a cell covers it. So a grid certifies all that a grid which it refines does."""
        if any(box in tried and tried[box].result == "unsat" for box in boxes):
            return Answer("unsat")
        for box in boxes:
            if box not in tried:
                tried[box] = self._bound(box)
                if tried[box].result != "unknown":
                    return tried[box]
        return Answer("unknown")

    def _bound(self, box: Box) -> Answer:
        """Multi-pixel rows are made only where single pixels leave the box open."""
        if isinstance(self.images, MovedSet) and self.images.constraints in ("neighbours", "decomposition"):
            answer = self._ask(self.images.with_constraints("pixel"), box)
            if answer.result != "unknown":
                return answer
        return self._ask(self.images, box)

    def _ask(self, images: InputSet, box: Box | None) -> Answer:
        if (left := self.deadline - time.perf_counter()) <= 0:
            return Answer("timeout")
        options = replace(self.certifier.options, method="exact" if box is None else "star", timeout=left)
        changed = LabelsChanged(np.full((1, 1, 1), self.label), allowed=0)
        ends = None if box is None else (np.array(box[0]), np.array(box[1]))
        return find_violation(self.certifier.network, images, changed, options, ends)
