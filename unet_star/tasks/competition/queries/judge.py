"""The replay of witnesses: the user's own model in onnxruntime, against the property as it was written."""

import math
from collections.abc import Callable

import numpy as np

from onnx_ops import Model
from onnx_ops.lowering.ports import ModelInputs
from specs.vnnlib import Property
from specs.vnnlib.region import Region
from unet_star import rounding
from unet_star.errors import InputError
from unet_star.files.competition.verification import Verification


class Judge:
    """Runs the user's model on proposed inputs, and accepts those that violate the property as written."""

    def __init__(self, model: Model, claim: Property, threads: int = 1) -> None:
        """Open the model in onnxruntime, and refuse a property whose variables do not match its inputs and outputs."""
        self.model = model
        self.claim = claim
        self.threads = threads
        declared = [tensor.shape for tensor in claim.tensors if tensor.role == "input"]
        # Where no shape is declared, dynamic axes are 1, as for the competition's checker.
        own = [tuple(length or 1 for length in port.dims) for port in model.ports]
        # That checker also reshapes a tensor to the model's fixed shape, as `real [5]` to `[1, 1, 1, 5]`.
        self.shapes = [
            fixed if None not in port.dims and math.prod(shape) == math.prod(fixed) else shape
            for port, fixed, shape in zip(model.ports, own, declared or own, strict=True)
        ]
        ModelInputs.of_shapes(model.ports, self.shapes)
        self._session = model.session(frozenset(), threads, arena=True)
        feed = self._feed(np.ones(sum(map(math.prod, self.shapes))))
        self._check("input", claim.inputs, list(feed.values()))
        self._check("output", claim.outputs, list(self._session.run(model.outputs, feed).values()))

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        arrays = self._session.run(self.model.outputs, self._feed(inputs))
        return np.concatenate([array.ravel() for array in arrays.values()])

    def witness(self, case: np.ndarray, region: Region, parameters: np.ndarray) -> Verification | None:
        """Replay a point of a case's region, and return `sat` if it meets the assertions, else None."""
        latest = outputs = np.zeros(0)
        for inputs in region.witnesses(parameters, self.model.precision):
            if not np.array_equal(fed := self.fed(inputs), latest):  # most ways to state a point round to the same one
                latest = fed
                outputs = self.outputs(inputs)
            if found := self.accepted(case, inputs, outputs):
                return found
        return None

    def accepted(self, case: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> Verification | None:
        """The answer `sat`, if these inputs and the outputs of their run meet the assertions."""
        if np.isfinite(outputs).all() and self.claim.holds(inputs, outputs, case):
            return Verification("sat", inputs, outputs, tensors=self.claim.tensors)
        return None

    def distance_to(self, case: np.ndarray) -> Callable[[np.ndarray], float]:
        """A function that runs the model on some inputs, and bounds from below how far that is from a violation.

        It is the least, over the case's clauses, of the most by which a comparison fails. A positive one rules a
        violation out, since the rounding of the sums is taken off. It is NaN if an output is not finite.
        """
        rows, starts = self.claim.output_rows(case)
        atoms = self.claim.atoms[rows]
        sizes = abs(atoms.matrix)
        clause = np.repeat(np.arange(len(case)), np.diff(starts))

        def distance(inputs: np.ndarray) -> float:
            values = np.concatenate([inputs, self.outputs(inputs)])
            if not np.isfinite(values).all():
                return math.nan
            room = rounding.sum_room(np.diff(sizes.indptr), sizes @ abs(values) + abs(atoms.limit))
            failures = np.full(len(case), -np.inf)
            np.maximum.at(failures, clause, atoms.matrix @ values - atoms.limit - room)
            return float(failures.min())

        return distance

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        feed = self._feed(np.ones(self.claim.inputs))
        return self.model.session(frozenset([tensor]), self.threads, arena=False).run([tensor], feed)[tensor].shape

    def split(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Split one flat value for each input variable into the model's input tensors, by name."""
        parts = np.split(values, np.cumsum([math.prod(shape) for shape in self.shapes])[:-1])
        ports = zip(self.model.ports, parts, self.shapes, strict=True)
        return {port.name: part.reshape(shape) for port, part, shape in ports}

    def fed(self, inputs: np.ndarray) -> np.ndarray:
        """The inputs as the model gets them: rounded to its types."""
        return np.concatenate([array.ravel() for array in self._feed(inputs).values()])

    def _feed(self, inputs: np.ndarray) -> dict[str, np.ndarray]:
        tensors = self.split(inputs)
        with np.errstate(over="ignore"):
            return {port.name: tensors[port.name].astype(port.precision) for port in self.model.ports}

    def _check(self, role: str, count: int, arrays: list[np.ndarray]) -> None:
        tensors = [tensor for tensor in self.claim.tensors if (tensor.role == "input") == (role == "input")]
        for tensor, array in zip(tensors, arrays, strict=False):
            element = tensor.element.lower().replace("double", "float64")
            if element not in ("real", array.dtype.name) or tensor.size != array.size:
                found = f"{array.dtype.name} {list(array.shape)}"
                raise InputError(f"{tensor.name} is declared {element} {list(tensor.shape)}; the model's is {found}")
        if count != (size := sum(array.size for array in arrays)):
            raise InputError(f"the property declares {count} {role} variables, but the model has {size}")
