"""Why a model cannot be used."""


class ModelError(ValueError):
    """The model cannot be read or verified. The message is one line that names the cause."""


class SizeError(ModelError):
    """Tensors do not fit each other at this input size."""


class Unsupported(Exception):
    """Raised while one node is lowered, with the reason alone: the walker adds the node's name."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]
