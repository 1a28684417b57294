"""The command line.

A command is a module of this package: its docstring is its help, `add_arguments(parser)` declares what it takes, and
`run(arguments)` returns the exit code. It reaches its task as `unet_star.NAME`, so that `--help` loads nothing heavy.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import unet_star
from unet_star.errors import Contradiction, bad_input_errors, one_line

COMMANDS: tuple[str, ...] = (
    "demo",
    "analyze",
    "assess",
    "tolerance",
    "cohort",
    "report",
    "witness",
    "replay",
    "inspect",
    "certify",
    "verify",
    "spec",
    "export",
    "generate",
    "bench",
    "compare",
    "supports",
)  # fmt: skip
BAD_INPUT, CONTRADICTION, INTERRUPTED = 2, 3, 130


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that `--clip -200,800` is a value, not an option

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: {message}\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="unet-star", description=unet_star.__doc__)
    parser.add_argument("--version", action="version", version=f"unet-star {unet_star.__version__}")
    parser.add_argument("--name", action="version", version="unet-star", help="show the program's name and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        print("unet-star: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Contradiction as error:
        print(f"unet-star: {error}", file=sys.stderr)
        return CONTRADICTION
    except bad_input_errors() as error:
        print(f"unet-star: {one_line(error)}", file=sys.stderr)
        return BAD_INPUT
