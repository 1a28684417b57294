"""Run an instances.csv through a tool's competition scripts. Run it again to resume."""

import argparse
from collections import Counter
from pathlib import Path

import unet_star
from unet_star.cli.arguments import positive
from unet_star.files.competition.tables import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("instances", type=Path, metavar="INSTANCES.csv", help="rows of onnx,vnnlib,timeout")
    parser.add_argument("--out", required=True, type=Path, metavar="RESULTS.csv", help="rows already there are kept")
    parser.add_argument("--tool", type=Path, metavar="DIR", help="the folder of another tool's scripts")
    parser.add_argument("--timeout", type=positive, metavar="SECONDS", help="a cap on each instance's own")


def run(arguments: argparse.Namespace) -> int:
    def show(run: Run) -> None:
        print(f"{run.result:8} {run.seconds:7.2f} s  {run.onnx}  {run.vnnlib}", flush=True)

    runs = unet_star.bench(arguments.instances, arguments.out, arguments.tool, timeout=arguments.timeout, on_run=show)
    counts = Counter(run.result for run in runs).most_common()
    print(f"{arguments.out}: {', '.join(f'{count} {result}' for result, count in counts)}")
    return 0
