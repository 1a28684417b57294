"""`--labels regions` through every command, and the warning without it."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import unet_star
from onnx_ops import load_model
from onnx_ops.labelling.outputs import MOST_REGIONS
from tests.scale.cases import force_tiles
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
def test_several_sigmoids_are_refused_until_their_rule_is_stated(run, commands, tmp_path, command, window):
    run(*commands[command], *window, *QUICK, "--out", tmp_path / "out").refused("--labels regions")
    assert not (tmp_path / "out").exists()


def test_spec_refuses_them_too_and_inspect_names_the_option(run, sigmoids, image, tmp_path):
    words = "spec", sigmoids, image, "--perturb", BEAM, "--max-changed=0", "--out", tmp_path / "a.vnnlib"
    run(*words).refused("--labels regions")
    assert run(*words, "--labels", "largest").code == 0
    assert run("verify", sigmoids, tmp_path / "a.vnnlib", *QUICK).out == "unsat\n"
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


@pytest.mark.parametrize("regions", [3, MOST_REGIONS])
def test_verdicts_and_figures_agree_with_a_sweep(grey, cup, tmp_path, regions):
    proto = nested(regions)
    unet_star.analyze(proto, grey, BEAM, tmp_path / "out", deployment=REGIONS)
    result = unet_star.Result.read(tmp_path / "out")
    swept = np.array([masks_of(proto, grey - strength * cup) for strength in np.linspace(0, 20, 41)])
    assert (result.reference == swept[0]).all() and swept[0].max() == 2**regions - 1
    assert ((result.verdicts == 0) == (swept == swept[0]).all(0)).all() and result.verdicts.max() == 2
    report = result.report
    assert report["counts"]["of_interest"] == np.count_nonzero(swept[0]) and not report["warnings"]
    for region, figures in zip(range(regions), report["regions"], strict=True):
        sizes, (least, most) = (swept >> region & 1).sum((1, 2, 3)), figures["volume"]["voxels"]
        assert figures["counts"]["of_interest"] == sizes[0] and least <= sizes.min() and sizes.max() <= most
    assert [one.contradictions for one in unet_star.replay(tmp_path / "out")] == [()]


@pytest.mark.parametrize("command, window", [("analyze", ["--window", "6,8,8"]), ("tolerance", []), ("cohort", [])])
def test_a_folder_remembers_its_regions(run, commands, tmp_path, command, window):
    out = tmp_path / "out"
    done = run(*commands[command], *window, *QUICK, "--labels", "regions", "--out", out)
    assert done.code == 0 and "Warning" not in done.out and ("Region 2" in done.out) == (command == "analyze")
    assert run("replay", out).code == run("report", out).code == 0
    assert any("Region 2" in page.read_text("utf-8") for page in out.rglob("report.html"))


def test_tiles_keep_every_bit_of_a_label(monkeypatch):
    force_tiles(monkeypatch)
    proto, image = nested(MOST_REGIONS), np.random.default_rng(1).integers(40, 220, (40, 40, 40)).astype(np.uint8)
    result = unet_star.analyze(proto, image, "patch corner=3,3,3 size=1 low=40 high=41", deployment=REGIONS)
    assert (result.reference == masks_of(proto, image)).all()


def test_a_result_is_not_resumed_under_the_other_rule(run, commands, tmp_path):
    words = [*commands["analyze"], *QUICK, "--out", tmp_path / "out"]
    assert run(*words, "--labels", "largest").code == 0
    run(*words, "--labels", "regions", "--resume").refused("differs in deployment")


@pytest.mark.parametrize("high, share, expected", [(0.001, 0, "unsat"), (20, 0, "sat"), (20, 0.5, "unsat")])
def test_a_spec_and_its_export_are_about_regions(run, sigmoids, image, tmp_path, high, share, expected):
    spec, text = tmp_path / "a.vnnlib", f"beam-hardening low=0 high={high}"
    run("spec", sigmoids, image, "--perturb", text, "--max-changed", share, "--labels", "regions", "--out", spec)
    done, plain = run("verify", sigmoids, spec, *QUICK), unet_star.export(sigmoids, spec, tmp_path / "plain")
    assert done.out == f"{expected}\n" and "Warning" not in done.err
    assert run("verify", plain / "model.onnx", plain / "property.vnnlib", *QUICK).out == done.out
