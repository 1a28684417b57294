"""What a certificate adds to a proof, and what it costs to recheck. Prints a Markdown table.

    python benchmarks/certificates.py paper matched wide classic32 acasxu mnist_fc

Exits with 1 if a proof is not confirmed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from measuring import (
    Table,
    analyze,
    command,
    new_parser,
    print_table,
    read_rows,
)

GROUPS = {
    "paper": "The paper's 35",
    "matched": "The 3 `matched`",
    "wide": "Row 13, with 16,502 kinks",
    "classic32": "`classic32` on rows 6, 12 and 15",
    "acasxu": "ACAS Xu, 4 `unsat` instances",
    "mnist_fc": "MNIST, 3 `unsat` instances",
}
COMPETITION = "acasxu", "mnist_fc"


def kidney(data: Path, group: str, out: Path) -> Iterator[float]:
    """Leave each row's certificate in `out`, and yield by what factor it slows the analysis."""
    numbers = {"wide": ["13"], "classic32": ["6", "12", "15"]}.get(group)
    model = data / f"kidney/models/{'classic32' if group == 'classic32' else 'paper32'}.onnx"
    for row in read_rows(data / "kidney/rows.csv"):
        if row["row"] in numbers if numbers else row["set"] == group:
            question = model, data / f"kidney/volumes/{row['image']}_32.npy", row["perturbation"], out
            plain, certified = analyze(*question), analyze(*question, "--certificate")
            if plain["counts"] != certified["counts"]:
                print(f"Row {row['row']} has other counts with a certificate: {certified['counts']}", file=sys.stderr)
            yield certified["seconds"]["analysis"] / plain["seconds"]["analysis"]


def competition(data: Path, group: str, out: Path) -> Iterator[float]:
    """Leave each `unsat` instance's certificate in `out`, and yield by what factor it slows the command."""
    for row in read_rows(data / "vnncomp/instances.csv"):
        if (row["benchmark"], row["expected"]) != (group, "unsat"):
            continue
        question, seconds = [data / "vnncomp" / row[key] for key in ("onnx", "vnnlib")], []
        for flags in (), ("--certificate", out, "--force"):
            started = time.perf_counter()
            command("verify", *question, "--result", result := out.with_name("result"), *flags)
            seconds.append(time.perf_counter() - started)
            if result.read_text(encoding="utf-8") != "unsat\n":
                sys.exit(f"{row['vnnlib']} is not proved")
        yield seconds[1] / seconds[0]


def table(arguments: argparse.Namespace, out: Path) -> Table:
    yield "Rows", "The analysis takes, times", "Size, kB", "`recheck`, seconds", "GB"
    for group in arguments.groups:
        figures = []
        for factor in (competition if group in COMPETITION else kidney)(arguments.data, group, out):
            started, size = time.perf_counter(), (out / "certificate.npz").stat().st_size / 1e3
            gb = command("recheck", out)
            figures.append((factor, size, time.perf_counter() - started, gb))
        columns = zip(zip(*figures, strict=True), (1, 0, 1, 1), strict=True)
        yield GROUPS[group], *(f"{statistics.median(one):,.{n}f}, {max(one):,.{n}f}" for one, n in columns)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    with tempfile.TemporaryDirectory() as scratch:
        print_table(table(parser.parse_args(), Path(scratch) / "out"))
    print("Each cell has the median, and the worst.")


if __name__ == "__main__":
    main()
