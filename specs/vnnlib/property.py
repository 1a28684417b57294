"""A parsed property: the violation that it describes, as clauses of linear atoms."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from specs.errors import SpecError
from specs.vnnlib.atoms import Atoms
from specs.vnnlib.clauses import MOST_MENTIONS, spans
from specs.vnnlib.variables import DeclaredNetwork, Tensor
from unet_star import rounding


@dataclass(frozen=True, eq=False)
class Property:
    """A parsed violation: the `common` atoms hold, and so do all atoms of some clause. Variables are inputs, then
    outputs."""

    inputs: int
    outputs: int
    networks: tuple[DeclaredNetwork, ...]  # none in VNN-LIB 1.0
    atoms: Atoms
    common: np.ndarray
    mentions: np.ndarray  # clause `c` has the atoms `mentions[starts[c] : starts[c + 1]]`
    starts: np.ndarray
    conditions: np.ndarray  # for each atom, whether it is checked on the outputs; the others shape the input set

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for network in self.networks for tensor in network.tensors)

    @cached_property
    def mixes(self) -> bool:
        """Whether some condition mentions inputs."""
        return bool(self.atoms.matrix[np.flatnonzero(self.conditions)][:, : self.inputs].nnz)

    def holds(self, inputs: np.ndarray, outputs: np.ndarray, case: np.ndarray | None = None) -> bool:
        """Whether an assignment meets the assertions, in one of the clauses of `case` if that is given."""
        values = np.concatenate([inputs, outputs], dtype=np.float64)
        mentions, starts = (self.mentions, self.starts) if case is None else self._clauses(case)
        rows = np.concatenate([self.common, mentions])
        atoms = self.atoms[rows]
        left = atoms.matrix @ values
        computed = ~self.conditions[rows] & (np.diff(atoms.matrix.indptr) > 1)
        slack = computed * rounding.WITNESS_SHARE * (abs(atoms.matrix) @ np.abs(np.nan_to_num(values)))
        met = np.where(atoms.strict, left < atoms.limit, left <= atoms.limit + slack)
        failures = np.cumsum(np.append(0, ~met[len(self.common) :]))
        return bool(met[: len(self.common)].all() and (np.diff(failures[starts]) == 0).any())

    def cases(self) -> list[np.ndarray]:
        """The clauses, grouped so that those of one case say the same of the inputs."""
        on_inputs = ~self.conditions[self.mentions]
        atoms = self.atoms[self.mentions[on_inputs]]
        rows = np.column_stack([atoms.limit, atoms.strict, atoms.faithful, np.diff(atoms.matrix.indptr)])
        entries = np.column_stack([atoms.matrix.indices, atoms.matrix.data])
        first = atoms.matrix.indptr
        groups: dict[tuple[bytes, bytes], list[int]] = {}
        for clause, (a, b) in enumerate(pairwise(np.cumsum(np.append(0, on_inputs))[self.starts].tolist())):
            groups.setdefault((rows[a:b].tobytes(), entries[first[a] : first[b]].tobytes()), []).append(clause)
        return [np.array(clauses) for clauses in groups.values()]

    def input_atoms(self, case: np.ndarray) -> Atoms:
        rows = np.concatenate([self.common, self._clauses(case[:1])[0]])
        atoms = self.atoms[rows[~self.conditions[rows]]]
        atoms.matrix.resize(len(atoms.limit), self.inputs)
        return atoms

    def output_rows(self, case: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The atoms that each clause of a case checks on the outputs, common ones included, and where each clause
        starts."""
        common = self.common[self.conditions[self.common]]
        if len(common) * len(case) > MOST_MENTIONS:
            raise SpecError(f"the assertions multiply out to more than the limit of {MOST_MENTIONS:,} comparisons")
        mentions, starts = self._clauses(case)
        kept = self.conditions[mentions]
        starts = np.cumsum(np.append(0, kept))[starts]
        rows = np.insert(mentions[kept], np.repeat(starts[:-1], len(common)), np.tile(common, len(case)))
        return rows, starts + len(common) * np.arange(len(starts))

    def input_name(self, index: int) -> str:
        for tensor in self.tensors:
            if tensor.role == "input" and index < tensor.start + tensor.size:
                return f"{tensor.name}[{','.join(map(str, np.unravel_index(index - tensor.start, tensor.shape)))}]"
        return f"X_{index}"

    def _clauses(self, case: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = self.starts[case + 1] - self.starts[case]
        return self.mentions[spans(self.starts[case], lengths)], np.append(0, np.cumsum(lengths))
