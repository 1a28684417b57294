"""The settings that every task shares."""

import os
import secrets
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

Method = Literal["exact", "star", "paper"]
LEAST_MEMORY = 1.5  # GB that a command needs to be of use
LEAST_SHARE = 1.2  # GB that each further process needs


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Options:
    """The resources that a task may use, and the settings of the engine.

    Attributes:
        method: `"exact"` works until no voxel is unknown, `"star"` is one pass without branching, and `"paper"` is
            the published algorithm, as a baseline.
        timeout: The seconds after which a task returns what it has.
        workers: The cores to use, threads included. By default all.
        device: `"auto"` is the CPU. `"cuda"` has never run on a GPU.
        memory: The GB for all processes together. Large volumes are tiled to fit.
        solver: The solver of linear programs.
        relu: The enclosure of a ReLU that switches. `"parallelogram"` is looser.
        concat: Whether a concatenation keeps its inputs' shared variables. `"rename"` is looser.
        drop_zero_generators: Whether a star drops generators that have become zero.
        ray: A Ray cluster's address, or `"local"` to start one.
        checkpoint: A file that keeps finished work, and is resumed if it exists. A task's `resume` needs none.
        certificate: Use only the methods whose proofs `recheck` can redo, and keep what it needs.
        seed: The seed of the random probes that certify a gain. By default a fresh one, which the report records.

    Examples:
        >>> modest = unet_star.Options(timeout=60, workers=1, memory=2)
        >>> cupping = "beam-hardening low=0 high=2 slices=14"
        >>> unet_star.analyze("demo/model.onnx", "demo/image.npy", cupping, options=modest).report["options"]["workers"]
        1
    """

    method: Method = "exact"
    timeout: float = 300.0
    workers: int = field(default_factory=available_cores)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    memory: float = 4.0
    solver: Literal["highs", "gurobi"] = "highs"
    relu: Literal["triangle", "parallelogram"] = "triangle"
    concat: Literal["preserve", "rename"] = "preserve"
    drop_zero_generators: bool = True
    ray: str | None = None
    checkpoint: Path | None = None
    certificate: bool = False
    seed: int | None = None

    def seeded(self) -> "Options":
        """With a seed. A fresh one has 53 bits, which any reader of JSON keeps."""
        return self if self.seed is not None else replace(self, seed=secrets.randbits(53))

    @property
    def branches(self) -> bool:
        """Whether the search goes on past its first star."""
        return self.method == "exact"

    @property
    def is_published(self) -> bool:
        """Whether to do without what the published algorithm lacks: windows, previews, and bounds but LPs."""
        return self.method == "paper"


def until(deadline: float, options: Options) -> Options:
    """The options with the time that is left until `deadline`, a `time.monotonic()`. It is never zero or less."""
    return replace(options, timeout=max(deadline - time.monotonic(), 1e-3))
