"""The guarantee, on a model for which the probability of every event is known."""

from functools import reduce

import numpy as np
import pytest
from onnx import TensorProto, helper
from scipy import stats

from tests.tasks.opening import experiment_on, study_of
from unet_star import Deployment, Sampling, assess
from unet_star.results.sample import Sample, draws_for, is_pilot, pilot_in
from unet_star.study.limits import Limits
from unet_star.tasks.segmentation.assessment.conclusion import conclude
from unet_star.tasks.segmentation.assessment.design import Design

NOISE = ["gaussian-noise sigma=1"]
IMAGE = np.linspace(-5, 5, 120).reshape(4, 5, 6)


def voxelwise(*operators):
    names = ["image", *operators]
    nodes = [
        helper.make_node(operator, [source], [operator]) for source, operator in zip(names, operators, strict=False)
    ]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, *"zyx"])] for name in (names[0], names[-1])]
    graph = helper.make_graph(nodes, "voxelwise", *ends)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def true_risk(likely, envelope):
    """The logits are the image, so each voxel flips by itself, and the numbers lost and gained can be enumerated."""
    chance, size = stats.norm.sf(abs(IMAGE)), (IMAGE > 0).sum()
    lost, gained = (
        reduce(np.convolve, [[1 - p, p] for p in chance[envelope & side]], np.ones(1))
        for side in (IMAGE > 0, IMAGE < 0)
    )
    kept = size - np.arange(len(lost))[:, None]
    voxels = kept + np.arange(len(gained))
    meets = (2 * kept / (voxels + size) >= likely["dice_at_least"]) & (voxels >= likely["voxels"][0])
    meets &= voxels <= likely["voxels"][1]
    return 1 - np.prod(1 - chance[~envelope]) * (np.outer(lost, gained) * meets).sum()


@pytest.mark.parametrize("share_made", [1, 0.6])
def test_the_true_risk_passes_the_stated_one_no_more_often_than_the_confidence_allows(share_made):
    sampling, wrong = Sampling(0.1, 0.7), []
    study = study_of(voxelwise("Identity"), IMAGE)
    for seed in range(120):
        experiment = experiment_on(study, NOISE, Design(Sampling(0.1, 0.7, seed)))
        sample = Sample.empty(IMAGE.shape, study.clean.margins)
        for index in range(int(share_made * draws_for(sampling.calibration(3)))):
            sample.add(experiment.draw(index))
        report, envelope = conclude(experiment, sample)
        assert (report["risk"] == 0.1) == (report["status"] == "complete") == (share_made == 1)
        wrong.append(true_risk(report["likely"], envelope) > report["risk"])
    assert 0.03 < np.mean(wrong) <= 0.3  # the lower end shows that the bounds are not idly wide


@pytest.mark.parametrize("chances", [[0.2], [0.01, 0.14, 0.45]])
def test_limits_that_a_share_above_the_risk_breaks_pass_no_more_often_than_the_confidence_allows(chances):
    """On each scan, the one segmented voxel is lost under a known share of the noise. Their mean is the risk."""
    limits, passed = Limits(min_dice=0.5), []
    studies = [study_of(voxelwise("Identity"), np.full((1, 1, 1), stats.norm.isf(chance))) for chance in chances]
    for seed in range(150):
        designs = [Design(Sampling(0.2, 0.7, 3 * seed + n), limits, scans=len(chances)) for n in range(len(chances))]
        passed.append(
            all(passes(experiment_on(study, NOISE, one)) for study, one in zip(studies, designs, strict=True))
        )
    expected = np.prod(np.subtract(1, chances) ** designs[0].draws(1))
    assert expected <= 0.3 and abs(np.mean(passed) - expected) < 0.08


def passes(experiment):
    sample = Sample.empty((1, 1, 1), None)
    for index in range(experiment.inputs_for(1)):
        sample.add(experiment.draw(index))
    return conclude(experiment, sample)[0]["risk"] == 0.2


def test_a_fixed_limit_takes_59_draws_or_459():
    designs = (Design(Sampling(risk, 1 - risk), Limits(min_dice=0.9)) for risk in (0.05, 0.01))
    assert [design.draws(1) for design in designs] == [59, 459]


@pytest.mark.parametrize(("risk", "confidence", "scores"), [(0.01, 0.99, 1), (0.01, 0.99, 2), (0.05, 0.95, 3)])
def test_the_calibration_is_the_least_that_the_binomial_tail_allows(risk, confidence, scores):
    count = Sampling(risk, confidence).calibration(scores)
    assert stats.binom.cdf(scores - 1, count, risk) <= 1 - confidence < stats.binom.cdf(scores - 1, count - 1, risk)


def test_no_pilot_draw_is_counted_as_calibration():
    for calibration in 1, 4, 5, 662, 799, 800, 801, 5000:
        pilot = is_pilot(np.arange(draws_for(calibration)))
        assert (~pilot).sum() == calibration and pilot.sum() == pilot_in(len(pilot)) and not pilot[-1]


def test_flip_rates_are_the_true_ones():
    result = assess(voxelwise("Sigmoid"), IMAGE, NOISE)
    assert np.abs(result.flip_rate - stats.norm.sf(abs(IMAGE))).max() < 0.06
    assert true_risk(result.report["likely"], result.envelope) <= 0.01 and result.envelope.mean() < 0.95


def test_a_nan_counts_against_every_bound():
    image = np.full((2, 2, 2), 50.0)
    image[0, 0, 0] = 1  # whose root is NaN in one draw of six; all other scores are above 0, as the clean ones are
    result = assess(voxelwise("Sqrt"), image, NOISE, risk=0.1, confidence=0.9, deployment=Deployment(threshold=0))
    likely, report = result.report["likely"], result.report
    assert np.argwhere(result.envelope).tolist() == [[0, 0, 0]] and "NaN" in report["advice"][0]
    assert likely["voxels"] == [7, 8] and likely["dice_at_least"] == 14 / 15
    assert report["broken_draws"] == result.sample.times[0, 0, 0] > 0
    with pytest.raises(ValueError, match="NaN or infinity for 1 voxels of the clean image"):
        assess(voxelwise("Sqrt"), image - 2, NOISE, deployment=Deployment(threshold=0))
