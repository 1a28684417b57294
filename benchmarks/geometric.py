"""Geometric certification beside the paper's counts, and patient motion in 3D. Prints Markdown tables.

    python benchmarks/geometric.py adaptive grids --rows r30 t22 --count 10

Exits with 1 if an image with a known counterexample is certified.
"""

import argparse
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from measuring import (
    Table,
    bold_if,
    new_parser,
    print_table,
    seconds_of,
)

import unet_star

PUBLISHED = ("pixel", "neighbours", "decomposition")
MOTIONS = ("rotation degrees=1 axis=z", "translation pixels=0,0.25,0.25")
RANKS = (2, 5, 10, 20, 40)
TARGETS = {"r30": (0, 1), "t22": (1, 5), "sc5_r5_b5": (1, 5), "sh2_r2_sc2_b2": (0, 3)}  # unknown, seconds an image
OTHER_TARGET = 5, 30
Report = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    title: str
    images: str
    perturb: str  # texts with semicolons between them
    splits: int
    rank: int
    paper: tuple[int, int, int] | None = None  # certified by DeepG, neighbours and decomposition, on the same network


ROWS = {
    "r30": Row("MNIST R(30)", "mnist", "rotation degrees=30", 10, 40, (85, 91, 95)),
    "t22": Row("MNIST T(2,2)", "mnist", "translation pixels=2,2", 11, 20, (77, 78, 79)),
    "sc5_r5_b5": Row(
        "MNIST Sc(5) R(5) B(5, 0.01)",
        "mnist",
        "scale percent=5; rotation degrees=5; brightness contrast=5 offset=0.01",
        2,
        10,
        (32, 64, 70),
    ),
    "sh2_r2_sc2_b2": Row(
        "MNIST Sh(2) R(2) Sc(2) B(2, 0.001)",
        "mnist",
        "shear percent=2; rotation degrees=2; scale percent=2; brightness contrast=2 offset=0.001",
        1,
        5,
        (72, 81, 84),
    ),
    "sc20": Row("Fashion Sc(20)", "fashion", "scale percent=20", 10, 10),
    "r10_b2": Row(
        "Fashion R(10) B(2, 0.01)", "fashion", "rotation degrees=10; brightness contrast=2 offset=0.01", 4, 10
    ),
    "sc3_r3_sh2": Row(
        "Fashion Sc(3) R(3) Sh(2)", "fashion", "scale percent=3; rotation degrees=3; shear percent=2", 2, 10
    ),
    "r10": Row("CIFAR-10 R(10)", "cifar", "rotation degrees=10", 10, 10),
}


@dataclass(frozen=True)
class Score:
    certified: int
    timeouts: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.certified} in {self.seconds:.0f} s" + (f", {self.timeouts} timed out" if self.timeouts else "")


class Bench:
    """No run is made twice."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.timeout, self.certify = arguments, arguments.timeout or 60, cache(self._certify)

    def _certify(self, name: str, splits: int | None, constraints: str, rank: int, only: tuple[int, ...]) -> Report:
        folder, row = self.arguments.data / "geometric", ROWS[name]
        (model,), (data,) = folder.glob(f"*{row.images}_{name}.onnx"), folder.glob(f"{row.images}_test_*.npz")
        with np.load(data) as arrays:
            subset = {key: arrays[key][list(only)] for key in ("images", "labels")}
        options = unet_star.Options(timeout=self.timeout, workers=self.arguments.workers)
        settings: dict[str, Any] = {"splits": splits, "constraints": constraints, "rank": rank, "options": options}
        report = unet_star.certify(model, subset, row.perturb.split("; "), **settings)
        attacks = json.loads((folder / "grid_attacks.json").read_text(encoding="utf-8"))["rows"].get(name, {})
        broken = {*attacks.get("misclassified", ()), *(one["index"] for one in attacks.get("counterexamples", ()))}
        if wrong := [
            i for i, word in zip(only, report["verdicts"], strict=True) if word == "certified" and i in broken
        ]:
            raise SystemExit(f"{row.title}: images {wrong} have counterexamples, yet were certified")
        return report

    def on_all(self, name: str, splits: int | None, constraints: str) -> Report:
        return self.certify(name, splits, constraints, ROWS[name].rank, tuple(range(self.arguments.count)))

    def left_open(self, report: Report) -> tuple[int, ...]:
        """The images that are unknown, and not for lack of time."""
        cases = enumerate(zip(report["verdicts"], report["seconds"]["images"], strict=True))
        return tuple(i for i, (verdict, seconds) in cases if verdict == "unknown" and seconds < self.timeout)

    def score(self, name: str, splits: int, constraints: str, rank: int | None = None) -> Score:
        """Multi-pixel rows are made only where single pixels fail, so only what `pixel` left open runs again."""
        first = self.on_all(name, splits, "joint" if constraints == "joint" else "pixel")
        certified, seconds = first["counts"]["certified"], first["seconds"]["analysis"]
        each = np.array(first["seconds"]["images"])
        if constraints in PUBLISHED[1:] and (left := self.left_open(first)):
            again = self.certify(name, splits, constraints, rank or ROWS[name].rank, left)
            seconds += (sum(again["seconds"]["images"]) - each[list(left)].sum()) / self.arguments.workers
            certified, each[list(left)] = certified + again["counts"]["certified"], again["seconds"]["images"]
        return Score(certified, int((each >= self.timeout).sum()), seconds)


def adaptive(bench: Bench) -> Table:
    """Adaptive `joint`"""
    counts = "Certified", "Falsified", "Misclassified", "Unknown"
    yield "Row", *counts, "Seconds an image", "Slowest image", "Target: unknown, seconds"
    for name in bench.arguments.rows or ROWS:
        report = bench.on_all(name, None, "joint")
        mean, slowest = report["seconds"]["analysis"] / len(report["verdicts"]), max(report["seconds"]["images"])
        unknown, seconds = TARGETS.get(name, OTHER_TARGET)
        target = bold_if(report["counts"]["unknown"] > unknown or mean > seconds, f"{unknown}, {seconds}")
        figures = (report["counts"][count.lower()] for count in counts)
        yield ROWS[name].title, *figures, f"{mean:.2f}", f"{slowest:.1f}", target


def grids(bench: Bench) -> Table:
    """Images certified at the paper's splits"""
    yield "Row", "Splits, rank", "Paper, of 100", *PUBLISHED, "joint"
    for name in bench.arguments.rows or ROWS:
        row = ROWS[name]
        scores = (bench.score(name, row.splits, constraints) for constraints in (*PUBLISHED, "joint"))
        yield row.title, f"{row.splits}, {row.rank}", ", ".join(map(str, row.paper or ())), *scores


def ranks(bench: Bench) -> Table:
    """Images certified by `decomposition`, by rank"""
    yield "Row", "Splits", "pixel", *RANKS
    for name in bench.arguments.rows or ["r30"]:
        splits = bench.arguments.splits or ROWS[name].splits
        scores = (bench.score(name, splits, "decomposition", rank) for rank in RANKS)
        yield ROWS[name].title, splits, bench.score(name, splits, "pixel"), *scores


def equal(bench: Bench) -> Table:
    """The paper's grid, made finer until each mode certifies as many images as `decomposition` does on it"""
    yield "Row", "Goal", "Constraints", "Splits", "Certified"
    for name in bench.arguments.rows or ["r30"]:
        row = ROWS[name]
        start = bench.arguments.splits or row.splits
        goal, pixel = bench.score(name, start, "decomposition").certified, bench.on_all(name, start, "pixel")
        hard, needed = bench.left_open(pixel), goal - pixel["counts"]["certified"]
        for constraints in (*PUBLISHED, "joint"):
            for splits in range(start, 4 * start):
                # The hard images alone show cheaply that a grid is too coarse.
                if hard and bench.certify(name, splits, constraints, row.rank, hard)["counts"]["certified"] < needed:
                    continue
                if bench.score(name, splits, constraints).certified >= goal:
                    break
            yield row.title, goal, constraints, splits, bench.score(name, splits, constraints)


def motion(bench: Bench) -> Table:
    """`paper32` on `kits0` under patient motion"""
    arguments = bench.arguments
    yield "`paper32` on `kits0`", "Unstable", "Unknown", "Seconds"
    model, scan = arguments.data / "kidney/models/paper32.onnx", arguments.data / "kidney/volumes/kits0_32.npy"
    for text in MOTIONS:
        options = unet_star.Options(timeout=arguments.timeout or 300, workers=arguments.workers)
        report = unet_star.analyze(model, scan, text, options=options).report
        yield f"`{text}`", report["counts"]["unstable"], report["counts"]["unknown"], seconds_of(report)


TABLES = {table.__name__: table for table in (adaptive, grids, ranks, equal, motion)}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; default all")
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="default all, or r30 for ranks and equal")
    parser.add_argument("--count", type=int, default=100, help="images in each row")
    parser.add_argument("--splits", type=int, help="for ranks and equal, in place of the paper's")
    parser.add_argument("--timeout", type=float, help="default 60 for an image and 300 for a volume")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - TABLES.keys():
        parser.error(f"unknown table {unknown.pop()!r}")
    bench = Bench(arguments)
    for table in (TABLES[name] for name in arguments.tables or TABLES):
        print(f"{table.__doc__}:\n")
        print_table(table(bench))


if __name__ == "__main__":
    main()
