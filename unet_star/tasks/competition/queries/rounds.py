"""Sharing the time among a property's cases, each with an input set of its own."""

import time
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnx_ops.errors import UnsupportedError
from specs import SpecError
from specs.vnnlib.merging import merged
from specs.vnnlib.region import region_of
from unet_star.files.competition.verification import Verification
from unet_star.options import Options
from unet_star.search import find_violation
from unet_star.tasks.competition.queries.judge import Judge
from unet_star.tasks.competition.queries.query import LinearQuery, Query, open_query

QUICK, SHORTEST = 1.0, 0.1  # seconds for one case: at most in the first round, and at least in any
MANY = 32  # cases, past which they are first tried as one
SAMPLES = 1000  # of each case, where no proof is possible
MARGINS = (1e-6, 1e-4, 1e-2)  # relative room to ask for, in turn, after a witness fails its replay


def decide_property(judge: Judge, options: Options, deadline: float) -> Verification:
    cases = judge.claim.cases()
    try:
        query = open_query(judge)
    except UnsupportedError as error:  # the model runs, so it can still be caught out
        found, _ = _sample(judge, cases, SAMPLES, deadline)
        return found or Verification("unknown", notes=(f"no proof was tried: {error}",))
    if len(cases) > MANY and isinstance(query, LinearQuery) and (found := _all_at_once(judge, options, deadline)):
        return found
    found, cases = _sample(judge, cases, 1, deadline)
    return found or _take_turns(judge, query, cases, options, deadline)


def _all_at_once(judge: Judge, options: Options, deadline: float) -> Verification | None:
    """Spend up to a third of the time on the hull of all cases."""
    if not (whole := merged(judge.claim)):
        return None
    with suppress(SpecError, UnsupportedError):  # the hull may be unbounded where no case is
        case, now = np.arange(len(whole.starts) - 1), time.monotonic()
        found = _decide_case(judge, LinearQuery(whole, judge), case, options, now + (deadline - now) / 3)
        if found.result in ("sat", "unsat"):
            return found
    return None


def _sample(
    judge: Judge, cases: list[np.ndarray], count: int, deadline: float
) -> tuple[Verification | None, list[np.ndarray]]:
    """Replay each case's centre, then its corners and inner points at random. Also lists the cases with any input."""
    claim, inhabited, random = judge.claim, [], np.random.default_rng(0)
    for case in cases:
        if time.monotonic() >= deadline:
            return Verification("timeout"), []
        if not (region := region_of(claim.input_atoms(case), claim.input_name)):
            continue
        inhabited.append(case)
        for i in range(count):
            point = random.random(region.generators.shape[1]) if i else np.full(region.generators.shape[1], 0.5)
            if found := judge.witness(case, region, point.round() if i % 2 else point):
                return found, []
            if time.monotonic() >= deadline:
                break
    return None, inhabited


def _take_turns(judge: Judge, query: Query, cases: list[np.ndarray], options: Options, deadline: float) -> Verification:
    """The first turns are brief, so that no hard case hides an easy violation."""
    last, undecided, quick = Verification("unsat"), None, len(cases) > 1
    while cases:
        waiting, cases = cases, []
        for done, case in enumerate(waiting):
            if (left := deadline - (started := time.monotonic())) <= 0:
                return replace(last, result="timeout")
            share = left / (len(waiting) - done)
            seconds = min(left, max(SHORTEST, min(QUICK, share / 4) if quick else share))
            last = _decide_case(judge, query, case, options, started + seconds)
            interrupted = last.result == "timeout" and time.monotonic() < started + seconds / 2  # by Ctrl-C
            if last.result == "sat" or interrupted:
                return last
            if last.result == "timeout":
                cases.append(case)
            elif last.result == "unknown":
                undecided = last
        quick = False
    return undecided or last


def _decide_case(judge: Judge, query: Query, case: np.ndarray, options: Options, deadline: float) -> Verification:
    region = region_of(query.claim.input_atoms(case), query.claim.input_name)
    for margin in (0.0, *MARGINS):
        if not region or not (condition := query.condition(case, region, margin)):
            return Verification("unsat")
        inner = replace(region, limit=region.limit - margin * abs(region.matrix).sum(axis=1))
        timed = replace(options, timeout=max(deadline - time.monotonic(), 1e-3))
        answer = find_violation(query.network, query.input_set(inner), condition, timed)
        if answer.witness is not None and (found := judge.witness(case, region, answer.witness)):
            return replace(found, bracket=answer.bracket)
        if answer.result == "unsat" and margin:
            break
        if answer.result != "sat":
            return Verification(answer.result, bracket=answer.bracket)
    return Verification("unknown", notes=("the only violations found are ties that fail their replay",))
