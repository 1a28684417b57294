"""Proves, voxel by voxel, where a 3D U-Net's segmentation can change under scanner artefacts."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Has torch ask Linux for huge pages. Without them, a step on a large tensor spends most of its time in page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# OpenMP's threads spin for milliseconds before they sleep. On shared cores they then wait for each other at every step.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

# Each name is imported on first use, because torch takes seconds to load and `--help` should not.
_HOMES = {
    "analyze": "unet_star.tasks.segmentation.analyze",
    "assess": "unet_star.tasks.segmentation.assessment.assess",
    "cohort": "unet_star.tasks.segmentation.cohort.task",
    "demo": "unet_star.tasks.demo",
    "dry_run": "unet_star.tasks.segmentation.plan",
    "Plan": "unet_star.tasks.segmentation.plan",
    "inspect": "unet_star.tasks.segmentation.inspect",
    "protocol": "unet_star.tasks.segmentation.protocol.run",
    "recheck": "unet_star.tasks.recheck",
    "replay": "unet_star.tasks.segmentation.replay",
    "report": "unet_star.tasks.segmentation.report",
    "tolerance": "unet_star.tasks.segmentation.tolerance",
    "witness": "unet_star.tasks.segmentation.witness",
    "verify": "unet_star.tasks.competition.verify",
    "spec": "unet_star.tasks.competition.spec",
    "export": "unet_star.tasks.competition.export",
    "generate": "unet_star.tasks.competition.generate",
    "bench": "unet_star.tasks.competition.bench",
    "compare": "unet_star.tasks.competition.compare",
    "supports": "unet_star.tasks.competition.supports",
    "Deployment": "unet_star.study.deployment",
    "Preprocessing": "unet_star.files.scans.preprocessing",
    "Result": "unet_star.results.analysis",
    "Assessment": "unet_star.results.assessment",
    "Sampling": "unet_star.tasks.segmentation.assessment.design",
    "InputError": "unet_star.errors",
    "Options": "unet_star.options",
    "TensorStar": "unet_star.star",
    "reach": "unet_star.tasks.segmentation.reach",
    "certify": "unet_star.tasks.classification",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
