"""Refuting goals by semidefinite programs, the cheapest first, and each with as few crossings as should do."""

import heapq
from collections.abc import Iterable

import numpy as np

from unet_star import tuning
from unet_star.bounds.cones import Cone
from unet_star.bounds.semidefinite import Program, lower_bounds
from unet_star.properties import evidence
from unet_star.properties.goals import Shortlist
from unet_star.search.findings import Findings


def refute_by_programs(found: Findings, goals: Shortlist, offered: Iterable[tuple[int, Cone]]) -> None:
    """Refute goals by semidefinite programs, trying more crossings where a bound falls short.

    `offered` gives each goal's index in `goals`, and its cone.
    """
    cones = {place: cone for place, cone in offered if _enough(cone, 0, cone.bound)}
    queue = sorted((_enough(cone, 0, cone.bound), place) for place, cone in cones.items())
    while queue and not found.is_settled:
        is_wanted = found.is_wanted(goals)
        batch = dict[int, Program]()
        entries = 0
        while queue and entries < tuning.SDP_ENTRIES and len(batch) < len(found.open) - found.problem.aim.allowed:
            count, place = heapq.heappop(queue)
            if is_wanted[place]:
                found.clock.check()
                batch[place] = cones[place].program(count)
                entries += batch[place].rows.weights.numel()
        if not batch:
            return
        places = np.array(list(batch))
        bounds = lower_bounds(list(batch.values()), found.clock)
        found.prove(evidence.margins(goals.questions[places], goals.slots[places], np.array(bounds)))
        for (place, program), bound in zip(batch.items(), bounds, strict=True):
            if not bound > 0 and (count := _enough(cones[place], len(program), bound)):
                heapq.heappush(queue, (count, place))


def _enough(cone: Cone, tried: int, bound: float) -> int:
    """How many crossings a program should need to prove a goal, if `tried` of them gave `bound`; 0 if none will do."""
    most = len(cone.totals) - 1
    bound = max(bound, cone.bound)
    if tried >= most or not bound + cone.totals[most] - cone.totals[tried] > 0:
        return 0
    count = int(np.searchsorted(cone.totals, cone.totals[tried] - bound / tuning.SDP_GAIN))
    return min(max(count, round(tuning.SDP_GROWTH * tried), tried + 1), most)
