"""The kidney rows by each method, and the other networks. Each run is a process of its own. Prints Markdown tables.

    python benchmarks/kidney.py exact --groups paper matched
    python benchmarks/kidney.py star each --rows 1 15

Exits with 1 if a result contradicts the independent check or the reference verdicts.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from measuring import (
    Check,
    Table,
    analyze,
    bold_if,
    each_or_spread,
    listed,
    new_parser,
    one_pass,
    print_table,
    read_rows,
    seconds_of,
)

GROUPS = {  # a set or a row of rows.csv: its title, and the voxels that may stay unknown
    "paper": ("The paper's 35", 0),
    "wide": ("13, 24 and 35: beam hardening 50 to 150", 0),
    "41": ("41: beam hardening 0 to 10, every slice", 0),
    "matched": ("43 to 45, `matched`; paper: 35, 84 and 159 h", 0),
    "39": ("39: 1,009 voxels darkened; target 0", 0),
    "40": ("40: a 3³ patch from 80 to 110; target 7", 7),
    "42": ("42: noise of 0.02 on every voxel; target 7", 7),
}
NORMALISED_MODELS = "monai_unet32", "dynunet32"
SAMPLES = 64
NOISES = 0.001, 0.002, 0.005, 0.01


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.out, self.kidney = arguments, scratch / "out", arguments.data / "kidney"
        self.check = Check(arguments.data)
        self.expected = np.load(self.kidney / "expected.npz")
        self.all_rows = {int(row["row"]): row for row in read_rows(self.kidney / "rows.csv")}
        self.pass_times = [self.timed_pass()]

    @property
    def one_pass(self) -> float:
        """The fastest, since a busy machine must not flatter the figures."""
        return min(self.pass_times)

    def timed_pass(self) -> float:
        return one_pass(self.model("paper32"), np.load(self.image(self.all_rows[1])), 15)

    def model(self, name: str) -> Path:
        return self.kidney / f"models/{name}.onnx"

    def image(self, row: dict) -> Path:
        return self.kidney / f"volumes/{row['image']}_32.npy"

    def rows(self, *default: int | str) -> list[dict]:
        """The rows asked for, or else those with these numbers or sets."""
        wanted = self.arguments.rows or default
        return [row for number, row in self.all_rows.items() if number in wanted or row["set"] in wanted]

    def run(self, model: Path, image: Path, text: str, timeout: float, *options: object) -> dict:
        limits = "--workers", self.arguments.workers, "--timeout", self.arguments.timeout or timeout
        self.pass_times.append(self.timed_pass())
        report = analyze(model, image, text, self.out, *limits, *options)
        volume = np.load(image).squeeze()
        self.check.by_sampling(model, volume, text, self.out, SAMPLES)
        return report

    def run_row(self, row: dict, method: str, *options: object, timeout: float = 300) -> dict:
        text = row["perturbation"]
        report = self.run(self.model("paper32"), self.image(row), text, timeout, "--method", method, *options)
        self.check.by_reference(text, self.out, self.expected[f"row{row['row']}"])
        return report

    def passes(self, report: dict) -> float:
        return report["seconds"]["analysis"] / self.one_pass

    def cost(self, report: dict) -> tuple[str, str, str]:
        return f"{report['seconds']['analysis']:.2f}", f"{self.passes(report):.0f}", f"{report['gb']:.2f}"

    def summary(self, reports: list[dict]) -> tuple[str, str, str]:
        """The median and the worst of `cost`."""
        columns = zip(*((r["seconds"]["analysis"], self.passes(r), r["gb"]) for r in reports), strict=True)
        seconds, passes, gb = (
            f"{statistics.median(column):.{digits}f}, {max(column):.{digits}f}"
            for column, digits in zip(columns, (2, 1, 2), strict=True)
        )
        return seconds, passes, gb


def _counts(report: dict) -> list[int]:
    return [report["counts"][key] for key in ("of_interest", "misclassified", "unstable", "unknown")]


def star(bench: Bench) -> Table:
    yield "Row", "Scan", "Perturbation", "K", "U", "M", "F", "Generators", "Seconds", "Passes", "GB"
    reports = []
    for row in bench.rows("paper"):
        reports.append(report := bench.run_row(row, "star"))
        size, lost, unstable, unknown = _counts(report)
        undecided = unstable + unknown
        mark = " OVER" if undecided > int(row["undecided_at_most"] or undecided) else ""
        columns = size, f"{undecided}{mark}", lost, f"{(undecided + lost) / size:.3f}"
        generators = "{initial} → {final}".format(**report["generators"])
        yield row["row"], row["image"], f"`{row['perturbation']}`", *columns, generators, *bench.cost(report)
    yield "Median, worst", *[""] * 7, *bench.summary(reports)


def paper(bench: Bench) -> Table:
    yield (
        "Row",
        "`star`",
        "`paper`, 2 workers",
        "`paper`, 1 worker",
        "`paper` / `star`",
        "1 worker / 2",
        "Same verdicts",
    )
    for row in bench.rows(1, 14):
        seconds, verdicts = [], []
        for method, workers in ("star", 2), ("paper", 2), ("paper", 1):
            report = bench.run_row(row, method, "--workers", workers, timeout=1800 / workers)
            seconds.append(report["seconds"]["analysis"])
            verdicts.append(np.load(bench.out / "verdicts.npy"))
        ratios = f"{seconds[1] / seconds[0]:.0f}", f"{seconds[2] / seconds[1]:.2f}"
        yield row["row"], *(f"{s:.2f} s" for s in seconds), *ratios, "yes" if np.ptp(verdicts, 0).max() == 0 else "no"


def exact(bench: Bench) -> Table:
    yield "Rows, with `exact`", "Unknown", "Seconds", "Passes", "GB"
    for group in bench.arguments.groups:
        title, allowed = GROUPS[group]
        rows = [row for row in bench.all_rows.values() if group in (row["row"], row["set"])]
        reports = [bench.run_row(row, "exact") for row in rows]
        unknown = sum(report["counts"]["unknown"] for report in reports)
        seconds = each_or_spread([report["seconds"]["analysis"] for report in reports])
        seconds += " (timeout)" if any(report["status"] == "timeout" for report in reports) else ""
        passes = each_or_spread([bench.passes(report) for report in reports])
        yield title, bold_if(unknown > allowed, unknown), seconds, passes, f"{max(one['gb'] for one in reports):.1f}"


def each(bench: Bench) -> Table:
    yield "Row", "Set", "Of interest", "Misclassified", "Unstable", "Unknown", "Seconds", "Passes", "GB"
    for row in bench.rows(*bench.all_rows):
        report = bench.run_row(row, "exact")
        size, lost, unstable, unknown = _counts(report)
        mark = " UNDER" if lost < int(row["misclassified_at_least"] or 0) else ""
        yield row["row"], row["set"], size, f"{lost}{mark}", unstable, unknown, *bench.cost(report)


def noise(bench: Bench) -> Table:
    yield "Noise on every voxel", "Of interest", "Misclassified", "Unstable", "Unknown", "Seconds", "Passes", "GB"
    for eps in bench.arguments.noises:
        report = bench.run(bench.model("paper32"), bench.image(bench.all_rows[42]), f"noise eps={eps}", 300)
        yield eps, *_counts(report), *bench.cost(report)


def models(bench: Bench) -> Table:
    rows = bench.rows(6, 12, 15)
    yield f"Other networks, on rows {listed(row['row'] for row in rows)}", "Unknown", "Seconds"
    for name in bench.arguments.models:
        reports = [bench.run(bench.model(name), bench.image(row), row["perturbation"], 58) for row in rows]
        yield f"`{name}`", listed(report["counts"]["unknown"] for report in reports), listed(map(seconds_of, reports))


TABLES = {table.__name__: table for table in (exact, models, each, star, paper, noise)}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--rows", type=int, nargs="+", help="of rows.csv; each table but exact has its own default")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="for exact")
    parser.add_argument("--models", nargs="+", default=NORMALISED_MODELS, help="of kidney/models")
    parser.add_argument("--noises", type=float, nargs="+", default=NOISES, help="in grey levels")
    parser.add_argument("--timeout", type=float, help="in place of each table's own")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, Path(scratch))
        for name in arguments.tables:
            print_table(TABLES[name](bench))
        best, median = 1000 * bench.one_pass, 1000 * statistics.median(bench.pass_times)
        print(f"A pass, one inference of paper32 on one thread, took {best:.1f} ms at best; median {median:.1f}.")


if __name__ == "__main__":
    main()
