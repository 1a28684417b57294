"""Errors that are not faults of the program."""

import re

_SHORTAGE = re.compile(
    "can't allocate memory|cannot allocate memory|(failed|unable) to allocate|bad.alloc|out.?of.?memory"
    "|could not (create|execute) a primitive(?! descriptor)|can't start new thread|pthread_create failed"
    "|not enough memory|failed to map segment|cannot map zero-fill",
    re.IGNORECASE,
)


class InputError(ValueError):
    """Bad input. The message is one line that names the cause.

    A bad model or perturbation raises another kind of `ValueError`, and a file that cannot be opened may raise an
    `OSError`. Catch those two to handle all bad input.

    Examples:
        >>> unet_star.Sampling(risk=2)
        Traceback (most recent call last):
        unet_star.errors.InputError: the risk must lie between 0 and 1, not 2
    """


def bad_input_errors() -> tuple[type[Exception], ...]:
    """The exception types that mean bad input. This is a function so that their packages load only after a failure."""
    from onnx_ops import ModelError
    from specs import SpecError

    return InputError, ModelError, SpecError, OSError


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means a lack of memory, as worded by Python, torch, oneDNN, onnxruntime, ITK or the loader."""
    return isinstance(error, MemoryError) or _SHORTAGE.search(f"{type(error).__name__}: {error}") is not None


def one_line(error: BaseException) -> str:
    """An error's message on one line, with the file's name if it is an error of the operating system."""
    text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    return " ".join(text.split())


class Contradiction(RuntimeError):
    """onnxruntime has broken a proof. That is a fault of this program, and nothing that it found can be trusted."""

    def __str__(self) -> str:
        return f"internal error: {self.args[0]}. No result is written; please report this with the model and the input"


class NoEnclosure(Exception):
    """A star could not be computed. The message is advice for the user; a smaller set may succeed."""


class TooWide(NoEnclosure):
    """A star needs more generators or memory than it may have. A smaller set, or more memory, may succeed."""
