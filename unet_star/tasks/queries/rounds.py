"""Sharing the time among a property's cases, each with an input set of its own."""

import time
from dataclasses import replace

import numpy as np

from specs.vnnlib.region import Region, region_of
from unet_star.files.verification import Verification
from unet_star.options import Options
from unet_star.search import find_violation
from unet_star.tasks.queries.query import Query

QUICK, SHORTEST = 1.0, 0.1  # seconds for one case: at most in the first round, and at least in any
MARGINS = (1e-6, 1e-4, 1e-2)  # relative room to ask for, in turn, after a witness fails its replay


def decide_query(query: Query, options: Options, deadline: float) -> Verification:
    """Try each case's centre, then each case briefly, so that no hard case hides an easy violation."""
    claim, cases = query.claim, []
    for case in claim.cases():
        if time.monotonic() >= deadline:
            return Verification("timeout")
        if region := region_of(claim.input_atoms(case), claim.input_name):
            if found := _replayed(query, case, region, np.full(region.generators.shape[1], 0.5)):
                return found
            cases.append(case)

    last, undecided, quick = Verification("unsat"), None, len(cases) > 1
    while cases:
        waiting, cases = cases, []
        for done, case in enumerate(waiting):
            if (left := deadline - (started := time.monotonic())) <= 0:
                return replace(last, result="timeout")
            share = left / (len(waiting) - done)
            seconds = min(left, max(SHORTEST, min(QUICK, share / 4) if quick else share))
            last = _decide_case(query, case, options, started + seconds)
            if last.result == "sat":
                return last
            if last.result == "timeout":
                cases.append(case)
            elif last.result == "unknown":
                undecided = last
        quick = False
    return undecided or last


def _decide_case(query: Query, case: np.ndarray, options: Options, deadline: float) -> Verification:
    region = region_of(query.claim.input_atoms(case), query.claim.input_name)
    assert region
    for margin in (0.0, *MARGINS):
        if not (condition := query.condition(case, region, margin)):
            return Verification("unsat")
        inner = replace(region, limit=region.limit - margin * abs(region.matrix).sum(axis=1))
        timed = replace(options, timeout=max(deadline - time.monotonic(), 1e-3))
        answer = find_violation(query.network, query.input_set(inner), condition, timed)
        if answer.witness is not None and (found := _replayed(query, case, region, answer.witness)):
            return replace(found, bracket=answer.bracket)
        if answer.result == "unsat" and margin:
            break
        if answer.result != "sat":
            return Verification(answer.result, bracket=answer.bracket)
    return Verification("unknown", notes=("the only violations found are ties that fail their replay",))


def _replayed(query: Query, case: np.ndarray, region: Region, parameters: np.ndarray) -> Verification | None:
    for inputs in region.witnesses(parameters, query.real.precision):
        outputs = query.replay(inputs)
        if query.claim.holds(inputs, outputs, case):
            return Verification("sat", inputs, outputs, tensors=query.claim.tensors)
    return None
