"""What the benchmarks share: one run of the command line, its check, the unit of time, and Markdown tables."""

import json
import os
import runpy
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import psutil

Table = Iterator[Sequence[object]]  # its heading, then its lines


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


def print_table(table: Table) -> None:
    """Line by line, since each may take minutes."""
    print()
    _print_line(heading := next(table))
    _print_line(["---"] * len(heading))
    for line in table:
        _print_line(line)


def _print_line(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
