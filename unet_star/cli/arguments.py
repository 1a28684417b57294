"""Arguments that several commands share, and their checks."""

import argparse
import math
from dataclasses import fields
from pathlib import Path

from unet_star.options import Options


def non_negative(text: str) -> float:
    if not 0 <= (value := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number of 0 or more, not {text!r}")
    return value


def positive(text: str) -> float:
    if not 0 < (value := _number(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")
    return value


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text!r}")
    return int(text)


def counts(text: str) -> tuple[int, ...]:
    return tuple(count(part.strip()) for part in text.split(","))


def numbers(text: str) -> tuple[float, ...]:
    values = tuple(_number(part) for part in text.split(","))
    if not all(map(math.isfinite, values)):
        raise argparse.ArgumentTypeError(f"needs numbers with commas between them, not {text!r}")
    return values


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def add_perturb(
    parser: argparse._ActionsContainer, example: str = "beam-hardening low=0 high=5", required: bool = True
) -> None:
    parser.add_argument(
        "--perturb", required=required, action="extend", nargs="+", metavar="TEXT", help=f'such as "{example}"; repeats'
    )


def add_out(parser: argparse.ArgumentParser, metavar: str = "DIR") -> None:
    parser.add_argument("--out", required=True, type=Path, metavar=metavar, help="where to write the result")
    parser.add_argument("--force", action="store_true", help="replace an earlier result there")


def add_limits(parser: argparse.ArgumentParser, timeout: float = Options.timeout) -> None:
    group = parser.add_argument_group("time, memory and machines")
    group.add_argument("--timeout", type=positive, default=timeout, metavar="SECONDS", help=f"default {timeout:g}")
    group.add_argument("--workers", type=count, metavar="N", help="cores to use, threads included; default all")
    group.add_argument("--device", choices=("auto", "cpu", "cuda"), help="default auto, which is the CPU")
    group.add_argument("--memory", type=positive, metavar="GB", help=f"default {Options.memory:g}")
    group.add_argument("--ray", metavar="ADDRESS|local", help="spread the work over a Ray cluster")


def add_options(parser: argparse.ArgumentParser, timeout: float = Options.timeout, method: bool = False) -> None:
    """Declare the engine's settings; `options_from` collects them."""
    add_limits(parser, timeout)
    group = parser.add_argument_group("engine")
    if method:
        group.add_argument(
            "--method",
            choices=("exact", "star", "paper"),
            help="decide every voxel (default), make one pass without branching, or run the published algorithm",
        )
    else:  # a command with a method also draws inputs, and has its --seed with those arguments
        group.add_argument("--seed", type=int, metavar="N", help="the seed of a proof's random probes; default fresh")
    group.add_argument("--solver", choices=("highs", "gurobi"), help=f"the LP solver; default {Options.solver}")
    group.add_argument(
        "--relu",
        choices=("triangle", "parallelogram"),
        help=f"how a ReLU that switches is enclosed; default {Options.relu}",
    )
    group.add_argument(
        "--concat",
        choices=("preserve", "rename"),
        help=f"whether a Concat keeps shared variables; default {Options.concat}",
    )
    group.add_argument(
        "--keep-zero-generators",
        dest="drop_zero_generators",
        action="store_false",
        help="keep generators that have become zero",
    )


def options_from(arguments: argparse.Namespace) -> Options:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Options)}
    return Options(**{name: value for name, value in given.items() if value is not None})
