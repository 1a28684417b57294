"""The settings that every task shares, and the two parts of them that the engine's layers receive.

A user gives `Options`. The search's entry points split it: the timeout becomes a clock, the checkpoint's path a
`Checkpoint`, and the rest an `Algorithm` and `Resources`.
"""

import os
import secrets
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from unet_star.errors import InputError

Method = Literal["exact", "star", "paper"]
Device = Literal["cpu", "cuda"]
Solver = Literal["highs", "gurobi"]
ReluEnclosure = Literal["triangle", "parallelogram"]
ConcatRule = Literal["preserve", "rename"]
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
    solver: Solver = "highs"
    relu: ReluEnclosure = "triangle"
    concat: ConcatRule = "preserve"
    drop_zero_generators: bool = True
    ray: str | None = None
    checkpoint: Path | None = None
    certificate: bool = False
    seed: int | None = None

    @property
    def algorithm(self) -> "Algorithm":
        return Algorithm(
            method=self.method,
            solver=self.solver,
            relu=self.relu,
            concat=self.concat,
            drop_zero_generators=self.drop_zero_generators,
            certificate=self.certificate,
            seed=self.seed,
        )

    @property
    def resources(self) -> "Resources":
        device: Device = "cuda" if self.device == "cuda" else "cpu"
        return Resources(workers=self.workers, memory=self.memory, device=device, ray=self.ray)

    def seeded(self) -> "Options":
        """These options with a seed. A fresh one has 53 bits, which any reader of JSON keeps."""
        return self if self.seed is not None else replace(self, seed=secrets.randbits(53))

    def within(self, seconds: float) -> "Options":
        """These options with another timeout."""
        return replace(self, timeout=seconds)

    def until(self, deadline: float) -> "Options":
        """These options with the time left until `deadline`, a `time.monotonic()`. It is always above zero."""
        return self.within(max(deadline - time.monotonic(), 1e-3))

    def using(self, resources: "Resources") -> "Options":
        """These options with the cores, memory and cluster of `resources`, such as one worker's share."""
        return replace(self, workers=resources.workers, memory=resources.memory, ray=resources.ray)

    def without_ray(self) -> "Options":
        return replace(self, ray=None)


@dataclass(frozen=True)
class Algorithm:
    """The settings that choose how bounds are made and searched. `Options` describes the fields."""

    method: Method = Options.method
    solver: Solver = Options.solver
    relu: ReluEnclosure = Options.relu
    concat: ConcatRule = Options.concat
    drop_zero_generators: bool = Options.drop_zero_generators
    certificate: bool = Options.certificate
    seed: int | None = Options.seed

    @property
    def branches(self) -> bool:
        """Whether the search goes on past its first star."""
        return self.method == "exact"

    @property
    def is_published(self) -> bool:
        """Whether to do without what the published algorithm lacks: windows, previews, and all bounds but LPs."""
        return self.method == "paper"

    @property
    def looser_variants(self) -> list[str]:
        """The settings that make the star looser than the default one, as on the command line."""
        changed = [name for name in ("relu", "concat") if getattr(self, name) != getattr(Algorithm, name)]
        return [f"--{name} {getattr(self, name)}" for name in changed]

    def check(self) -> None:
        """Refuse a looser variant of the star under branching, which works on the constraints that it leaves out."""
        if self.branches and (variants := self.looser_variants):
            raise InputError(f"{variants[0]} cannot be branched on; leave it out, or add --method star or paper")


@dataclass(frozen=True)
class Resources:
    """The cores, memory, device and cluster that some work may use. `Options` describes the fields."""

    workers: int = field(default_factory=available_cores)
    memory: float = Options.memory  # GB
    device: Device = "cpu"
    ray: str | None = Options.ray

    def for_worker(self, memory: float, workers: int = 1) -> "Resources":
        """The share of one process of a pool, which starts no cluster of its own."""
        return replace(self, workers=workers, memory=memory, ray=None)

    def with_memory(self, memory: float) -> "Resources":
        return replace(self, memory=memory)
