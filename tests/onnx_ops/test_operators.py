"""Each operator against onnxruntime, with seeded random attributes."""

import numpy as np
import pytest

from tests.onnx_ops.sketch import Sketch, agree, kinds

SEEDS = range(30)


def ints(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def random_image(seed, channels, **options):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 4))
    return Sketch(1, channels, *ints(rng, 5, 8, rank), seed=seed, **options), rng, rank


def random_padding(rng, kernel):
    if rng.random() < 0.4:
        return {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    pads = [int(rng.integers(size)) for size in kernel * 2]
    return {"pads": pads, "dilations": ints(rng, 1, 2, len(kernel))}


@pytest.mark.parametrize("seed", SEEDS)
def test_conv(seed):
    s, rng, rank = random_image(seed, 4)
    kernel, group = ints(rng, 1, 3, rank), int(rng.choice([1, 2, 4]))
    weights = [s.weights(8, 4 // group, *kernel), s.weights(8)][: 1 + seed % 2]
    s.Conv("x", *weights, group=group, strides=ints(rng, 1, 3, rank), **random_padding(rng, kernel))
    assert kinds(agree(s)) == ["Conv"]


@pytest.mark.parametrize("seed", SEEDS)
def test_conv_transpose(seed):
    s, rng, rank = random_image(seed, 4)
    kernel, strides, group = ints(rng, 1, 4, rank), ints(rng, 1, 3, rank), int(rng.choice([1, 2]))
    extra = [int(rng.integers(stride)) for stride in strides]
    attributes = random_padding(rng, kernel) | {"output_padding": extra}
    if seed % 4 == 0:
        full = (np.array(s.inputs["x"][2:]) - 1) * strides + kernel
        attributes = {"output_shape": (full - ints(rng, 0, 3, rank) + np.array(extra)).tolist()}
    s.ConvTranspose("x", s.weights(4, 3, *kernel), s.weights(3 * group), group=group, strides=strides, **attributes)
    assert kinds(agree(s)) == ["ConvTranspose"]


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("seed", SEEDS)
def test_pool(kind, seed):
    s, rng, rank = random_image(seed, 2, opset=19)
    kernel = ints(rng, 1, 3, rank)
    attributes = random_padding(rng, kernel)
    strides = [int(rng.integers(1, (size if "auto_pad" in attributes else 3) + 1)) for size in kernel]
    attributes |= {"count_include_pad": int(rng.integers(2))} if kind == "AveragePool" else {}
    getattr(s, kind)(s.Sub("x", 3.0), kernel_shape=kernel, strides=strides, ceil_mode=seed % 2, **attributes)
    agree(s)


COORDINATES = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"]


@pytest.mark.parametrize("coordinates", [*COORDINATES, "tf_half_pixel_for_nn", "tf_crop_and_resize"])
@pytest.mark.parametrize("seed", SEEDS[:12])
def test_resize(coordinates, seed):
    rng = np.random.default_rng(seed)
    mode = "nearest" if coordinates == "tf_half_pixel_for_nn" else ["nearest", "linear", "cubic"][seed % 3]
    rank = 2 if mode == "cubic" else int(rng.integers(2, 4))
    s = Sketch(1, 2, *ints(rng, 2, 7, rank), opset=11 if coordinates == "tf_half_pixel_for_nn" else 19, seed=seed)
    roi = [0, 0, *rng.uniform(-0.2, 0.3, rank), 1, 1, *rng.uniform(0.7, 1.2, rank)]
    crops = coordinates == "tf_crop_and_resize"
    by_size = crops or rng.random() < 0.5
    size = (np.zeros(0), [1, 2, *ints(rng, 1, 12, rank)])
    scale = ([1.0, 1.0, *rng.choice([0.5, 0.75, 1, 1.1, 1.5, 2, 3], rank)],)
    s.Resize(
        "x",
        roi if crops else np.zeros(0),
        *(size if by_size else scale),
        mode=mode,
        coordinate_transformation_mode=coordinates,
        nearest_mode=str(rng.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])),
        exclude_outside=int(mode == "cubic" and seed % 2),
        extrapolation_value=0.5,
    )
    agree(s)


@pytest.mark.parametrize("kind, opset", [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_resize(kind, opset, mode):
    s = Sketch(1, 2, 5, 7, opset=opset)
    getattr(s, kind)("x", [1.0, 1.0, 2.5, 2.0 if kind == "Upsample" else 0.6], mode=mode)
    agree(s)


def shuffle(s, x, shape):
    """One random step that moves values, and the shape after it."""
    rng, axis = s.rng, int(s.rng.integers(len(shape)))
    shape, choice = list(shape), rng.integers(9)
    if choice == 0:
        order = rng.permutation(len(shape)).tolist()
        return s.Transpose(x, perm=order), [shape[a] for a in order]
    if choice == 1:
        rest, shape = int(np.prod(shape)), []
        for _ in range(rng.integers(5)):
            shape.append(int(rng.choice([n for n in range(1, 7) if rest % n == 0])))
            rest //= shape[-1]
        return s.Reshape(x, [*shape, -1]), [*shape, rest]
    if choice == 2:
        return s.Add(s.Mul(x, s.weights(*[n if rng.random() < 0.5 else 1 for n in shape[axis:]])), x), shape
    if choice == 3:
        return s.Max(s.ReduceMean(x, axes=[axis]), x), shape
    if choice == 4:
        weights, shape[-1] = s.weights(shape[-1], 3), 3
        return s.MatMul(x, weights), shape
    if choice == 5:
        shape[axis] *= 2
        return s.Concat(s.Relu(x), x, axis=axis - len(shape)), shape
    if choice == 6:
        step = int(rng.choice([-2, -1, 2]))
        shape[axis] = len(range(shape[axis])[::step])
        return s.Slice(x, [-1 if step < 0 else 0], [step * 99], [axis], [step]), shape
    if choice == 7:
        shape[axis] = 2
        return s.Gather(x, [-1, 0], axis=axis), shape
    widths = np.zeros((2, len(shape)), int)
    widths[:, axis] = ints(rng, 0, min(shape[axis] - 1, 2), 2)
    shape[axis] += int(widths.sum())
    return s.Pad(x, widths.ravel(), 0.5, mode=str(rng.choice(["constant", "edge", "reflect"]))), shape


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_any_chain_of_layouts(seed):
    shape = [1] * (seed % 2) + ints(np.random.default_rng(seed), 1, 4, 1 + seed % 5)
    s, x = Sketch(*shape, seed=seed), "x"
    for _ in range(7):
        x, shape = shuffle(s, x, shape)
    agree(s)


MICROSOFT = {"domain": "com.microsoft"}
CASES = {
    "leaky": lambda s: s.LeakyRelu("x", alpha=0.3),
    "prelu": lambda s: s.PRelu("x", np.reshape([-0.5, 0, 0.2, 1.5], (4, 1, 1))),
    "abs": lambda s: s.Abs(s.Neg("x")),
    "clip": lambda s: s.Sum(s.Clip("x", -0.5, 1.0), s.Clip("x", "", 0.3), s.Clip("x", 0.2), s.Clip("x", 1.0, -1.0)),
    "hard": lambda s: s.Add(s.HardSigmoid("x"), s.HardSwish("x")),
    "curves": lambda s: s.Mean(s.Sigmoid("x"), s.Tanh("x"), s.Elu("x", alpha=0.7), s.Selu("x"), s.Celu("x", alpha=2.0)),
    "waves": lambda s: s.Sub(s.Sin("x"), s.Cos(s.Mul("x", 3.0))),
    "staircases": lambda s: s.Sum(s.Floor("x"), s.Ceil(s.Mul("x", 3.0)), s.Round("x"), s.Sign("x")),
    "norms": lambda s: s.Sum(s.ReduceL1("x", [1]), s.ReduceL2("x", [2, -1]), s.ReduceSumSquare("x", keepdims=0)),
    "unit vectors": lambda s: s.Add(s.LpNormalization("x", axis=1), s.LpNormalization("x", p=1)),
    "gelu": lambda s: s.Sub(s.Gelu("x"), s.Mul(3.0, s.Gelu("x", approximate="tanh"))),
    "fused gelu": lambda s: s.Add(s.QuickGelu("x", **MICROSOFT), s.FastGelu("x", s.weights(6), **MICROSOFT)),
    "bias gelu": lambda s: s.BiasGelu("x", s.weights(6), **MICROSOFT),
    "min and max": lambda s: s.Min(s.Max("x", s.weights(4, 1, 6), s.Neg("x")), s.Relu("x"), 1.5),
    "power": lambda s: s.Div(s.Pow("x", 3.0), s.weights(6)),
    "broadcast constant": lambda s: s.Sub(s.weights(2, 1, 1, 1, 1), "x"),
    "gate": lambda s: s.Mul(s.Sigmoid(s.conv("x", 4, 1, rank=2)), "x"),
    "excitation": lambda s: s.Mul("x", s.Add(s.GlobalAveragePool("x"), s.GlobalMaxPool("x"))),
    "reductions": lambda s: s.Add(s.ReduceSum("x", [1, -1], keepdims=0), s.ReduceMin("x", keepdims=0)),
    "softmax of two": lambda s: s.Relu(s.Softmax(s.conv("x", 4, 2, rank=2), axis=1)),
    "batch norm": lambda s: s.BatchNormalization("x", *s.weights(3, 4), [0.5, 1, 2, 0.1], epsilon=0.01),
    "instance norm": lambda s: s.InstanceNormalization("x", *s.weights(2, 4), epsilon=0.1),
    "group norm": lambda s: s.GroupNormalization("x", *s.weights(2, 4), num_groups=2),
    "layer norm": lambda s: s.LayerNormalization(s.Transpose("x", perm=[0, 2, 3, 1]), *s.weights(2, 4)),
    "split": lambda s: s.Concat(*s.Split("x", axis=-1, num_outputs=2, outputs=2)[::-1], axis=3),
    "split by sizes": lambda s: s.Add(*s.Split("x", [1, 3], axis=1, outputs=2)),
    "constant part": lambda s: s.Concat(s.weights(1, 2, 4, 6), "x", axis=1),
    "crop and wrap": lambda s: s.Pad(s.Pad("x", [-1, 2, 1, -2], "", [2, 3]), [2, 1], "", [-1], mode="wrap"),
    "repeat": lambda s: s.Tile(s.Expand(s.Gather("x", [2], axis=2), [3, 1]), [1, 2, 1, 2]),
    "squeeze": lambda s: s.Flatten(s.Unsqueeze(s.Squeeze(s.Gather("x", 1, axis=-1)), [0, -1]), axis=-2),
    "shuffle": lambda s: s.DepthToSpace(s.SpaceToDepth("x", blocksize=2), blocksize=2, mode="CRD"),
    "shuffle by rows": lambda s: s.DepthToSpace("x", blocksize=2),
    "shape arithmetic": lambda s: s.Reshape("x", s.Concat(s.Mul(s.Shape("x", start=-1), [2]), [-1], axis=0)),
    "size": lambda s: s.Div(s.Dropout(s.Identity("x")), s.CastLike(s.Size("x"), "x")),
    "aspect": lambda s: s.Resize(
        "x", "", "", [7, 7], axes=[2, 3], keep_aspect_ratio_policy="not_larger", mode="linear"
    ),
    "matmul": lambda s: s.MatMul(s.weights(4), s.MatMul(s.MatMul(s.weights(1, 5, 4), "x"), s.weights(6))),
    "gemm": lambda s: s.Gemm(s.weights(16, 2), s.Flatten("x", axis=3), s.weights(6), transA=1, alpha=-0.5, beta=2.0),
    "fused conv": lambda s: s.FusedConv(
        "x", s.weights(4, 4, 1, 1), s.weights(4), "x", activation="Clip", activation_params=[-1.0, 2.0], **MICROSOFT
    ),
    "fused gemm": lambda s: s.FusedGemm(
        s.Flatten("x"), s.weights(5, 96), transB=1, activation="LeakyRelu", activation_alpha=0.2, **MICROSOFT
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    s = Sketch(1, 4, 4, 6, opset=21)
    CASES[name](s)
    agree(s)


def packed(s, heads):
    return s.MatMul(s.Reshape("x", [1, 8, 12]), s.weights(12, 3 * heads))


NEWER = {
    "rms norm": lambda s: s.RMSNormalization("x", s.weights(4, 6), axis=-2, epsilon=0.1),
    "attention": lambda s: s.Attention("x", s.Tanh("x"), s.Relu("x")),
    "attention with a bias": lambda s: s.Attention("x", s.Neg("x"), "x", s.weights(4, 4), scale=0.2),
    "shared heads": lambda s: s.Attention(packed(s, 4), packed(s, 2), packed(s, 2), q_num_heads=4, kv_num_heads=2),
}


@pytest.mark.parametrize("name", NEWER)
def test_operator_of_opset_23(name):
    NEWER[name](s := Sketch(1, 4, 4, 6, opset=23))
    agree(s)


def test_attributes_of_old_opsets():
    s = Sketch(1, 2, 4, 5, opset=9)
    x = s.Pad(s.Slice("x", starts=[1, -3], ends=[9, -1], axes=[2, 3]), pads=[0, 0, 1, 0, 0, 0, 0, 2], value=2.0)
    s.Unsqueeze(s.Squeeze(s.Clip(s.Dropout(x, ratio=0.3, outputs=2)[0], min=-1.0), axes=[0]), axes=[1])
    agree(s)


def test_float64_keeps_its_precision():
    s = Sketch(1, 4, dtype=np.float64)
    s.Sub(s.Gemm("x", s.weights(4, 3), np.full(3, 2.0**20 + 0.3)), np.full(3, 2.0**20))
    agree(s, tolerance=1e-9)
    assert s.model().precision is np.float64


def test_several_inputs_and_outputs():
    s = Sketch(1, 2, 3, 4, extra=(1, 5))
    image = s.Transpose(s.conv("x", 2, 3, rank=2), perm=[0, 2, 3, 1])
    agree(s, image, s.Add(s.MatMul("extra", s.weights(5, 36)), s.Flatten(image)))
