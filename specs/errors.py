"""The error of a perturbation or property that a user can mend."""


class SpecError(ValueError):
    """The message is one line that names the cause."""
