"""Proves, voxel by voxel, where a 3D U-Net's segmentation can change under scanner artefacts."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Has torch ask Linux for huge pages. Without them, a step on a large tensor spends most of its time in page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Each name is imported on first use, because torch takes seconds to load and `--help` should not.
_HOMES = {
    "analyze": "unet_star.tasks.analyze",
    "cohort": "unet_star.tasks.cohort",
    "demo": "unet_star.tasks.demo",
    "inspect": "unet_star.tasks.inspect",
    "replay": "unet_star.tasks.replay",
    "report": "unet_star.tasks.report",
    "tolerance": "unet_star.tasks.tolerance",
    "witness": "unet_star.tasks.witness",
    "verify": "unet_star.tasks.verify",
    "spec": "unet_star.tasks.spec",
    "export": "unet_star.tasks.export",
    "generate": "unet_star.tasks.generate",
    "bench": "unet_star.tasks.bench",
    "compare": "unet_star.tasks.compare",
    "supports": "unet_star.tasks.supports",
    "Deployment": "unet_star.tasks.deployment",
    "Preprocessing": "unet_star.files.preprocessing",
    "Result": "unet_star.files.result",
    "InputError": "unet_star.errors",
    "Options": "unet_star.options",
    "TensorStar": "unet_star.star",
    "reach": "unet_star.tasks.reach",
    "certify": "unet_star.tasks.certify",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
