"""Running a list of instances through any tool's competition scripts."""

import gzip
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from threading import Timer
from typing import IO

from unet_star.errors import InputError
from unet_star.files.atomic import result_file
from unet_star.files.competition.networks import as_field, files_of
from unet_star.files.competition.tables import Instance, Run, read_instances, read_results, witness_path

OUR_SCRIPTS = Path(__file__).parents[3] / "vnncomp_scripts"
PREPARE_SECONDS, GRACE_SECONDS = 600, 60  # the competition's limits
_SCRIPTS = ("prepare_instance.sh", "run_instance.sh")


def bench(
    instances: Path | str,
    out: Path | str,
    tool: Path | str | None = None,
    *,
    timeout: float | None = None,
    on_run: Callable[[Run], None] | None = None,
) -> list[Run]:
    """Run a verifier's VNN-COMP scripts on each instance that a results file lacks, and return all the file's rows.

    Args:
        instances: The benchmark's `instances.csv`.
        out: The `.csv` file of results. Witnesses and the tool's output are kept beside it.
        tool: A folder with `prepare_instance.sh` and `run_instance.sh`. By default `vnncomp_scripts` in unet-star's
            checkout, which a wheel does not hold.
        timeout: A cap on each instance's own timeout, in seconds.
        on_run: Called with each new row.

    Examples:
        With the folder from the example of `generate`, and a tool that gives up at once:

        >>> tool = Path("idle")
        >>> tool.mkdir()
        >>> _ = (tool / "prepare_instance.sh").write_text("exit 0")
        >>> _ = (tool / "run_instance.sh").write_text('echo unknown > "$5"')
        >>> [run.result for run in unet_star.bench("benchmark/instances.csv", "idle.csv", tool)]
        ['unknown']
    """
    out = Path(out)
    scripts = Path(tool or OUR_SCRIPTS).absolute()
    if missing := [name for name in _SCRIPTS if not (scripts / name).is_file()]:
        raise InputError(f"{scripts} has no {missing[0]}; give the folder of a tool's scripts with --tool")
    if out.suffix != ".csv":
        raise InputError(f"the results go to a .csv file, not {out}")
    listed = read_instances(Path(instances))
    for path in (path for instance in listed for path in (*files_of(instance.models), instance.path(instance.vnnlib))):
        if not path.is_file():
            raise InputError(f"{instances} lists {path}, which is not a file")

    runs = read_results(out, listed) if out.exists() else []
    done = Counter((run.category, run.onnx, run.vnnlib) for run in runs)
    table = "".join(f"{line}\n" for line in out.read_text(encoding="utf-8-sig").splitlines()) if runs else ""
    out.parent.mkdir(parents=True, exist_ok=True)
    for instance in listed:
        done[name := (instance.category, instance.onnx, instance.vnnlib)] -= 1
        if done[name] >= 0:
            continue
        with TemporaryDirectory() as scratch, out.with_suffix(".log").open("ab") as log:
            run, witness = _run(
                instance, scripts, min(instance.timeout, timeout or instance.timeout), Path(scratch), log
            )
        runs.append(run)
        if run.result == "sat":
            with result_file(witness_path(out, len(runs))) as path:
                path.write_text(witness, encoding="utf-8")
        with result_file(out) as path:
            path.write_text(table := table + run.line(), encoding="utf-8")
        if on_run:
            on_run(run)
    return runs


def _run(instance: Instance, scripts: Path, timeout: float, scratch: Path, log: IO[bytes]) -> tuple[Run, str]:
    unpacked = cache(lambda source: _unpacked(source, scratch))
    files = as_field(instance.models, unpacked), unpacked(instance.path(instance.vnnlib))
    arguments = ["v1", instance.category, *map(str, files)]
    answer = scratch / "out.txt"
    answer.write_text("no_result_in_file\n", encoding="utf-8")
    groups: list[int] = []
    seconds = -1.0
    witness = ""
    try:
        code, preparing = _call(scripts / _SCRIPTS[0], arguments, PREPARE_SECONDS, scratch, log, groups)
        if code != 0:
            result = "prepare_instance_timeout" if code is None else f"prepare_instance_error_{code}"
        else:
            arguments += [str(answer), f"{timeout:g}"]
            code, seconds = _call(scripts / _SCRIPTS[1], arguments, timeout + GRACE_SECONDS, scratch, log, groups)
            if code != 0:
                result = "run_instance_timeout" if code is None else f"error_exit_code_{code}"
            else:
                text = answer.read_text(encoding="utf-8", errors="replace") if answer.is_file() else ""
                word = re.match(r"\s*(\w{1,40})\s*", text, re.ASCII)
                result, witness = (word[1].lower(), text[word.end() :]) if word else ("no_result_in_file", "")
    finally:
        for group in groups:  # only now, since a tool may leave a server from preparing for its run
            _kill(group)
    return Run(instance.category, instance.onnx, instance.vnnlib, preparing, result, seconds), witness


def _call(
    script: Path, arguments: Sequence[str], limit: float, folder: Path, log: IO[bytes], groups: list[int]
) -> tuple[int | None, float]:
    """Run a script, and return its exit code (None if it was killed at the time limit) and its wall time."""
    command = [str(script), *arguments] if os.access(script, os.X_OK) else ["bash", str(script), *arguments]
    environment = {"UNET_STAR_PYTHON": sys.executable, **os.environ}
    started = time.monotonic()
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder, env=environment, start_new_session=True
    )
    groups.append(process.pid)
    watchdog = Timer(limit, _kill, [process.pid])  # waiting with a timeout would poll, and blur the time
    watchdog.start()
    try:
        code = process.wait()
    finally:
        watchdog.cancel()
    seconds = time.monotonic() - started
    return None if seconds >= limit else code if code >= 0 else 128 - code, seconds


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _unpacked(source: Path, scratch: Path) -> Path:
    if source.suffix != ".gz":
        return source
    target = Path(mkdtemp(dir=scratch)) / source.stem  # two networks' files may share a name
    try:
        with gzip.open(source) as packed, target.open("wb") as plain:
            shutil.copyfileobj(packed, plain)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{source} is not a whole gzip file: {error}") from None
    return target
