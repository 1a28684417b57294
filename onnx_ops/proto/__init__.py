"""ONNX as it is stored: reading, writing and running a model, with no lowering."""
