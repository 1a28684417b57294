"""An nnU-Net v2 results folder, as `nnUNetv2_predict` runs it."""
