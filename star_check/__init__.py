"""Confirms the proofs of a result folder, with NumPy and the ONNX reader alone. docs/certificates.md has the method."""


class Rejected(Exception):
    """A claim is not confirmed, or lies outside the checker's scope. The message is one line."""
