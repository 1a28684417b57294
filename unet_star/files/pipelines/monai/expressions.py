"""The Python after a `$`, parsed and never run. Arithmetic on data and a few well-known calls are understood."""

import ast
import operator
import posixpath
import re
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from unet_star.errors import InputError, one_line

LONGEST = 10_000  # the most characters of a text, or items of a list
LARGEST = 2**63  # the limit on a number
_REFERENCE = re.compile(r"@((?:\w|#|::)*)")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (len, int, float, bool, list, tuple, min, max)},
    "os.path.join": posixpath.join,
    "torch.cuda.is_available": lambda: False,
}
_COMMON_KEY = re.compile(r"monai\.utils\.(?:enums\.)?CommonKeys\.(IMAGE|LABEL|PRED)")
_NUMBER_TYPE = re.compile(r"(?:torch|np|numpy)\.((?:float|u?int)\d*|double|half|long|bool)")


@dataclass(frozen=True)
class Lambda:
    """A config's parsed lambda of one argument. It is never run, and a step recognises it by its form."""

    argument: str
    body: ast.expr

    def __repr__(self) -> str:
        return f"lambda {self.argument}: {ast.unparse(self.body)}"


def parsed(text: str) -> tuple[ast.expr, list[str]]:
    """Parse an expression into its syntax tree and its list of @ references, which the tree names `_0`, `_1` and so
    on."""
    references: list[str] = []

    def named(match: re.Match[str]) -> str:
        references.append(match[1])
        return f"_{len(references) - 1}"

    try:
        if len(text) > LONGEST:
            raise ValueError
        return ast.parse(_REFERENCE.sub(named, text).strip(), mode="eval").body, references
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise _unknown(text) from None


def evaluate(
    text: str, reference: Callable[[str], Any], load: Callable[[str], Any], exists: Callable[[str], bool] | None = None
) -> Any:
    """The value of a config's `$` expression, from a safe subset of Python. Anything else is refused.

    `reference` resolves what follows an @, `load` reads a checkpoint as data, and `exists` finds a file.
    """
    tree, references = parsed(text)

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name) if re.fullmatch(r"_\d+", name) and int(name[1:]) < len(references):
                return reference(references[int(name[1:])])
            case ast.List(items) | ast.Tuple(items):
                return [value(item) for item in items]
            case ast.Dict(keys, items) if all(keys):
                return {value(key): value(item) for key, item in zip(keys, items, strict=True) if key}
            case ast.JoinedStr(parts):
                return _limited("".join(map(value, parts)), text)
            case ast.FormattedValue(inner, -1, None) if isinstance(shown := value(inner), str | int | float):
                return str(shown)
            case ast.IfExp(test, first, second):
                return value(first if value(test) else second)
            case ast.BoolOp(kind, operands):
                for operand in operands:
                    if bool(found := value(operand)) == isinstance(kind, ast.Or):
                        break
                return found
            case ast.UnaryOp(kind, operand) if type(kind) in _OPERATORS:
                return _OPERATORS[type(kind)](value(operand))
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]) if type(kind) in _OPERATORS:
                return _combined(type(kind), value(left), value(right), text)
            case ast.Subscript(whole, ast.Slice(start, stop, step)):
                return value(whole)[slice(*(end and value(end) for end in (start, stop, step)))]
            case ast.Subscript(whole, index):
                return value(whole)[value(index)]
            case ast.Attribute() if known := _NUMBER_TYPE.fullmatch(ast.unparse(node)):
                return known[1]
            case ast.Attribute() if known := _COMMON_KEY.fullmatch(ast.unparse(node)):
                return known[1].lower()
            case ast.Lambda(ast.arguments(args=[argument]), body) if not references:
                return Lambda(argument.arg, body)
            case ast.Call():
                return called(node)
        raise _unknown(text)

    def called(call: ast.Call) -> Any:
        match ast.unparse(call.func), call.func, call.args:
            case "torch.device", _, _:
                return "cpu"
            case "torch.load", _, [path, *_]:
                return load(value(path))
            case "os.path.exists" | "os.path.isfile", _, [path] if exists:
                return exists(value(path))
            case "torch.from_numpy", _, [array] if isinstance(found := value(array), np.ndarray):
                import torch

                return torch.from_numpy(found)
            case name, _, arguments if name in _FUNCTIONS and not call.keywords:
                return _limited(_FUNCTIONS[name](*map(value, arguments)), text)
            case _, ast.Attribute(network, "to" | "eval" | "cuda" | "cpu"), moves if not call.keywords and all(
                str(value(move)).startswith(("cpu", "cuda")) for move in moves
            ):
                if isinstance(found := value(network), Mapping):
                    return found
        raise _unknown(text)

    try:
        return value(tree)
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise InputError(
            f"the expression ${text[:200]} fails: {type(error).__name__}: {one_line(error):.200}"
        ) from None


def _combined(kind: type, left: Any, right: Any, text: str) -> Any:
    sizes = [len(one) if isinstance(one, Sized) else one for one in (left, right)]
    if kind is ast.Mult and any(isinstance(one, Sized) for one in (left, right)) and sizes[0] * sizes[1] > LONGEST:
        raise _unknown(text)
    return _limited(_OPERATORS[kind](left, right), text)


def _is_long(value: Any) -> bool:
    """Whether a value has more than LONGEST items at all depths together, since a short list may repeat a long one."""
    items = [value]
    for item in items:
        if isinstance(item, dict | list | tuple):
            items += item.values() if isinstance(item, dict) else item
        if len(items) > LONGEST + 1 or (isinstance(item, Sized) and len(item) > LONGEST):
            return True
    return False


def _limited(value: Any, text: str) -> Any:
    if _is_long(value) or (isinstance(value, int) and abs(value) > LARGEST):
        raise _unknown(text)
    return value


def _unknown(text: str) -> InputError:
    return InputError(f"the expression ${text[:200]} is not understood, and a config's Python is never run")
