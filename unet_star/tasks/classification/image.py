"""The verdict for one image."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np

from onnx_ops import Network
from specs import perturb
from specs.conditions import LabelsChanged
from specs.geometry import Constraints, MovedSet
from specs.input_set import InputSet
from unet_star.errors import is_out_of_memory
from unet_star.execution.alarm import Overdue, alarm
from unet_star.files.scans.fields import read_field
from unet_star.options import Options
from unet_star.search import find_violation
from unet_star.search.outcomes import Answer
from unet_star.tasks.classification.attack import Attack
from unet_star.tasks.classification.grid import Box, ParameterGrid

Word = Literal["certified", "falsified", "misclassified", "unknown"]
# The enclosures that a cell gets. Planes need not be parallel, so they can beat `joint` on a cell that holds kinks.
IN_TURN: dict[Constraints, tuple[Constraints, ...]] = {
    "pixel": ("pixel",),
    "neighbours": ("pixel", "neighbours"),
    "decomposition": ("pixel", "decomposition"),
    "joint": ("joint", "pixel", "decomposition", "neighbours"),
}


@dataclass(frozen=True, eq=False)
class ImageOutcome:
    verdict: Word
    counterexample: np.ndarray | None = None  # parameters in [0, 1]
    timed_out: bool = False
    seconds: float = 0.0
    error_probability: float = 0.0  # the chance that random probes misled its search


@dataclass(frozen=True, eq=False)
class Certifier:
    """Certifies images one at a time, with the network and the settings that they share. It is picklable."""

    network: Network
    texts: Sequence[str]
    constraints: Constraints
    rank: int
    splits: int | None
    options: Options

    def input_set(self, image: np.ndarray) -> InputSet:
        images = perturb(image, self.texts, read_field=read_field)
        return images.with_constraints(self.constraints, self.rank) if isinstance(images, MovedSet) else images

    def decide(self, image: np.ndarray, label: int) -> ImageOutcome:
        started = time.perf_counter()
        predicted, scores = self.network.segment(image)
        if not np.isfinite(scores).all():
            return ImageOutcome("unknown", seconds=time.perf_counter() - started)
        if predicted.item() != label:
            return ImageOutcome("misclassified", seconds=time.perf_counter() - started)
        try:
            with alarm(self.options.timeout):
                answer = _Search(self, self.input_set(image), label, started + self.options.timeout).run()
        except Overdue:
            answer = Answer("timeout")
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            answer = Answer("unknown")
        words: dict[str, Word] = {"unsat": "certified", "sat": "falsified"}
        verdict = words.get(answer.result, "unknown")
        seconds = time.perf_counter() - started
        return ImageOutcome(verdict, answer.witness, answer.result == "timeout", seconds, answer.error_probability)


@dataclass(frozen=True, eq=False)
class _Search:
    """The search for one image's verdict: a quick attack, and then proofs."""

    certifier: Certifier
    images: InputSet
    label: int
    deadline: float

    def run(self) -> Answer:
        attack = Attack(self.certifier.network, self.images, self.label)
        splits = self.certifier.splits
        if (witness := attack.run(self.deadline)) is not None:
            return Answer("sat", witness)
        if splits is None:
            return self._ask(self.images, None)
        grid = ParameterGrid.of(self.images, splits)
        return self._cover(grid, grid.cells(attack.points, attack.margins))

    def _cover(self, grid: ParameterGrid, cells: np.ndarray) -> Answer:
        """Try to prove every cell of the grid, and return `unsat` if all are. A proof on any block around a cell covers
        it.

        Blocks double while they succeed, which saves time. A cell that fails is tried in each coarser grid that this
        one refines, so refining never certifies less. Multi-pixel rows are made only where single pixels fail.
        """
        sets = [self.images]
        if isinstance(moved := self.images, MovedSet):
            sets = [
                moved.with_constraints(one, min(moved.rank, moved.image.size)) for one in IN_TURN[moved.constraints]
            ]
        fallbacks = [(images, size) for size in range(1, grid.side + 1) if grid.side % size == 0 for images in sets]
        ask = cache(self._ask)
        size = 1
        is_growing = True
        while len(cells):
            for images, each in (sets[0], size), *fallbacks:
                low, high = box = grid.block(cells[0], each)
                if (answer := ask(images, box)).result != "unknown":
                    break
            if answer.result != "unsat":
                return answer
            if (images, each) != (sets[0], size):
                size = max(size // 2, 1)
                is_growing = False
            elif is_growing:
                size *= 2
            centres = (cells + 0.5) / grid.splits
            cells = cells[~((low < centres) & (centres < high)).all(1)]
        return Answer("unsat")

    def _ask(self, images: InputSet, box: Box | None) -> Answer:
        if (left := self.deadline - time.perf_counter()) <= 0:
            return Answer("timeout")
        options = replace(self.certifier.options, method="exact" if box is None else "star").within(left).without_ray()
        changed = LabelsChanged(np.full((1, 1, 1), self.label), allowed=0)
        low, high = box or ((0.0,) * images.parameters, (1.0,) * images.parameters)
        ends = np.array(low), np.array(high)
        return find_violation(self.certifier.network, images, changed, options, ends)
