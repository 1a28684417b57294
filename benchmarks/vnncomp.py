"""Competition instances, the pitfalls, the parser's speed and exports. Prints Markdown tables.

    python benchmarks/vnncomp.py known --groups simp others --timeout 20

Exits with 1 after a wrong answer.
"""

import argparse
import csv
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measuring import (
    Table,
    each_or_spread,
    new_parser,
    print_table,
)

import unet_star
from specs.vnnlib import read_spec
from unet_star import Verification
from unet_star.files.competition.tables import Instance, Run, read_instances
from unet_star.tasks.competition.bench import OUR_SCRIPTS

ACCEPTED = {  # what is not wrong, for each word of the `expected` column
    "sat": {"sat", "unknown", "timeout"},
    "unsat": {"unsat", "unknown", "timeout"},
    "not-sat": {"unsat", "unknown", "timeout"},
    "not-unsat": {"sat", "unknown", "timeout", "error"},
    "unknown": {"sat", "unsat", "unknown", "timeout"},
    "error": {"error"},
}
GROUPS = {  # of instances with a known answer: the title, their lists, what their model's name holds, and a timeout
    "simp": ("Carvana `unet_simp_small`; target: a median of 12.7 s", ("instances", "wider"), "unet_simp", 300),
    "upsample": ("Carvana `unet_upsample_small`", ("instances", "wider"), "unet_upsample", 300),
    "others": ("The others of `instances.csv`", ("instances",), "", 300),
    "wider": ("The others of `wider.csv`, a random draw, in 60 s; target: 24", ("wider",), "", 60),
}
CARVANA = "carvana_unet_2022"
OPEN_SECONDS = 30


class Bench:
    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self.arguments = arguments
        self.work = work
        self.folder = (arguments.data / "vnncomp").absolute()
        self.is_wrong = False

    def instances(self, *lists: str) -> list[Instance]:
        """The instances of these lists, each once."""
        return list({one.key: one for name in lists for one in read_instances(self.folder / f"{name}.csv")}.values())

    def is_solved(self, instance: Instance, answer: str) -> bool:
        """Whether the answer is the known one. A wrong one is printed, and remembered."""
        if answer not in ACCEPTED[instance.expected]:
            print(f"WRONG: {answer} for {instance.vnnlib}, which is {instance.expected}", file=sys.stderr)
            self.is_wrong = True
        return answer == instance.expected != "unknown"

    def by_scripts(self, table: Path, name: str, timeout: float = 300) -> list[Run]:
        """Run a list through the competition's scripts. Preparing only fills caches, so it is done once."""
        (tool := self.work / "tool").mkdir(exist_ok=True)
        prepare, run = (shlex.quote(str(OUR_SCRIPTS / f"{step}_instance.sh")) for step in ("prepare", "run"))
        stamp = shlex.quote(str(tool.absolute() / "prepared"))
        (tool / "prepare_instance.sh").write_text(f'[ -e {stamp} ] || {{ bash {prepare} "$@" && touch {stamp}; }}\n')
        (tool / "run_instance.sh").write_text(f'exec bash {run} "$@"\n')
        timeout = min(timeout, self.arguments.timeout)
        out = self.work / f"{name}.csv"
        return unet_star.bench(table, out, tool, timeout=timeout, on_run=lambda run: print(run, file=sys.stderr))

    def in_process(self, instance: Instance, timeout: float, workers: int) -> Verification:
        options = unet_star.Options(timeout=min(timeout, self.arguments.timeout), workers=workers)
        return unet_star.verify(instance.models, instance.path(instance.vnnlib), options=options)


def known(bench: Bench) -> Table:
    yield "Instances with a known answer", "Solved", "Seconds"
    for group in bench.arguments.groups:
        title, lists, model, timeout = GROUPS[group]
        chosen = [
            one
            for one in bench.instances(*lists)
            if one.expected != "unknown" and (model in one.onnx if model else one.category != CARVANA)
        ]
        with (table := bench.work / f"{group}-instances.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["benchmark", "onnx", "vnnlib", "timeout"])
            writer.writerows([one.category, one.path(one.onnx), one.path(one.vnnlib), one.timeout] for one in chosen)
        runs = bench.by_scripts(table, group, timeout)
        seconds = [run.seconds for one, run in zip(chosen, runs, strict=True) if bench.is_solved(one, run.result)]
        yield title, f"{len(seconds)} of {len(chosen)}", each_or_spread(seconds) if seconds else ""


def unsolved(bench: Bench) -> Table:
    """The Carvana instances that no tool has decided."""
    yield f"In {OPEN_SECONDS} s each", "Instances", "Labels that one input was seen to change", "Proved at most"
    by_model: dict[str, list[Instance]] = {}
    for one in bench.instances("wider"):
        if (one.category, one.expected) == (CARVANA, "unknown"):
            by_model.setdefault(Path(one.onnx).name.partition(".")[0], []).append(one)
    for model, chosen in by_model.items():
        brackets = [ends for one in chosen if (ends := bench.in_process(one, OPEN_SECONDS, 2).bracket)]
        yield f"`{model}`", len(brackets), *(f"{min(ends):,} to {max(ends):,}" for ends in zip(*brackets, strict=True))


def families(bench: Bench) -> Table:
    yield "Family", "Solved", "CPU seconds, at most"
    instances = bench.instances("families")
    for family in dict.fromkeys(one.category for one in instances):
        chosen, seconds = [one for one in instances if one.category == family], []
        for one in chosen:
            started = time.process_time()
            if bench.is_solved(one, bench.in_process(one, one.timeout, 1).result):
                seconds.append(time.process_time() - started)
        yield f"`{family}`", f"{len(seconds)} of {len(chosen)}", f"{max(seconds):.1f}" if seconds else ""


def pitfalls(bench: Bench) -> Table:
    yield "Pitfall", "Expected", "Answer"
    script, folder = bench.arguments.data / "pitfalls/make_pitfalls.py", bench.work / "pitfalls"
    subprocess.run([sys.executable, script, folder], check=True, stdout=sys.stderr)
    table = folder / "instances.csv"
    for one, run in zip(read_instances(table), bench.by_scripts(table, "pitfalls"), strict=True):
        bench.is_solved(one, run.result)
        yield ", ".join(one.key[1:]), one.expected, run.result


def exports(bench: Bench) -> Table:
    table = unet_star.generate(bench.work / "generated", force=True)
    extended = bench.by_scripts(table.with_name("extended.csv"), "extended")
    yield "Generated instance", "Extended", "Seconds", "Exported", "Seconds"
    for a, b in zip(extended, bench.by_scripts(table, "exported"), strict=True):
        bench.is_wrong |= {a.result, b.result} == {"sat", "unsat"}
        yield Path(a.vnnlib).stem, a.result, f"{a.seconds:.1f}", b.result, f"{b.seconds:.1f}"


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


def parsing(bench: Bench) -> Table:
    yield "Property", "MB", "Seconds to parse"
    for name, lines in (("One box", _box), ("A disjunction of boxes", _boxes)):
        for count in (105_000, 1_050_000):
            with (path := bench.work / "large.vnnlib").open("w", encoding="utf-8") as file:
                file.writelines(lines(count))
            started = time.perf_counter()
            read_spec(path)
            yield name, f"{path.stat().st_size / 1e6:.0f}", f"{time.perf_counter() - started:.1f}"
            path.unlink()


TABLES = {table.__name__: table for table in (known, unsolved, families, pitfalls, exports, parsing)}


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="for known")
    parser.add_argument("--timeout", type=float, default=300, help="a cap on each instance's seconds")
    parser.add_argument("--out", type=Path, help="a folder in which to keep results, and from which to resume")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        (work := arguments.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        bench = Bench(arguments, work)
        for name in arguments.tables:
            print_table(TABLES[name](bench))
    return int(bench.is_wrong)


if __name__ == "__main__":
    sys.exit(main())
