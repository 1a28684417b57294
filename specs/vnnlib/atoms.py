"""The comparisons of a property, gathered as rows of one sparse matrix."""

from array import array
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from specs.vnnlib.bulk import OutOfShape, SimpleForms, count_comparisons
from specs.vnnlib.clauses import flatten
from specs.vnnlib.scanner import Scanner
from specs.vnnlib.variables import Variables

_BATCH = 1 << 18  # characters that wait to be converted together


@dataclass(frozen=True, eq=False)
class Atoms:
    """Linear comparisons, or atoms: number `r` is `matrix[r] @ v <= limit[r]`, or `<` where it is strict.

    Each number is the float64 nearest to its exact value. An atom of one variable has the weight 1 or -1.
    """

    matrix: sparse.csr_array  # [atoms, variables]
    limit: np.ndarray
    strict: np.ndarray
    # For each atom: its numbers are the shortest decimals of their floats, so equal floats mean equal numbers.
    faithful: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Atoms":
        return Atoms(self.matrix[rows], self.limit[rows], self.strict[rows], self.faithful[rows])


class AtomTable:
    """Collects and numbers a property's comparisons as they are parsed."""

    def __init__(self, scanner: Scanner, variables: Variables) -> None:
        self._scanner = scanner
        self._variables = variables
        self.forms = SimpleForms(variables.tensors(), scalars=True)
        self._waiting: dict[range, str] = {}
        self._since = self._count = 0  # the position at which `_waiting` begins; the atoms so far
        self._rows = array("q")
        self._codes = array("q")
        self._weights = array("d")
        self._ids = array("q")
        self._limit = array("d")
        self._strict = array("B")
        self._faithful = array("B")

    def adopt_networks(self) -> None:
        """Switch to VNN-LIB 2.0's variables, which are elements of the declared networks' tensors."""
        self.forms = SimpleForms(self._variables.tensors(), scalars=False)

    def add_simple(self, text: str) -> range:
        """Queue the comparisons in text that one of `forms` matched, and return the numbers of their atoms."""
        ids = range(self._count, self._count + count_comparisons(text))
        if ids:
            self._waiting[ids] = text
            self._count = ids.stop
        if self._scanner.position - self._since > _BATCH:
            self._convert()
        return ids

    def add_linear(self, weights: dict[int, float], limit: float, strict: bool, faithful: bool) -> range:
        self._rows.extend([self._count] * len(weights))
        self._codes.extend(weights)
        self._weights.extend(weights.values())
        self._ids.append(self._count)
        self._limit.append(limit)
        self._strict.append(strict)
        self._faithful.append(faithful)
        self._count += 1
        return range(self._count - 1, self._count)

    def finish(self) -> tuple[Atoms, int]:
        """The atoms over the inputs and then the outputs, and the number of inputs."""
        self._convert()
        codes = np.asarray(self._codes)
        inputs, outputs = self._variables.counts(used=codes)
        entries = np.asarray(self._weights), (np.asarray(self._rows), (codes >> 1) + inputs * (codes & 1))
        matrix = sparse.csr_array(entries, shape=(self._count, inputs + outputs))
        matrix.eliminate_zeros()
        limit = np.empty(self._count)
        strict = np.empty(self._count, bool)
        faithful = np.empty(self._count, bool)
        limit[self._ids] = self._limit
        strict[self._ids] = self._strict
        faithful[self._ids] = self._faithful
        return Atoms(matrix, limit, strict, faithful), inputs

    def _convert(self) -> None:
        if self._waiting:
            try:
                less, strict, short, codes, values = self.forms.convert("".join(self._waiting.values()))
            except OutOfShape as error:
                self._scanner.seek(str(error), self._since)
                raise self._scanner.error(f"{error} is outside its tensor's shape") from None
            ids, _ = flatten([tuple(self._waiting)])
            signs = np.where(less[:, None], [1.0, -1.0], [-1.0, 1.0])
            named = codes >= 0
            self._rows.frombytes(ids[named.nonzero()[0]].tobytes())
            self._codes.frombytes(codes[named].tobytes())
            self._weights.frombytes(signs[named].tobytes())
            self._ids.frombytes(ids.tobytes())
            self._limit.frombytes((signs[:, 0] * (values[:, 1] - values[:, 0])).tobytes())
            self._strict.frombytes(strict.tobytes())
            self._faithful.frombytes(short.tobytes())
        self._waiting, self._since = {}, self._scanner.position
