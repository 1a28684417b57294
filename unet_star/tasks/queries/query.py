"""A property with its model: what the engine is asked for each case, and the replay that judges its witnesses."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from onnx_ops import Model, Network
from onnx_ops.counter import Counter
from specs.conditions import AnyOf, Condition, LabelsChanged
from specs.vnnlib import Property
from specs.vnnlib.atoms import Atoms
from specs.vnnlib.region import Region, RegionSet
from unet_star.errors import InputError
from unet_star.tasks.queries.binding import bind, check_variables, input_shapes, with_inputs_as_outputs
from unet_star.tasks.queries.softmax import without_softmax


class Query(ABC):
    network: Network  # what the engine analyses

    def __init__(self, claim: Property, real: Network) -> None:
        check_variables(real, claim)
        self.claim, self.real = claim, real

    @abstractmethod
    def condition(self, case: np.ndarray, region: Region, margin: float) -> Condition | None:
        """What every violation in a case meets, or None if there is none. A margin asks for more, to find witnesses."""

    def input_set(self, region: Region) -> RegionSet:
        return RegionSet(region, self.network.graph.input_shape, self.network.input_order)

    def replay(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs of the user's own model in onnxruntime."""
        image = np.empty(self.real.graph.input_shape)
        image.reshape(-1)[self.real.input_order] = inputs
        return self.real.outputs(image)


class LinearQuery(Query):
    def __init__(self, claim: Property, model: Model, threads: int) -> None:
        shapes = input_shapes(model, claim)
        super().__init__(claim, model.function(threads, shapes))
        self.network, atoms = self.real, claim.atoms
        matrix = atoms.matrix[:, claim.inputs :]
        if claim.mixes:
            self.network = with_inputs_as_outputs(model).function(threads, shapes)
            matrix = sparse.hstack([matrix, atoms.matrix[:, : claim.inputs]], format="csr")
        other, atoms = without_softmax(self.network, replace(atoms, matrix=matrix))
        if other:
            self.network = other.function(threads, shapes)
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
        super().__init__(claim, counter.network)
        self.network, self._expected = counter.network, counter.expected
        if claim.mixes:
            raise InputError("a count of pixels can be compared with numbers, not with inputs")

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


def open_query(models: Any, claim: Property, threads: int = 1) -> Query:
    model = bind(models, claim)
    counter = model.counter(threads, input_shapes(model, claim))
    return CountQuery(claim, counter) if counter else LinearQuery(claim, model, threads)
