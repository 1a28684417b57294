"""Printing a task's plan before its work, or in place of it."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import unet_star
from unet_star.printing import counted, duration
from unet_star.results.next_steps import as_assessment, changed, command_line

ROOM = 2  # a suggested timeout is this multiple of the planned seconds
QUICK_DRAWS = 2  # the ends of one range
_PRINTED = ("windows", "inferences", "draws", "gb", "seconds")


def add_dry_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the plan as JSON, and do none of the work")


def planned(task: Callable[..., Any], arguments: argparse.Namespace, **settings: Any) -> Any:
    """Print a task's plan, then run the task and return its result. A dry run only prints the plan as JSON, and returns
    None."""

    def print_plan(plan: Any) -> None:
        parts = [counted(plan.windows, "window"), f"{counted(plan.inferences, 'inference')} for each input"]
        parts += [counted(plan.draws, "draw")] if plan.draws else []
        print(f"Plan: {', '.join(parts)}; about {plan.gb:.1f} GB and {duration(plan.seconds)}.")
        print(*_advice(plan, arguments), sep="", end="", flush=True)

    if not arguments.dry_run:
        return task(on_plan=print_plan, **settings)
    plan = unet_star.dry_run(task, **settings)
    figures = {"gb": round(plan.gb, 2), "seconds": round(plan.seconds, 1)}
    print(json.dumps({name: value for name, value in asdict(plan).items() if name in _PRINTED} | figures))
    print(*_advice(plan, arguments), sep="", end="", file=sys.stderr)
    return None


def _advice(plan: Any, arguments: argparse.Namespace) -> list[str]:
    """Commands that would fit, if the plan does not fit the timeout."""
    if (seconds := plan.seconds / plan.runs) <= arguments.timeout:
        return []
    lines = [f"That does not fit --timeout {arguments.timeout:g}.\n"]
    words = command_line()
    if not words:
        return lines

    def suggest(goal: str, command: str) -> None:
        lines.append(f"{goal}:\n  {command}\n")

    def with_timeout(needed: float, options: list[str], more: list[str]) -> str:
        timeout = ["--timeout", str(math.ceil(max(ROOM * needed, arguments.timeout)))]
        return changed(words, ["--timeout", *options], ["--dry-run"], [*more, *timeout])

    suggest("With the time that it takes", with_timeout(seconds, [], []))
    if words[1] == "assess" and plan.draws > QUICK_DRAWS:
        before = seconds - plan.draws * plan.seconds_each
        draws = max(int((arguments.timeout / ROOM - before) / plan.seconds_each), QUICK_DRAWS)
        command = with_timeout(
            before + draws * plan.seconds_each, ["--draws", "--risk", "--confidence"], ["--draws", str(draws)]
        )
        suggest(f"With {draws:,} inputs, and no guarantee", command)
    elif words[1] == "analyze" and not plan.draws:
        suggest("To plan a statistical guarantee in place of a proof", as_assessment(words, "--dry-run"))
    return lines
