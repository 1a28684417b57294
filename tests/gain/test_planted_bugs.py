"""A bug in each step of the argument, and the test that it must fail."""

import inspect
import sys
import textwrap
from functools import partial

import pytest

from tests.gain import test_probes as norms
from tests.gain import test_sectors as sectors
from tests.gain import test_tubes as tubes
from tests.gain import test_verdicts as verdicts
from tests.gain.test_probes import frozen  # noqa: F401
from tests.gain.test_tubes import few_steps  # noqa: F401
from tests.gain.test_verdicts import proofs_only  # noqa: F401
from unet_star.gain import probes, weights
from unet_star.gain.network import LinearisedNetwork
from unet_star.gain.sectors import curve, normalise, pool, products, relu, softmax, source
from unet_star.gain.tube import Tube
from unet_star.search.by_gain.attempt import _Attempt
from unet_star.search.near_goals import NearGoals


def sector(kind):
    return partial(sectors.test_the_true_error_is_within_the_inequality_and_comes_near_it, kind=kind)


NEEDLE = partial(verdicts.test_a_needle_in_a_millionth_of_the_range_is_not_proved_away, place=0.3127, depth=1)
TRANSPOSE = partial(sectors.test_a_pass_is_the_graph_and_backward_is_the_transpose, kind="product")
HIDDEN_TOP = partial(norms.test_a_top_value_that_the_start_hardly_meets_is_never_ruled_out, count=14)
NORM = normalise.NormaliseSector
BUGS = {  # a function, some of its text, what replaces that, and a test
    "ReLU's radius": (relu.ReluSector.freeze, "self.bend / 2)", "self.bend / 3)", sector("relu")),
    "ReLU's room": (relu.ReluSector.room, "near / (1", "2 * near / (1", sector("relu")),
    "ReLU's leak": (relu.ReluSector.defects, " * self.bend", "", sector("prelu")),
    "ReLU's defect": (relu.chord_gap, "(above + below)", "(above + below) / 2", sector("leaky")),
    "a pool's radius": (
        pool.PoolSector.freeze,
        "(1 - 1 / self.count).sqrt()",
        "1 - 1 / self.count",
        sector("max pool"),
    ),
    "a pool's defect": (pool.PoolSector.defects, "-rise)", "-rise) / 2", sector("max pool")),
    "a curve's defect": (curve.CurveSector.freeze, "curvature / 8", "curvature / 16", sector("exp")),
    "ELU's kink": (curve.CurveSector.freeze, "abs(1 - layer.alpha)", "0", sector("kinked elu")),
    "a norm's scale": (NORM.freeze, "change + cube * self.length.square()", "0 * change", sector("group norm")),
    "a norm's direction": (NORM.freeze, "cube * self.length)", "0 * cube)", sector("group norm")),
    "a norm's defect": (NORM._defects, "self.root / 8", "1 / 16", sector("group norm")),
    "a product's radius": (products.ProductSector.freeze, "(left_radius)", "(0 * left_radius)", sector("product")),
    "a product's defect": (products.ProductSector.defects, "/ 4", "/ 16", sector("matmul")),
    "a Softmax's radius": (softmax.SoftmaxSector.freeze, "spread.expm1()", "spread / 20", sector("softmax")),
    "a bent input": (source.SourceSector.defects, "[self", "[0 * self", tubes.test_a_tube_holds_a_bent_line),
    "a tap's weight": (weights._scales, "radius / theta", "radius * theta", sector("relu")),
    "the transpose": (LinearisedNetwork.backward, "gradients[tensor].add_(part)", "channels_last(part)", TRANSPOSE),
    "Lanczos' recurrence": (probes.rules_out, "gain - back", "gain", HIDDEN_TOP),
    "Lanczos' start": (probes.rules_out, "share / steps[0].norm", "share", HIDDEN_TOP),
    "Lanczos' rounding": (
        probes.rules_out,
        "step.error",
        "0",
        norms.test_rounding_that_could_cancel_the_start_proves_nothing,
    ),
    "Lanczos' starts": (
        probes.certified_gain,
        "max(bound, least_gain(steps, share))",
        "least_gain(steps, share)",
        norms.test_the_largest_bound_of_all_starts_counts,
    ),
    "the union of rows": (probes.row_factor, "max(rows, 1)", "1", norms.test_the_factor_covers_all_rows_together),
    "the rows' mean": (
        probes.mean_squares,
        "True) / probes",
        "True) / (probes + 3)",
        norms.test_with_three_probes_wrong_rows_are_as_rare_as_the_formula_says,
    ),
    "stale probes": (
        Tube.certify,
        "weights, fresh",
        "weights, for_pilot",
        tubes.test_the_pilot_and_the_certificate_share_no_probe,
    ),
    "the feedback": (
        Tube._cover,
        " / math.sqrt(1 - self.gain**2)",
        "",
        tubes.test_the_radius_is_the_defect_with_its_feedback,
    ),
    "the induction": (
        Tube.sweep,
        "self._measure_allowance()",
        "pass",
        tubes.test_a_neuron_that_the_survey_saw_far_from_zero_and_that_crosses_it_gets_no_tube,
    ),
    "a step's error": (NearGoals.evidence, "clearance - error", "clearance", NEEDLE),
    "the box's error": (_Attempt.run, "alpha=tube.radius", "alpha=0", NEEDLE),
    "the slack": (
        NearGoals.of,
        "shortlist.slack",
        "0 * shortlist.slack",
        verdicts.test_a_margin_that_rounding_alone_breaks_is_not_proved,
    ),
    "a branch's constant": (
        _Attempt.run,
        "star, constant = blended(self.problem.graph, leaves)",
        "star, constant = blended(self.problem.graph, leaves); constant *= 2",
        verdicts.test_constants_after_the_branches_count_once,
    ),
}


@pytest.mark.usefixtures("always_gain")
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_fails_a_test(bug, request, monkeypatch):
    function, old, new, test = BUGS[bug]
    text, made = textwrap.dedent(inspect.getsource(function)).replace("@staticmethod", ""), {}
    assert old in text
    exec(text.replace(old, new), dict(vars(sys.modules[function.__module__])), made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)
    needed = (name for name, one in inspect.signature(test).parameters.items() if one.default is one.empty)
    fixtures = {name: request.getfixturevalue(name) for name in needed}
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        test(**fixtures)
