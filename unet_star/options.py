"""The settings that every task shares."""

import os
import secrets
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
    method: Method = "exact"
    timeout: float = 300.0  # seconds
    workers: int = field(default_factory=available_cores)  # cores in use, threads included
    device: Literal["auto", "cpu", "cuda"] = "auto"
    memory: float = 4.0  # GB for all processes together
    solver: Literal["highs", "gurobi"] = "highs"
    relu: Literal["triangle", "parallelogram"] = "triangle"
    concat: Literal["preserve", "rename"] = "preserve"
    drop_zero_generators: bool = True
    ray: str | None = None  # "local", or a cluster's address
    checkpoint: Path | None = None  # a file that keeps finished work, and is resumed if it exists
    certificate: bool = False  # use only the stages that leave hints for `recheck`, and keep those
    seed: int | None = None  # of the random probes that certify a gain; None takes a fresh one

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
