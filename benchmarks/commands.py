"""Every command on a scan, and its Python function: seconds to the first line, in all, and memory.

`small` is `kidney/ct/case05` under `pipelines/nnunet`, and `clinical` is the series of `clinical_inputs.py`.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clinical_inputs import clinical_inputs
from measuring import Table, new_parser, print_table, watched

DRIFT = "offset low=-5 high=5"
RISK = {"risk": 0.05, "confidence": 0.95}
# Runs one function with JSON's arguments. Its first line is its plan, where it has one.
IN_PYTHON = """
import inspect, json, sys, unet_star
task, given, dry = getattr(unet_star, sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3] == "dry"
given |= {name: kind(**given[name]) for name, kind in
          [("options", unet_star.Options), ("deployment", unet_star.Deployment), ("assess", unet_star.Sampling)]
          if name in given}
if "on_plan" in inspect.signature(task).parameters and not dry:
    given["on_plan"] = lambda plan: print(plan, flush=True)
unet_star.dry_run(task, **given) if dry else task(**given)
print("done")
"""
Row = tuple[str, str, dict[str, Any]]  # its title, the function, and the function's arguments


def small_rows(data: Path, out: Path) -> list[Row]:
    (scans := out / "scans").mkdir()
    (scan := scans / "case05_ct.nii.gz").symlink_to((data / "kidney/ct/case05_ct.nii.gz").resolve())
    model: dict[str, Any] = {"model": data / "pipelines/nnunet"}
    one = model | {"image": scan, "force": True}
    search = {"perturb": "offset low=-? high=?", "search": [0, 64], "min_dice": 0.95, "out": out / "tolerance"}
    gate = {"folder": scans, "perturb": DRIFT, "out": out / "cohort", "min_dice": 0.9, "assess": RISK}
    return [
        ("inspect", "inspect", model),
        ("assess --draws 8", "assess", one | {"perturb": DRIFT, "out": out / "assess", "draws": 8}),
        ("report", "report", {"folder": out / "assess"}),
        ("witness", "witness", {"folder": out / "assess", "out": out / "witness.nii.gz", "force": True}),
        ("replay", "replay", {"folder": out / "assess"}),
        ("cohort --assess, one scan", "cohort", model | gate | {"force": True}),
        ("the same, resumed", "cohort", model | gate),
        ("tolerance --assess --dry-run", "tolerance", one | search | {"assess": RISK}),
        ("analyze --dry-run", "analyze", one | {"perturb": DRIFT, "out": out / "analyze"}),
        ("--protocol ct --dry-run", "protocol", one | {"protocol": "ct", "out": out / "protocol", **RISK}),
    ]


def clinical_rows(data: Path, out: Path) -> list[Row]:
    model, series = clinical_inputs(data, out / "inputs")
    one = {"model": model, "image": series, "out": out / "result", "force": True}
    search = {"perturb": "offset low=-? high=?", "search": [0, 64], "min_dice": 0.95, "assess": RISK}
    (scans := out / "scans").mkdir()
    (scans / "series").symlink_to(series.resolve())
    gate = {"model": model, "folder": scans, "perturb": DRIFT, "out": out / "cohort", "min_dice": 0.9, "assess": RISK}
    return [
        ("inspect", "inspect", {"model": model}),
        ("assess --dry-run", "assess", one | {"perturb": DRIFT}),
        ("analyze --dry-run", "analyze", one | {"perturb": DRIFT}),
        ("tolerance --assess --dry-run", "tolerance", one | search),
        ("cohort --assess --dry-run", "cohort", gate),
        ("--protocol ct --dry-run", "protocol", one | {"protocol": "ct", **RISK}),
    ]


INPUTS = {"small": small_rows, "clinical": clinical_rows}


def words_of(task: str, given: dict[str, Any]) -> list[object]:
    """The command line that does what a function does with these arguments."""
    words: list[object] = ["analyze" if task == "protocol" else task]
    words += [given[name] for name in ("model", "image", "folder") if name in given]
    flat = {name: value for name, value in given.items() if name not in ("model", "image", "folder", "assess")}
    for name, value in (flat | given.get("assess", {})).items():
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    return [*words, "--assess"] if "assess" in given else words


def timed(line: Sequence[object]) -> tuple[str, ...]:
    started = time.perf_counter()
    with watched(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as (process, peak):
        process.stdout.readline()
        first = time.perf_counter() - started
        process.stdout.read()
    return f"{first:.1f}", f"{time.perf_counter() - started:.1f}", f"{peak():.2f}"


def table(inputs: str, rows: list[Row]) -> Table:
    yield (
        f"Command, on the {inputs} scan",
        "First line, s",
        "Total, s",
        "GB",
        "In Python: first line, s",
        "Total, s",
        "GB",
    )
    for title, task, given in rows:
        is_dry = "--dry-run" in title
        command = [sys.executable, "-m", "unet_star", *words_of(task, given), *(["--dry-run"] if is_dry else [])]
        function = [sys.executable, "-c", IN_PYTHON, task, json.dumps(given, default=str), "dry" if is_dry else "run"]
        yield f"`{title}`", *timed(command), *timed(function)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("inputs", nargs="+", choices=INPUTS)
    parser.add_argument("--only", default="", help="the rows whose title holds this")
    arguments = parser.parse_args()
    for name in arguments.inputs:
        with tempfile.TemporaryDirectory() as scratch:
            rows = INPUTS[name](arguments.data, Path(scratch))
            print_table(table(name, [row for row in rows if arguments.only in row[0]]))
