"""The command line.

A command is a module of this package: its docstring is its help, `add_arguments(parser)` declares what it takes, and
`run(arguments)` returns the exit code. It reaches its task as `unet_star.NAME`, so that `--help` loads nothing heavy.
"""

import argparse
import gc
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import unet_star
from unet_star.clock import start_command
from unet_star.errors import Contradiction, InputError, bad_input_errors, is_out_of_memory, one_line
from unet_star.execution.supervisor import CAN_SUPERVISE, supervised

COMMANDS: tuple[str, ...] = (
    "demo",
    "analyze",
    "assess",
    "tolerance",
    "cohort",
    "report",
    "witness",
    "replay",
    "recheck",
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
BAD_INPUT = 2
CONTRADICTION = 3
INTERRUPTED = 130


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
    """Run a command, and return its exit code. Without `argv` it is the program itself, and takes over the process."""
    if argv is None:
        start_command()
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a name need not be UTF-8
        gc.set_threshold(100_000)  # the collector's passes over torch's objects would take a fifth of a short run
    arguments = build_parser().parse_args(argv)
    if not (argv is None and CAN_SUPERVISE and hasattr(arguments, "memory")):
        return _run(arguments)
    try:
        return supervised(lambda: _run(arguments))
    except (InputError, OSError) as error:
        return _refuse(one_line(error))


def _run(arguments: argparse.Namespace) -> int:
    try:
        return arguments.run(arguments)
    except KeyboardInterrupt:
        print("unet-star: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Contradiction as error:
        print(f"unet-star: {error}", file=sys.stderr)
        return CONTRADICTION
    except bad_input_errors() as error:
        return _refuse(one_line(error))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return _refuse("the machine has too little memory for this input")


def _refuse(cause: str) -> int:
    print(f"unet-star: {cause}", file=sys.stderr)
    return BAD_INPUT
