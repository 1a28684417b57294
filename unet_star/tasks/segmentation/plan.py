"""What a task is going to cost, told before the work begins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Plan:
    windows: int  # of one input
    inferences: int  # runs of a network, for one input
    draws: int  # random inputs; 0 for a proof
    gb: float  # of memory
    seconds: float  # of the whole task, if it had no timeout
    seconds_each: float = 0.0  # that one more draw adds
    runs: int = 1  # one after the other, each of which has the timeout to itself


OnPlan = Callable[[Plan], None]


class _Planned(Exception):  # noqa: N818
    pass


def stop_at_plan(plan: Plan) -> None:
    """The `on_plan` of a dry run."""
    raise _Planned(plan)


def dry_run(task: Callable[..., Any], *arguments: Any, **settings: Any) -> Plan:
    """The plan of `analyze`, `assess`, `tolerance`, `cohort` or `protocol` with these arguments. Nothing is written."""
    try:
        task(*arguments, **settings, on_plan=stop_at_plan)
    except _Planned as planned:
        return planned.args[0]
    return Plan(0, 0, 0, 0.0, 0.0)  # an earlier run has left nothing to do
