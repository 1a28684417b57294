"""Why a model cannot be used."""


class ModelError(ValueError):
    """The model cannot be read or verified. The message is one line that names the cause."""


class SizeError(ModelError):
    """Tensors do not fit each other at this input size."""


class UnsupportedError(ModelError):
    """The model may well run, but some of its nodes cannot be lowered."""

    NAMED = 3  # how many of the problems the message names

    @property
    def problems(self) -> tuple[str, ...]:
        """One line for each node that cannot be lowered."""
        return self.args

    def __str__(self) -> str:
        rest = len(self.problems) - self.NAMED
        return "; ".join(self.problems[: self.NAMED]) + (f"; and {rest} more, which inspect lists" if rest > 0 else "")


class Refusal(Exception):
    """One node cannot be lowered. The message is the reason alone, and the `Lowerer` adds the node's name."""


def one_line(error: BaseException) -> str:
    """An error's message on one line, cut to 300 characters."""
    return " ".join(str(error).split())[:300]
