"""One study and one distribution, from which numbered inputs are made and run."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnxruntime import RunOptions

from specs.distribution import Distribution, Member
from unet_star.results.sample import Draw, is_pilot
from unet_star.study.perturbation import Perturbation
from unet_star.study.segmenter import Cost
from unet_star.study.study import Study
from unet_star.study.truth import Truth
from unet_star.tasks.segmentation.assessment.design import Design
from unet_star.verdict import Verdict


@dataclass(frozen=True, eq=False)
class Experiment:
    """Makes and runs the numbered inputs of one assessment.

    It is picklable, and input `i` depends only on the seed and `i`, so it is the same wherever and whenever it runs.
    """

    study: Study
    perturbation: Perturbation
    distribution: Distribution
    design: Design

    @classmethod
    def of(cls, study: Study, perturbation: Perturbation, design: Design) -> "Experiment":
        study.prepare(perturbation.moves)  # first, since it refuses a volume that is too large to perturb
        return cls(study, perturbation, perturbation.distribution(study.subject), design)

    @property
    def is_fixed(self) -> bool:
        """Whether the perturbation has no randomness, so that one run is enough. Never for user code, which may itself
        be random."""
        return self.distribution.is_fixed and not self.study.model.is_users_code

    @cached_property
    def ends(self) -> int:
        """How many ends of the ranges run before the random draws: none for statistical bounds, which need random
        inputs only."""
        return 0 if self.design.purpose == "bounds" else self.distribution.end_count

    @cached_property
    def cost(self) -> Cost:
        return self.study.segmenter.cost(self.distribution.support(), self.study.wanted)

    def inputs_for(self, scores: int) -> int:
        if self.is_fixed:
            return 1
        return self.design.draws(scores) + (self.ends if self.design.purpose == "limits" else 0)

    def member(self, index: int) -> Member:
        return member_of(self.distribution, self.design.sampling.seed, self.ends, index)

    def segment(self, image: np.ndarray) -> np.ndarray:
        """The deployed function's labels of one input."""
        study = self.study
        _ = study.clean  # every other run builds on it
        return study.label_steps.apply(study.segmenter.run(image, None, study.wanted).labels())

    def draw(self, index: int, switch: RunOptions | None = None) -> Draw:
        """Run input `index`, and return its flips and figures. A voxel without a finite score counts as flipped, and as
        the worst."""
        study = self.study
        member = self.member(index)
        clean = study.clean
        inside = study.subject.inside
        found = study.segmenter.run(member.image, switch, study.wanted)
        margins = None
        expected = member.moved(clean.reference)
        if self.design.purpose == "bounds" and is_pilot(index):
            with np.errstate(over="ignore", invalid="ignore"):
                margins = found.margins(member.moved(clean.raw) if study.label_steps else expected)
        labels = found.labels()
        broken = found.broken()
        if study.label_steps:
            labels, broken = study.label_steps.carry(labels, broken)
        labels = inside(labels)
        expected = inside(expected)
        broken = inside(broken)
        count = int(np.count_nonzero(broken))
        verdicts = broken * np.uint8(Verdict.UNKNOWN) if count else None
        figures = clean.structures.figures(labels, expected, verdicts, self._truth(member))
        flips = np.flatnonzero((labels != expected) | broken)
        return Draw(flips, count, figures, margins, clean.structures.has_new_label(labels))

    def _truth(self, member: Member) -> Truth | None:
        """The ground truth for one input. Under motion it moves along, on the model's grid."""
        study = self.study
        subject, truth = study.subject, study.truth
        if not (truth and member.movers and subject.mask is not None):
            return truth
        moved = Truth.of(
            member.moved(subject.mask), subject.mask.shape, None, study.inputs.get("ignore_label"), subject.asked
        )
        return moved.with_outside_of(truth, float(np.prod(subject.placement.step)) if subject.placement else 1.0)


def member_of(distribution: Distribution, seed: int, ends: int, index: int) -> Member:
    """Input number `index`: one of the first `ends`, which are the ends of the ranges, or after those a random draw."""
    return distribution.end(index, seed) if index < ends else distribution.draw(seed, index - ends)
