"""Confirm every proof in a folder from its certificate, with a separate small checker; exits 1 if it cannot."""

import argparse
from pathlib import Path

import unet_star


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="written by analyze or verify with --certificate")


def run(arguments: argparse.Namespace) -> int:
    found = unet_star.recheck(arguments.folder)
    print(f"{arguments.folder}: {found.finding}")
    return 0 if found.confirmed else 1
