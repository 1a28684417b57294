"""Scores and disagreements of several tools' results."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import numpy as np

from unet_star.errors import InputError
from unet_star.files.atomic import result_folder
from unet_star.files.competition.tables import Instance, Key, Run, read_instances, read_results, witness_path
from unet_star.tasks.competition.matching import ListedInstance, by_entry, measures_start_up, shared_keys

RIGHT, WRONG = 10, -150  # points, as since 2023
RESOLUTION = 0.1  # seconds, by which a start-up varies; no time without it counts as less
_ANSWERS = ("sat", "unsat")


@dataclass(frozen=True)
class Score:
    """One tool's counts, points and times."""

    sat: int  # the number of right answers that were sat
    unsat: int
    wrong: int
    unsolved: int
    points: int
    percent: float  # its percentage of the best tool's points in each benchmark, summed over benchmarks
    seconds: tuple[float, ...]  # the time of each right answer, in rising order
    start_up: float = 0.0  # seconds: the median of its `test_nano` rows, or else its quickest answer
    medians: tuple[float, float] | None = None  # with and without start-up, on the instances that all tools solved

    @property
    def net_seconds(self) -> tuple[float, ...]:
        return tuple(without_start_up(seconds, self.start_up) for seconds in self.seconds)


def without_start_up(seconds: float, start_up: float) -> float:
    return max(seconds - start_up, RESOLUTION)


@dataclass(frozen=True)
class Disagreement:
    """An instance on which some tools say sat and others unsat."""

    instance: Key
    answers: dict[str, str]
    truth: str  # empty if nothing settles it; then it scores for nobody


@dataclass(frozen=True)
class ToolComparison:
    """The scores and disagreements of several tools, as `compare` returns them."""

    scores: dict[str, Score]
    disagreements: tuple[Disagreement, ...]
    instances: int
    left_out: int  # instances that some tool did not run
    late: int = 0  # answers that came after their timeout, and count as none
    untimed: int = 0  # instances whose timeout is not known
    solved_by_all: int = 0

    def markdown(self) -> str:
        lines = [f"{self.instances} instances; {self.left_out} more are left out, since not every tool ran them."]
        if self.late:
            lines.append(f"{self.late} answers came after their timeout, and count as unsolved.")
        if self.untimed:
            lines.append(f"For {self.untimed} instances a late answer counts; give --instances or --timeout.")
        lines.append("")
        scores = [
            [_marked(tool, s), s.sat, s.unsat, s.wrong, s.unsolved, s.points, f"{s.percent:.1f}"]
            for tool, s in self.scores.items()
        ]
        lines += _table(["Tool", "sat", "unsat", "Wrong", "Unsolved", "Points", "Score"], scores)
        if any(score.wrong for score in self.scores.values()):
            lines += ["A tool with a refuted answer may not have read the models, so doubt its other answers too.", ""]
        times = [
            [_marked(tool, s), f"{s.start_up:.2f}", *(f"{seconds:.2f}" for seconds in s.medians)]
            for tool, s in self.scores.items()
            if s.medians
        ]
        if times:
            lines += [f"Median seconds on the {self.solved_by_all} instances that every tool solved:", ""]
            lines += _table(["Tool", "Start-up", "With start-up", "Without start-up"], times)
        if not self.disagreements:
            return "\n".join([*lines, "No disagreement.\n"])
        disputes = [[*row.instance, *row.answers.values(), row.truth or "unsettled"] for row in self.disagreements]
        return "\n".join(lines + _table(["Benchmark", "Model", "Property", *self.scores, "Right"], disputes))


def compare(
    results: Sequence[Path | str],
    out: Path | str | None = None,
    *,
    instances: Path | str | None = None,
    timeout: float | None = None,
    force: bool = False,
) -> ToolComparison:
    """Score several tools' results by VNN-COMP's rules, on the instances that all of them ran.

    An answer that nothing disputes counts as right.

    Args:
        results: A `results.csv` file for each tool.
        out: The folder for a table and a plot. Without it nothing is written.
        instances: An `instances.csv`, or a folder above several. It gives the timeouts, and lets a dispute be settled
            by replaying the witnesses that `bench` kept, or else by its `expected` column.
        timeout: A cap on each instance's own timeout, in seconds.
        force: Replace an earlier comparison in `out`.

    Examples:
        >>> _ = Path("quick.csv").write_text("unets,a.onnx,a.vnnlib,0,unsat,2")
        >>> _ = Path("slow.csv").write_text("unets,a.onnx,a.vnnlib,0,timeout,300")
        >>> {tool: score.points for tool, score in unet_star.compare(["quick.csv", "slow.csv"]).scores.items()}
        {'quick': 10, 'slow': 0}
    """
    paths = _named([Path(path) for path in results])
    known = _read_listed(Path(instances)) if instances else []
    tables = {tool: read_results(path, known) for tool, path in paths.items()}
    keys = shared_keys([known, *tables.values()])
    tools = {tool: by_entry(runs, keys) for tool, runs in tables.items()}
    listed = {keys[instance.key]: instance for instance in known}
    shared = sorted(set.intersection(*map(set, tools.values())))
    if not shared:
        raise InputError("these results have no instance in common; instances match by category and file names")

    truths = {}
    disagreements = []
    late = 0
    scored: dict[str, dict[ListedInstance, Run]] = {tool: {} for tool in tools}
    for entry in shared:
        instance = listed.get(entry.key)
        limit = min(instance.timeout if instance else math.inf, timeout or math.inf)
        for tool, runs in tools.items():
            run = runs[entry][1]
            late += (is_late := run.result in _ANSWERS and run.seconds > limit)
            scored[tool][entry] = replace(run, result="timeout") if is_late else run
        answers = {tool: runs[entry].result for tool, runs in scored.items()}
        witnesses = [witness_path(paths[tool], tools[tool][entry][0]) for tool in tools if answers[tool] == "sat"]
        truths[entry], is_disputed = _truth(answers.values(), instance, witnesses)
        if is_disputed:
            disagreements.append(Disagreement(entry.key, answers, truths[entry]))
    scores = _scores(scored, truths)
    left_out = len(set().union(*tools.values())) - len(shared)
    common = [
        entry for entry in shared if all(runs[entry].result == truths[entry] in _ANSWERS for runs in scored.values())
    ]
    for tool in tools:
        scores[tool] = _timed(scores[tool], tables[tool], [scored[tool][entry].seconds for entry in common])
    untimed = 0 if timeout else sum(entry.key not in listed for entry in shared)
    comparison = ToolComparison(
        scores=scores,
        disagreements=tuple(disagreements),
        instances=len(shared),
        left_out=left_out,
        late=late,
        untimed=untimed,
        solved_by_all=len(common),
    )
    if out is not None:
        with result_folder(out, force) as folder:
            (folder / "comparison.md").write_text(comparison.markdown(), encoding="utf-8")
            _draw_cactus(scores, folder / "cactus.png")
    return comparison


def _named(paths: Sequence[Path]) -> dict[str, Path]:
    """The results files by tool name: each file's stem, or its folder's name for the official `results.csv`."""
    if not paths:
        raise InputError("give at least one results file")
    names = [path.resolve().parent.name if path.stem == "results" else path.stem for path in paths]
    return {name if names.count(name) == 1 else str(path): path for name, path in zip(names, paths, strict=True)}


def _read_listed(path: Path) -> list[Instance]:
    if not (tables := sorted(path.rglob("instances.csv")) if path.is_dir() else [path]):
        raise InputError(f"{path} holds no instances.csv")
    return [instance for table in tables for instance in read_instances(table)]


def _truth(answers: Iterable[str], instance: Instance | None, witnesses: Sequence[Path]) -> tuple[str, bool]:
    """The right answer, which is empty if nothing settles it, and whether it is disputed."""
    expected = instance.expected if instance else ""
    known = {"not-sat": "unsat", "not-unsat": "sat"}.get(expected, expected)
    claims = {*answers}.intersection(_ANSWERS) | {known}.intersection((*_ANSWERS, "error"))
    if len(claims) < 2:
        return next(iter(claims), ""), False
    if instance and any(_is_witness(path, instance) for path in witnesses):
        return "sat", True
    return known if known in claims else "", True


def _scores(tools: dict[str, dict[ListedInstance, Run]], truths: dict[ListedInstance, str]) -> dict[str, Score]:
    def worth(run: Run, truth: str) -> int:
        if run.result not in _ANSWERS or not truth:
            return 0
        return RIGHT if run.result == truth else WRONG

    _, benchmark = np.unique([entry.key[0] for entry in truths], return_inverse=True)
    points = {tool: np.array([worth(runs[entry], truths[entry]) for entry in truths]) for tool, runs in tools.items()}
    totals = {tool: np.bincount(benchmark, each).clip(0) for tool, each in points.items()}
    best = np.max(list(totals.values()), axis=0).clip(1)
    scores = {}
    for tool, runs in tools.items():
        right = [run for entry, run in runs.items() if worth(run, truths[entry]) == RIGHT]
        each = points[tool]
        sat = sum(run.result == "sat" for run in right)
        seconds = tuple(sorted(run.seconds for run in right))
        counts = sat, len(right) - sat, int((each == WRONG).sum()), int((each == 0).sum()), int(each.sum())
        scores[tool] = Score(*counts, float(100 * (totals[tool] / best).sum()), seconds)
    return scores


def _timed(score: Score, runs: Sequence[Run], common: Sequence[float]) -> Score:
    """The score with the tool's start-up time, and its median times on the `common` instances that all tools solved."""
    answered = [run for run in runs if run.result in _ANSWERS]
    trivial = [run.seconds for run in answered if measures_start_up(run.key)]
    start_up = median(trivial) if trivial else min((run.seconds for run in answered), default=0.0)
    medians = (median(common), without_start_up(median(common), start_up)) if common else None
    return replace(score, start_up=start_up, medians=medians)


def _marked(tool: str, score: Score) -> str:
    return f"{tool} (refuted)" if score.wrong else tool


def _is_witness(path: Path, instance: Instance) -> bool:
    from specs.vnnlib import Property, read_spec  # these are slow to load, and disputes are rare
    from unet_star.files.competition.verification import read_witness_inputs
    from unet_star.tasks.competition.queries.binding import bind
    from unet_star.tasks.competition.queries.judge import Judge

    with suppress(OSError, ValueError):  # what cannot be read or replayed refutes nobody
        text = path.read_text(encoding="utf-8")
        claim = read_spec(instance.path(instance.vnnlib))
        if isinstance(claim, Property) and len(inputs := read_witness_inputs(text, claim.tensors)) == claim.inputs:
            return claim.holds(inputs, Judge(bind(instance.models, claim), claim).outputs(inputs))
    return False


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    escapes = str.maketrans({sign: f"\\{sign}" for sign in "\\|<>[]`*"} | {"\n": " "})
    table = [header, ["---"] * len(header), *rows]
    return [*(f"| {' | '.join(str(cell).translate(escapes) for cell in row)} |" for row in table), ""]


def _draw_cactus(scores: dict[str, Score], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    whole, net = figure.subplots(1, 2, sharex=True, sharey=True)
    for score in scores.values():
        for axes, seconds in (whole, score.seconds), (net, score.net_seconds):
            axes.plot(np.arange(len(seconds)) + 1, seconds, marker=".", linestyle=":" if score.wrong else "-")
    whole.set(title="With start-up", xlabel="Instances solved", ylabel="Seconds for each, at most")
    net.set(title="Without start-up", xlabel="Instances solved")
    if any(score.seconds for score in scores.values()):
        whole.set_yscale("log")
    whole.locator_params("x", integer=True)
    whole.legend(whole.lines, [_marked(tool, score).replace("$", r"\$") for tool, score in scores.items()])
    figure.savefig(path, dpi=150)
