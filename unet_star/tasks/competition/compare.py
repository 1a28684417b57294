"""Scores and disagreements of several tools' results."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.atomic import result_folder
from unet_star.files.competition.tables import Instance, Key, Run, read_instances, read_results, witness_path

RIGHT, WRONG = 10, -150  # points, as since 2023
_ANSWERS = ("sat", "unsat")


@dataclass(frozen=True)
class Score:
    sat: int  # right answers
    unsat: int
    wrong: int
    unsolved: int
    points: int
    percent: float  # of the best tool's points in each benchmark, summed over benchmarks
    seconds: tuple[float, ...]  # of each right answer, in rising order


@dataclass(frozen=True)
class Disagreement:
    instance: Key
    answers: dict[str, str]
    truth: str  # empty if nothing settles it; then it scores for nobody


@dataclass(frozen=True)
class Comparison:
    scores: dict[str, Score]
    disagreements: tuple[Disagreement, ...]
    instances: int
    left_out: int  # those that some tool did not run

    def markdown(self) -> str:
        lines = [f"{self.instances} instances; {self.left_out} more are left out, since not every tool ran them.", ""]
        scores = [
            [tool, s.sat, s.unsat, s.wrong, s.unsolved, s.points, f"{s.percent:.1f}"] for tool, s in self.scores.items()
        ]
        lines += _table(["Tool", "sat", "unsat", "Wrong", "Unsolved", "Points", "Score"], scores)
        if not self.disagreements:
            return "\n".join([*lines, "No disagreement.\n"])
        disputes = [[*row.instance, *row.answers.values(), row.truth or "unsettled"] for row in self.disagreements]
        return "\n".join(lines + _table(["Benchmark", "Model", "Property", *self.scores, "Right"], disputes))


def compare(
    results: Sequence[Path | str],
    out: Path | str | None = None,
    *,
    instances: Path | str | None = None,
    force: bool = False,
) -> Comparison:
    """Score `results.csv` files on the instances that all of them hold, and write a table and a plot to `out`.

    Answers that nothing disputes count as right. With `instances`, a dispute is settled by replaying the witnesses
    that `bench` kept, or else by that table's `expected` column.
    """
    paths = _named([Path(path) for path in results])
    tools = {tool: _by_instance(read_results(path)) for tool, path in paths.items()}
    listed = {instance.key: instance for instance in read_instances(Path(instances))} if instances else {}
    shared = sorted(set.intersection(*map(set, tools.values())))
    if not shared:
        raise InputError("these results have no instance in common; instances match by category and file names")

    truths, disagreements = {}, []
    for key in shared:
        answers = {tool: runs[key][1].result for tool, runs in tools.items()}
        expected = listed[key].expected if key in listed else ""
        known = {"not-sat": "unsat", "not-unsat": "sat"}.get(expected, expected)
        claims = {*answers.values()}.intersection(_ANSWERS) | {known}.intersection((*_ANSWERS, "error"))
        if len(claims) > 1:
            witnesses = (witness_path(paths[tool], tools[tool][key][0]) for tool in tools if answers[tool] == "sat")
            refuted = key in listed and any(_is_witness(path, listed[key]) for path in witnesses)
            truths[key] = "sat" if refuted else known if known in claims else ""
            disagreements.append(Disagreement(key, answers, truths[key]))
        else:
            truths[key] = next(iter(claims), "")
    scores = _scores({tool: [runs[key][1] for key in shared] for tool, runs in tools.items()}, truths)
    comparison = Comparison(scores, tuple(disagreements), len(shared), len(set().union(*tools.values())) - len(shared))
    if out is not None:
        with result_folder(out, force) as folder:
            (folder / "comparison.md").write_text(comparison.markdown(), encoding="utf-8")
            _draw_cactus(scores, folder / "cactus.png")
    return comparison


def _named(paths: Sequence[Path]) -> dict[str, Path]:
    """Official files are all `results.csv`, in a folder with the tool's name."""
    if not paths:
        raise InputError("give at least one results file")
    names = [path.resolve().parent.name if path.stem == "results" else path.stem for path in paths]
    return {name if names.count(name) == 1 else str(path): path for name, path in zip(names, paths, strict=True)}


def _by_instance(runs: Sequence[Run]) -> dict[Key, tuple[int, Run]]:
    """Each instance's first row and its number, without the `test_nano` rows that only measure start-up."""
    rows = reversed(list(enumerate(runs, 1)))
    return {run.key: (row, run) for row, run in rows if run.category == "test" or run.key[1] != "test_nano.onnx"}


def _scores(tools: dict[str, list[Run]], truths: dict[Key, str]) -> dict[str, Score]:
    def worth(run: Run) -> int:
        return (
            0
            if run.result not in _ANSWERS or not truths[run.key]
            else RIGHT
            if run.result == truths[run.key]
            else WRONG
        )

    _, benchmark = np.unique([key[0] for key in truths], return_inverse=True)
    points = {tool: np.array([worth(run) for run in runs]) for tool, runs in tools.items()}
    totals = {tool: np.bincount(benchmark, each).clip(0) for tool, each in points.items()}
    best, scores = np.max(list(totals.values()), axis=0).clip(1), {}
    for tool, runs in tools.items():
        right, each = [run for run in runs if worth(run) == RIGHT], points[tool]
        sat, seconds = sum(run.result == "sat" for run in right), tuple(sorted(run.seconds for run in right))
        counts = sat, len(right) - sat, int((each == WRONG).sum()), int((each == 0).sum()), int(each.sum())
        scores[tool] = Score(*counts, float(100 * (totals[tool] / best).sum()), seconds)
    return scores


def _is_witness(path: Path, instance: Instance) -> bool:
    from specs.vnnlib import Property, read_spec  # these are slow to load, and disputes are rare
    from unet_star.files.competition.verification import read_witness_inputs
    from unet_star.tasks.competition.queries.binding import bind
    from unet_star.tasks.competition.queries.judge import Judge

    with suppress(OSError, ValueError):  # what cannot be read or replayed refutes nobody
        inputs = read_witness_inputs(path.read_text(encoding="utf-8"))
        if isinstance(claim := read_spec(instance.path(instance.vnnlib)), Property) and len(inputs) == claim.inputs:
            return claim.holds(inputs, Judge(bind(instance.path(instance.onnx), claim), claim).outputs(inputs))
    return False


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    escapes = str.maketrans({sign: f"\\{sign}" for sign in "\\|<>[]`*"} | {"\n": " "})
    table = [header, ["---"] * len(header), *rows]
    return [*(f"| {' | '.join(str(cell).translate(escapes) for cell in row)} |" for row in table), ""]


def _draw_cactus(scores: dict[str, Score], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(np.arange(len(score.seconds)) + 1, score.seconds, marker=".")[0] for score in scores.values()]
    axes.set(xlabel="Instances solved", ylabel="Seconds for each, at most")
    if any(seconds > 0 for score in scores.values() for seconds in score.seconds):
        axes.set_yscale("log")
    axes.locator_params("x", integer=True)
    axes.legend(lines, [tool.replace("$", r"\$") for tool in scores])
    figure.savefig(path, dpi=150)
