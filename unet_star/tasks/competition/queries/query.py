"""What the engine is asked for each case of a property."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
from scipy import sparse

from onnx_ops import Model, Network
from onnx_ops.errors import UnsupportedError
from onnx_ops.idioms.capped_count import as_active_terms, as_count
from onnx_ops.idioms.counter import Counter
from specs.conditions import AnyOf, Condition, LabelsChanged
from specs.vnnlib import Property
from specs.vnnlib.region import Region, RegionSet
from unet_star.errors import InputError
from unet_star.tasks.competition.queries.binding import with_inputs_as_outputs
from unet_star.tasks.competition.queries.judge import Judge
from unet_star.tasks.competition.queries.softmax import without_softmax
from unet_star.tasks.competition.queries.ties import with_ties

MARGINS = (1e-6, 1e-4, 1e-2)  # relative room to ask for, in turn, after a witness fails its replay


class Query(ABC):
    """A translation of a property's cases into input sets and conditions for the engine."""

    claim: Property
    network: Network
    margins: tuple[float, ...] = MARGINS

    @abstractmethod
    def condition(self, case: np.ndarray, region: Region, margin: float | None, deadline: float) -> Condition | None:
        """A condition on the outputs that every violation in a case meets, or None if no violation is possible.

        A margin, even of 0, asks for more, to find witnesses. Nothing is proved with one.
        """

    def input_set(self, region: Region) -> RegionSet:
        return RegionSet(region, self.network.graph.input_shape, self.network.input_order)


class LinearQuery(Query):
    """A query whose conditions are linear in the network's outputs."""

    def __init__(self, claim: Property, judge: Judge, is_checked: bool = True) -> None:
        """Lower the model for a linear property. `judge` holds the model, and replays witnesses in onnxruntime.

        `is_checked` compares the lowered network with onnxruntime. Without it, the query may only find witnesses.
        """
        model = judge.model
        matrix = claim.atoms.matrix[:, claim.inputs :]
        if claim.mixes:
            model = with_inputs_as_outputs(model)
            matrix = sparse.hstack([matrix, claim.atoms.matrix[:, : claim.inputs]], format="csr")
        self.claim = claim
        network = model.function(judge.threads, judge.shapes, is_checked=is_checked)
        self.network, self._stated, self._eased = without_softmax(
            network, replace(claim.atoms, matrix=matrix), judge.shapes
        )
        if self.network.head or self._eased is not self._stated:
            self.margins = (0.0, *MARGINS)

    def condition(self, case: np.ndarray, region: Region, margin: float | None, deadline: float) -> AnyOf:
        """A case's clauses as linear conditions on the network's outputs.

        A strict comparison is widened to its closure, which is sound for a proof; the replay is strict.
        """
        network = self.network
        (rows, starts) = self.claim.output_rows(case)
        atoms = (self._eased if margin is None else self._stated)[rows]
        found = AnyOf(atoms.matrix, atoms.limit, starts)
        if network.head:
            found = with_ties(found, network.head, network.precision, margin is not None, deadline)
        limit = found.limit.copy()
        limit[: len(rows)] -= (margin or 0) * (1 + np.abs(atoms.limit))
        entries = found.matrix.data, network.output_order[found.matrix.indices], found.matrix.indptr
        width = np.prod(network.graph.shape(network.graph.output))
        return AnyOf(sparse.csr_array(entries, shape=(len(limit), width)), limit, found.starts)


class CountQuery(Query):
    """A query on a model whose one output counts the pixels with the expected label, as in the Carvana benchmark."""

    def __init__(self, claim: Property, counter: Counter) -> None:
        self.claim = claim
        self.network = counter.network
        self._expected = counter.expected
        if claim.mixes:
            raise UnsupportedError("a comparison of a count of pixels with inputs is not supported")

    def condition(self, case: np.ndarray, region: Region, margin: float | None, deadline: float) -> Condition | None:
        labels, other = (self._expected(self.input_set(region).lay_out(end)) for end in region.hull())
        classes = self.network.graph.shape(self.network.graph.output)[0]
        if not np.array_equal(labels, other) or labels.min() < 0:
            raise InputError(f"the property must fix each pixel's expected label, to one of 0 to {classes - 1}")
        if labels.size > 2**24:
            raise UnsupportedError("a count of more than 2^24 pixels may be rounded")
        if not (counts := self._counts(case, labels.size)):
            return None
        if counts.stop > labels.size and classes == 2:  # a pixel that agrees is one that loses the other label
            return LabelsChanged(1 - labels, counts.start - 1)
        return LabelsChanged(labels, labels.size - counts.stop)

    def _counts(self, case: np.ndarray, pixels: int) -> range:
        """The least range that holds every count that some clause accepts."""
        rows, starts = self.claim.output_rows(case)
        atoms = self.claim.atoms[rows]
        clause = np.repeat(np.arange(len(case)), np.diff(starts))
        # Reading keeps a number's order with every integer. It can make them equal, which only `<` would notice.
        sign = atoms.matrix.data
        strict = atoms.strict & atoms.faithful
        bound = np.where(strict, np.ceil(atoms.limit) - 1, np.floor(atoms.limit))
        low = np.zeros(len(case))
        high = np.full(len(case), float(pixels))
        np.minimum.at(high, clause[sign > 0], bound[sign > 0])
        np.maximum.at(low, clause[sign < 0], -bound[sign < 0])
        met = low <= high
        return range(int(low[met].min()), int(high[met].max()) + 1) if met.any() else range(0)


class CappedQuery(Query):
    """A query on a model whose one output is at most the number of nonzero labels: see
    `onnx_ops/idioms/capped_count.py`."""

    def __init__(self, claim: Property, counter: Counter) -> None:
        self.claim = claim
        self.network = counter.network

    @staticmethod
    def takes(claim: Property) -> bool:
        """Whether the property says only one thing of the output: that it is at least some positive number."""
        atoms = claim.atoms[np.flatnonzero(claim.conditions)]
        is_common = claim.conditions[claim.common].sum() == len(atoms.limit) == 1
        return bool(
            is_common and not claim.mixes and atoms.matrix.data.tolist() == [-1] and -(2**24) < atoms.limit[0] < 0
        )

    def condition(self, case: np.ndarray, region: Region, margin: float | None, deadline: float) -> Condition:
        (limit,) = self.claim.atoms.limit[self.claim.conditions]
        _, *voxels = self.network.graph.shape(self.network.graph.output)
        spare = 1 if margin else 0  # a witness with just enough labels may have one that counts only in part
        return LabelsChanged(np.zeros(voxels, np.int64), math.ceil(-limit) - 1 + spare)


class SilenceQuery(CappedQuery):
    """A query on a model whose one output is 0 while all labels are 0. It can prove a property, but seldom refute
    one."""

    margins = ()

    def condition(self, case: np.ndarray, region: Region, margin: float | None, deadline: float) -> Condition:
        _, *voxels = self.network.graph.shape(self.network.graph.output)
        return LabelsChanged(np.zeros(voxels, np.int64), 0)


def second_query(judge: Judge) -> Query | None:
    """A `SilenceQuery` to try on a property that the first query left unknown, or None if the model does not suit
    one."""
    counting = as_active_terms(judge.model.proto, judge.shape_of) if CappedQuery.takes(judge.claim) else None
    counter = Model(counting).counter(judge.threads, judge.shapes) if counting else None
    return SilenceQuery(judge.claim, counter) if counter else None


def open_query(judge: Judge) -> Query:
    if counter := judge.model.counter(judge.threads, judge.shapes):
        return CountQuery(judge.claim, counter)
    counting = as_count(judge.model.proto, judge.shape_of) if CappedQuery.takes(judge.claim) else None
    if counting and (counter := Model(counting).counter(judge.threads, judge.shapes)):
        return CappedQuery(judge.claim, counter)
    return LinearQuery(judge.claim, judge)
