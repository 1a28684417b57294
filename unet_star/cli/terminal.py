"""Results on standard output, and progress on standard error."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from unet_star.options import Options
from unet_star.printing import between, duration
from unet_star.results import next_steps, outlook, wording

if TYPE_CHECKING:
    from unet_star.results.reports import AnalysisReport
    from unet_star.search.outcomes import Progress


def print_lines(lines: dict[str, str]) -> None:
    width = max(map(len, lines))
    for heading, text in lines.items():
        print(f"{heading:<{width}}  {text}")


def print_warning(text: str) -> None:
    """Print a warning to standard output, so that it is filed with the results."""
    print(f"Warning: {text}")


def print_warnings(report: Mapping[str, Any]) -> None:
    for text in report.get("warnings", ()):
        print_warning(text)


def print_analysis(report: "AnalysisReport") -> None:
    ending = "complete" if report["status"] == "complete" else "stopped early (timeout), with what was proved so far"
    findings = wording.findings(report)
    lines = {heading: text for heading, text in findings.items() if heading in ("Region", "Worst structure")}
    if seen := wording.observation(report["observed"], wording.names_in(report)):
        lines["Observed"] = f"{seen} (not a bound)"
    print_lines(
        lines
        | findings
        | wording.chance_of_error(report)
        | outlook.proved_range(report)
        | {"Analysis": f"{ending}; {report['seconds']['analysis']:.2f} s"}
        | next_steps.obstacles(report)
    )
    for goal, command in next_steps.suggestions(report, next_steps.command_line()).items():
        print(f"Next: {goal}:\n  {command}" if command else f"Next: {goal}.")
    print_warnings(report)


@contextmanager
def bracket_display(options: Options) -> Iterator[Callable[["Progress"], None]]:
    """Yields a function that shows a proof's progress: its forecast once, then the bracket on fragility."""
    from unet_star.cli.progress_line import QUIET_START, progress_line  # tqdm would slow down --help

    is_announced = False

    def show(progress: "Progress") -> None:
        nonlocal is_announced
        if progress.forecast and progress.forecast.seconds > QUIET_START and not is_announced:
            is_announced = True
            clear = "\r\033[K" if sys.stderr.isatty() else ""
            print(clear + outlook.forecast_line(progress.forecast, options), file=sys.stderr, flush=True)
        ends = [n / max(progress.of_interest, 1) for n in (progress.fragile, progress.fragile + progress.unknown)]
        bracket = f"fragility {between(ends)}, {progress.unknown:,} unknown ({progress.stage})"
        show_line(bracket + outlook.time_left(progress))

    with progress_line() as show_line:
        yield show


@contextmanager
def draws_display() -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows how many draws are made. It hides what they did, which must not decide when a run is
    stopped."""
    from unet_star.cli.progress_line import progress_line

    first: tuple[int, float] | None = None

    def show(made: int, needed: int) -> None:
        nonlocal first
        first = first or (made, time.monotonic())
        text = f"{made:,} of {needed:,} draws"
        if made > first[0]:
            text += f", about {duration((time.monotonic() - first[1]) / (made - first[0]) * (needed - made))} left"
        show_line(text)

    with progress_line() as show_line:
        yield show
