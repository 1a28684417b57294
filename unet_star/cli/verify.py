"""Decide a VNN-LIB property or an extended spec.

Either `verify MODEL SPEC` or, as the VNN-LIB 2.0 standard has it, `verify QUERY --network NAME=MODEL`.
"""

import argparse
import sys
import time
from pathlib import Path

import unet_star
from unet_star.cli.arguments import add_options, options_from
from unet_star.errors import InputError
from unet_star.execution import journal
from unet_star.files.atomic import result_file
from unet_star.files.competition.networks import read_networks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="MODEL SPEC, or QUERY with --network")
    parser.add_argument("--network", action="append", default=[], metavar="NAME=MODEL", help="repeats")
    parser.add_argument("--result", type=Path, metavar="FILE", help="write the competition's result file")
    parser.add_argument(
        "--serialise-assignments", type=Path, metavar="DIR", help="write a VNN-LIB 2.0 witness as NAME.pb files"
    )
    parser.add_argument(
        "--certificate", dest="evidence", type=Path, metavar="DIR", help="keep the evidence, for unet-star recheck"
    )
    parser.add_argument("--force", action="store_true", help="replace an earlier certificate there")
    add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    options = options_from(arguments).seeded()
    networks = {name: model for name, _, model in (text.partition("=") for text in arguments.network)}
    if len(arguments.files) != (1 if networks else 2):
        raise InputError("give verify MODEL SPEC, or verify QUERY --network NAME=MODEL")
    if len(networks) != len(arguments.network) or not all(networks.values()):
        raise InputError("each --network takes NAME=MODEL, with a name of its own")
    if journal.inherited():  # a predecessor was killed, and there is no time to load the program again
        return _give_up(arguments.result, bool(networks))
    verify = unet_star.verify  # importing the task counts towards the timeout
    from unet_star import native

    options = options.until(started + options.timeout)
    files = networks or read_networks(str(arguments.files[0])), arguments.files[-1], arguments.result
    found = verify(*files, options=options, certificate=arguments.evidence, force=arguments.force)

    print("timed-out" if networks and found.result == "timeout" else found.result)
    if found.tensors and arguments.serialise_assignments:
        found.serialise(arguments.serialise_assignments)
    elif networks:
        sys.stdout.writelines(f"{line}\n" for line in found.witness_lines())
    if found.bracket:
        print("the most labels that one input changes: from {} to {}".format(*found.bracket), file=sys.stderr)
    if found.result == "unsat" and found.error_probability:
        chance = f"which mislead with probability at most {found.error_probability:.1e}"
        print(f"the proof used random probes (--seed {options.seed}), {chance}", file=sys.stderr)
    for note in *found.notes, *native.warnings():
        print(note, file=sys.stderr)
    return 0


def _give_up(result: Path | None, is_standard: bool) -> int:
    word = "timeout" if journal.ran_out_of_time() else "unknown"
    if result:
        with result_file(result) as path:
            path.write_text(f"{word}\n", encoding="utf-8")
    print("timed-out" if is_standard and word == "timeout" else word)
    print(journal.cause(), file=sys.stderr)
    return 0
