"""Prove that a classifier keeps each test image's label under rotation, translation and the like."""

import argparse
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import unet_star
from unet_star.cli.arguments import add_options, add_out, add_perturb, count, options_from
from unet_star.cli.terminal import print_lines, print_warnings
from unet_star.results import wording

SHOWN = 10  # the counterexamples that are printed; report.json has them all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX classifier")
    parser.add_argument("data", type=Path, metavar="DATA.npz", help="arrays named images and labels")
    add_perturb(parser, example="rotation degrees=30")
    parser.add_argument("--count", type=count, metavar="N", help="take only the first N images")
    parser.add_argument("--splits", type=count, metavar="N", help="cut each parameter into N parts; default adaptive")
    parser.add_argument(
        "--constraints",
        choices=("pixel", "neighbours", "decomposition", "joint"),
        default="joint",
        help="how moved images are enclosed; default joint",
    )
    parser.add_argument("--rank", type=int, default=10, metavar="K", help="the rank of the decomposition; default 10")
    add_out(parser)
    add_options(parser, timeout=60)


def run(arguments: argparse.Namespace) -> int:
    from unet_star.cli.progress_line import Bar  # tqdm would slow down --help

    with ExitStack() as stack:
        bars: list[Bar] = []

        def show(counts: dict[str, int], total: int) -> None:
            if not bars:  # not before the input is known to be good
                interval = 0.1 if sys.stderr.isatty() else 5
                bars.append(stack.enter_context(Bar(total=total, unit="image", mininterval=interval, miniters=1)))
            bars[0].set_postfix_str(_tally(counts), refresh=False)
            bars[0].update()

        report = unet_star.certify(
            arguments.model,
            arguments.data,
            arguments.perturb,
            arguments.out,
            count=arguments.count,
            splits=arguments.splits,
            constraints=arguments.constraints,
            rank=arguments.rank,
            options=options_from(arguments),
            force=arguments.force,
            on_progress=show,
        )
    ending = "complete" if report["status"] == "complete" else "stopped early (timeout) on some images"
    lines = {"Images": _tally(report["counts"]), "Analysis": f"{ending}; {report['seconds']['analysis']:.1f} s"}
    for index, values in list(report["counterexample_values"].items())[:SHOWN]:
        lines[f"Image {index}"] = f"changes class at {', then '.join(values)}"
    print_lines(lines | wording.chance_of_error(report))
    print_warnings(report)
    print(f"Wrote {arguments.out / 'report.json'}.")
    return 0


def _tally(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{number} {word}" for word, number in counts.items())
