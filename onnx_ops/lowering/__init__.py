"""From ONNX nodes to a graph of layers."""
