"""The slack for nnU-Net's float16 sums, against nnU-Net's own predictor."""

from functools import reduce
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from onnx_ops import Model, UnsupportedError
from onnx_ops.proto.assembly import INPUT, Assembly
from onnx_ops.proto.half_sums import MARK, weighted_term
from tests.onnx_ops.sketch import Sketch
from tests.rounding.cases import needs, slack_at
from unet_star.errors import NoEnclosure

inference = pytest.importorskip("nnunetv2.inference.predict_from_raw_data")
WINDOW, SIZE = (8, 8, 8), (13, 8, 15)


def in_nnunet(image, kernels):
    """The blended logits, with one convolution for each fold."""
    predictor = inference.nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.network = torch.nn.Conv3d(1, 2, 3, padding=1, bias=False)
    predictor.list_of_parameters = [{"weight": torch.tensor(kernel)} for kernel in kernels]
    predictor.configuration_manager = SimpleNamespace(patch_size=WINDOW)
    predictor.label_manager = SimpleNamespace(num_segmentation_heads=2)
    return predictor.predict_logits_from_preprocessed_data(torch.tensor(image)).float().numpy()


def marked(kernels):
    graph = Assembly("blend", Sketch(1).proto("x").opset_import, np.float32)
    starts = inference.compute_steps_for_sliding_window(SIZE, WINDOW, 0.5)
    bell = inference.compute_gaussian(WINDOW, 1 / 8, 10, device=torch.device("cpu")).numpy()
    total, terms = np.zeros(SIZE, np.float16), []
    for corner in product(*starts):
        total[tuple(map(slice, corner, np.add(corner, WINDOW)))] += bell
    for corner in product(*starts):
        window = graph.crop(INPUT, corner, WINDOW)
        folds = [graph.node("Conv", window, graph.constant(kernel), pads=[1] * 6) for kernel in kernels]
        term = weighted_term(graph, folds, graph.constant(bell), starts, corner, WINDOW, float(total.max()))
        terms.append(graph.pad(term, np.array(corner), np.subtract(SIZE, WINDOW) - corner))
    scores = graph.node("Div", reduce(lambda a, b: graph.node("Add", a, b), terms), graph.constant(total))
    return Model(graph.finish((1, *SIZE), scores, (2, *SIZE), 8)).segmenter((1, *SIZE))


def scene(scale, folds):
    """A second fold nearly cancels the first."""
    rng = np.random.default_rng(0)
    kernel = rng.normal(0, 0.2, (2, 1, 3, 3, 3))
    kernels = np.float32([kernel, -0.99 * kernel][:folds])
    return np.float32(rng.normal(0, scale, (1, *SIZE))), kernels


@pytest.mark.parametrize("folds", [1, 2])
@pytest.mark.parametrize("name", ["HALF_ROUNDOFF", "HALF_UNDERFLOW"])
def test_the_slack_covers_the_predictor(monkeypatch, name, folds):
    image, kernels = scene(10, folds)
    network = marked(kernels)
    error = np.abs(in_nnunet(image, kernels) - network.run(image))
    needs(monkeypatch, name, lambda: (error <= slack_at(network, image)).all())


def test_the_slack_is_close_to_the_error():
    image, kernels = scene(1, 1)
    network = marked(kernels)
    slack, error = slack_at(network, image), np.abs(in_nnunet(image, kernels) - network.run(image))
    assert np.median(slack) < 0.004 and (error / slack).max() > 0.9


def test_sums_that_may_overflow_get_no_proof():
    image, kernels = scene(5000, 1)
    with pytest.raises(RuntimeError, match="inf"):
        in_nnunet(image, kernels)
    with pytest.raises(NoEnclosure, match="overflow"):
        slack_at(marked(kernels), image)


@pytest.mark.parametrize("roundings", ["[[[-1],[1],[1]]]", "[[[1,1,1],[1],[1]]]", "[[1]]", "7", "[" * 9999])
def test_a_malformed_mark_is_refused(roundings):
    s = Sketch(1, 1, 2, 2, 2)
    s.Identity("x", doc_string=f'{MARK}{{"roundings": {roundings}, "underflows": 0, "stretch": 0}}')
    with pytest.raises(UnsupportedError):
        s.model().function()
