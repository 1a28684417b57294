"""Confirms the proofs of a result folder, with NumPy and the ONNX reader alone. docs/certificates.md has the method."""
