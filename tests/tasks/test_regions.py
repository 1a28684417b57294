"""`--labels regions` through every command, and the warning without it."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import unet_star
from onnx_ops import load_model
from tests.tasks.conftest import tiny_network

BEAM = "beam-hardening low=0 high=20"
REGIONS = unet_star.Deployment(labels="regions")
QUICK = ["--workers", 1, "--timeout", 60]


def nested(regions=3):
    """Each region lies inside the one before, so the first channel is always the largest."""
    proto = tiny_network(1)
    levels = np.linspace(-0.6, 0.6, regions, dtype=np.float32).reshape(1, -1, 1, 1, 1)
    proto.graph.initializer.append(numpy_helper.from_array(levels, "levels"))
    proto.graph.node.append(helper.make_node("Concat", ["logits"] * regions, ["copies"], axis=1))
    proto.graph.node.append(helper.make_node("Sub", ["copies", "levels"], ["nested"]))
    proto.graph.node.append(helper.make_node("Sigmoid", ["nested"], ["masks"]))
    proto.graph.output[0].name = "masks"
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_value = regions
    return proto


def masks_of(proto, image):
    (found,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(
        None, {"image": np.float32(image)[None, None]}
    )
    return sum((channel > 0.5).astype(int) << region for region, channel in enumerate(found[0]))


@pytest.fixture
def sigmoids(tmp_path):
    onnx.save(nested(), tmp_path / "sigmoids.onnx")
    return tmp_path / "sigmoids.onnx"


@pytest.fixture
def commands(sigmoids, image, grey, tmp_path):
    (tmp_path / "scans").mkdir()
    np.save(tmp_path / "scans" / "one.npy", grey)
    search = ["beam-hardening low=0 high=?", "--search", "0,20", "--max-fragility", 0.02]
    return {
        "analyze": ["analyze", sigmoids, image, "--perturb", BEAM],
        "tolerance": ["tolerance", sigmoids, image, "--perturb", *search],
        "cohort": ["cohort", sigmoids, tmp_path / "scans", "--perturb", BEAM],
    }


@pytest.mark.parametrize("window", [[], ["--window", "6,8,8"]])
@pytest.mark.parametrize("command", ["analyze", "tolerance", "cohort"])
def test_the_largest_of_several_sigmoids_is_warned_of(run, commands, tmp_path, command, window):
    words, out = commands[command], tmp_path / "out"
    if command == "tolerance":
        words[-2:] = "--min-dice", 0.9  # the first channel is the largest, so nothing is segmented
    done = run(*words, *window, *QUICK, "--method", "star", "--out", out)
    (warning,) = json.loads((out / "report.json").read_text())["warnings"]
    assert "--labels regions" in warning and f"Warning: {warning}" in done.out
    assert warning in unet_star.report(out).read_text()


def test_spec_verify_and_inspect_warn_too(run, sigmoids, image, tmp_path):
    spec = tmp_path / "a.vnnlib"
    assert "--labels regions" in run("spec", sigmoids, image, "--perturb", BEAM, "--max-changed=0", "--out", spec).out
    done = run("verify", sigmoids, spec, *QUICK)
    assert done.out == "unsat\n" and "--labels regions" in done.err
    assert "--labels regions" in run("inspect", sigmoids).out


def test_a_softmax_has_no_regions(run, image, tmp_path):
    proto = tiny_network(3)
    proto.graph.node.append(helper.make_node("Softmax", ["logits"], ["classes"], axis=1))
    proto.graph.output[0].name = "classes"
    onnx.save(proto, model := tmp_path / "softmax.onnx")
    run("analyze", model, image, "--perturb", BEAM, "--labels", "regions", "--out", tmp_path / "out").refused("Softmax")


def test_a_model_that_was_loaded_with_regions_keeps_them():
    model = load_model(nested(), labels="regions")
    assert unet_star.Deployment(window=(2, 2, 2)).completed_by(model).stated()["labels"] == "regions"
    assert unet_star.Deployment().applied(model, (1, 2, 2, 2)).labels == "regions"
