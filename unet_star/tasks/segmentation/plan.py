"""What a task is going to cost, told before the work begins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Plan:
    """The expected cost of a task, as `dry_run` returns it and `on_plan` receives it.

    Attributes:
        windows: The sliding windows of one input.
        inferences: The runs of a network that one input takes, over all windows, mirrors and folds.
        draws: The random inputs to run; 0 for a proof.
        gb: The memory, in GB.
        seconds: The time of the whole task, if it had no timeout.
        seconds_each: The time that one more draw adds.
        runs: How many runs follow each other, each with the whole timeout to itself.

    Examples:
        >>> plan = unet_star.dry_run(unet_star.analyze, "demo/model.onnx", "demo/image.npy", "offset low=0 high=1")
        >>> plan.windows, plan.inferences, plan.draws
        (1, 1, 0)
    """

    windows: int
    inferences: int
    draws: int
    gb: float
    seconds: float
    seconds_each: float = 0.0
    runs: int = 1


OnPlan = Callable[[Plan], None]
NO_WORK = Plan(0, 0, 0, 0.0, 0.0)


class _Planned(Exception):
    """Raised to stop a task once it has made its plan."""


def stop_at_plan(plan: Plan) -> None:
    """The `on_plan` callback of a dry run, which ends the task by raising the plan."""
    raise _Planned(plan)


def dry_run(task: Callable[..., Any], *arguments: Any, **settings: Any) -> Plan:
    """Estimate what a task would cost, without doing it. Nothing is written.

    Args:
        task: One of `analyze`, `assess`, `tolerance`, `cohort` and `protocol`.
        *arguments: The task's positional arguments.
        **settings: The task's keyword arguments, but for `on_plan`.

    Examples:
        >>> unet_star.dry_run(unet_star.assess, "demo/model.onnx", "demo/image.npy", "gaussian-noise sigma=3").draws
        1038
    """
    try:
        task(*arguments, **settings, on_plan=stop_at_plan)
    except _Planned as planned:
        return planned.args[0]
    return NO_WORK  # an earlier run has left nothing to do
