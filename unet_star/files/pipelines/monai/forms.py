"""The few lambdas that bundles use, recognised by their form."""

import ast
from typing import Any

from unet_star.errors import InputError
from unet_star.files.pipelines.monai.expressions import Lambda


def threshold_of(function: Any) -> float:
    """The constant `c` of a function of the form `lambda x: x > c`. Any other form is refused."""
    match function:
        case Lambda(x, ast.Compare(ast.Name(name), [ast.Gt()], [bound])) if name == x:
            return float(ast.literal_eval(bound))
    raise _unknown(function)


def painting_of(function: Any) -> tuple[tuple[int, int], ...]:
    """The masks and labels of `lambda x: torch.where(x[[2]] > 0, 4, torch.where(..., 0))`, innermost first."""
    if not isinstance(function, Lambda):
        raise _unknown(function)
    node = function.body
    painting = list[tuple[int, int]]()
    while True:
        match node:
            case ast.Constant(0) if painting:
                return tuple(reversed(painting))
            case ast.Call(
                ast.Attribute(ast.Name("torch"), "where"),
                [
                    ast.Compare(
                        ast.Subscript(ast.Name(x), ast.List([ast.Constant(int(mask))]) | ast.Constant(int(mask))),
                        [ast.Gt()],
                        [ast.Constant(0)],
                    ),
                    ast.Constant(int(label)),
                    rest,
                ],
            ) if x == function.argument:
                node = rest
                painting.append((mask, label))
            case _:
                raise _unknown(function)


def _unknown(function: Any) -> InputError:
    return InputError(f"the function {function!r} is not understood, and a config's Python is never run")
