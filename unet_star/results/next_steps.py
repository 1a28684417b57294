"""What stopped a proof, and the commands to try next, made from the user's own."""

import argparse
import math
import shlex
import sys
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from unet_star.results.wording import proved_little

if TYPE_CHECKING:  # --help loads this file, and must not load the engine
    from unet_star.results.reports import AnalysisReport, Report

LONGER = 4  # a resumed run is given this multiple of the timeout
SHORTEST = 60  # and at least so many seconds
ELIDED = "…/"  # stands for a path's folders in a stored command
_PROOF_OPTIONS = ("--method", "--solver", "--relu", "--concat")
_PROOF_SWITCHES = ("--keep-zero-generators", "--certificate")


def command_line() -> list[str]:
    """The words of the command that is running; none for a call from Python."""
    program = Path(sys.argv[0])
    return ["unet-star", *sys.argv[1:]] if program.stem == "unet-star" or program.parent.name == "unet_star" else []


def stored_command(report: "Report") -> list[str]:
    """The words of a report's command, if it can still be run: one with its folders left out cannot."""
    command = report["command"] or ""
    return [] if ELIDED in command else shlex.split(command)


def obstacles(report: "AnalysisReport") -> dict[str, str]:
    """Why voxels stayed unknown, by heading."""
    causes = [line for line in report["advice"] if line not in report["warnings"]]
    if not report["counts"]["unknown"]:
        return {"Note": " ".join(causes)} if causes else {}
    if report["status"] == "timeout":
        causes.insert(0, f"the timeout or Ctrl-C, after {report['seconds']['analysis']:.1f} s")
    elif (method := report["options"]["method"]) != "exact":
        causes.insert(0, f"--method {method}, which does not branch as --method exact does")
    return {"Stopped by": "; ".join(causes)} if causes else {}


def suggestions(report: "AnalysisReport", words: Sequence[str]) -> dict[str, str | None]:
    """Advice on what to try after unknown voxels, each with its command if `words` are the command that ran the
    analysis."""
    found: dict[str, str | None] = {}
    if report["counts"]["unknown"] and proved_little(report):
        goal = "assess gives a statistical guarantee for random inputs, which is not a proof"
        found[goal] = as_assessment(words) if _made(words, report) else None
    if report["counts"]["unknown"] and report["status"] == "timeout":
        found["a longer --timeout may prove more"] = _with_more_time(report, words)
    return found


def with_more_time(report: "Report", words: Sequence[str]) -> dict[str, str | None]:
    """The advice to rerun with a longer timeout, mapped to that command if it can be derived from `words`."""
    return {"run it again with a longer --timeout": _with_more_time(report, words)}


def as_assessment(words: Sequence[str], *more: str) -> str:
    """Turn an `analyze` command into the matching `assess` command, which writes to a new folder beside the first."""
    out = Path(_known(words, ["--out"], ())[0].out).absolute()
    names = (f"{out.name}-assess" if number == 1 else f"{out.name}-assess-{number}" for number in count(1))
    beside = next(folder for name in names if not (folder := out.parent / name).exists())
    beside = beside.relative_to(Path.cwd()) if beside.is_relative_to(Path.cwd()) else beside
    options = ("--out", *_PROOF_OPTIONS)
    switches = ("--force", "--resume", "--dry-run", *_PROOF_SWITCHES)
    return changed([words[0], "assess", *words[2:]], options, switches, ["--out", str(beside), *more])


def changed(words: Sequence[str], options: Sequence[str], switches: Sequence[str], more: Sequence[str]) -> str:
    """The command `words` as one string, without the given options and switches, and with `more` appended."""
    known, others = _known(words, options, switches)
    perturbations = ["--perturb", *known.perturb] if known.perturb else []
    return shlex.join([*words[:2], *others, *perturbations, *more])


def _made(words: Sequence[str], report: "Report") -> bool:
    """Whether a command made this very report, and not a cohort or a protocol that holds it."""
    is_protocol = any(word.partition("=")[0] == "--protocol" for word in words)
    return list(words[1:2]) == [report["task"].removeprefix("assess-")] and not is_protocol


def _with_more_time(report: "Report", words: Sequence[str]) -> str | None:
    """The command `words` with a longer timeout, or None if it did not make this report.

    A cohort resumes by itself. A tolerance search starts anew, and so does a proof that keeps a certificate.
    """
    if not _made(words, report):
        return None
    starts_anew = words[1] == "tolerance" or report["options"].get("certificate")
    again = [] if words[1] == "cohort" else ["--force" if starts_anew else "--resume"]
    timeout = max(math.ceil(LONGER * report["options"]["timeout"]), SHORTEST)
    return changed(words, ["--timeout"], ["--force", "--resume"], [*again, "--timeout", str(timeout)])


def _known(
    words: Sequence[str], options: Sequence[str], switches: Sequence[str]
) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--perturb", action="extend", nargs="*", default=[])
    for option in options:
        parser.add_argument(option, nargs="?", default="", const="")  # so that no stored command can be an error
    for switch in switches:
        parser.add_argument(switch, action="store_true")
    return parser.parse_known_args(words[2:])
