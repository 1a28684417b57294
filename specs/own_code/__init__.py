"""The user's own perturbations: a Python function, or a transform of TorchIO or MONAI. They can only be drawn."""

from collections.abc import Callable, Sequence
from typing import Any

from specs.errors import SpecError
from specs.own_code.stage import Function, Mover, OwnCode, library_of

__all__ = ["Mover", "OwnCode", "Perturbation", "as_perturbations", "describe", "own_code"]

Perturbation = str | Callable[..., Any]


def as_perturbations(perturb: Perturbation | Sequence[Perturbation]) -> list[Perturbation]:
    """One perturbation or several, as a list."""
    return [perturb] if isinstance(perturb, str) or callable(perturb) else list(perturb)


def describe(perturbation: Perturbation) -> str:
    """A perturbation's description for a report: its text, or its code's library and name, which cannot be rerun."""
    if isinstance(perturbation, str):
        return perturbation
    library = {"torchio": "TorchIO", "monai": "MONAI"}.get(library_of(perturbation), "Python")
    return f"{library} {getattr(perturbation, '__name__', type(perturbation).__name__)}"


def own_code(code: Any, spacing: Sequence[float] | None, axes: str | None) -> OwnCode:
    """Wrap a user's function, or TorchIO or MONAI transform, as a stage.

    A library is loaded only if the code is its own.
    """
    if not callable(code):
        raise SpecError(f"a perturbation is a text, a function or a transform, not {type(code).__name__}")
    if library_of(code) == "torchio":
        from specs.own_code.torchio_transform import TorchIOTransform

        return TorchIOTransform(code, describe(code), spacing, axes)
    if library_of(code) == "monai":
        from specs.own_code.monai_transform import MonaiTransform

        return MonaiTransform(code, describe(code), spacing, axes)
    return Function(code, describe(code))
