"""Deep networks under one parameter, which the certified gain proves. Prints a Markdown table.

python benchmarks/deep.py 1 3 --workers 2

Rows 1 and 2 are one window of an nnU-Net of default width, and the others those of `deep.csv`. Each has its target as
the timeout. Exits with 1 if a voxel that is known to flip is called robust.
"""

import argparse
import csv
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from measuring import Check, Table, analyze, one_pass, print_table

SAMPLES = 8
WINDOW = {"model": "pipelines/nnunet-full", "image": "pipelines/one_window.nii.gz", "options": "--disable-tta"}
WINDOW_ROWS = [
    WINDOW | {"perturbation": f"offset low=-{hu} high={hu}", "passes": passes, "flips": f"flips_{hu}"}
    for hu, passes in ((1, "400"), (5, "1500"))
]


def table(arguments: argparse.Namespace, out: Path) -> Table:
    effort = "Passes", "Target", "CPU passes", "Forecast", "GB", "Slack"
    yield "Model", "Perturbation", "Kinks", "Unknown", "Allowed", *effort
    with (arguments.data / "third-party/deep.csv").open(encoding="utf-8") as file:
        rows = [*WINDOW_ROWS, *csv.DictReader(file)]
    for row in (rows[number - 1] for number in arguments.rows or range(1, len(rows) + 1)):
        model, image, text = arguments.data / row["model"], arguments.data / row["image"], row["perturbation"]
        options = [*row["options"].split(), "--memory", arguments.memory, "--workers", arguments.workers]
        if model.is_dir():  # a run with no time leaves the pipeline as one ONNX model
            analyze(model, image, text, out, *options, "--timeout", 0.01)
            seconds = one_pass(out / "model.onnx", sitk.GetArrayFromImage(sitk.ReadImage(image)), 3)
        else:
            seconds = one_pass(model, np.load(image), 3)
        before = cpu_seconds()
        report = analyze(
            model, image, text, out, *options, "--timeout", arguments.stretch * int(row["passes"]) * seconds
        )
        spent = cpu_seconds() - before
        check(arguments.data, row, out)
        counts, forecast = report["counts"], report["forecast"] or {"kinks": 0, "seconds": np.nan}
        allowed = counts["of_interest"] // 100 if model.is_dir() else max(counts["of_interest"] // 1000, 10)
        passes = f"{report['seconds']['analysis'] / seconds:.0f}" + ", timeout" * (report["status"] == "timeout")
        cost = passes, row["passes"], f"{spent / seconds:.0f}", f"{forecast['seconds'] / seconds:.0f}"
        rest = f"{report['gb']:.1f}", f"{report['slack']:.2g}"
        yield f"`{model.stem}`", f"`{text}`", forecast["kinks"], counts["unknown"], allowed, *cost, *rest


def check(data: Path, row: dict[str, str], out: Path) -> None:
    if "flips" in row:
        flips = np.load(data / "pipelines/one_window.npz")[row["flips"]]
        if not sitk.GetArrayFromImage(sitk.ReadImage(out / "verdicts.nii.gz"))[flips].all():
            sys.exit(f"{row['perturbation']}: a voxel that flips is called robust")
    elif not row["options"]:  # the check knows only the label of the largest score, and not regions
        volume = np.load(data / row["image"]).squeeze()
        Check(data).by_sampling(data / row["model"], volume, row["perturbation"], out, SAMPLES)


def cpu_seconds() -> float:
    """Of all child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=int, nargs="*", help="from 1; default all")
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--stretch", type=float, default=1, help="times its target that a row may take")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory", type=float, default=4, help="in GB")
    with tempfile.TemporaryDirectory() as scratch:
        print_table(table(parser.parse_args(), Path(scratch) / "out"))


if __name__ == "__main__":
    main()
