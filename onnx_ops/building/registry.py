"""The table from ONNX operator to the function that lowers it.

A function's signature is its contract. After the builder come the node's inputs, annotated `np.ndarray` if they must be
constants and `Variable` if they must not. Keyword-only parameters are the attributes, and any other is refused.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from onnx_ops.building.builder import Builder
from onnx_ops.building.variable import Value, Variable
from onnx_ops.errors import Refusal
from onnx_ops.proto.nodes import attributes_of

Operand = Value | tuple  # a tuple is an ONNX sequence of values
Lowering = TypeVar("Lowering", bound=Callable[..., Operand | list[Value]])


@dataclass(frozen=True)
class Operator:
    """The function that lowers one ONNX operator, with the inputs and attributes that it accepts."""

    function: Callable[..., Operand | list[Value]]
    inputs: tuple[inspect.Parameter, ...]
    attributes: tuple[str, ...]
    stands_alone: bool = True  # False if the operator works only inside a pattern, or at a model's end

    def lower(self, builder: Builder, inputs: Sequence[Operand | None]) -> Sequence[Operand]:
        """Check the builder's current node against the signature, emit its layers, and return its outputs."""
        attributes = attributes_of(builder.node)
        if unknown := sorted(attributes.keys() - self.attributes):
            raise Refusal(f"the attribute {unknown[0]} is not supported")
        for parameter, value in zip(self.inputs, inputs, strict=False):
            if not isinstance(value, parameter.annotation):
                fault = "must be constant" if isinstance(value, Variable) else "must not be constant"
                if isinstance(value, tuple) or parameter.annotation is tuple:
                    fault = "must not be a sequence" if isinstance(value, tuple) else "must be a sequence"
                raise Refusal(f"its input {parameter.name!r} {'is missing' if value is None else fault}")
        result = self.function(builder, *inputs, **attributes)
        return result if isinstance(result, list) else [result]


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, in_patterns: tuple[str, ...] = ()) -> Callable[[Lowering], Lowering]:
    """A decorator that registers a function as the lowering of the named ONNX operators.

    Those `in_patterns` work only inside a recognised formula or at a model's end. The function's docstring, one line,
    goes into the manual.
    """

    def register(function: Lowering) -> Lowering:
        _, *parameters = inspect.signature(function).parameters.values()
        inputs = tuple(p for p in parameters if p.kind != p.KEYWORD_ONLY)
        attributes = tuple(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
        OPERATORS.update({name: Operator(function, inputs, attributes, name in names) for name in names + in_patterns})
        return function

    return register


def choose(attribute: str, value: Any, *supported: Any) -> None:
    """Refuse the node unless its attribute has one of the supported values."""
    if value not in supported:
        raise Refusal(f"{attribute}={value} is not supported")
