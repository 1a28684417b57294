"""The rows of networks that others trained, each with its target as the timeout. Prints a Markdown table.

python benchmarks/third_party.py --sets local --cap 120
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from measuring import Table, analyze, one_pass, print_table


def table(arguments: argparse.Namespace, out: Path) -> Table:
    yield "Model", "Perturbation", "Kinks", "Forecast, s", "Unknown", "Allowed", "Seconds", "Passes", "Target", "GB"
    with (arguments.data / "third-party/rows.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for number, row in enumerate(rows, 1):
        if (number not in arguments.rows) if arguments.rows else (row["set"] not in arguments.sets):
            continue
        model, image, text = arguments.data / row["model"], arguments.data / row["image"], row["perturbation"]
        seconds = one_pass(model, np.load(image), 3)
        timeout = min(int(row["passes"]) * seconds, arguments.cap)
        report = analyze(model, image, text, out, "--timeout", timeout, "--workers", 2, *row["options"].split())
        counts, forecast, took = report["counts"], report["forecast"], report["seconds"]["analysis"]
        expected = (forecast["kinks"], f"{forecast['seconds']:.0f}") if forecast else ("", "")
        unknown = counts["unknown"], max(counts["of_interest"] // 1000, 10)
        cost = f"{took:.0f}" + ", timeout" * (report["status"] == "timeout"), f"{took / seconds:.0f}", row["passes"]
        yield f"`{model.stem}`", f"`{text}`", *expected, *unknown, *cost, f"{report['gb']:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--sets", nargs="+", choices=("local", "whole"), default=["local", "whole"])
    parser.add_argument("--rows", type=int, nargs="+", help="of rows.csv, from 1, in place of --sets")
    parser.add_argument("--cap", type=float, default=np.inf, help="on each row's seconds")
    with tempfile.TemporaryDirectory() as scratch:
        print_table(table(parser.parse_args(), Path(scratch) / "out"))


if __name__ == "__main__":
    main()
