"""Sharing the time among a property's cases, each with an input set of its own."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from onnx_ops.errors import ModelError, UnsupportedError
from onnx_ops.layers import Staircase
from onnx_ops.operators.arithmetic import STAIRCASES
from specs import SpecError
from specs.vnnlib import Property
from specs.vnnlib.constraints import region_of
from specs.vnnlib.deadline import Expired, seconds_left
from specs.vnnlib.merging import merged
from specs.vnnlib.region import Region
from unet_star.files.competition.verification import Verification
from unet_star.options import Options
from unet_star.search import find_violation
from unet_star.tasks.competition.queries.attack import Proposals, gradient_search, proposed, random_search
from unet_star.tasks.competition.queries.enumeration import enumerated
from unet_star.tasks.competition.queries.hints import in_property_terms
from unet_star.tasks.competition.queries.judge import Judge
from unet_star.tasks.competition.queries.query import LinearQuery, Query, open_query, second_query

QUICK = 1.0  # the most seconds for one case in the first round
SHORTEST = 0.1  # the least seconds for one case in any round
MANY = 32  # with more cases than this, their hull is tried first
GLANCE = 32  # the inputs of each case that are tried before any proof
GLANCE_SECONDS = 0.05  # the time for them all
FIRST_ATTACK_SECONDS = 5.0  # the time for the first search for a witness on a model with jumps, before its proof
PROOF_SHARE = 1 / 3  # the proof's share of the time, on such a model


class Cases:
    """A property's cases by number. The latest regions are kept, since one can take seconds to work out."""

    def __init__(self, judge: Judge, claim: Property, clauses: list[np.ndarray], deadline: float) -> None:
        self.judge = judge
        self.clauses = clauses
        self.region: Callable[[int], Region | None] = lru_cache(MANY)(
            lambda case: region_of(claim.input_atoms(clauses[case]), claim.input_name, judge.model.precision, deadline)
        )


def decide_property(judge: Judge, options: Options, deadline: float) -> Verification:
    cases = Cases(judge, judge.claim, judge.claim.cases(), deadline)
    try:
        return _decide(cases, options, deadline)
    except Expired:
        return Verification("timeout")


def _decide(cases: Cases, options: Options, deadline: float) -> Verification:
    many = len(cases.clauses) > MANY
    if not many and (found := _observe(cases, range(1), deadline)):
        return found
    until = time.monotonic() + min(GLANCE_SECONDS, seconds_left(deadline) / 50)
    if found := _observe(cases, range(0 if many else 1, GLANCE), until):
        return found
    try:
        return _around_jumps(cases, options, deadline) or _prove(cases, options, deadline)
    except UnsupportedError as error:  # the model still runs, so a witness can still be looked for
        found = _enumerate(cases, deadline) or _attack(cases, partial(random_search, cases.judge), deadline)
        return found or Verification("unknown", notes=(f"no proof was tried: {error}",))


def _prove(cases: Cases, options: Options, deadline: float) -> Verification:
    many = len(cases.clauses) > MANY
    query = open_query(cases.judge)
    if many and isinstance(query, LinearQuery) and (found := _all_at_once(cases.judge, options, deadline)):
        return found
    found = (_observe(cases, range(1), deadline) if many else None) or _take_turns(cases, query, options, deadline)
    is_open = found.result == "unknown" and isinstance(query, LinearQuery) and not options.certificate
    if is_open and (second := second_query(cases.judge)):
        return _take_turns(cases, second, options, deadline)
    return found


def _around_jumps(cases: Cases, options: Options, deadline: float) -> Verification | None:
    """The answer for a model with Sign, Floor or the like, and None for any other.

    Bounds say little across a jump, so the proof gets only a share of the time, between two attacks.
    """
    judge = cases.judge
    if not any(node.op_type in STAIRCASES for node in judge.model.proto.graph.node):
        return None
    try:
        query = LinearQuery(judge.claim, judge, is_checked=False)
    except UnsupportedError:
        return None
    if not any(isinstance(node.layer, Staircase) for node in query.network.graph.nodes):  # they only computed shapes
        return None
    search = partial(gradient_search, query, options)
    if found := _attack(cases, search, time.monotonic() + min(FIRST_ATTACK_SECONDS, seconds_left(deadline) / 10)):
        return found
    with suppress(ModelError, Expired):  # rounding may take the comparison with onnxruntime over a jump
        found = _prove(cases, options, time.monotonic() + seconds_left(deadline) * PROOF_SHARE)
        if found.result in ("sat", "unsat"):
            return found
    return _attack(cases, search, deadline) or Verification("timeout")


def _enumerate(cases: Cases, deadline: float) -> Verification | None:
    """The answer, if running every input of each case gives one."""
    is_proved = True
    for case, clauses in enumerate(cases.clauses):
        if region := cases.region(case):
            found = enumerated(cases.judge, clauses, region, deadline)
            if found and found.result == "sat":
                return found
            is_proved &= found is not None
    return Verification("unsat") if is_proved else None


def _attack(cases: Cases, search: Callable[[np.ndarray, Region], Proposals], until: float) -> Verification | None:
    """Search each case for a witness, in turns of growing length. Returns `sat`, or None when the time is up."""
    seconds = SHORTEST
    while time.monotonic() < until:
        is_any_open = False
        for case, clauses in enumerate(cases.clauses):
            if time.monotonic() >= until:
                break
            if not (region := cases.region(case)) or not len(region.middle):
                continue
            is_any_open = True
            end = until if len(cases.clauses) == 1 else min(time.monotonic() + seconds, until)
            for point in proposed(search(clauses, region), end):
                if found := cases.judge.witness(clauses, region, point):
                    return found
        if not is_any_open:
            break
        seconds *= 4
    return None


def _observe(cases: Cases, draws: range, until: float) -> Verification | None:
    """Replay real inputs, one of each case in turn: draw 0 is its middle, 1 and 2 its ends, and the rest are corners
    and inner points at random."""
    for draw in draws:
        random = np.random.default_rng(draw)
        for case, clauses in enumerate(cases.clauses):
            if time.monotonic() >= until:
                return None
            if region := cases.region(case):
                point = random.random(len(region.middle)) if draw > 2 else np.full(len(region.middle), draw - 1.0)
                point = region.towards(point.round() if draw % 2 else point) if draw else region.middle
                if found := cases.judge.witness(clauses, region, point):
                    return found
    return None


def _all_at_once(judge: Judge, options: Options, deadline: float) -> Verification | None:
    """Try to decide the hull of all cases in a third of the time left; None if that settles nothing."""
    if not (whole := merged(judge.claim)):
        return None
    until = time.monotonic() + seconds_left(deadline) / 3
    with suppress(SpecError, UnsupportedError, Expired):  # the hull may be unbounded where no case is
        hull = Cases(judge, whole, [np.arange(len(whole.starts) - 1)], until)
        found = _decide_case(hull, 0, LinearQuery(whole, judge), options, until)
        if found.result in ("sat", "unsat"):
            return found
    return None


def _take_turns(cases: Cases, query: Query, options: Options, deadline: float) -> Verification:
    """Decide all cases in turns, sharing the time. The result is `unsat` only if every case is proved.

    The first turns are brief, so that no hard case hides an easy violation.
    """
    proved = np.zeros(len(cases.clauses), bool)
    last = Verification("unknown")
    again = list(range(len(proved)))
    undecided = last
    quick = len(proved) > 1
    hints = list(last.hints)
    risk = 0.0  # the error probability, summed over all turns, since each had its chance to mislead
    while again:
        waiting = again
        again = []
        for done, case in enumerate(waiting):
            if (left := deadline - (started := time.monotonic())) <= 0:
                return replace(last, result="timeout")
            share = left / (len(waiting) - done)
            seconds = min(left, max(SHORTEST, min(QUICK, share / 4) if quick else share))
            last = _decide_case(cases, case, query, options, started + seconds)
            interrupted = last.result == "timeout" and time.monotonic() < started + seconds / 2  # by Ctrl-C
            if last.result == "sat" or interrupted:
                return last
            proved[case] = last.result == "unsat"
            hints += last.hints
            risk += last.error_probability
            if last.result == "timeout":
                again.append(case)
            elif last.result == "unknown":
                undecided = last
        quick = False
    return replace(last, hints=tuple(hints), error_probability=risk) if proved.all() else undecided


def _decide_case(cases: Cases, case: int, query: Query, options: Options, deadline: float) -> Verification:
    """Decide one case with the engine, and replay any witness.

    `unsat` rests on an empty region, on no count that is accepted, or on the engine; and never on a margin.
    """
    if (region := cases.region(case)) is None:
        return Verification("unsat")
    for margin in (None, *query.margins):
        try:
            condition = query.condition(cases.clauses[case], region, margin, deadline)
        except Expired:
            return Verification("timeout")
        if condition is None and margin is None:
            return Verification("unsat")
        if condition is None:
            break
        timed = options.until(deadline)
        answer = find_violation(query.network, query.input_set(region.shrunk(margin or 0)), condition, timed)
        if answer.witness is not None and (found := cases.judge.witness(cases.clauses[case], region, answer.witness)):
            return replace(found, bracket=answer.bracket)
        if answer.result == "unsat" and margin is not None:
            break
        if answer.result != "sat":
            hints = tuple(in_property_terms(one, region, query.network) for one in answer.hints)
            return Verification(
                answer.result, bracket=answer.bracket, hints=hints, error_probability=answer.error_probability
            )
    return Verification("unknown", notes=("the only violations found are ties that fail their replay",))
