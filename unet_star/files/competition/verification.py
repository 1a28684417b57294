"""The answer to a property, in the formats of VNN-COMP and of VNN-LIB 2.0."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import onnx

from specs.vnnlib.variables import MOST_VARIABLES, Tensor
from unet_star.files.atomic import result_file

if TYPE_CHECKING:
    from unet_star.search.certificate import Hints

_nothing = partial(np.zeros, 0)


@dataclass(frozen=True, eq=False)
class Verification:
    """The answer of `verify`.

    Attributes:
        result: `"sat"` if the violation that the property describes can happen, and `"unsat"` if it cannot.
        inputs: The witness of a `"sat"`, flat, in the model's order.
        outputs: onnxruntime's outputs for the witness.
        parameters: The witness of an extended spec, with each parameter in `[0, 1]`.
        bracket: For an extended spec, the most labels that one input was seen to change, and the most that any can.
        tensors: The tensors that a VNN-LIB 2.0 query declares.
        notes: Caveats and advice, as sentences.
        hints: What the certificate of an `"unsat"` holds.
        error_probability: The chance that the program's own random probes made an `"unsat"` wrong; 0 without any.

    Examples:
        >>> cupping = "beam-hardening low=0 high=10 slices=14,15"
        >>> unchanged = unet_star.spec("demo/model.onnx", "demo/image.npy", cupping, 0, "unchanged.vnnlib")
        >>> answer = unet_star.verify("demo/model.onnx", unchanged)
        >>> answer.result, answer.parameters.shape
        ('sat', (1,))
    """

    result: Literal["sat", "unsat", "unknown", "timeout"]
    inputs: np.ndarray = field(default_factory=_nothing)
    outputs: np.ndarray = field(default_factory=_nothing)
    parameters: np.ndarray = field(default_factory=_nothing)
    bracket: tuple[int, int] | None = None
    tensors: tuple[Tensor, ...] = ()
    notes: tuple[str, ...] = ()
    hints: tuple["Hints", ...] = ()
    error_probability: float = 0.0

    def witness_lines(self) -> Iterator[str]:
        """Yield the lines of a `sat` answer's witness, with numbers that read back exactly.

        A volume too large for any VNN-LIB file is given by its parameters.
        """
        if self.result != "sat":
            return
        for tensor, values in self._assignments():
            yield f"{tensor.name} {tensor.element} [{','.join(map(str, tensor.shape))}]"
            yield from map(str if "int" in tensor.element else _decimal, values.ravel().tolist())
        if not self.tensors:
            large = not 0 < len(self.inputs) + len(self.outputs) <= MOST_VARIABLES
            opening = "("
            for letter, values in [("P", self.parameters)] if large else [("X", self.inputs), ("Y", self.outputs)]:
                for i, value in enumerate(values.tolist()):
                    yield f"{opening}({letter}_{i} {_decimal(value)})"
                    opening = " "
            yield ")" if opening == " " else "()"

    def write(self, path: Path) -> None:
        with path.open("w", encoding="utf-8", newline="\n") as file:
            file.write(f"{self.result}\n")
            file.writelines(f"{line}\n" for line in self.witness_lines())

    def serialise(self, folder: Path) -> None:
        """Write each declared tensor of a VNN-LIB 2.0 witness as a TensorProto, `NAME.pb`."""
        for tensor, values in self._assignments():
            with result_file(folder / f"{tensor.name}.pb") as path:
                path.write_bytes(onnx.numpy_helper.from_array(values, tensor.name).SerializeToString())

    def _assignments(self) -> Iterator[tuple[Tensor, np.ndarray]]:
        for tensor in self.tensors:
            values = (self.inputs if tensor.role == "input" else self.outputs)[tensor.start :][: tensor.size]
            element = tensor.element.lower()
            yield tensor, values.reshape(tensor.shape).astype(np.float64 if element == "real" else element)


def read_witness_inputs(text: str, tensors: Sequence[Tensor] = ()) -> np.ndarray:
    """Parse the input values from any tool's witness, in either format. Without declared `tensors`, they are its first
    tensor."""
    _, *parts = re.split(r"^[ \t]*(\S+)[ \t]+\w+[ \t]+\[[\d, \t]*\]", text, flags=re.MULTILINE)
    if assigned := dict(zip(parts[::2], parts[1::2], strict=True)):
        names = [tensor.name for tensor in tensors if tensor.role == "input"] or parts[:1]
        return np.array([value for name in names for value in assigned.get(name, "").split()], float)
    values = {int(i): float(value) for i, value in re.findall(r"\(\s*X_(\d{1,9})\s+([^\s()]+)\s*\)", text)}
    return np.array([values.get(i, np.nan) for i in range(len(values))])


def _decimal(value: float) -> str:
    return np.format_float_positional(float(value), trim="0")
