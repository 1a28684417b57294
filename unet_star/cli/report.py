"""Write report.html, one offline page, into a result folder."""

import argparse
from pathlib import Path

import unet_star


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="written by analyze, assess, tolerance or cohort")


def run(arguments: argparse.Namespace) -> int:
    print(f"Wrote {unet_star.report(arguments.folder)}.")
    return 0
