"""What the engine is asked for each case of a property."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from scipy import sparse

from onnx_ops import Network
from onnx_ops.counter import Counter
from onnx_ops.errors import UnsupportedError
from specs.conditions import AnyOf, Condition, LabelsChanged
from specs.vnnlib import Property
from specs.vnnlib.atoms import Atoms
from specs.vnnlib.region import Region, RegionSet
from unet_star.errors import InputError
from unet_star.tasks.competition.queries.binding import with_inputs_as_outputs
from unet_star.tasks.competition.queries.judge import Judge
from unet_star.tasks.competition.queries.softmax import without_softmax


class Query(ABC):
    claim: Property
    network: Network

    @abstractmethod
    def condition(self, case: np.ndarray, region: Region, margin: float) -> Condition | None:
        """What every violation in a case meets, or None if there is none. A margin asks for more, to find witnesses."""

    def input_set(self, region: Region) -> RegionSet:
        return RegionSet(region, self.network.graph.input_shape, self.network.input_order)


class LinearQuery(Query):
    def __init__(self, claim: Property, judge: Judge) -> None:
        model = judge.model
        matrix = claim.atoms.matrix[:, claim.inputs :]
        if claim.mixes:
            model = with_inputs_as_outputs(model)
            matrix = sparse.hstack([matrix, claim.atoms.matrix[:, : claim.inputs]], format="csr")
        self.claim = claim
        self.network, atoms = without_softmax(
            model.function(judge.threads, judge.shapes), replace(claim.atoms, matrix=matrix), judge.shapes
        )
        matrix, width = atoms.matrix, np.prod(self.network.graph.shape(self.network.graph.output))
        entries = matrix.data, self.network.output_order[matrix.indices], matrix.indptr
        self._atoms = Atoms(sparse.csr_array(entries, shape=(len(atoms.limit), width)), atoms.limit, atoms.strict)

    def condition(self, case: np.ndarray, region: Region, margin: float) -> Condition:
        """A strict comparison is widened to its closure, which is sound for a proof; the replay is strict."""
        rows, starts = self.claim.output_rows(case)
        atoms = self._atoms[rows]
        return AnyOf(atoms.matrix, atoms.limit - margin * (1 + np.abs(atoms.limit)), starts)


class CountQuery(Query):
    """The model's one output counts the pixels whose label is as expected, as in the Carvana benchmark."""

    def __init__(self, claim: Property, counter: Counter) -> None:
        self.claim, self.network, self._expected = claim, counter.network, counter.expected
        if claim.mixes:
            raise UnsupportedError("a comparison of a count of pixels with inputs is not supported")

    def condition(self, case: np.ndarray, region: Region, margin: float) -> Condition | None:
        labels, other = (self._expected(self.input_set(region).lay_out(end)) for end in region.hull())
        classes = self.network.graph.shape(self.network.graph.output)[0]
        if not np.array_equal(labels, other) or labels.min() < 0:
            raise InputError(f"the property must fix each pixel's expected label, to one of 0 to {classes - 1}")
        if not (counts := self._counts(case, labels.size)):
            return None
        if counts.stop > labels.size and classes == 2:  # a pixel that agrees is one that loses the other label
            return LabelsChanged(1 - labels, counts.start - 1)
        return LabelsChanged(labels, labels.size - counts.stop)

    def _counts(self, case: np.ndarray, pixels: int) -> range:
        """The least range that holds every count that some clause accepts."""
        rows, starts = self.claim.output_rows(case)
        atoms, clause = self.claim.atoms[rows], np.repeat(np.arange(len(case)), np.diff(starts))
        sign, bound = np.sign(atoms.matrix.data), atoms.limit / np.abs(atoms.matrix.data)
        bound = np.where(atoms.strict, np.ceil(bound) - 1, np.floor(bound + 1e-9))
        low, high = np.zeros(len(case)), np.full(len(case), float(pixels))
        np.minimum.at(high, clause[sign > 0], bound[sign > 0])
        np.maximum.at(low, clause[sign < 0], -bound[sign < 0])
        met = low <= high
        return range(int(low[met].min()), int(high[met].max()) + 1) if met.any() else range(0)


def open_query(judge: Judge) -> Query:
    counter = judge.model.counter(judge.threads, judge.shapes)
    return CountQuery(judge.claim, counter) if counter else LinearQuery(judge.claim, judge)
