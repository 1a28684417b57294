"""Each layer kind's inequality, `|w|² <= |u|² + |d|²`, against the layer itself in float64."""

import numpy as np
import pytest
import torch

from onnx_ops import layers, load_model
from onnx_ops.evaluate import apply_layer, evaluate
from onnx_ops.graph import Graph
from tests.gain.cases import KINDS, SHAPE, dot, linearised, needs_positive, sandwich, straight, with_layer
from tests.onnx_ops.sketch import Sketch
from unet_star.gain.kernels import Kernel, channels_last
from unet_star.gain.network import Knot
from unet_star.gain.probes import gaussian
from unet_star.gain.sectors.curve import derivative_ranges
from unet_star.gain.sectors.normalise import CASCADE, NormaliseSector
from unet_star.gain.sectors.pool import PoolSector
from unet_star.gain.weights import PortScales


class Trial:
    """One sector after two passes, frozen with some pads."""

    def __init__(self, kind, random):
        self.random, self.graph = random, with_layer(Graph(SHAPE, ()), kind)
        (self.sector,) = linearised(self.graph, straight(0, 1)).sectors.values()
        # Often a single entry moves, so that no other's spare room hides its excess.
        self.moves = torch.tensor(random.random((1, *SHAPE)) < random.choice([0.15, 1]))
        centres = [self.noise(random.choice([0.05, 1])) + 6 * needs_positive(kind) for _ in self.sector.node.inputs]
        width = random.choice([1e-4, 0.02, 0.1]) * (1 + 5 * ("norm" not in kind)) * centres[0].std()
        self.ends = [centres, [x + width * self.direction(x) for x in centres]]
        self.passes()
        self.sector.freeze(None, 0)
        pad = random.choice([1e-4, 0.02, 0.1]) * (1 + 5 * ("norm" not in kind))
        self.sector.freeze([torch.full_like(room, pad) for room in self.sector.room()], 0)
        self.knots = self.passes()
        seeds = (channels_last(entry.view(1, *SHAPE)) for entry in torch.eye(8, dtype=torch.float64))
        self.columns = [self.sector.read_back(seed) for seed in seeds]

    def passes(self):
        return [Knot(0, None, {self.sector: self.sector.visit(self.copies(end))[1]}) for end in self.ends]

    def noise(self, size):
        return size * torch.tensor(self.random.standard_normal((1, *SHAPE)))

    def direction(self, x):
        """Any, or along or across a tensor, which a normalisation tells apart."""
        noise, along = self.noise(1), (x - x.mean()) / x.std()
        across = noise - noise.mean() - along * (noise * along).sum() / along.square().sum()
        return [noise * self.moves, noise * self.moves, along, across][self.random.integers(4)]

    def copies(self, tensors):
        return [channels_last(x).clone() for x in tensors]

    def layer(self, inputs):
        if isinstance(self.sector, PoolSector):
            return evaluate(self.graph, inputs[0])
        return apply_layer(self.sector.node.layer, inputs, SHAPE)

    def errors(self):
        """Zero, or as large as the room allows."""
        errors = [self.direction(x) for x in self.ends[0]]
        squares = self.sector.squares(self.sector.read(self.copies(errors))[0])
        pairs = zip(self.sector.room(), squares, strict=True)
        most = min(float((room / square.sqrt()).nan_to_num(9, 9).min()) for room, square in pairs)
        return [error * min(most, 1) * self.random.choice([0, 0.01, 1, -1]) for error in errors]

    def tightest(self, taps, share):
        """Weights in proportion to the parts, at which Cauchy and Schwarz give least away."""
        defects = self.sector.defects(*(knot.samples[self.sector] for knot in self.knots))
        slopes = [taps[one.tap].norm() for one in self.sector.slopes]
        pairs = zip(defects, self.sector.expected, strict=True)
        own = [(share < 1) * defect.sum() / (one.size * (defect > 0)).sum() for defect, one in pairs]
        factors = np.nan_to_num(np.array(slopes + own))
        return PortScales({self.sector: factors + 1e-6 * factors.max() + 1e-20})

    def excess(self):
        """The least `|w|²` that explains the output's true error, over its bound."""
        share, errors = self.random.choice([0.5, 1, self.random.random()]), self.errors()
        inputs = [torch.lerp(a, b, share) + error for a, b, error in zip(*self.ends, errors, strict=True)]
        true = self.layer(inputs) - torch.lerp(*map(self.layer, self.ends), share)
        read, taps = self.sector.read(self.copies(errors))
        weights = self.tightest(taps, share)
        scales = weights.scales[self.sector]
        scaled = [tap * scale for tap, scale in zip(taps, scales.taps, strict=True)]
        matrix = torch.stack(
            [
                torch.cat([(part * scale).flatten() for part, scale in zip(parts, scales.ports, strict=True)])
                for parts in self.columns
            ]
        )
        bound = dot(scaled, scaled) + weights.defect(*self.knots) ** 2 * (share < 1)
        rest = (true - self.sector.write(read, [torch.zeros_like(port) for port in self.sector.ports])).flatten()
        rest = rest * (rest.abs() > 1e-13)
        ports = torch.linalg.pinv(matrix, rtol=1e-11) @ rest
        torch.testing.assert_close(matrix @ ports, rest, atol=1e-11, rtol=1e-6)
        return float(ports @ ports) / (bound + 1e-30)


@pytest.mark.parametrize("kind", KINDS)
def test_the_true_error_is_within_the_inequality_and_comes_near_it(kind):
    random, largest = np.random.default_rng(1), 0
    for _ in range(60 if "norm" in kind else 25):
        trial = Trial(kind, random)
        largest = max(largest, *(trial.excess() for _ in range(4)))
    assert 0.02 < largest <= 1 + 1e-6


@pytest.mark.parametrize(
    "kind", [kind for kind, layer in KINDS.items() if isinstance(layer, layers.Curve | layers.Wave)]
)
def test_slopes_and_curvature_stay_in_their_ranges(kind):
    random = np.random.default_rng(0)
    lower = torch.tensor(random.uniform(-4, 3, 500))
    upper = lower + torch.tensor(random.uniform(0.01, 1.5, 500))
    least, most, curvature = derivative_ranges(KINDS[kind], lower, upper)
    points = torch.lerp(lower, upper, torch.linspace(0, 1, 41, dtype=torch.float64)[:, None])
    step = (upper - lower) / 40
    slopes = apply_layer(KINDS[kind], [points], SHAPE).diff(dim=0) / step
    assert ((least - 1e-9 <= slopes) & (slopes <= most + 1e-9)).all()
    is_smooth = (lower > 0) | (upper < 0) | (kind != "kinked elu")
    assert ((slopes.diff(dim=0) / step).abs() <= curvature + 1e-6)[:, is_smooth].all()


def geometries():
    sketch = Sketch(1, 2, 6, 7, 8)
    x = sketch.Conv(
        sketch.Tanh("x"), sketch.weights(4, 1, 3, 2, 3), group=2, pads=[1, 0, 2, 2, 1, 0], strides=[2, 1, 3]
    )
    x = sketch.MaxPool(sketch.Relu(x), kernel_shape=[3, 3, 2], pads=[1, 1, 0, 1, 1, 0], strides=[2, 2, 1])
    x = sketch.ConvTranspose(x, sketch.weights(4, 3, 3, 2, 4), strides=[2, 3, 2], pads=[1, 0, 2, 0, 1, 1], group=2)
    x = sketch.Conv(sketch.Concat(x, sketch.Sigmoid(x), axis=1), sketch.weights(2, 12, 1, 3, 1), dilations=[1, 2, 1])
    x = sketch.Resize(sketch.Mul(x, x), "", np.array([1, 1, 2, 1.5, 2], np.float32), mode="linear")
    sketch.Tanh(sketch.Transpose(sketch.Add(x, x), perm=[0, 3, 2, 1, 4]))
    return load_model(sketch.proto()).lowered((2, 6, 7, 8)).graph


@pytest.mark.parametrize("kind", [*KINDS, "geometries"])
def test_a_pass_is_the_graph_and_backward_is_the_transpose(kind):
    graph, random = geometries() if kind == "geometries" else sandwich(kind, 0), np.random.default_rng(0)
    line = straight(0, 0.05, graph.input_shape, torch.float32)
    network = linearised(graph, line)
    for at in 0.5, 0, 1:
        torch.testing.assert_close(network.run(at).output, evaluate(graph, line.image(at)), atol=1e-4, rtol=1e-4)
    for sector in network.sectors.values():
        sector.freeze(None, 0.1)
        sector.freeze([torch.full_like(room, 0.02) for room in sector.room()], 0.1)
    ports = {sector: [gaussian(like, random) for like in sector.ports] for sector in network.sectors.values()}
    seeds, sums = {}, [0.0, 0.0]

    def watch(sector, errors, taps):
        seeds[sector] = [gaussian(tap, random) for tap in taps]
        sums[0] += dot(seeds[sector], taps)

    def watch_back(sector, gradients):
        sums[1] += dot(ports[sector], gradients)

    out = network.forward(lambda sector: [part.clone() for part in ports[sector]], watch)
    seed = gaussian(out, random)
    sums[0] += dot([seed], [out])
    network.backward(seeds.get, watch_back, seed)
    assert sums[0] == pytest.approx(sums[1], rel=1e-3)


@pytest.mark.parametrize("pad", [-2, 0, 1, 4])
@pytest.mark.parametrize("length", [3, 7, 12])
def test_a_transposed_convolution_may_be_cropped_or_padded_on_either_side(pad, length):
    random = np.random.default_rng(0)
    layer = layers.ConvTranspose(random.normal(size=(2, 3, 1, 1, 3)), random.normal(size=3), (1, 1, 2), pad=(0, 0, pad))
    x = torch.tensor(random.normal(size=(2, 2, 1, 2, 4)), dtype=torch.float32)
    kernel = Kernel(layer, (2, 1, 2, 4), (3, 1, 2, length), x)
    torch.testing.assert_close(kernel.value(channels_last(x)), apply_layer(layer, [x], kernel.shape))


def test_a_normalisation_adds_equal_terms_without_the_error_of_one_long_sum():
    x = channels_last(torch.full((1, 8, 64, 64, 64), 0.1))
    mean = NormaliseSector._sum(x.unflatten(1, (8, 1))) / 64**3
    assert (mean / x[0, 0, 0, 0, 0] - 1).abs().max() < sum(CASCADE) / 4 * 2.0**-24
