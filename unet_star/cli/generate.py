"""Write a seeded benchmark of 3D U-Net instances in the competition's layout."""

import argparse

import unet_star
from unet_star.cli.arguments import add_out, count, positive
from unet_star.cli.export import add_planar


def seed(text: str) -> int:
    return 0 if text == "0" else count(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=seed, default=0, metavar="N", help="default 0")
    parser.add_argument("--count", type=count, default=12, metavar="N", help="the number of instances; default 12")
    parser.add_argument(
        "--timeout",
        type=positive,
        metavar="SECONDS",
        help="each instance's timeout; default 300, and at most 6 hours in all",
    )
    add_planar(parser)
    add_out(parser)


def run(arguments: argparse.Namespace) -> int:
    table = unet_star.generate(
        arguments.out,
        arguments.seed,
        arguments.count,
        arguments.timeout,
        planar=arguments.planar,
        force=arguments.force,
    )
    print(f"Wrote {arguments.count} instances, listed in {table}")
    return 0
