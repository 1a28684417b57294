"""What the seeded soundness tests prove is proved with a certificate too, and the checker confirms it."""

import numpy as np
import pytest
import torch

import unet_star
from star_check.crossings import CORNERS, PLAIN, TIGHTENING
from star_check.maps import Rejected
from star_check.network import read_network
from tests.certificates.cases import as_fields, certified, certified_case, confirmed, stored
from tests.engine.cases import options, solved
from tests.engine.conftest import either_kernels, library  # noqa: F401
from tests.engine.test_exact import RADII
from tests.onnx_ops.sketch import Sketch, run, unet
from tests.rounding import test_random_networks as random_networks
from tests.scale import cases as scale
from unet_star import Deployment, tuning
from unet_star.execution import processes


@pytest.mark.parametrize("small", [0, tuning.SMALL_NETWORK], ids=["float32", "float64"])
@pytest.mark.parametrize("seed, classes, leak", [(0, 2, None), (1, 3, None), (2, 3, 0.1)])
@pytest.mark.parametrize("parameters", [0, *RADII])
def test_the_milps_verdicts(tmp_path, monkeypatch, parameters, seed, classes, leak, small):
    monkeypatch.setattr(tuning, "SMALL_NETWORK", small)
    case, truth = solved(seed, parameters, RADII.get(parameters, 0), classes, leak)
    result = certified(tmp_path / "out", case.proto, case.image, as_fields(tmp_path, case.image, case.set))
    np.testing.assert_array_equal(result.verdicts.ravel()[truth != 3], truth[truth != 3])
    confirmed(tmp_path / "out")


@pytest.mark.parametrize("radius", [random_networks.NARROW, random_networks.WIDE])
@pytest.mark.parametrize("family", random_networks.LINEAR_OR_RELU)
def test_random_networks(tmp_path, family, radius):
    count = 0
    for seed in range(4):
        s, _ = random_networks.grown(family, seed, random_networks.LINEAR_OR_RELU)
        span, out = random_networks.random_set(s, radius), tmp_path / f"out{seed}"
        try:
            read_network(s.proto().SerializeToString(), random_networks.SHAPE)
        except Rejected as error:
            assert "cubic" in str(error)
            continue
        image = span.image.astype(np.float32)
        count += (certified(out, s.proto(), image, as_fields(tmp_path, image, span), timeout=5).verdicts < 2).sum()
        confirmed(out)
    assert count


@pytest.mark.parametrize("text", [scale.LINE, "patch corner=2,15,21 size=2 low=-2 high=2", scale.SCATTERED])
@pytest.mark.parametrize("build", [unet, scale.residual, scale.unpadded, scale.coarse])
def test_tiles(tmp_path, monkeypatch, build, text):
    scale.force_tiles(monkeypatch)
    result = certified(tmp_path, scale.sketch(build).proto(), scale.volume(), text, timeout=4)
    assert (result.verdicts == 0).mean() > 0.8 and (len(stored(tmp_path)["kind"]) or "patch" not in text)
    confirmed(tmp_path)


class Exported(torch.nn.Module):
    """Each way to pad that torch has, and a layer on the channels between two permutations."""

    def __init__(self):
        super().__init__()
        self.same = torch.nn.Conv3d(1, 3, (3, 2, 3), padding="same")
        self.reflected = torch.nn.Conv3d(3, 3, 3, padding=1, padding_mode="reflect")
        self.dense = torch.nn.Linear(3, 4)
        self.last = torch.nn.Conv3d(4, 2, 2, bias=False)

    def forward(self, x):
        x = self.reflected(self.same(-x).relu()).relu()
        x = self.dense(x.permute(0, 2, 3, 4, 1)).relu().permute(0, 4, 1, 2, 3)
        return self.last(torch.nn.functional.pad(x, (0, 1, 1, 0, 0, 1)))


@pytest.mark.filterwarnings("ignore")
def test_what_torch_exports(tmp_path):
    torch.manual_seed(1)
    image = scale.volume((4, 5, 6))
    torch.onnx.export(Exported(), (torch.tensor(image[None]),), model := tmp_path / "m.onnx", dynamo=False)
    result = certified(out := tmp_path / "out", model, image, "patch corner=1,1,1 size=2 low=-0.5 high=1")
    assert {0, 2} <= set(result.verdicts.ravel()) and len(stored(out)["kind"])
    confirmed(out)


def test_a_region(tmp_path):
    text = "patch corner=2,15,21 size=2 low=-4 high=4"
    certified(tmp_path, scale.sketch().proto(), scale.volume(), text, region="1:5,14:20,20:30")
    assert len(stored(tmp_path)["kind"])
    confirmed(tmp_path)


@pytest.mark.skipif(not processes.CAN_FORK, reason="needs fork")
def test_forks_hand_in_their_hints(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "FORK_SECONDS", 0)
    certified(tmp_path, scale.sketch().proto(), scale.volume((4, 16, 16)), "offset low=-1 high=1", workers=2)
    assert len(stored(tmp_path)["low_ends"]) > 2
    confirmed(tmp_path)


@pytest.mark.parametrize("method", ["exact", "star"])
@pytest.mark.parametrize(("classes", "labels"), [(1, "largest"), (3, "regions"), (3, "largest")])
def test_each_rule_for_labels(tmp_path, classes, labels, method):
    s = Sketch(1, 1, 4, 6, 6, seed=1)
    scores, image = unet(s, classes=classes), scale.volume((4, 6, 6))
    s.Sigmoid(s.Sub(scores, run(s.proto(), image[None])[0].mean((2, 3, 4), keepdims=True)))
    text = "patch corner=1,2,2 size=3 low=0.5 high=2.5"
    result = certified(tmp_path, s.proto(), image, text, Deployment(labels=labels), method=method)
    assert {0, 1, 2} <= set(result.verdicts.ravel()) and (len(stored(tmp_path)["kind"]) or method == "star")
    confirmed(tmp_path)


@pytest.mark.parametrize("small", [0, tuning.SMALL_NETWORK], ids=["float32", "float64"])
@pytest.mark.parametrize(
    ("parameters", "corners", "kind"), [(3, 0, TIGHTENING), (20, 0, PLAIN), (3, 64, CORNERS), (20, 64, CORNERS)]
)
@pytest.mark.usefixtures("either_kernels")
def test_each_kind_of_tree(tmp_path, monkeypatch, parameters, corners, kind, small):
    monkeypatch.setattr(tuning, "MOST_CORNER_PARAMETERS", corners)
    monkeypatch.setattr(tuning, "SMALL_NETWORK", small)
    arrays = stored(folder := certified_case(tmp_path, parameters))
    assert (np.diff(arrays["children_ends"], prepend=0)[arrays["kind"] == kind] > 1).any()
    assert 3 not in np.load(folder / "verdicts.npy") and confirmed(folder)


@pytest.mark.parametrize(
    ("inputs", "seed", "boxes"), [(1, 0, 1), (1, 0, 40), (3, 1, 1), (3, 2, 2), (3, 2, 40), (16, 3, 1), (16, 3, 2)]
)
def test_unsat(tmp_path, inputs, seed, boxes):
    """One more input is fixed. The limits lie a little beyond what samples reach."""
    s = Sketch("n", inputs + 1, seed=seed)
    hidden = s.Relu(s.Gemm(s.Relu(s.MatMul("x", s.weights(20, inputs + 1).T)), s.weights(20, 20), s.weights(20)))
    s.MatMul(hidden, s.weights(3, 20).T)
    radius = 1 / inputs
    points = np.c_[np.full(20_000, 0.1), radius * s.rng.uniform(-1.5, 1.5, (20_000, inputs)).clip(-1, 1)]
    (y,) = run(s.proto(), points.astype(np.float32))
    room, edges = 0.3 * np.ptp(y, axis=0), np.linspace(-radius, radius, boxes + 1)
    lines = [f"(declare-const X_{i} Real)" for i in range(inputs + 1)] + [
        f"(declare-const Y_{i} Real)" for i in range(3)
    ]
    sides = [f"(and (>= X_1 {low}) (<= X_1 {high}))" for low, high in zip(edges, edges[1:], strict=False)]
    formulas = ["(= X_0 0.1)", f"(or {' '.join(sides)})", *(f"(<= {-radius} X_{i})" for i in range(2, inputs + 1))]
    formulas += [f"(<= X_{i} {radius})" for i in range(2, inputs + 1)]
    middle = np.median(y[:, 1])
    both = f"(and (>= Y_1 {middle}) (>= Y_2 {y[y[:, 1] >= middle, 2].max() + room[2]}))"
    formulas.append(f"(or (<= Y_0 {y[:, 0].min() - room[0]}) {both})")
    (spec := tmp_path / "p.vnnlib").write_text("\n".join(lines + [f"(assert {one})" for one in formulas]))
    assert unet_star.verify(s.proto(), spec, options=options(), certificate=tmp_path / "out").result == "unsat"
    assert confirmed(tmp_path / "out").startswith("confirmed unsat")
