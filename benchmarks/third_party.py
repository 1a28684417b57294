"""Networks that others trained, with each row's target as its timeout. Prints Markdown tables.

    python benchmarks/third_party.py local --models meshnet blast_ct

Exits with 1 if a result contradicts the independent check.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from measuring import (
    Check,
    Table,
    analyze,
    bold_if,
    brief,
    listed,
    new_parser,
    one_pass,
    print_table,
    read_rows,
    seconds_of,
)


@dataclass(frozen=True)
class Run:
    row: dict[str, str]
    report: dict
    pass_seconds: float

    @property
    def allowed(self) -> int:
        return max(self.report["counts"]["of_interest"] // 1000, 10)

    @property
    def unknown(self) -> str:
        count = self.report["counts"]["unknown"]
        return bold_if(count > self.allowed, f"{count:,}")

    @property
    def passes(self) -> str:
        return brief(self.report["seconds"]["analysis"] / self.pass_seconds)


class Bench:
    def __init__(self, arguments: argparse.Namespace, out: Path) -> None:
        self.arguments = arguments
        self.out = out
        self.overruns: list[float] = []  # the seconds over the forecast's, of each run that finished

    def rows(self, name: str) -> dict[str, list[dict[str, str]]]:
        """The rows of one set, by their model's name."""
        by_model: dict[str, list[dict[str, str]]] = {}
        for row in read_rows(self.arguments.data / "third-party/rows.csv"):
            model = Path(row["model"]).stem
            if row["set"] == name and model in (self.arguments.models or [model]):
                by_model.setdefault(model, []).append(row)
        return by_model

    def run(self, row: dict[str, str]) -> Run:
        arguments = self.arguments
        model, image, text = arguments.data / row["model"], arguments.data / row["image"], row["perturbation"]
        seconds = one_pass(model, np.load(image), 3)
        timeout = arguments.timeout or int(row["passes"]) * seconds
        limits = "--timeout", timeout, "--workers", arguments.workers, "--memory", arguments.memory
        report = analyze(model, image, text, self.out, *limits, "--device", arguments.device, *row["options"].split())
        if not row["options"]:  # the check knows only the label of the largest score, and not regions
            Check(arguments.data).by_sampling(model, np.load(image).squeeze(), text, self.out, arguments.samples)
        if report["forecast"] and report["status"] == "complete":
            self.overruns.append(report["seconds"]["analysis"] / report["forecast"]["seconds"])
        return Run(row, report, seconds)


def local(bench: Bench) -> Table:
    yield "Model", "Unknown: a 3³ patch, and two slices", "Allowed", "Passes", "GB"
    for model, rows in bench.rows("local").items():
        runs = [bench.run(row) for row in rows]
        passes = listed(run.passes + (" (timeout)" if run.report["status"] == "timeout" else "") for run in runs)
        gb = max(run.report["gb"] for run in runs)
        yield f"`{model}`", listed(run.unknown for run in runs), runs[0].allowed, passes, f"{gb:.1f}"


def whole(bench: Bench) -> Table:
    yield "Model", "Kinks", "Unknown", "Allowed", "Seconds", "Passes", "Target", "GB", "Range proved", "ms a kink"
    for model, (row,) in bench.rows("whole").items():
        run = bench.run(row)
        cost = seconds_of(run.report), run.passes, f"{int(row['passes']):,}", f"{run.report['gb']:.1f}"
        yield f"`{model}`", f"{int(row['kinks']):,}", run.unknown, run.allowed, *cost, *progress(run)


def progress(run: Run) -> tuple[str, str]:
    """The share of a line that is decided, and the time for each of the row's kinks in that share."""
    if not (ends := run.report.get("proved_range")):
        return "", ""
    settings = dict(word.split("=") for word in run.row["perturbation"].split()[1:])
    share = (ends[1] - ends[0]) / (float(settings["high"]) - float(settings["low"]))
    return f"{share:.0%}", brief(1000 * run.report["seconds"]["analysis"] / (share * int(run.row["kinks"])))


TABLES = {table.__name__: table for table in (local, whole)}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--models", nargs="+", help="by name; default all")
    parser.add_argument("--timeout", type=float, help="in place of each row's target")
    parser.add_argument("--samples", type=int, default=32, help="inputs that each result is checked against")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory", type=float, default=4, help="in GB")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, Path(scratch) / "out")
        for name in arguments.tables:
            print_table(TABLES[name](bench))
    if bench.overruns:
        print(f"The rows that finish take {min(bench.overruns):.1f} to {max(bench.overruns):.1f} times their forecast.")


if __name__ == "__main__":
    main()
