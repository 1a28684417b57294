"""What the benchmarks share: runs of the command line, their check, the unit of time, and Markdown tables."""

import argparse
import csv
import json
import multiprocessing
import os
import resource
import runpy
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnxruntime
import psutil

Table = Iterator[Sequence[object]]  # its heading, then its lines, whose first cells tell them apart
T = TypeVar("T")


def new_parser(description: str | None) -> argparse.ArgumentParser:
    """A script's parser, with the option `--data`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"), help="the folder of networks and scans")
    return parser


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def one_pass(model: Path, image: np.ndarray, repeats: int) -> float:
    """The median seconds of one onnxruntime inference on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, times = onnxruntime.InferenceSession(model, options), []
    feed = {session.get_inputs()[0].name: image.astype(np.float32).reshape(1, -1, *image.shape[-3:])}
    for _ in range(repeats):
        started = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def analyze(model: Path, image: Path, text: str, out: Path, *options: object) -> dict:
    return measured("analyze", model, image, text, out, *options)


def measured(task: str, model: Path, image: Path, text: str, out: Path, *options: object) -> dict:
    """The report of a fresh process, with that process's peak GB."""
    peak = command(task, model, image, "--perturb", text, "--out", out, "--force", *options)
    return json.loads((out / "report.json").read_text(encoding="utf-8")) | {"gb": peak}


def command(*words: object) -> float:
    """The peak GB of a fresh process, which must succeed."""
    process = subprocess.Popen([sys.executable, "-m", "unet_star", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {' '.join(map(str, words))}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


@contextmanager
def watched(line: Sequence[object], **settings: Any) -> Iterator[tuple[Any, Callable[[], float]]]:
    """A process, which must succeed, with the peak GB of it and its children together."""
    process, peak = psutil.Popen(list(map(str, line)), **settings), 0

    def watch() -> None:
        nonlocal peak
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.05)

    (watcher := threading.Thread(target=watch)).start()
    yield process, lambda: peak / 1e9
    watcher.join()
    if process.returncode:
        sys.exit(f"this exited with {process.returncode}: {' '.join(map(str, line))}")


def timed_command(*words: object) -> tuple[float, float]:
    """The seconds that a fresh process takes, and the peak GB of it and its children together."""
    started = time.perf_counter()
    with watched([sys.executable, "-m", "unet_star", *words], stdout=subprocess.DEVNULL) as (_, peak):
        pass
    return time.perf_counter() - started, peak()


def cpu_of_children() -> float:
    """The CPU seconds of all child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def in_fork(function: Callable[..., T], *arguments: object) -> T:
    """Call a function in a fork, so that it has a peak memory of its own and leaves no caches behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


class Check:
    """The data's own `check_result.py`, which shares no code with the engine. A contradiction ends the benchmark."""

    def __init__(self, data: Path) -> None:
        self.script = runpy.run_path(str(data / "check_result.py"))

    def by_sampling(self, model: Path, volume: np.ndarray, text: str, out: Path, samples: int) -> None:
        _insist(text, self.script["contradictions"](model, volume, text, out, samples))

    def by_reference(self, text: str, out: Path, expected: np.ndarray) -> None:
        _insist(text, self.script["against_reference"](np.load(out / "verdicts.npy"), expected))


def _insist(text: str, contradictions: list[str]) -> None:
    if contradictions:
        sys.exit(f"{text}: {'; '.join(contradictions)}")


def brief(number: float) -> str:
    """A number with two significant digits, or as a whole number from 10 on."""
    return f"{number:,.0f}" if number >= 9.95 else f"{number:#.2g}"


def seconds_of(report: Mapping[str, Any]) -> str:
    return brief(report["seconds"]["analysis"]) + (" (timeout)" if report["status"] == "timeout" else "")


def listed(items: Iterable[object]) -> str:
    """The items as "1, 2 and 3"."""
    *first, last = map(str, items)
    return f"{', '.join(first)} and {last}" if first else last


def each_or_spread(numbers: Sequence[float]) -> str:
    """Up to three numbers one by one, and of more the median and the largest."""
    if len(numbers) <= 3:
        return listed(map(brief, numbers))
    return f"Median {brief(statistics.median(numbers))}, worst {brief(max(numbers))}"


def bold_if(is_missed: bool, cell: object) -> str:
    """A figure, in bold if it misses its target."""
    return f"**{cell}**" if is_missed else str(cell)


def print_table(table: Table) -> None:
    """Print a Markdown table line by line, since each may take minutes."""
    _print_line(heading := next(table))
    print("|---" * len(heading) + "|")
    for line in table:
        _print_line(line)
    print(flush=True)


def _print_line(cells: Iterable[object]) -> None:
    print("|" + "".join(f" {cell} |" if cell != "" else " |" for cell in cells), flush=True)
