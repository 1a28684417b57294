"""The variables that a property declares: `X_3` in VNN-LIB 1.0, and `X[0,3]` of a network's tensor in 2.0."""

import math
import re
from array import array
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from specs.errors import SpecError
from specs.vnnlib.scanner import Scanner, shown

MOST_VARIABLES = 2**25
MOST_TENSORS = 100
INDEX = "(?:0|[1-9][0-9]{0,8}+)"
SCALAR = re.compile(f"([XY])_({INDEX})")
_INDEXED = re.compile(r"([A-Za-z]\w*)\s*(?:\[\s*((?:[0-9]{1,9}\s*,\s*){0,15}[0-9]{1,9})?\s*\])?")
_ROLES: dict[str, "Role"] = {"declare-input": "input", "declare-hidden": "hidden", "declare-output": "output"}

Role = Literal["input", "hidden", "output"]


@dataclass(frozen=True)
class Tensor:
    """An input, hidden or output tensor that a VNN-LIB 2.0 property declares."""

    name: str
    role: Role
    element: str  # such as "float32" or "real"
    shape: tuple[int, ...]
    start: int  # its first variable, among the inputs or else among the outputs
    node: str = ""  # the ONNX name of a hidden tensor

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def code(self, flat: Any) -> Any:
        """The variable code of a flat index: `2 i` for input `i`, and `2 j + 1` for output `j`. Hidden tensors count as
        outputs."""
        return 2 * (self.start + flat) + (self.role != "input")


@dataclass(frozen=True)
class DeclaredNetwork:
    """A network that a VNN-LIB 2.0 property declares, with its tensors."""

    name: str
    tensors: tuple[Tensor, ...]
    equal_to: str = ""


_SCALARS = {"X": Tensor("X", "input", "real", (10**9,), 0), "Y": Tensor("Y", "output", "real", (10**9,), 0)}


class Variables:
    """All variables that a property declares, each under an integer code."""

    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self.networks: list[DeclaredNetwork] = []
        self._tensors: dict[str, Tensor] = {}
        self._scalars = array("q")  # the codes of those declared; checked together at the end
        self._counts = [0, 0]

    def tensors(self) -> list[Tensor]:
        return list((self._tensors or _SCALARS).values())

    def code(self, word: str) -> int:
        if not self.networks and (found := SCALAR.fullmatch(word)):
            return _SCALARS[found[1]].code(int(found[2]))
        if not (found := _INDEXED.fullmatch(word)) or not (tensor := self._tensors.get(found[1])):
            raise self.scanner.error(f"{shown(word)} is not declared")
        index = found[2].split(",") if found[2] else []
        flat = 0
        if len(index) != len(tensor.shape):
            raise self.scanner.error(f"{shown(word)} does not have one index for each axis of {list(tensor.shape)}")
        for at, length in zip(map(int, index), tensor.shape, strict=True):
            if at >= length:
                raise self.scanner.error(f"{shown(word)} is outside its tensor's shape")
            flat = flat * length + at
        return tensor.code(flat)

    def declare_scalars(self, letters: list[str], numbers: list[str]) -> None:
        if self.networks:
            raise self.scanner.error("declare-const cannot follow declare-network")
        self._scalars.extend([2 * int(n) + (letter == "Y") for letter, n in zip(letters, numbers, strict=True)])

    def declare_network(self) -> None:
        """Read the rest of a `declare-network`, up to its closing parenthesis."""
        scanner = self.scanner
        tensors = []
        equal_to = ""
        if self._scalars:
            raise scanner.error("declare-network cannot follow declare-const")
        name = scanner.next()
        earlier = {network.name: network for network in self.networks}
        if not name.isidentifier() or name in earlier:
            raise scanner.error(f"a network needs a name of its own, found {shown(name)}")
        while scanner.peek() == "(":
            word = scanner.command()
            opened = scanner.position
            if word in _ROLES:
                tensors.append(self._declare_tensor(_ROLES[word]))
            elif word not in ("equal-to", "isomorphic-to"):
                raise scanner.error(f"expected {', '.join(_ROLES)} or ')', found {shown(word)}")
            elif (other := scanner.next()) not in earlier:
                raise scanner.error(f"{shown(other)} is not an earlier network")
            elif word == "equal-to":
                equal_to = earlier[other].equal_to or other
            scanner.close(opened)
        if not {"input", "output"} <= {tensor.role for tensor in tensors}:
            raise scanner.error(f"network {name} needs an input and an output")
        self.networks.append(DeclaredNetwork(name, tuple(tensors), equal_to))

    def counts(self, used: np.ndarray) -> tuple[int, int]:
        """The numbers of inputs and of outputs. Refuses scalars that are declared twice, with gaps, or `used` but not
        declared."""
        if self.networks:
            return self._counts[0], self._counts[1]
        declared = np.sort(self._scalars)
        for codes, fault, earlier in (
            (declared[1:][np.diff(declared) == 0], "is declared twice", 1),
            (used[~np.isin(used, declared)], "is not declared", 0),
        ):
            if len(codes):
                name = f"{'XY'[codes[0] & 1]}_{codes[0] >> 1}"
                self.scanner.position = 0
                for _ in range(earlier + 1):
                    self.scanner.seek(name, self.scanner.position)
                raise self.scanner.error(f"{name} {fault}")
        inputs, outputs = declared[declared & 1 == 0] >> 1, declared[declared & 1 == 1] >> 1
        for letter, numbers in (("X", inputs), ("Y", outputs)):
            if not len(numbers):
                raise SpecError(f"{letter}_0 is not declared")
            if (gap := np.flatnonzero(numbers != np.arange(len(numbers)))).size:
                self.scanner.seek(f"{letter}_{numbers[gap[0]]}", 0)
                raise self.scanner.error(f"{letter}_{numbers[gap[0]]} is declared, but {letter}_{gap[0]} is not")
        return len(inputs), len(outputs)

    def _declare_tensor(self, role: Role) -> Tensor:
        scanner = self.scanner
        name, kind = scanner.next(), scanner.next()
        if not name.isidentifier() or name in self._tensors:
            raise scanner.error(f"a tensor needs a name of its own, found {shown(name)}")
        if not (found := _INDEXED.fullmatch(kind)) or "[" not in kind:
            raise scanner.error(f"expected an element type and a shape, such as float32 [1,3], found {shown(kind)}")
        if len(self._tensors) == MOST_TENSORS:
            raise scanner.error(f"a query declares at most {MOST_TENSORS} tensors")
        shape = tuple(map(int, found[2].split(","))) if found[2] else ()
        node = scanner.string() if role == "hidden" else ""
        tensor = self._tensors[name] = Tensor(name, role, found[1], shape, self._counts[role != "input"], node)
        self._counts[role != "input"] += tensor.size
        if not tensor.size or sum(self._counts) > MOST_VARIABLES:
            raise scanner.error(f"a query has from 1 to {MOST_VARIABLES:,} variables; {name} has {tensor.size:,}")
        return tensor
