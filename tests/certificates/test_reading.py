"""The checker reads models as onnxruntime does, and perturbations and properties as the verifier does."""

import ast
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest

import star_check
from specs import SpecError, perturb
from specs.families import FAMILIES
from star_check.maps import Rejected, Window
from star_check.network import read_network
from star_check.perturbations import Members
from star_check.vnnlib import read_property
from tests.onnx_ops.sketch import Sketch, run, unet

VOLUME = (1, 4, 6, 7, 8)
SOURCES = sorted(Path(star_check.__file__).parent.glob("*.py"))


def test_the_checker_is_small():
    assert sum(len(path.read_text("utf-8").splitlines()) for path in SOURCES) <= 1600


def test_no_function_of_the_checker_is_long():
    nodes = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    assert max(node.end_lineno - node.lineno for node in nodes if isinstance(node, ast.FunctionDef)) < 30


def test_the_checker_imports_only_numpy_and_onnx():
    nodes = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {"numpy", "onnx", "star_check"}


def resized(mode, rule, way, size):
    settings = {"mode": mode, "coordinate_transformation_mode": rule, "nearest_mode": way}
    return lambda s: s.Resize("x", "", *size, **settings)


MODELS = {
    "convolution": lambda s: s.conv("x", 4, 3, strides=[2, 1, 3], dilations=[1, 2, 1], pads=[0, 2, 1, 1, 0, 3]),
    "groups": lambda s: s.Conv("x", s.weights(6, 2, 1, 3, 2), group=2),
    "transposed": lambda s: s.ConvTranspose(
        "x", s.weights(4, 3, 3, 2, 3), s.weights(6), group=2, strides=[2, 3, 1], dilations=[1, 1, 2],
        pads=[1, 0, 2, 0, 1, 1], output_padding=[1, 2, 0],
    ),
    "batch norm": lambda s: s.BatchNormalization("x", *s.weights(3, 4), 1 + s.weights(4) ** 2, epsilon=0.1),
    "arithmetic": lambda s: s.Sub(2.0, s.Div(s.Sub(s.Mul(s.weights(7, 1), "x"), s.Relu("x")), s.weights(4, 1, 1, 1))),
    "broadcast": lambda s: s.Add(s.GlobalAveragePool("x"), "x"),
    "concat": lambda s: s.Concat(s.Concat("x", s.Abs("x"), "x", axis=-2), s.Concat("x", "x", "x", axis=3), axis=1),
    "slice": lambda s: s.Slice("x", [1, 6, 0], [99, 0, 1], [2, -1, 0], [2, -3, 1]),
    "dense": lambda s: s.MatMul(
        s.Gemm(s.Flatten("x"), s.weights(5, 1344), s.weights(5), transB=1, alpha=0.5, beta=2.0), s.weights(5, 3)
    ),
    "reshape": lambda s: s.conv(s.Reshape(s.Dropout("x"), [0, 8, -1, 7]), 8, 2, rank=2),
    "activations": lambda s: s.HardSigmoid(s.LeakyRelu(s.PRelu(s.Clip("x", -1.0, 0.5), s.weights(4, 1, 1, 1)))),
    "one-sided clips": lambda s: s.Add(s.Clip("x", 0.2), s.Clip("x", "", 0.1)),
    "max pool": lambda s: s.MaxPool("x", kernel_shape=[3, 2, 2], strides=[2] * 3, pads=[1, 0, 1] * 2, ceil_mode=1),
    "dilated max pool": lambda s: s.MaxPool("x", kernel_shape=[2, 3, 1], dilations=[2, 2, 1], pads=[1, 1, 0] * 2),
    **{
        f"average pool {counted}": lambda s, counted=counted: s.AveragePool(
            "x", kernel_shape=[3, 2, 3], strides=[2] * 3, pads=[1, 0, 1] * 2, ceil_mode=1, count_include_pad=counted
        )
        for counted in (0, 1)
    },
    "negation": lambda s: s.Neg(s.Relu(s.Neg("x"))),
    "channels last": lambda s: s.Transpose(
        s.Relu(s.MatMul(s.Transpose("x", perm=[0, 2, 3, 4, 1]), s.weights(4, 3))), perm=[0, 4, 3, 1, 2]
    ),
    **{
        f"{mode} padding": lambda s, mode=mode: s.Pad("x", [0, 1, 2, 0, -1, 0, 0, 1, -2, 3], 0.7, mode=mode)
        for mode in ("constant", "reflect", "edge")
    },
    **{
        way: lambda s, way=way: s.MaxPool(
            s.Conv("x", s.weights(3, 4, 2, 3, 4), strides=[1, 2, 3], auto_pad=way), kernel_shape=[2] * 3, auto_pad=way
        )
        for way in ("SAME_UPPER", "SAME_LOWER", "VALID")
    },
    "sizes from a shape": lambda s: s.Resize("x", "", "", s.Mul(s.Shape("x"), [1, 1, 2, 1, 2])),
    **{
        f"{mode} {rule} {way} {len(size)}": resized(mode, rule, way, size)
        for rule in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
        for mode, way in [("linear", "floor")]
        + [("nearest", way) for way in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]
        for size in (([1.0, 1, 2, 0.5, 1.5],), ("", [1, 4, 1, 10, 4]))
    },
}  # fmt: skip


def output_of(nodes, image):
    tensors = {0: image.reshape(nodes[0].shape).astype(float)}
    for at, node in enumerate(nodes[1:], 1):
        tensors[at] = node.dense(tensors).clip(0) if node.is_relu else node.dense(tensors) + node.bias
    return tensors[len(nodes) - 1].reshape(nodes[-1].dims)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_computes_what_onnxruntime_does(name):
    MODELS[name](s := Sketch(*VOLUME))
    image = s.rng.standard_normal(VOLUME).astype(np.float32)
    (expected,) = run(s.proto(), image)
    found = output_of(read_network(s.proto().SerializeToString()), image)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", list(MODELS)[:28])
def test_a_window_goes_where_its_dense_tensor_does(name):
    MODELS[name](s := Sketch(*VOLUME))
    nodes = read_network(s.proto().SerializeToString())
    for _ in range(8):
        origin = s.rng.integers(VOLUME[1:])
        windows = {0: Window(s.rng.standard_normal(1 + s.rng.integers(VOLUME[1:] - origin)), origin)}
        tensors = {0: windows[0].dense(VOLUME[1:])}
        for at, node in enumerate(nodes[1:], 1):
            tensors[at], window = node.dense(tensors), node.linear(windows)
            windows |= {at: window} if window.values.size else {}
            np.testing.assert_allclose(window.dense(node.shape), tensors[at], atol=1e-12)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda s: s.Tanh("x"), "Tanh 'n0'"),
        (lambda s: s.Mul("x", "x"), "Mul 'n0'"),
        (lambda s: s.Max("x", 0.0), "Max 'n0'"),
        (lambda s: s.Clip("x", s.GlobalAveragePool("x")), "Clip 'n1'"),
        (lambda s: s.Concat("x", np.ones(VOLUME), axis=1), "Concat 'n0'"),
        (lambda s: s.Concat("x", "x", axis=0), "Concat 'n0'"),
        (lambda s: s.Dropout("x", 0.5, np.array(True)), "Dropout 'n0'"),
        (
            lambda s: s.Conv("x", s.weights(1, 4, 3, 3, 3), auto_pad="SAME_UPPER", dilations=[2] * 3),
            "auto_pad=SAME_UPPER",
        ),
        (lambda s: s.Gemm(s.Flatten("x"), s.weights(1344, 2), transA=1), "transA=1"),
        (lambda s: s.Resize("x", "", [1.0, 1, 1, 2, 2], mode="cubic"), "cubic"),
        (lambda s: s.Reshape(s.conv("x", 4, 1), [1, 6, 7, 8]), "without an axis for classes"),
        (lambda s: s.Transpose("x", perm=[0, 2, 3, 4, 1]), "without an axis for classes"),
        (lambda s: s.Transpose("x", perm=[1, 0, 2, 3, 4]), "moves the batch"),
        (lambda s: s.Softmax("x", axis=2), "Softmax 'n0'"),
        (lambda s: s.Softmax(s.conv("x", 4, 1), axis=1), "over one channel"),
    ],
)
def test_what_is_not_spelt_out_is_refused_by_name(build, cause):
    build(s := Sketch(*VOLUME))
    with pytest.raises(Rejected, match=cause):
        read_network(s.proto().SerializeToString(), VOLUME[1:])


def test_a_constant_is_folded_by_the_models_opset():
    (s := Sketch(1, 2, 1, opset=11)).Add("x", s.Unsqueeze(s.Cast(s.Div([-7, 7], 2), to=1), axes=[1]))
    assert output_of(read_network(s.proto().SerializeToString()), np.zeros(2)).tolist() == [[[-3], [3]]]


def test_operands_that_were_attributes():
    (s := Sketch(1, 1, 2, opset=9)).Clip(s.Pad("x", pads=[0, 0, 1, 0, 0, 0], value=9.0), max=3.0)
    assert output_of(read_network(s.proto().SerializeToString()), np.array([1, 5])).tolist() == [[[3, 1, 3]]]


def test_a_last_step_that_keeps_the_order_is_left_out():
    scores = unet(s := Sketch(1, 1, 4, 4, 4))
    s.ArgMax(s.Softmax(scores, axis=1), axis=1)
    image = s.rng.standard_normal((1, 1, 4, 4, 4)).astype(np.float32)
    found = output_of(read_network(s.proto().SerializeToString(), (1, 4, 4, 4)), image)
    np.testing.assert_allclose(found, run(s.proto(scores), image)[0], atol=1e-5)


TEXTS = [
    "darkening threshold=1 eps=0.3",
    "darkening threshold=0.5 eps=0 channel=1",
    "patch corner=1,2,3 size=2 low=-1 high=2",
    "patch  corner = 0, 0, 1 size=2.5mm low=1 high=1.5 channel=0",
    "noise eps=0.1 channel=1",
    "offset low=-1 high=2",
    "beam-hardening low=1 high=3 slices=1,2",
    "beam-hardening low=0 high=3 slices=3",
    "ring low=-1 high=1",
    "ring low=0 high=1 radius=3mm width=2.5mm centre=2,3.5",
    "streak low=0 high=1 angle=20 count=3 width=2 through=1,4 slices=0,1",
    "field file=my field.npy low=0 high=2 then field file='b.npy' low=1 high=2 then field file=b.npy low=0 high=1",
    "gain low=-0.1 high=0.2 about=min",
    "blur sigma=1.5mm low=-0.2 high=1",
    "blur sigma=0,1,0.4 low=0 high=1 channel=0",
    "bias-field strength=0.1 order=2 zero=-3",
    "ghosting low=0 high=0.1",
    "ghosting low=0 high=0.1 axis=z shift=4mm zero=min",
    "slice-thickness mm=5 low=0 high=1",
    "slice-thickness mm=0.9 low=0 high=1",
    "anisotropy factor=2.5 axis=x low=0 high=1",
    "anisotropy factor=3 low=-1 high=1 channel=0",
    "offset low=0 high=1 then patch corner=0,0,0 size=2 low=0 high=1 then noise eps=0.1 then offset low=1 high=1",
    "offset low=0 high=1 then blur sigma=1 low=0 high=1",
    "offset low=2 high=2 then gain low=0 high=1 then darkening threshold=1 eps=0.5",
]


def test_every_provable_family_is_tried():
    assert {text.split()[0] for text in TEXTS} == {word for word, one in FAMILIES.items() if not one.unprovable} - {
        "gamma"
    }


def both_sets(text):
    rng, spacing = np.random.default_rng(0), (2.0, 1.25, 1.0)
    image, fields = rng.standard_normal((2, 4, 7, 8), np.float32), [rng.random((7, 1)), rng.random((2, 4, 7, 8))]
    theirs = perturb(image, text.split(" then "), spacing, lambda name: fields[name == "b.npy"])
    return theirs, Members(image, text.split(" then "), spacing, fields), rng.random(theirs.parameters)


@pytest.mark.parametrize("text", TEXTS)
def test_a_set_has_the_verifiers_members(text):
    theirs, ours, point = both_sets(text)
    centre, error, moves = ours.enclose(point / 2, point)
    member = centre + sum(move.dense(centre.shape) for move in moves.values())
    assert error.max() < 1e-11 and (abs(member - theirs.realise(point)) <= 2 * error).all()
    assert (abs(member - ours.clean)[~ours.is_touched] < 1e-12).all()


@pytest.mark.parametrize("last", ["gain low=0 high=0.5", "blur sigma=1 low=-1 high=0", "bias-field strength=0.2"])
def test_a_product_of_parameters_is_held_by_the_error(last):
    theirs, ours, point = both_sets(f"beam-hardening low=0 high=1 then gain low=0 high=1 then {last}")
    centre, error, _ = ours.enclose(point, point)
    assert 1e-3 < abs(centre - theirs.realise(point)).max() <= error.min()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("offset low=-500 high=5 low=-5", "low is given twice"),
        ("offset low=-5 high=5 times=100", "times is not known"),
        ("offset low=-5 high=5 slices=0", "slices is not known"),
        ("offset low=-5", "high is missing"),
        ("offset low=5 high=-5", "high is out of range"),
        ("offset low=0 high=1 2", "expected key=value"),
        ("offset low=0 high=1_0", "high cannot be read"),
        ("offset low=0 high=5mm", "high cannot be read"),
        ("offset low=0 high=nan", "high cannot be read"),
        ("offset low=0 high=1e31", "high is out of range"),
        ("offset low=0 high=1 channel=2", "channel is out of range"),
        ("offset low=0 high=1 channel=0.5", "channel is out of range"),
        ("noise eps=-1", "eps is out of range"),
        ("beam-hardening low=0 high=1 slices=2,1", "slices is out of range"),
        ("beam-hardening low=0 high=1 slices=0,4", "slices is out of range"),
        ("patch corner=3,0,0 size=2 low=0 high=1", "reach outside"),
        ("patch corner=0,0 size=2 low=0 high=1", "corner cannot be read"),
        ("patch corner=0,0,0 size=1.5 low=0 high=1", "size is not a whole number"),
        ("blur sigma=1,1mm,1 low=0 high=1", "mixes units"),
        ("blur sigma=1e9 low=0 high=1", "sigma is out of range"),
        ("bias-field strength=0.1 order=0", "order is out of range"),
        ("streak low=0 high=1 count=1e9", "count is out of range"),
        ("ring low=0 high=1 width=0.1", "width is out of range"),
        ("ring low=0 high=1 radius=99", "outside the image"),
        ("ghosting low=0 high=1 axis=zy", "axis is out of range"),
        ("ghosting low=0 high=1 shift=7", "shift is out of range"),
    ],
)
def test_a_text_that_the_verifier_refuses_is_refused(text, cause):
    image, spacing = np.ones((2, 4, 7, 8), np.float32), (2.0, 1.25, 1.0)
    with pytest.raises(SpecError):
        perturb(image, [text], spacing)
    with pytest.raises(Rejected, match=cause):
        Members(image, [text], spacing, [])


@pytest.mark.parametrize(
    "text", ["(<= Y_0 1)", "(assert (<= Y_0 1)", "(assert (<= Y_0 1)))", "(assert (or))", "(" * 999, "(assert \x1d)"]
)
def test_a_malformed_property_is_refused(text):
    with pytest.raises(Rejected, match="^the property[ -~]*$"):
        list(read_property(text, 2, 2))


def test_a_propertys_clauses_hold_where_it_does():
    text = """(declare-const X_0 Real) ; (assert (<= X_0 0))
    (assert (and (>= X_0 (- 1)) (< -1 X_1) (<= X_1 1e0) (> 2 X_0)))
    (assert (or (and (<= X_0 0) (>= Y_0 Y_1)) (and (>= X_0 1) (or (= Y_1 1) (<= Y_0 -1))) (>= X_1 5)))"""
    clauses = list(read_property(text, 2, 2))
    for a, b, c, d in itertools.product(np.arange(-2, 3), repeat=4):
        expected = -1 <= a <= 2 and -1 <= b <= 1 and ((a <= 0 and c >= d) or (a >= 1 and (d == 1 or c <= -1)))
        inside = [atoms for (low, high), atoms in clauses if (low <= (a, b)).all() and (high >= (a, b)).all()]
        y = [c, d, 0]
        assert expected == any(all(y[i] - y[j] <= limit for _, i, j, limit in atoms) for atoms in inside)


@pytest.mark.parametrize(
    "term", ["(<= X_0 X_1)", "(<= X_0 Y_0)", "(<= (+ Y_0 Y_1) 1)", "(not (<= Y_0 1))", "(<= Y_2 1)"]
)
def test_any_other_term_is_refused(term):
    with pytest.raises(Rejected, match="out of scope"):
        list(read_property(f"(assert {term})", 2, 2))
