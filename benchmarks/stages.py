"""What each stage of the search decides, and what happens without it. Prints Markdown tables. Linux only.

    python benchmarks/stages.py decided without
    python benchmarks/stages.py without --cases "Kidney row 45" --off corners branching

Each run is a fork with one thread, in which the engine's clocks count CPU seconds. So other work on the machine takes
no answer from it. Exits with 1 if one run of an instance says `sat` and another `unsat`.
"""

import argparse
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from measuring import Table, in_fork, new_parser, print_table, read_rows

import unet_star
from unet_star import Options, tuning
from unet_star.files.competition.tables import read_instances
from unet_star.options import Method
from unet_star.search import cascade, methods, observation
from unet_star.search.branching import branch_and_bound
from unet_star.search.falsify import descent, restarts
from unet_star.search.findings import Findings
from unet_star.search.stages import boxes, crown

Patch = tuple[object, str, object]  # a module or class, the name of its attribute, and what replaces that
Task = Callable[[Path, Options], str]  # given the data's folder, it returns its result in a few words
SLOW_FAMILIES = "carvana", "nn4sys", "vit", "yolo", "cgan"


def _nothing(*_: object) -> tuple[()]:
    return ()


def _no_steps(*arguments: Any, **named: Any) -> object:
    """A descent that only evaluates its starting points."""
    return descent.descend(*arguments[:5], 0, *arguments[6:], **named)  # type: ignore[call-arg]


SWITCHES: dict[str, list[Patch]] = {
    "sampling": [(observation, "members", lambda *_: iter(()))],
    "pgd": [(observation, "pgd", _nothing), (cascade, "pgd", _nothing)],
    "descent": [(module, "descend", _no_steps) for module in (cascade, branch_and_bound, restarts)],
    "restarts": [(tuning, "RESTART_SHARE", 0)],
    "gain": [(methods, "GAIN", replace(methods.GAIN, applies=lambda *_: False))],
    "dual": [(cascade._Cascade, "_ascend", lambda self, net, goals: goals)],
    "corners": [(tuning, "MOST_CORNER_PARAMETERS", 0)],
    "branching": [(branch_and_bound.Branching, "run", lambda self, *_: bool(self.clock.check()))],
    "boxes": [(boxes, "applies", lambda _: False)],
    "backward": [(cascade, "refute_by_crown", _nothing)],
    "semidefinite": [(crown, "refute_by_programs", _nothing)],
    "solver": [(cascade, "solve", lambda *_: 0.0)],
}
CPU_CLOCKS: list[Patch] = [
    (time, "perf_counter", time.process_time),
    (time, "monotonic", time.process_time),
    (signal, "setitimer", lambda *_: (0.0, 0.0)),  # the alarm behind a timeout counts wall time
]


def volume(model: str, perturbation: int | str, data: Path, options: Options) -> str:
    """Analyse a kidney scan under a perturbation's text, or under the row of `rows.csv` with that number."""
    row = {"image": "kits0", "perturbation": str(perturbation)}
    if isinstance(perturbation, int):
        row = next(row for row in read_rows(data / "kidney/rows.csv") if row["row"] == str(perturbation))
    files = data / f"kidney/models/{model}.onnx", data / f"kidney/volumes/{row['image']}_32.npy"
    return f"{unet_star.analyze(*files, row['perturbation'], options=options).report['counts']['unknown']:,} unknown"


def digits(model: str, perturbation: str, count: int, data: Path, options: Options) -> str:
    with np.load(data / "geometric/mnist_test_200.npz") as arrays:
        first = {key: arrays[key][:count] for key in ("images", "labels")}
    report = unet_star.certify(data / f"geometric/{model}.onnx", first, perturbation, options=options)
    return f"{report['counts']['unknown']} unknown"


def instance(folder: str, model: str, spec: str, data: Path, options: Options) -> str:
    """Verify the competition's instance whose files' names match these patterns."""
    model_file, spec_file = (min((data / "vnncomp" / folder).glob(f"**/{pattern}")) for pattern in (model, spec))
    return f"`{unet_star.verify(model_file, spec_file, options=options).result}`"


def instances(expected: str, data: Path, options: Options) -> str:
    """Verify every instance with this known answer, but those of the families whose instances take many seconds."""
    listed = (one for name in ("instances", "wider") for one in read_instances(data / f"vnncomp/{name}.csv"))
    chosen = [one for one in listed if one.expected == expected and not one.category.startswith(SLOW_FAMILIES)]
    answers = [unet_star.verify(one.models, one.path(one.vnnlib), options=options).result for one in chosen]
    if {"sat", "unsat"} <= {expected, *answers}:
        sys.exit("an answer is wrong")
    return f"{sum(answer == expected for answer in answers)} of {len(chosen)} solved"


def third_party(number: int, data: Path, options: Options) -> str:
    """Analyse the row of the third parties' `rows.csv` with this number, from 1."""
    row = read_rows(data / "third-party/rows.csv")[number - 1]
    result = unet_star.analyze(data / row["model"], data / row["image"], row["perturbation"], options=options)
    return f"{result.report['counts']['unknown']:,} unknown"


@dataclass(frozen=True)
class Case:
    task: Task
    seconds: float  # the timeout
    switches: str = ""  # those that should matter here, with spaces between them
    method: Method = "exact"


def _kidney(perturbation: int | str, model: str = "paper32") -> Task:
    return partial(volume, model, perturbation)


def _instance(folder: str, model: str, spec: str) -> Task:
    return partial(instance, folder, f"*{model}*.onnx*", f"*{spec}*.vnnlib*")


CASES = {
    "Kidney row 45, a 3³ patch": Case(_kidney(45), 10, "corners"),
    "Kidney row 16, a 5³ patch": Case(_kidney(16), 5, "branching"),
    "Kidney row 16, `--method star`": Case(_kidney(16), 10, "solver", "star"),
    "Kidney row 39, 1,009 voxels darkened": Case(_kidney(39), 15, "dual"),
    "Kidney row 40, a strong patch": Case(_kidney(40), 15, "descent"),
    "Kidney row 41, every slice": Case(_kidney(41), 15, "sampling"),
    "Kidney, a rotation": Case(_kidney("rotation degrees=1 axis=z"), 25),
    "`monai_unet32`, row 15": Case(_kidney(15, "monai_unet32"), 25, "dual"),
    "`dynunet32`, every slice": Case(_kidney("beam-hardening low=0 high=5", "dynunet32"), 30, "gain"),
    "`meshnet`, two slices": Case(partial(third_party, 2), 25),
    "MNIST R(30), 10 images": Case(partial(digits, "deepg_mnist_r30", "rotation degrees=30", 10), 5),
    "ACAS Xu 1_1, property 3": Case(_instance("acasxu", "1_1", "prop_3"), 10, "branching"),
    "ACAS Xu 2_9, property 8": Case(_instance("acasxu", "2_9", "prop_8"), 10, "restarts"),
    "MNIST-FC 256x2, property 8": Case(_instance("mnist_fc", "256x2", "prop_8_0.03"), 5, "branching"),
    "lsnc, state 8": Case(_instance("lsnc", "state", "state_8"), 10, "boxes"),
    "Carvana `unet_simp_small`": Case(
        _instance("carvana_unet_2022", "simp", "2a4a8964ebf3_16_eps_0.004"), 40, "backward semidefinite"
    ),
    "VNN-COMP's quick `sat` instances": Case(partial(instances, "sat"), 3, "pgd"),
    "VNN-COMP's quick `unsat` instances": Case(partial(instances, "unsat"), 3),
}


@dataclass(frozen=True)
class Run:
    result: str
    seconds: float
    decided: Counter[str]  # questions, by stage

    def __str__(self) -> str:
        return f"{self.result} in {self.seconds:.1f} s"


def _run_here(title: str, off: Sequence[str], data: Path) -> Run:
    case = CASES[title]
    decided = Counter[str]()
    stage = Findings.stage

    @contextmanager
    def counted(found: Findings, name: str) -> Iterator[None]:
        """Count as a report's `stages` do, which `verify` and `certify` lack. A violation counts as one question."""
        before = len(found.open) - found.is_violated
        try:
            with stage(found, name):
                yield
        finally:
            decided[name] += before - (len(found.open) - found.is_violated)

    with ExitStack() as stack:
        for patch in (*CPU_CLOCKS, (Findings, "stage", counted), *(patch for one in off for patch in SWITCHES[one])):
            stack.enter_context(mock.patch.object(*patch))
        started = time.process_time()
        result = case.task(data, Options(case.method, case.seconds, workers=1, seed=0))
        return Run(result, time.process_time() - started, +decided)


@cache
def run(title: str, off: tuple[str, ...], data: Path) -> Run:
    return in_fork(_run_here, title, off, data)


def chosen_cases(arguments: argparse.Namespace) -> list[str]:
    return [title for title in CASES if any(part in title for part in arguments.cases)]


def decided(arguments: argparse.Namespace) -> Table:
    yield "Case", "Result, in CPU seconds", "Questions that each stage decides"
    for title in chosen_cases(arguments):
        found = run(title, (), arguments.data)
        yield title, found, ", ".join(f"`{stage}` {count:,}" for stage, count in found.decided.items())


def without(arguments: argparse.Namespace) -> Table:
    yield "Switched off, on which case", "With it", "Without it"
    for switch in arguments.off or SWITCHES:
        for title in chosen_cases(arguments):
            if arguments.off or switch in CASES[title].switches.split():
                runs = run(title, (), arguments.data), run(title, (switch,), arguments.data)
                yield f"`{switch}`: {title}", *runs
                if {one.result for one in runs} == {"`sat`", "`unsat`"}:
                    sys.exit(f"{title} has two answers")


TABLES = {table.__name__: table for table in (decided, without)}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--cases", nargs="+", default=[""], help="only those whose title holds one of these")
    parser.add_argument("--off", nargs="+", choices=SWITCHES, help="on every chosen case, in place of its own")
    arguments = parser.parse_args()
    for name in "analyze", "certify", "verify":  # loaded once, and not in each fork's time
        getattr(unet_star, name)
    for name in arguments.tables:
        print_table(TABLES[name](arguments))


if __name__ == "__main__":
    main()
