"""What stopped a proof, and the commands to try next, made from the user's own."""

import argparse
import math
import shlex
from pathlib import PurePath

from unet_star.results.wording import Report, proved_little

LONGER, SHORTEST = 4, 60  # times the timeout, and the least seconds, for a run that is resumed
_ENGINE_ONLY = ("--method", "--solver", "--relu", "--concat")
_AGAIN = {"cohort": [], "tolerance": ["--force"]}  # a cohort resumes by itself, and a search starts anew


def obstacles(report: Report) -> dict[str, str]:
    """Why voxels stayed unknown, by heading."""
    causes = [line for line in report["advice"] if line not in report.get("warnings", ())]
    if not report["counts"]["unknown"]:
        return {"Note": " ".join(causes)} if causes else {}
    if report["status"] == "timeout":
        causes.insert(0, f"the timeout or Ctrl-C, after {report['seconds']['analysis']:.1f} s")
    elif (method := report["options"]["method"]) != "exact":
        causes.insert(0, f"--method {method}, which does not branch as --method exact does")
    return {"Stopped by": "; ".join(causes)} if causes else {}


def suggestions(report: Report) -> dict[str, str | None]:
    """What could be had next, each with its command if the analysis was run by one."""
    if not report["counts"]["unknown"]:
        return {}
    found, words = dict[str, str | None](), shlex.split(report["command"] or "")
    is_ours = words[1:2] == ["analyze"] and bool(_split(words[2:], (), ())[0])  # not a cohort's or a protocol's part
    if proved_little(report):
        goal = "assess gives a statistical guarantee for random inputs, which is not a proof"
        found[goal] = _assess(words[2:]) if is_ours else None
    if report["status"] == "timeout":
        found["a longer --timeout may prove more"] = _resume(report)
    return found


def with_more_time(report: Report) -> dict[str, str | None]:
    """The same, for any other task that ran out of time."""
    return {"run it again with a longer --timeout": _resume(report)}


def _assess(words: list[str]) -> str:
    texts, out, others = _split(words, _ENGINE_ONLY, ("--keep-zero-generators",))
    beside = f"{PurePath(out)}-assess" if PurePath(out).name not in ("", "..") else "assess"
    return shlex.join(["unet-star", "assess", *others, "--perturb", *texts, "--out", beside])


def _resume(report: Report) -> str | None:
    """None for a part of another task's folder, and for a call from Python."""
    words = shlex.split(report["command"] or "")
    if words[1:2] != [report["task"].removeprefix("assess-")] or not (split := _split(words[2:], (), ()))[0]:
        return None
    (texts, out, others), timeout = split, max(math.ceil(LONGER * report["options"]["timeout"]), SHORTEST)
    longer = [*_AGAIN.get(words[1], ["--resume"]), "--timeout", str(timeout)]
    return shlex.join(["unet-star", words[1], *others, "--perturb", *texts, "--out", out, *longer])


def _split(words: list[str], options: tuple[str, ...], switches: tuple[str, ...]) -> tuple[list[str], str, list[str]]:
    """The perturbations, the folder, and the other words but for these and those that belonged to the one run."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--perturb", action="extend", nargs="*", default=[])
    for option in "--out", "--timeout", *options:
        parser.add_argument(option, nargs="?", default="", const="")  # so that no stored command can be an error
    for switch in "--force", "--resume", *switches:
        parser.add_argument(switch, action="store_true")
    known, others = parser.parse_known_args(words)
    return known.perturb, known.out, others
