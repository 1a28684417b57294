"""Seeded tiny networks and input sets."""

from functools import cache

import numpy as np
from scipy import sparse

from onnx_ops import load_model
from specs.input_set import Enclosure, Fields, InputSet
from tests.engine.milp import Program
from tests.onnx_ops.sketch import Sketch, run
from unet_star.options import Options
from unet_star.search import decide_voxels
from unet_star.search.findings import Findings
from unet_star.search.outcomes import Verdict

SHAPE = (1, 2, 4, 4)


class Span(InputSet):
    """`image + v @ generators` for `v` in `[-1, 1]` with `matrix @ v <= limit`."""

    def __init__(self, image, generators, matrix=None, limit=None):
        self.image, self.generators, self.matrix, self.limit = image, generators, matrix, limit
        self.shape, self.parameters = image.shape, len(generators)

    def realise(self, point):
        return self.image + np.tensordot(2 * point - 1, self.generators, 1)

    def enclose(self, low, high):
        anchor, terms = self.realise((low + high) / 2), (Fields((self.generators.T * (high - low)).T),)
        if self.matrix is None:
            return Enclosure(anchor, terms)
        limit = self.limit - self.matrix @ (low + high - 1)
        return Enclosure(anchor, terms, sparse.csr_array(self.matrix * (high - low)), limit)


def options(**choices):
    return Options(**{"workers": 1, "device": "cpu", "timeout": 60} | choices)


def settings(**choices):
    """The algorithm and the resources, as a problem or a scan takes them."""
    chosen = options(**choices)
    return chosen.algorithm, chosen.resources


class Case:
    """A U-Net whose classes are about equally common, and a set that moves each voxel by about `radius`."""

    def __init__(self, seed, parameters, radius, classes=2, leak=None, shape=SHAPE):
        sketch = Sketch(1, *shape, seed=seed)
        rng = sketch.rng
        relu = sketch.Relu if leak is None else lambda x: sketch.LeakyRelu(x, alpha=leak)
        skip = relu(sketch.conv("x", shape[0], 2))
        low = relu(sketch.conv(skip, 2, 3, strides=[2, 2, 2]))
        up = sketch.ConvTranspose(low, sketch.weights(3, 2, 2, 2, 2), sketch.weights(2), strides=[2, 2, 2])
        last = sketch.Conv(sketch.Concat(skip, up, axis=1), sketch.weights(3, 4, 3, 3, 3), pads=[1] * 6)
        scores = sketch.Conv(relu(last), sketch.weights(classes, 3, 1, 1, 1))
        self.image = rng.standard_normal(shape).astype(np.float32)
        (clean,) = run(sketch.proto(), self.image[None])
        sketch.Add(scores, -clean.mean((2, 3, 4), keepdims=True))
        self.proto = sketch.proto()
        self.network = load_model(self.proto).segmenter(shape)
        generators = rng.standard_normal((parameters, *shape)) * (
            rng.random((parameters, *shape)) < 2 / max(parameters, 1)
        )
        # The clean image lies outside the set, so that some voxels are misclassified.
        centre = self.image + 0.25 * rng.standard_normal(shape)
        self.set = Span(centre, radius * generators / max(min(parameters, 2), 1))

    def decide(self, **choices):
        return decide_voxels(self.network, self.image, self.set, options(**choices))


@cache
def solved(*arguments):
    """A case and the MILP's flat verdicts."""
    case = Case(*arguments)
    return case, Program(case.proto, case.set).verdicts(case.network.segment(case.image)[0])


def corners_and_samples(rng, variables, count=24):
    """`[2 * count, variables]` in `[-1, 1]`."""
    return np.concatenate([rng.choice([-1.0, 1.0], (count, variables)), rng.uniform(-1, 1, (count, variables))])


def assert_sound(case, result, truth):
    """No verdict contradicts `truth`, and each witness flips its voxels. A partial search may say unstable for lost."""
    verdicts = result.verdicts.ravel()
    both = (verdicts != Verdict.UNKNOWN) & (truth != Verdict.UNKNOWN)
    np.testing.assert_array_equal((verdicts == Verdict.ROBUST)[both], (truth == Verdict.ROBUST)[both])
    assert not ((verdicts == Verdict.MISCLASSIFIED) & (truth == Verdict.UNSTABLE)).any()
    assert (result.witness_of[np.isin(result.verdicts, [Verdict.UNSTABLE, Verdict.MISCLASSIFIED])] >= 0).all()
    for index, point in enumerate(result.witnesses):
        assert ((point >= 0) & (point <= 1)).all()
        (scores,) = run(case.proto, case.set.realise(point).astype(np.float32)[None])
        assert (scores[0].argmax(0) != result.labels)[result.witness_of == index].all()


def assert_exact(case, result, truth):
    assert_sound(case, result, truth)
    called = truth != Verdict.UNKNOWN
    assert result.status == "complete" and called.mean() > 0.9
    np.testing.assert_array_equal(result.verdicts.ravel()[called], truth[called])


def without_witnesses(monkeypatch):
    """A witness that comes first would hide a wrong proof of the same voxel."""
    monkeypatch.setattr(Findings, "falsify", lambda *_: None)
