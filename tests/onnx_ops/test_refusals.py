"""What cannot be read or verified gets one line that names the cause."""

import gzip

import numpy as np
import onnx
import pytest

from onnx_ops import ModelError, describe, load_model
from tests.onnx_ops.sketch import Sketch, unet


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda s: s.Tan("x"), r"node 'n0' \(Tan\): this operator is not supported"),
        (lambda s: s.Relu("x", domain="org.example"), r"org.example.Relu\): this operator"),
        (lambda s: s.Relu("x", threshold=1.0), "the attribute threshold is not supported"),
        (lambda s: s.Resize("x", "", [1, 1, 0.5, 0.5], mode="linear", antialias=1), "antialias=1"),
        (lambda s: s.Conv("x", "x"), "'weight' must be constant"),
        (lambda s: s.Conv("x", s.weights(2, 3, 1, 1)), "takes 3 channels, not 2"),
        (lambda s: s.Conv("x", s.weights(2, 2, 1, 1), strides=[1]), "malformed"),
        (lambda s: s.Conv("x", s.weights(2, 2, 5, 5)), "window of 5 is longer than its input of 4"),
        (lambda s: s.Conv("x", np.full((2, 2, 1, 1), np.nan)), "'n0' has a weight that is NaN or infinite"),
        (lambda s: s.Add("x", np.inf), "NaN or infinite"),
        (lambda s: s.Clip("x", np.nan, 1.0), "NaN or infinite"),
        (lambda s: s.BatchNormalization("x", *np.ones((3, 2)), [1.0, -1.0]), "NaN or infinite"),
        (lambda s: s.BatchNormalization("x", *np.ones((4, 2)), training_mode=1), "training mode"),
        (lambda s: s.Dropout("x", 0.5, True), "training mode"),
        (lambda s: s.Add("x", s.RandomNormal(shape=[4])), "it is random"),
        (lambda s: s.Div("x", 0.0), "divides by zero"),
        (lambda s: s.Pow("x", "x"), "its base must be positive and constant"),
        (lambda s: s.Relu(s.SequenceConstruct("x")), "must not be a sequence"),
        (lambda s: s.Cast(s.Cast("x", to=10), to=1), "a cast to float16"),
        (lambda s: s.Cast("x", to=6), "a cast to int32"),
        (lambda s: s.Relu(s.LogSoftmax("x")), "only at the end"),
        (lambda s: s.Cast(s.MaxPool("x", kernel_shape=[2, 2], outputs=2)[1], to=1), "its output 't0_1'"),
        (lambda s: s.Resize("x", "", "", [1, 2, 4, 2**40]), "past the limit"),
        (lambda s: s.Resize("x", "", "", [1, 2, 2**15, 2**15]), "too many to check"),
        (
            lambda s: s.Add("x", s.If(s.Less("x", 0.0), then_branch=onnx.GraphProto(), else_branch=onnx.GraphProto())),
            "Less.: this operator",
        ),
        (lambda s: s.Add("x", "y"), "nothing makes 'y'"),
        (lambda s: s.Relu([1.0]), "does not depend on the model's input"),
    ],
)
def test_a_node_is_refused_by_name(build, message):
    s = Sketch(1, 2, 4, 4)
    build(s)
    with pytest.raises(ModelError, match=message) as caught:
        s.model().function()
    assert "\n" not in str(caught.value)


def test_describe_lists_every_unsupported_node():
    s = Sketch(1, 1, "z", "y", "x")
    x = s.Resize(s.Relu(s.Tan(s.conv("x", 1, 2))), "", [1, 1, 0.5, 0.5, 0.5], mode="linear", antialias=1)
    s.Atan(s.Relu(s.Mystery(s.Softplus(x), domain="org.example")))
    found = describe(s.proto()).unsupported
    assert sorted(line.split("'")[1] for line in found) == ["n1", "n3", "n4", "n5", "n7"]
    with pytest.raises(ModelError, match="and 2 more, which inspect lists"):
        s.model().segmenter((1, 8, 8, 8))


def test_describe_counts_neurons_and_measures_the_field():
    s = Sketch("batch", 1, "z", "y", "x")
    unet(s)
    found = describe(s.proto(), (1, 8, 8, 8))
    assert found.inputs == {"x": "[1, 1, any, any, any]"} and found.output_shape == (2, 8, 8, 8)
    assert found.neurons == {"relu": 3 * 8**3 + 4 * 4**3 + 3 * 8**3}
    assert (found.receptive_field, found.alignment, found.unsupported) == ((8, 8, 8), (2, 2, 2), ())


@pytest.mark.parametrize("dtype", [np.float16, np.int16])
def test_other_input_types_are_refused(dtype):
    s = Sketch(1, 4, dtype=dtype)
    s.Identity("x")
    with pytest.raises(ModelError, match=f"has the type {dtype.__name__}"):
        s.model()


@pytest.fixture
def proto():
    s = Sketch(1, 1, 4, 4, 4)
    unet(s)
    return s.proto()


def test_files_load_plain_gzipped_and_unsorted(proto, tmp_path):
    onnx.save(proto, tmp_path / "plain.onnx")
    (tmp_path / "packed.onnx.gz").write_bytes(gzip.compress(proto.SerializeToString()))
    proto.graph.node.reverse()
    sources = [tmp_path / "plain.onnx", str(tmp_path / "packed.onnx.gz"), proto.SerializeToString()]
    first, *others = (load_model(source).function().run(np.ones((1, 4, 4, 4))) for source in sources)
    assert all((first == other).all() for other in others)


def test_local_functions_and_opsets_before_7_are_converted():
    old, new = Sketch(1, 3, opset=6), Sketch(1, 3)
    new.Block("x", domain="local")
    with_function = new.proto()
    old.Relu("x")
    body = onnx.helper.make_function("local", "Block", ["x"], ["t0"], old.nodes, with_function.opset_import[:1])
    with_function.functions.append(body)
    for proto in (old.proto(), with_function):
        proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)
        assert load_model(proto).function().run(np.array([-1.0, 0, 2])).ravel().tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    "name, damage, message",
    [
        ("half.onnx", lambda data: data[: len(data) // 2], "damaged"),
        ("empty.onnx", lambda data: b"", "damaged"),
        ("half.onnx.gz", lambda data: gzip.compress(data)[:99], "cannot read"),
        ("weights.pt", lambda data: b"PK\x03\x04" + data, "export the model to ONNX"),
        ("lfs.onnx", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_a_damaged_file_is_named(proto, tmp_path, name, damage, message):
    (tmp_path / name).write_bytes(damage(proto.SerializeToString()))
    with pytest.raises(ModelError, match=message) as caught:
        load_model(tmp_path / name)
    assert name in str(caught.value)


def test_changed_bytes_give_a_network_or_a_message():
    s = Sketch(1, 1, 4, 4)
    x = s.MaxPool(s.Relu(s.conv("x", 1, 1, kernel=1, rank=2)), kernel_shape=[2, 2])
    s.Softmax(s.Concat(x, s.Resize(x, "", "", [1, 1, 3, 3], mode="linear"), axis=1), axis=1)
    data, refused = s.proto().SerializeToString(), 0
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= 1 << position % 8
        try:
            load_model(bytes(damaged)).segmenter((1, 1, 4, 4))
        except ModelError:
            refused += 1
    assert len(data) / 2 < refused < len(data)


def test_external_weights_must_lie_in_the_models_folder(proto, tmp_path):
    path, weights = tmp_path / "model" / "net.onnx", tmp_path / "model" / "net.data"
    path.parent.mkdir()
    expected = load_model(proto).function().run(np.ones((1, 4, 4, 4)))
    onnx.save(proto, path, save_as_external_data=True, location="net.data", size_threshold=0)
    assert (load_model(path).function().run(np.ones((1, 4, 4, 4))) == expected).all()
    with pytest.raises(ModelError, match="give the model's path"):
        load_model(path.read_bytes())
    outside = tmp_path / "net.data"
    outside.write_bytes(weights.read_bytes())
    weights.write_bytes(outside.read_bytes()[:-4])
    with pytest.raises(ModelError, match="damaged"):
        load_model(path)
    weights.unlink()
    with pytest.raises(ModelError, match="'net.data' is missing"):
        load_model(path)
    weights.symlink_to(outside)
    for location in ("net.data", "../net.data", str(outside)):
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(ModelError, match="outside the model's folder"):
            load_model(path)
