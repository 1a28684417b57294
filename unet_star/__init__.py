"""Proves, voxel by voxel, where a 3D U-Net's segmentation can change under scanner artefacts."""

import os

import lazy_loader

__version__ = "0.2.0"

# Has torch ask Linux for huge pages. Without them, a step on a large tensor spends most of its time in page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# OpenMP's threads spin for milliseconds before they sleep. On shared cores they then wait for each other at every step.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

# Each name in __init__.pyi is imported on first use, because torch takes seconds to load and `--help` should not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
