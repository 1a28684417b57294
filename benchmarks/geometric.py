"""Geometric certification beside the paper's counts, and patient motion in 3D. Prints Markdown tables.

    python benchmarks/geometric.py adaptive grids --rows r30 t22 --count 10

Exits with 1 if an image with a known counterexample is certified.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from measuring import Table, print_table

import unet_star

PUBLISHED = ("pixel", "neighbours", "decomposition")
MOTIONS = ("rotation degrees=1 axis=z", "translation pixels=0,0.25,0.25")
RANKS = (1, 2, 5, 10, 20, 40, 80)
REFINEMENTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 30, 40)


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


def certify(arguments: argparse.Namespace, name: str, only: list[int] | None = None, **settings: Any) -> dict[str, Any]:
    folder, row = arguments.data / "geometric", ROWS[name]
    (model,), (data,) = folder.glob(f"*{row.images}_{name}.onnx"), folder.glob(f"{row.images}_test_*.npz")
    options = unet_star.Options(timeout=arguments.timeout or 60, workers=arguments.workers)
    chosen = only or list(range(arguments.count))
    with np.load(data) as arrays, TemporaryDirectory() as scratch:
        np.savez(subset := Path(scratch, "data.npz"), images=arrays["images"][chosen], labels=arrays["labels"][chosen])
        report = unet_star.certify(model, subset, row.perturb.split("; "), options=options, **settings)
    attacks = json.loads((folder / "grid_attacks.json").read_text(encoding="utf-8"))["rows"].get(name, {})
    broken = {*attacks.get("misclassified", ()), *(attack["index"] for attack in attacks.get("counterexamples", ()))}
    if wrong := [i for i, word in zip(chosen, report["verdicts"], strict=True) if word == "certified" and i in broken]:
        raise SystemExit(f"{row.title}: images {wrong} have counterexamples, yet were certified")
    return report


def certified_in(report: dict[str, Any]) -> str:
    return f"{report['counts']['certified']} in {report['seconds']['analysis']:.1f} s"


def beyond(pixel: dict[str, Any], arguments: argparse.Namespace, name: str, **settings: Any) -> str:
    """Multi-pixel rows are made only where single pixels fail, so only the images that `pixel` left open run again."""
    left = [i for i, verdict in enumerate(pixel["verdicts"]) if verdict == "unknown"]
    if not left:
        return certified_in(pixel)
    report = certify(arguments, name, left, **settings)
    extra = (sum(report["seconds"]["images"]) - sum(pixel["seconds"]["images"][i] for i in left)) / arguments.workers
    count = pixel["counts"]["certified"] + report["counts"]["certified"]
    return f"{count} in {pixel['seconds']['analysis'] + extra:.1f} s"


def adaptive(arguments: argparse.Namespace) -> Table:
    """Adaptive `joint`"""
    yield "Row", "Certified", "Falsified", "Misclassified", "Unknown", "Seconds an image", "Slowest image"
    for name in arguments.rows or ROWS:
        report = certify(arguments, name)
        mean, slowest = report["seconds"]["analysis"] / len(report["verdicts"]), max(report["seconds"]["images"])
        yield ROWS[name].title, *report["counts"].values(), f"{mean:.2f}", f"{slowest:.1f}"


def grids(arguments: argparse.Namespace) -> Table:
    """Images certified at the paper's splits"""
    yield "Row", "Splits, rank", "Paper, of 100", *PUBLISHED, "joint"
    for name in arguments.rows or ROWS:
        row = ROWS[name]
        pixel, joint = (certify(arguments, name, splits=row.splits, constraints=c) for c in ("pixel", "joint"))
        multi = (beyond(pixel, arguments, name, splits=row.splits, rank=row.rank, constraints=c) for c in PUBLISHED[1:])
        paper = ", ".join(map(str, row.paper)) if row.paper else ""
        yield row.title, f"{row.splits}, {row.rank}", paper, certified_in(pixel), *multi, certified_in(joint)


def ranks(arguments: argparse.Namespace) -> Table:
    """Images certified by `decomposition`, by rank"""
    yield "Row", "Splits", "pixel", *RANKS
    for name in arguments.rows or ["r30"]:
        splits = arguments.splits or ROWS[name].splits
        pixel = certify(arguments, name, splits=splits, constraints="pixel")
        cells = (beyond(pixel, arguments, name, splits=splits, rank=r, constraints="decomposition") for r in RANKS)
        yield ROWS[name].title, splits, certified_in(pixel), *cells


def equal(arguments: argparse.Namespace) -> Table:
    """The coarsest grid on which each mode certifies as many images as `decomposition` does at the paper's splits"""
    yield "Row", "Goal", "Constraints", "Splits", "Certified"
    for name in arguments.rows or ["r30"]:
        row = ROWS[name]
        best = certify(
            arguments, name, splits=arguments.splits or row.splits, rank=row.rank, constraints="decomposition"
        )
        for constraints in (*PUBLISHED, "joint"):
            for splits in REFINEMENTS:
                report = certify(arguments, name, splits=splits, rank=row.rank, constraints=constraints)
                if report["counts"]["certified"] >= best["counts"]["certified"]:
                    break
            yield row.title, best["counts"]["certified"], constraints, splits, certified_in(report)


def motion(arguments: argparse.Namespace) -> Table:
    """`paper32` on `kits0` under patient motion"""
    yield "Motion", "Of interest", "Robust", "Misclassified", "Unstable", "Unknown", "Unknown share", "Seconds"
    model, scan = arguments.data / "kidney/models/paper32.onnx", arguments.data / "kidney/volumes/kits0_32.npy"
    for text in MOTIONS:
        options = unet_star.Options(timeout=arguments.timeout or 300, workers=arguments.workers)
        report = unet_star.analyze(model, scan, text, options=options).report
        counts = [report["counts"][key] for key in ("of_interest", "robust", "misclassified", "unstable", "unknown")]
        yield f"`{text}`", *counts, f"{counts[-1] / counts[0]:.1%}", f"{report['seconds']['analysis']:.1f}"


TABLES = {table.__name__: table for table in (adaptive, grids, ranks, equal, motion)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; default all")
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="default all, or r30 for ranks and equal")
    parser.add_argument("--count", type=int, default=100, help="images in each row")
    parser.add_argument("--splits", type=int, help="for ranks and equal, in place of the paper's")
    parser.add_argument("--timeout", type=float, help="default 60 for an image and 300 for a volume")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - TABLES.keys():
        parser.error(f"unknown table {unknown.pop()!r}")
    for table in (TABLES[name] for name in arguments.tables or TABLES):
        print(f"\n### {table.__doc__}")
        print_table(table(arguments))


if __name__ == "__main__":
    main()
