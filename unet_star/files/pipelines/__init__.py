"""nnU-Net folders, MONAI bundles and stated recipes, each compiled to one ONNX model on a scan's own grid."""
