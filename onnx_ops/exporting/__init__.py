"""Exporting a torch module to ONNX, and checking that the export computes what the module does."""
