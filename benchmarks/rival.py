"""unet-star against another tool on planar instances of every tier, in turn on one core. Linux only.

    ABCROWN=CHECKOUT ABCROWN_PYTHON=PYTHON python benchmarks/rival.py --out DIR

Each tool may use `--seconds` of CPU time for an instance, beyond its own start-up, so other work on the machine takes
no answer from either. `DIR/cpu` and `DIR/wall` get the results by each clock, and `DIR/comparison` the scores by CPU
time, with their plot. The same command resumes. It exits with 1 if an answer is disputed.
"""

import argparse
import itertools
import math
import os
import shlex
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import onnx.parser
from measuring import Table, brief, print_table, read_rows

import unet_star
from unet_star.files.competition.tables import read_results
from unet_star.tasks.competition.bench import OUR_SCRIPTS
from unet_star.tasks.competition.compare import without_start_up

START_UPS = 3  # runs of the trivial instance
LEEWAY = 1.15  # the kernel samples CPU time for its limit, and may stop a run early
PATIENCE = 40  # wall seconds for each CPU second, after which a run is given up anyway
NANO = """<ir_version: 7, opset_import: ["" : 13]> nano (float[1,1] x) => (float[1,1] y)
<float[1,1] w = {0.5}, float[1] b = {0}> {h = Gemm<transB=1>(x, w, b) r = Relu(h) y = Gemm<transB=1>(r, w, b)}"""
NANO_PROPERTY = """(declare-const X_0 Real)
(declare-const Y_0 Real)
(assert (>= X_0 -1.0))
(assert (<= X_0 1.0))
(assert (>= Y_0 1.0))
"""
ANSWERS = "sat", "unsat"


def limited(scripts: Path, folder: Path, seconds: int) -> Path:
    """A tool's scripts with a limit on CPU time. The seconds that a run took are left in `used`."""
    folder.mkdir(parents=True, exist_ok=True)
    prepare, run, used = (
        shlex.quote(str(path))
        for path in (scripts / "prepare_instance.sh", scripts / "run_instance.sh", folder / "used")
    )
    (folder / "prepare_instance.sh").write_text("true\n" if (folder / "used").exists() else f'bash {prepare} "$@"\n')
    lines = f"ulimit -t {seconds}", "TIMEFORMAT='%U %S'", f'{{ time bash {run} "$@" 2>&1; }} 2>{used}'
    (folder / "run_instance.sh").write_text("\n".join(lines) + "\n")
    return folder


def run_all(out: Path, tools: dict[str, Path], rows: list[str], seconds: int) -> None:
    """Each instance by each tool in turn, so that both meet the same machine."""
    (out / "cpu").mkdir(exist_ok=True)
    for number in range(len(rows)):
        (listed := out / "unet3d/so_far.csv").write_text("".join(rows[: number + 1]))
        for tool, scripts in tools.items():
            table = out / f"cpu/{tool}.csv"
            done = read_results(table) if table.exists() else []
            if len(done) > number:
                continue
            start_up = statistics.median(run.seconds for run in done[:START_UPS]) if number >= START_UPS else 60
            folder = limited(scripts, out / "scripts" / tool, math.ceil(LEEWAY * (start_up + seconds)))
            run = unet_star.bench(listed, out / f"wall/{tool}.csv", folder)[number]
            used = sum(map(float, (folder / "used").read_text().split()[-2:]))
            timed = replace(run, seconds=used, result="timeout" if used >= start_up + seconds else run.result)
            table.write_text("".join(row.line() for row in [*done, timed]))
            print(f"{tool} {run.onnx} {timed.result}: {used:.1f} s of CPU, {run.seconds:.1f} of wall", file=sys.stderr)


def by_tier(out: Path, start_ups: dict[str, float]) -> Table:
    facts = read_rows(out / "unet3d/tiers.csv")
    runs = {tool: read_results(out / f"cpu/{tool}.csv")[START_UPS:] for tool in start_ups}
    solvers = (f"Solved by `{tool}`" for tool in runs)
    yield "Tier", "Kinks", "Instances", *solvers, "Its seconds over ours without start-up, median"
    for tier in (*dict.fromkeys(row["tier"] for row in facts), "all"):
        own = [number for number, row in enumerate(facts) if tier in (row["tier"], "all")]
        kinks = [int(facts[number]["kinks"]) for number in own]
        solved = [{number for number in own if rows[number].result in ANSWERS} for rows in runs.values()]
        both = sorted(set.intersection(*solved))
        ours, theirs = ([without_start_up(runs[tool][n].seconds, start_ups[tool]) for n in both] for tool in runs)
        ratio = f"{statistics.median(b / a for a, b in zip(ours, theirs, strict=True)):.1f}" if both else ""
        yield f"`{tier}`", f"{min(kinks):,} to {max(kinks):,}", len(own), *map(len, solved), ratio


def by_tool(out: Path, start_ups: dict[str, float]) -> Table:
    medians = "Median on those that both solve", "The same without start-up"
    yield "Tool", "`sat`", "`unsat`", "Start-up", *medians, "All runs: CPU, wall"
    runs = {tool: read_results(out / f"cpu/{tool}.csv")[START_UPS:] for tool in start_ups}
    is_solved = [all(run.result in ANSWERS for run in pair) for pair in zip(*runs.values(), strict=True)]
    for tool, start_up in start_ups.items():
        answers = (sum(run.result == answer for run in runs[tool]) for answer in ANSWERS)
        seconds = [run.seconds for run in itertools.compress(runs[tool], is_solved)]
        net = [without_start_up(one, start_up) for one in seconds]
        middles = (brief(statistics.median(times)) if times else "" for times in (seconds, net))
        cpu, wall = (sum(run.seconds for run in read_results(out / f"{clock}/{tool}.csv")) for clock in ("cpu", "wall"))
        yield f"`{tool}`", *answers, brief(start_up), *middles, f"{cpu:,.0f}, {wall:,.0f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tool", type=Path, default=Path(__file__).with_name("abcrown"), help="the rival's scripts")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--seconds", type=int, default=15)
    parser.add_argument("--core", type=int, default=max(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {arguments.core})
    os.environ["OMP_NUM_THREADS"] = "1"
    out, wall_limit = arguments.out.absolute(), PATIENCE * arguments.seconds
    if not (table := out / "unet3d/instances.csv").exists():
        unet_star.generate(table.parent, arguments.seed, arguments.count, wall_limit, planar=True)
    onnx.save(onnx.parser.parse_model(NANO), table.with_name("test_nano.onnx"))
    table.with_name("test_nano.vnnlib").write_text(NANO_PROPERTY)
    rows = [f"test_nano.onnx,test_nano.vnnlib,{wall_limit}\n"] * START_UPS + table.read_text().splitlines(keepends=True)
    tools = {"unet-star": OUR_SCRIPTS, arguments.tool.name: arguments.tool.absolute()}
    run_all(out, tools, rows, arguments.seconds)

    found = unet_star.compare(
        [out / f"cpu/{tool}.csv" for tool in tools], out / "comparison", timeout=wall_limit, force=True
    )
    start_ups = {tool: found.scores[tool].start_up for tool in tools}
    print_table(by_tier(out, start_ups))
    print_table(by_tool(out, start_ups))
    return bool(found.disagreements)


if __name__ == "__main__":
    sys.exit(main())
