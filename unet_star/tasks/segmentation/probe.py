"""What is known of a perturbation at one strength: from plain inferences, from the engine, or from a smaller set."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from specs.input_set import VARIES, InputSet
from unet_star.results.result import Report
from unet_star.search.outcomes import Observed, Verdict, VoxelVerdicts
from unet_star.study.measures import dice
from unet_star.tasks.segmentation.case import Case, changed


@dataclass(eq=False)
class Probe:
    """Only `observe` makes a voxel unstable, so each flip has been seen in onnxruntime on an image of this very set."""

    case: Case
    strength: float
    texts: list[str]
    input_set: InputSet
    reference: np.ndarray
    found: VoxelVerdicts = field(init=False)
    analysed: bool = False
    dice_proved: float = 0.0
    dice_seen: float = 1.0
    sizes_seen: list[int] = field(default_factory=list)  # the foreground of each input that was run

    def __post_init__(self) -> None:
        self.found = VoxelVerdicts(
            labels=self.reference,
            verdicts=np.full(self.reference.shape, Verdict.UNKNOWN, np.uint8),
            witnesses=np.zeros((0, self.input_set.parameters)),
            witness_of=np.full(self.reference.shape, -1, np.int32),
            status="timeout",
            initial_generators=self.input_set.parameters,
            final_generators=0,
            slack=0.0,
            seconds=0.0,
        )

    def observe(self, points: Iterable[np.ndarray]) -> None:
        """Run these inputs, and keep those that flip a new voxel or give the worst Dice so far."""
        for point in points:
            labels = self.case.segment_at(self.input_set, point, self.reference)
            expected = self.input_set.expected_labels(self.reference, point, point)
            labels, expected = self.case.subject.inside(labels), self.case.subject.inside(expected)
            news = changed(labels, expected) & (self.found.verdicts == Verdict.UNKNOWN)
            truth = np.where(expected == VARIES, labels, expected) > 0
            overlap = dice(int((truth & (labels > 0)).sum()), int((truth != (labels > 0)).sum()))
            self.sizes_seen.append(int(np.count_nonzero(labels)))
            if news.any() or overlap < self.dice_seen:
                self.found.verdicts[news], self.found.witness_of[news] = Verdict.UNSTABLE, len(self.found.witnesses)
                self.found = replace(self.found, witnesses=np.vstack([self.found.witnesses, point]))
                self.dice_seen = min(self.dice_seen, overlap)

    @property
    def observed(self) -> Observed:
        flips, sizes = int(np.count_nonzero(self.found.witness_of >= 0)), (min(self.sizes_seen), max(self.sizes_seen))
        return Observed(len(self.sizes_seen), flips, self.dice_seen, sizes)

    def learn(self, pieces: list[VoxelVerdicts], dice_proved: float) -> None:
        """Take the proofs that hold on every piece of a cover of the set, and that agree with what was observed."""
        verdicts, inside = self.found.verdicts, self.case.subject.inside
        for proof, before in (Verdict.ROBUST, Verdict.UNKNOWN), (Verdict.MISCLASSIFIED, Verdict.UNSTABLE):
            agreed = np.logical_and.reduce([verdicts == before, *(one.verdicts == proof for one in pieces)])
            verdicts[inside(agreed)] = proof
        self.found = replace(
            self.found,
            status="timeout" if any(piece.status == "timeout" for piece in pieces) else "complete",
            final_generators=max(piece.final_generators for piece in pieces),
            slack=max(piece.slack for piece in pieces),
            seconds=sum(piece.seconds for piece in pieces),
            advice=pieces[-1].advice,
        )
        self.analysed, self.dice_proved = True, max(self.dice_proved, dice_proved)

    def bounds(self) -> Report:
        """The brackets of fragility and of the worst Dice."""
        figures = self.case.measure(self.input_set, self.found, distances=False)
        return {
            "strength": self.strength,
            "analysed": self.analysed,
            "observed": asdict(self.observed) | {"voxels": list(self.observed.voxels)},
            "fragility": figures["fragility"],
            "dice": [max(self.dice_proved, figures["dice_at_least"]), self.dice_seen],
        }
