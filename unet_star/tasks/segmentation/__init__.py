"""The tasks on a segmentation model and its scans."""
