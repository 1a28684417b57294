"""Say which queries `verify` takes, as the VNN-LIB 2.0 standard asks."""

import argparse

import unet_star
from unet_star.tasks.competition.supports import CAPABILITIES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group(required=True)
    for name in CAPABILITIES:
        group.add_argument(f"--{name}", dest="capability", action="store_const", const=name)


def run(arguments: argparse.Namespace) -> int:
    print(*unet_star.supports(arguments.capability), sep="\n")
    return 0
