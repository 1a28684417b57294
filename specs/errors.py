"""The error for a perturbation or property that the user must correct."""


class SpecError(ValueError):
    """A perturbation or property is invalid. The message is one line that names the cause."""
