"""The forms that fill large files, converted without a Python object for each word.

A simple comparison has two operands, of which one may be a number. The patterns here accept only what is certainly
well formed, so conversion is arithmetic on bytes. Anything else is left to the parser's descent.
"""

import re
from collections.abc import Sequence

import numpy as np

from specs.vnnlib.variables import INDEX, Tensor

_MARK = 128  # byte `_MARK + t` stands for the name of tensor `t`
_UNSIGNED = r"[0-9]{1,99}+(?:\.[0-9]{0,199}+|)(?:[eE][+-]?+[0-9]{1,2}+|)"  # too short to overflow or underflow
_SHORT = 15  # characters: no two decimals of so few digits read as the same float64
_SPACES = bytes.maketrans(b"\t\n\r\f\v", b"     ")
_NUMERIC = bytes(byte if byte in b"0123456789.eE+-" else ord(" ") for byte in range(256))

DECLARATION = re.compile(rf"\(declare-const\s++([XY])_({INDEX})\s++Real\s*+\)", re.ASCII)


class OutOfShape(Exception):
    """An index lies outside its tensor's shape. The argument is the variable as it was written."""


class SimpleForms:
    """Converts runs of simple comparisons from text to arrays, in bulk."""

    def __init__(self, tensors: Sequence[Tensor], scalars: bool) -> None:
        """Compile the patterns of simple comparisons. With `scalars`, an element of `X` is written `X_3`, and otherwise
        `X[0,3]`."""
        self._tensors = [tensor for tensor in tensors if tensor.shape and tensor.name.isascii()]
        self._opener = "_" if scalars else "["
        names = [
            f"{t.name}_{INDEX}" if scalars else rf"{t.name}\[{', ?+'.join([INDEX] * len(t.shape))}\]"
            for t in self._tensors
        ]
        operand = "|".join([*names, f"-?+{_UNSIGNED}", rf"\(- {_UNSIGNED}\)"])
        variable = "|".join(names) or "(?!)"
        simple = rf"\s*+\([<>]=?+\s++(?:(?:{variable})\s++(?:{operand})|(?:{operand})\s++(?:{variable}))\s*+\)"
        statement = rf"assert{simple}\s*+" + (rf"|declare-const\s++[XY]_{INDEX}\s++Real\s*+" if scalars else "")
        self.comparisons = re.compile(rf"(?:{simple}){{1,1000}}", re.ASCII)
        self.clauses = re.compile(rf"(?:\s*+\(and(?:{simple}){{1,1000}}\s*+\)){{1,100}}", re.ASCII)
        self.statements = re.compile(rf"(?:\s*+\((?:{statement})\)){{1,1000}}", re.ASCII)

    def convert(self, text: str) -> tuple[np.ndarray, ...]:
        """Convert `n` simple comparisons to the arrays `(less, strict, short, codes, values)`.

        The first three say whether each is `<` or `<=`, is strict, and has numbers of few digits. The `[n, 2]` others
        hold each operand's variable code, or -1 and its value.
        """
        data = text.encode().translate(_SPACES).replace(b"(assert", b"").replace(b"(- ", b"-").replace(b", ", b",")
        for t, tensor in enumerate(self._tensors):
            data = data.replace(f" {tensor.name}{self._opener}".encode(), bytes([ord(" "), _MARK + t]))
        letters = np.frombuffer(data, np.uint8)
        operators = np.flatnonzero((letters == ord("<")) | (letters == ord(">")))
        kinds = letters[1:][(letters[:-1] == ord(" ")) & (letters[1:] > ord(")"))]  # the first byte of each operand
        numbers = np.fromstring(digits := data.translate(_NUMERIC), sep=" ")
        blank = np.frombuffer(digits, np.uint8) == ord(" ")
        lengths = np.diff(np.flatnonzero(blank[1:] != blank[:-1]))[::2]

        widths = np.ones(256, np.int64)
        widths[_MARK : _MARK + len(self._tensors)] = [len(tensor.shape) for tensor in self._tensors]
        first = np.cumsum(widths[kinds]) - widths[kinds]
        codes = np.full(len(kinds), -1)
        for t, tensor in enumerate(self._tensors):
            own = np.flatnonzero(kinds == _MARK + t)
            index = numbers[first[own] + np.arange(len(tensor.shape))[:, None]].astype(np.int64)
            if (outside := (np.transpose(index) >= tensor.shape).any(axis=1)).any():
                raise OutOfShape(f"{tensor.name}[{','.join(map(str, index[:, outside.argmax()]))}]")
            codes[own] = tensor.code(np.ravel_multi_index(tuple(index), tensor.shape))
        less, strict = letters[operators] == ord("<"), letters[operators + 1] != ord("=")
        short = (lengths[first] <= _SHORT).reshape(-1, 2).all(axis=1)
        return less, strict, short, codes.reshape(-1, 2), np.where(codes < 0, numbers[first], 0).reshape(-1, 2)


def count_comparisons(text: str) -> int:
    return text.count("<") + text.count(">")
