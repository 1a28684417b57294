"""Competition instances, the pitfalls, the parser's speed and exports. Prints Markdown tables.

    python benchmarks/vnncomp.py instances pitfalls --timeout 20

Exits with 1 after a wrong answer.
"""

import argparse
import csv
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measuring import Table, print_table

import unet_star
from specs.vnnlib import read_spec
from unet_star.files.competition.tables import read_instances

ACCEPTED = {  # what is not wrong, for each word of the `expected` column
    "sat": {"sat", "unknown", "timeout"},
    "unsat": {"unsat", "unknown", "timeout"},
    "not-sat": {"unsat", "unknown", "timeout"},
    "not-unsat": {"sat", "unknown", "timeout", "error"},
    "unknown": {"sat", "unsat", "unknown", "timeout"},
    "error": {"error"},
}


def judged(table: Path, out: Path, timeout: float) -> Table:
    with table.open(encoding="utf-8") as file:
        official = [row.get("abcrown_seconds", "") for row in csv.DictReader(file)]
    runs = unet_star.bench(table, out, timeout=timeout, on_run=lambda run: print(run, file=sys.stderr))
    yield "Model", "Property", "Expected", "Answer", "Seconds", "α,β-CROWN's official seconds (GPU, not rerun)"
    solved = decidable = 0
    for instance, run, seconds in zip(read_instances(table), runs, official, strict=True):
        decidable += instance.expected in ("sat", "unsat", "error")
        solved += run.result == instance.expected != "unknown"
        mark = "" if run.result in ACCEPTED[instance.expected] else " WRONG"
        yield *instance.key[1:], instance.expected, run.result + mark, f"{run.seconds:.1f}", seconds
    yield "All", "", decidable, solved, f"{sum(run.seconds for run in runs):.0f}", ""


def instances(data: Path, work: Path, timeout: float) -> Table:
    return judged(data / "vnncomp/instances.csv", work / "instances.csv", timeout)


def wider(data: Path, work: Path, timeout: float) -> Table:
    return judged(data / "vnncomp/wider.csv", work / "wider.csv", timeout)


def families(data: Path, work: Path, timeout: float) -> Table:
    return judged(data / "vnncomp/families.csv", work / "families.csv", timeout)


def pitfalls(data: Path, work: Path, timeout: float) -> Table:
    subprocess.run(
        [sys.executable, data / "pitfalls/make_pitfalls.py", work / "pitfalls"], check=True, stdout=sys.stderr
    )
    return judged(work / "pitfalls/instances.csv", work / "pitfalls.csv", timeout)


def exports(data: Path, work: Path, timeout: float) -> Table:
    table = unet_star.generate(work / "generated", force=True)
    extended = unet_star.bench(table.with_name("extended.csv"), work / "extended.csv", timeout=timeout)
    plain = unet_star.bench(table, work / "exported.csv", timeout=timeout)
    yield "Generated instance", "Extended", "Seconds", "Exported", "Seconds"
    for a, b in zip(extended, plain, strict=True):
        mark = " WRONG" if {a.result, b.result} == {"sat", "unsat"} else ""
        yield Path(a.vnnlib).stem, a.result, f"{a.seconds:.1f}", b.result + mark, f"{b.seconds:.1f}"


def _box(count: int) -> Iterator[str]:
    yield from (f"(declare-const X_{i} Real)\n" for i in range(count))
    yield "(declare-const Y_0 Real)\n(assert (<= Y_0 0))\n"
    for i, value in enumerate(np.random.default_rng(0).random(count).tolist()):
        yield f"(assert (>= X_{i} {-value:.8f}))\n(assert (<= X_{i} {value:.8f}))\n"


def _boxes(count: int) -> Iterator[str]:
    yield from (f"(declare-const X_{i} Real)\n" for i in range(25))
    yield "(declare-const Y_0 Real)\n(assert (or\n"
    for values in np.random.default_rng(0).random((count // 12, 25)).tolist():
        bounds = (f"(>= X_{i} {-value:.8f}) (<= X_{i} {value:.8f})" for i, value in enumerate(values))
        yield f"(and {' '.join(bounds)} (<= Y_0 0))\n"
    yield "))\n"


def parsing(data: Path, work: Path, timeout: float) -> Table:
    yield "Property", "MB", "Seconds to parse"
    for name, lines in (("One box", _box), ("A disjunction of boxes", _boxes)):
        for count in (105_000, 1_050_000):
            with (path := work / "large.vnnlib").open("w", encoding="utf-8") as file:
                file.writelines(lines(count))
            started = time.perf_counter()
            read_spec(path)
            yield name, f"{path.stat().st_size / 1e6:.0f}", f"{time.perf_counter() - started:.1f}"
            path.unlink()


PARTS: dict[str, Callable[[Path, Path, float], Table]] = {
    part.__name__: part for part in (instances, wider, families, pitfalls, exports, parsing)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default all")
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--timeout", type=float, default=300, help="a cap on each instance's seconds")
    parser.add_argument("--out", type=Path, help="a folder in which to keep results, and from which to resume")
    arguments, wrong = parser.parse_args(), False
    with TemporaryDirectory() as scratch:
        (work := arguments.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for name in arguments.parts or PARTS:
            lines = list(PARTS[name](arguments.data, work, arguments.timeout))
            print_table(iter(lines))
            wrong |= "WRONG" in str(lines)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
