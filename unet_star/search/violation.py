"""Whether any one input breaks a property."""

import numpy as np

from onnx_ops import Network
from specs.conditions import AnyOf, Condition
from specs.input_set import InputSet
from unet_star.clock import Clock
from unet_star.options import Options
from unet_star.search.frontier import Frontier, search
from unet_star.search.outcomes import Answer
from unet_star.search.problem import LabelProblem, OutputProblem, Problem
from unet_star.search.runtime import runtime
from unet_star.search.unit import Unit


def find_violation(
    network: Network,
    input_set: InputSet,
    condition: Condition,
    options: Options,
    box: tuple[np.ndarray, np.ndarray] | None = None,
) -> Answer:
    """Only the parameters in `box` are looked at, if one is given."""
    clock = Clock(options.timeout)
    low, high = box or (np.zeros(input_set.parameters), np.ones(input_set.parameters))
    with runtime(options) as options:
        problem: Problem = (
            OutputProblem(network, input_set, options, condition)
            if isinstance(condition, AnyOf)
            else LabelProblem(network, input_set, options, condition.labels, condition.allowed)
        )
        frontier = Frontier(problem, Unit(low, high, np.arange(problem.questions)))
        finished = search(problem, frontier, clock)
    allowed = problem.allowed or 0
    seen = max((len(witness.reached) for witness in frontier.witnesses), default=0)
    possible = max(frontier.most_abandoned, allowed, *(len(unit.questions) for _, _, unit in frontier.waiting))
    bracket = None if isinstance(condition, AnyOf) else (seen, possible)
    if witness := frontier.violation:
        return Answer("sat", witness.point)
    if not finished:
        return Answer("timeout", None, bracket)
    return Answer("unknown" if frontier.most_abandoned > allowed else "unsat", None, bracket)
