"""The arguments of a statistical guarantee."""

import argparse
from typing import Any

import unet_star
from unet_star.cli.arguments import positive
from unet_star.errors import InputError


def add_sampling(parser: argparse.ArgumentParser, scope: str = "", optional: bool = False) -> None:
    add = parser.add_argument_group("statistical guarantee", scope or None).add_argument
    if optional:
        add("--assess", action="store_true", help="give such a guarantee, from random inputs, in place of proofs")
    add("--risk", type=positive, metavar="R", help="the share of inputs that may break the bounds; default 0.01")
    add("--confidence", type=positive, metavar="C", help="with which that holds; default 0.99")
    add(
        "--seed",
        type=int,
        metavar="N",
        help="the seed of the draws, default 0; and of a proof's probes, by default fresh",
    )


def sampling_from(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in ("risk", "confidence", "seed") if (value := getattr(arguments, name)) is not None}


def optional_sampling(arguments: argparse.Namespace) -> Any:
    """The `Sampling` for a task's `assess` argument, or None without --assess."""
    given = sampling_from(arguments)
    if not arguments.assess and (needless := sorted(given.keys() - {"seed"})):
        raise InputError(f"--{needless[0]} belongs to a statistical guarantee, so it needs --assess")
    return unet_star.Sampling(**given) if arguments.assess else None
