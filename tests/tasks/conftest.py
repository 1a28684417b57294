import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper


def tiny_network(classes=2, channels=1, spatial=3):
    """Two convolutions on grey levels, at any size. Bright voxels tend to be foreground."""
    random = np.random.default_rng(0)
    first = random.normal(0, 0.001, (3, channels, *[3] * spatial))
    first[:, :, *[1] * spatial] += np.array([[0.01], [0.005], [-0.01]]) / channels
    second = np.array([[-1, 0, 0.5], [1, 0.5, -0.5], [-0.5, 4, -1]])[:classes].reshape(classes, 3, *[1] * spatial)
    weights = {"w1": first, "b1": [-1.0, -0.7, 1.5], "w2": second, "b2": [0.3, 0, 0][:classes]}
    nodes = [
        helper.make_node("Conv", ["image", "w1", "b1"], ["a"], pads=[1] * 2 * spatial),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "w2", "b2"], ["logits"]),
    ]
    axes = list("zyx"[-spatial:])
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, channels, *axes])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, classes, *axes])],
        [numpy_helper.from_array(np.asarray(value, np.float32), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@pytest.fixture
def build():
    return tiny_network


@pytest.fixture
def model(tmp_path):
    onnx.save(tiny_network(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def grey():
    return np.random.default_rng(1).integers(40, 220, (6, 8, 10)).astype(np.uint8)


@pytest.fixture
def image(tmp_path, grey):
    np.save(tmp_path / "image.npy", grey)
    return tmp_path / "image.npy"


@pytest.fixture
def segment():
    """The tiny network's labels, by onnxruntime alone."""
    session = onnxruntime.InferenceSession(tiny_network().SerializeToString())
    return lambda image: session.run(None, {"image": np.float32(image).reshape(1, 1, *image.shape[-3:])})[0][0].argmax(
        0
    )


@pytest.fixture
def cup():
    """What beam hardening of strength 1 takes from a slice of `grey`."""
    return np.clip(1 - np.hypot(np.linspace(-1, 1, 8)[:, None], np.linspace(-1, 1, 10)), 0, None)
