"""The rows of networks that others trained, each with its target as the timeout. Prints a Markdown table.

python benchmarks/third_party.py --sets local --cap 120

Exits with 1 if a result contradicts the independent check.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from measuring import Check, Table, analyze, one_pass, print_table

SAMPLES = 32


def table(arguments: argparse.Namespace, out: Path) -> Table:
    effort = "Seconds", "Passes", "Target", "GB", "Range proved", "ms a kink"
    yield "Model", "Perturbation", "Kinks", "Forecast, s", "Unknown", "Allowed", *effort
    with (arguments.data / "third-party/rows.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for number, row in enumerate(rows, 1):
        if (number not in arguments.rows) if arguments.rows else (row["set"] not in arguments.sets):
            continue
        model, image, text = arguments.data / row["model"], arguments.data / row["image"], row["perturbation"]
        seconds = one_pass(model, np.load(image), 3)
        timeout = min(int(row["passes"]) * seconds, arguments.cap)
        limits = "--timeout", timeout, "--workers", arguments.workers, "--memory", arguments.memory
        report = analyze(model, image, text, out, *limits, "--device", arguments.device, *row["options"].split())
        if not row["options"]:  # the check knows only the label of the largest score, and not regions
            Check(arguments.data).by_sampling(model, np.load(image).squeeze(), text, out, SAMPLES)
        counts, forecast, took = report["counts"], report["forecast"], report["seconds"]["analysis"]
        expected = (forecast["kinks"], f"{forecast['seconds']:.0f}") if forecast else ("", "")
        unknown = counts["unknown"], max(counts["of_interest"] // 1000, 10)
        cost = f"{took:.0f}" + ", timeout" * (report["status"] == "timeout"), f"{took / seconds:.0f}", row["passes"]
        yield f"`{model.stem}`", f"`{text}`", *expected, *unknown, *cost, f"{report['gb']:.1f}", *progress(row, report)


def progress(row: dict, report: dict) -> tuple[str, str]:
    """The share of a line that is decided, and the time for each of the row's kinks in that share."""
    if not (ends := report.get("proved_range")):
        return "", ""
    settings = dict(word.split("=") for word in row["perturbation"].split()[1:])
    share = (ends[1] - ends[0]) / (float(settings["high"]) - float(settings["low"]))
    return f"{share:.1%}", f"{1000 * report['seconds']['analysis'] / (share * int(row['kinks'])):.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--sets", nargs="+", choices=("local", "whole"), default=["local", "whole"])
    parser.add_argument("--rows", type=int, nargs="+", help="of rows.csv, from 1, in place of --sets")
    parser.add_argument("--cap", type=float, default=np.inf, help="on each row's seconds")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory", type=float, default=4, help="in GB")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        print_table(table(parser.parse_args(), Path(scratch) / "out"))


if __name__ == "__main__":
    main()
