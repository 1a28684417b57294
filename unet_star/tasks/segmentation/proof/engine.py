"""The engine on one study. It decides the raw labels, and its verdicts are carried through any label steps."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from specs.input_set import VARIES, InputSet
from unet_star.clock import Clock
from unet_star.errors import Contradiction, is_out_of_memory
from unet_star.execution.alarm import alarm
from unet_star.options import Options
from unet_star.search import TileableScan, decide_voxels
from unet_star.search.outcomes import Progress, Verdict, VoxelVerdicts
from unet_star.search.unit import WHOLE, Span
from unet_star.study.figures import Proved
from unet_star.study.measures import Structures
from unet_star.study.perturbation import Perturbation
from unet_star.study.study import Study
from unet_star.tasks.segmentation.proof.observations import Observations
from unet_star.tiling import inference
from unet_star.tiling.scan import SMALL


class StudyEngine:
    """Decides a study's voxels with the search engine, and states the verdicts for the deployed function."""

    def __init__(self, study: Study, raw_reference: np.ndarray | None = None) -> None:
        self.study = study
        self._raw = raw_reference

    @cached_property
    def structures(self) -> Structures:
        network = self.study.segmenter.network
        channels, *size = network.graph.shape(network.graph.output)
        regions = bool(network.labels and network.labels.regions)
        return self.study.structures(channels if regions else channels - 1, regions, tuple(size))

    def members(self, perturbation: Perturbation) -> InputSet:
        members = perturbation.members(self.study.subject)
        self.study.segmenter.check_provable(members)
        return members

    @property
    def raw_reference(self) -> np.ndarray:
        """onnxruntime's labels of the clean image, before any label steps. They are computed once and cached."""
        if self._raw is None:
            self._raw = inference.segment(self._scan(None))
        return self._raw

    @cached_property
    def reference(self) -> np.ndarray:
        return self.study.label_steps.apply(self.raw_reference)

    def labels_at(self, members: InputSet, point: np.ndarray) -> np.ndarray:
        """onnxruntime's labels of the input at `point`, after the label steps; valid only in the region asked about."""
        return self.study.label_steps.apply(inference.segment_at(self._scan(members), point, self.raw_reference))

    def observations(self, members: InputSet) -> Observations:
        return Observations(self.study, self.structures, members, self.reference)

    def decide(
        self,
        members: InputSet,
        options: Options,
        on_progress: Callable[[Progress], None] | None = None,
        span: Span = WHOLE,
    ) -> VoxelVerdicts:
        """Decide every voxel over an input set. After post-processing the result has only proofs, and `observe` must
        show the flips."""
        study = self.study
        network = study.segmenter.network
        image = study.subject.image
        found = decide_voxels(network, image, members, options, on_progress, self._raw, study.wanted, span)
        self._raw = found.labels
        return self._carried(members, found) if study.label_steps else found

    def observe(self, members: InputSet, found: VoxelVerdicts, seconds: float) -> Observations:
        """Run the set's ends and then the witnesses on the whole volume, for as long as there is time and memory."""
        seen = self.observations(members)
        clock = Clock(seconds)
        is_steady = members.affine and found.observed is not None and not found.observed.flips
        labels_at = (lambda _: self.reference) if is_steady else partial(self.labels_at, members)
        try:
            with suppress(KeyboardInterrupt), alarm(seconds):
                for point in _while_time(members, found, clock):
                    seen.run(point, labels_at)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        return seen

    def as_deployed(self, members: InputSet, found: VoxelVerdicts, may_run: bool = True) -> VoxelVerdicts:
        """The verdicts, with those made unknown that a pipeline's float16 sums do not confirm.

        nnU-Net sums in float16. Proofs allow for that, but the graph's labels may differ from nnU-Net's near a tie. So
        a verdict stays only where nnU-Net's own arithmetic gives the same reference label, and a flip only where it
        shows there too.
        """
        study = self.study
        if not study.segmenter.sums_in_half:
            return found
        verdicts = self.where_reference_holds(found.verdicts)
        reference = study.clean.reference
        for number in np.unique(found.witness_of[verdicts == Verdict.UNSTABLE]):
            is_unconfirmed = (verdicts == Verdict.UNSTABLE) & (found.witness_of == number)
            if may_run:
                point = found.witnesses[number]
                labels = study.label_steps.apply(
                    study.segmenter.run(members.realise(point), None, study.wanted).labels()
                )
                is_unconfirmed &= labels == members.expected_labels(reference, point, point)
            verdicts[is_unconfirmed] = Verdict.UNKNOWN
        return replace(found, verdicts=verdicts)

    def where_reference_holds(self, verdicts: np.ndarray) -> np.ndarray:
        """The verdicts, made unknown wherever the deployed function and the lowered graph give different clean
        labels."""
        if not self.study.segmenter.sums_in_half:
            return verdicts
        return np.where(self.study.clean.reference == self.reference, verdicts, np.uint8(Verdict.UNKNOWN))

    def proved(self, members: InputSet, verdicts: np.ndarray, distances: bool = True) -> Proved:
        """The report's proved figures for these verdicts; with `distances`, the surface distances too."""
        # Only robust voxels need expected labels, and under a motion those take 300 bytes and a microsecond a voxel.
        if members.is_local or verdicts.size <= SMALL or (verdicts == Verdict.ROBUST).any():
            expected = _expected_of_all(members, self.reference)
        else:
            expected = np.broadcast_to(np.int8(VARIES), verdicts.shape)
        study = self.study
        return self.structures.proved(self.reference, verdicts, expected, study.truth, study.subject.asked, distances)

    def _scan(self, members: InputSet | None) -> TileableScan:
        study = self.study
        asked = None if members is None else study.wanted
        options = study.options
        network = study.segmenter.network
        return TileableScan(network, study.subject.image, members, options.algorithm, options.resources, asked)

    def _carried(self, members: InputSet, found: VoxelVerdicts) -> VoxelVerdicts:
        """Carry the verdicts on the raw labels through the post-processing steps.

        Sound, since every member's raw labels are the expected ones wherever those are proved robust. `carry` then
        gives the label that the steps leave at a voxel for all such segmentations, or marks it uncertain.
        """
        raw, expected = (_expected_of_all(members, labels) for labels in (found.labels, self.reference))
        uncertain = (found.verdicts != Verdict.ROBUST) | (raw == VARIES)
        known = np.where(raw == VARIES, 0, raw).astype(found.labels.dtype)
        labels, uncertain = self.study.label_steps.carry(known, uncertain)
        verdicts = np.where(labels == expected, np.uint8(Verdict.ROBUST), np.uint8(Verdict.MISCLASSIFIED))
        verdicts[uncertain | (expected == VARIES)] = Verdict.UNKNOWN
        if self.study.subject.asked is not None:
            verdicts[~self.study.subject.asked] = Verdict.UNKNOWN
        nobody = np.full(verdicts.shape, -1, np.int8)
        return replace(
            found, labels=self.reference, verdicts=verdicts, witness_of=nobody, observed=None, proved_part=None
        )


def with_flips(found: VoxelVerdicts, seen: Observations) -> VoxelVerdicts:
    """The verdicts, with unknown voxels made unstable where real inputs flipped them.

    A robust voxel that flipped is a fault of this program, and raises `Contradiction`.
    """
    is_flipped = seen.witness_of >= 0
    if (is_flipped & (found.verdicts == Verdict.ROBUST)).any():
        raise Contradiction("a witness flips a voxel that was proved robust")
    verdicts = np.where(is_flipped & (found.verdicts == Verdict.UNKNOWN), np.uint8(Verdict.UNSTABLE), found.verdicts)
    return replace(found, verdicts=verdicts, witnesses=seen.witnesses, witness_of=seen.witness_of)


def _expected_of_all(members: InputSet, labels: np.ndarray) -> np.ndarray:
    """The label that each voxel should have for every input of the set, or `VARIES` if they differ."""
    ends = (np.broadcast_to(end, members.parameters) for end in (0.0, 1.0))
    return members.expected_labels(labels, *ends)


def _while_time(members: InputSet, found: VoxelVerdicts, clock: Clock) -> Iterator[np.ndarray]:
    """Yield the set's two ends and then the witnesses, for as long as the next run is expected to fit in the time
    left."""
    ends = [np.full(members.parameters, end) for end in (1.0, 0.0)]
    cost = 0.0
    if found.status != "complete" and found.observed:
        cost = found.stages.get("observed", {}).get("seconds", 0) / found.observed.inputs
    for point in [*ends, *(one for one in found.witnesses if not any(np.array_equal(one, end) for end in ends))]:
        if (started := clock.elapsed) + cost > clock.seconds:
            return
        yield point
        cost = clock.elapsed - started
