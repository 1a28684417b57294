"""What a certificate adds to a proof, and what it costs to recheck. Prints a Markdown table.

    python benchmarks/certificates.py paper matched wide classic32 acasxu mnist_fc

Exits with 1 if a proof is not confirmed.
"""

import argparse
import csv
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from measuring import Table, analyze, command, print_table

GROUPS = "paper", "matched", "wide", "classic32", "acasxu", "mnist_fc"
Cost = tuple[float, float]  # the seconds of the analysis, and those of the whole command


def kidney(data: Path, group: str, out: Path) -> Iterator[tuple[Cost, Cost]]:
    with (data / "kidney/rows.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    numbers = {"wide": ["13"], "classic32": ["6", "12", "15"]}.get(group)
    for row in (row for row in rows if (row["row"] in numbers if numbers else row["set"] == group)):
        model = data / f"kidney/models/{'classic32' if group == 'classic32' else 'paper32'}.onnx"
        question = model, data / f"kidney/volumes/{row['image']}_32.npy", row["perturbation"], out
        plain, certified = analyze(*question), analyze(*question, "--certificate")
        if plain["counts"] != certified["counts"]:
            print(f"Row {row['row']} has other counts with a certificate: {certified['counts']}", file=sys.stderr)
        yield tuple(plain["seconds"].values()), tuple(certified["seconds"].values())


def competition(data: Path, group: str, out: Path) -> Iterator[tuple[Cost, Cost]]:
    with (data / "vnncomp/instances.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if (row["benchmark"], row["expected"]) == (group, "unsat")]
    for row in rows:
        question, seconds = [data / "vnncomp" / row[key] for key in ("onnx", "vnnlib")], []
        for flags in (), ("--certificate", out, "--force"):
            started = time.perf_counter()
            command("verify", *question, "--result", result := out.with_name("result"), *flags)
            seconds.append((time.perf_counter() - started,) * 2)
            if result.read_text(encoding="utf-8") != "unsat\n":
                sys.exit(f"{row['vnnlib']} is not proved")
        yield tuple(seconds)


def table(arguments: argparse.Namespace, out: Path) -> Table:
    yield "Rows", "Count", "Analysis, times", "With writing, times", "Size, kB", "Recheck, s", "GB"
    for group in arguments.groups:
        figures = []
        for plain, certified in (competition if group in GROUPS[-2:] else kidney)(arguments.data, group, out):
            started, size = time.perf_counter(), (out / "certificate.npz").stat().st_size / 1e3
            gb = command("recheck", out)
            figures.append((certified[0] / plain[0], certified[1] / plain[1], size, time.perf_counter() - started, gb))
        columns = zip(zip(*figures, strict=True), (2, 2, 0, 1, 1), strict=True)
        yield group, len(figures), *(f"{statistics.median(one):.{n}f}, {max(one):.{n}f}" for one, n in columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    with tempfile.TemporaryDirectory() as scratch:
        print_table(table(parser.parse_args(), Path(scratch) / "out"))
    print("\nEach cell has the median, and the worst.")


if __name__ == "__main__":
    main()
