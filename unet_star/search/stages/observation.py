"""Real inputs, before any star. The dearer the proof looks, the more of them are tried."""

import itertools

from unet_star import tuning
from unet_star.search.falsify.pgd import pgd
from unet_star.search.falsify.sampling import members
from unet_star.search.findings import Findings


def observe(found: Findings, has_star: bool = True) -> None:
    problem, count = found.problem, found.problem.input_set.parameters
    points, inputs = members(count, tuning.MOVED_INPUTS), tuning.MOST_INPUTS
    with found.stage("observed"):
        found.falsify(itertools.islice(points, 2))
        if not problem.input_set.affine:
            found.falsify(points)
            return
        if count < tuning.FEW_TO_OBSERVE and problem.neurons < tuning.QUICK_NETWORK and count != 1:
            return
        if has_star and not found.is_settled and count < tuning.GENERATORS_FOR_AN_INPUT * tuning.MOST_INPUTS:
            inputs = min(
                (count + problem.kinks(found.unit.low, found.unit.high)) // tuning.GENERATORS_FOR_AN_INPUT, inputs
            )
        found.falsify(itertools.islice(points, min(inputs, tuning.LINE_INPUTS) if count == 1 else inputs))
        if count > 1:
            found.falsify(pgd(found, range(inputs // tuning.FIRST_PGD_STEPS), tuning.FIRST_PGD_STEPS))
