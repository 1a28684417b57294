"""Score several tools' results.csv files, list their disagreements and draw a cactus plot."""

import argparse
from pathlib import Path

import unet_star
from unet_star.cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULTS.csv", help="from `bench` or the competition")
    parser.add_argument(
        "--instances",
        type=Path,
        metavar="INSTANCES.csv",
        help="or a folder above several; for timeouts, and to settle disagreements",
    )
    parser.add_argument("--timeout", type=positive, metavar="SECONDS", help="no later answer counts")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write comparison.md and cactus.png")
    parser.add_argument("--force", action="store_true", help="replace an earlier result there")


def run(arguments: argparse.Namespace) -> int:
    found = unet_star.compare(
        arguments.results,
        arguments.out,
        instances=arguments.instances,
        timeout=arguments.timeout,
        force=arguments.force,
    )
    print(found.markdown(), end="")
    return 0
