"""`certify` on a small random classifier, against dense sampling in onnxruntime."""

import json

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import unet_star
from specs import perturb
from tests.onnx_ops.sketch import Sketch
from unet_star.cli import main
from unet_star.search.outcomes import Answer
from unet_star.tasks.classification import attack, image

ROTATION = "rotation degrees=25"
ALONE = unet_star.Options(workers=1, timeout=20)


def classifier(flatten=True):
    random = np.random.default_rng(0)
    shapes = {"kernel": (4, 1, 3, 3), "bias": (4,), "dense": (144, 3)}
    weights = [numpy_helper.from_array(random.normal(size=s).astype(np.float32), name) for name, s in shapes.items()]
    nodes = [helper.make_node("Conv", ["x", "kernel", "bias"], ["c"]), helper.make_node("Relu", ["c"], ["r"])]
    if flatten:
        nodes += [helper.make_node("Flatten", ["r"], ["f"]), helper.make_node("MatMul", ["f", "dense"], ["y"])]
    output = ("y", [1, 3]) if flatten else ("r", [1, 4, 6, 6])
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in (("x", [1, 1, 8, 8]), output))
    graph = helper.make_graph(nodes, "classifier", [x], [y], weights if flatten else weights[:2])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8).SerializeToString()


MODEL = classifier()
SESSION = onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])


def predict(picture):
    return int(SESSION.run(None, {"x": picture.reshape(1, 1, 8, 8).astype(np.float32)})[0].argmax())


IMAGES = np.random.default_rng(1).integers(256, size=(10, 1, 4, 4), dtype=np.uint8).repeat(2, 2).repeat(2, 3)
LABELS = np.array([predict(one / 255) for one in IMAGES])
LABELS[0] = (LABELS[0] + 1) % 3
DATA = {"images": IMAGES, "labels": LABELS}


def check(report, texts):
    """Replay each counterexample, and sample each certified image."""
    assert report["verdicts"][0] == "misclassified"
    assert set(report["counterexamples"]) == {str(i) for i, v in enumerate(report["verdicts"]) if v == "falsified"}
    for index, verdict in enumerate(report["verdicts"]):
        images = perturb(IMAGES[index][:, None] / 255, texts)
        if verdict == "falsified":
            point = np.array(report["counterexamples"][str(index)])
            assert ((point >= 0) & (point <= 1)).all()
            assert predict(images.realise(point)) != LABELS[index]
        if verdict == "certified":
            points = np.random.default_rng(2).uniform(-0.1, 1.1, (150, images.parameters)).clip(0, 1)
            assert {predict(images.realise(point)) for point in points} == {LABELS[index]}


@pytest.fixture
def no_attack(monkeypatch):
    """Only the clean image is tried, so the bounds meet the images that are not robust too."""

    def run(self, deadline):
        self.points, self.margins = [np.full(self.images.parameters, 0.5)], [1.0]

    monkeypatch.setattr(attack.Attack, "run", run)


@pytest.mark.parametrize(
    "texts", [[ROTATION], ["translation pixels=0.4,0.4"], ["scale percent=8", "brightness contrast=5 offset=0.02"]]
)
def test_adaptive_splits_decide_every_image(texts):
    report = unet_star.certify(MODEL, DATA, texts, options=ALONE)
    check(report, texts)
    assert report["counts"]["unknown"] == 0 < report["counts"]["certified"]


@pytest.mark.parametrize("constraints", ["pixel", "neighbours", "decomposition", "joint"])
def test_a_grid_is_sound_and_refining_it_loses_nothing(constraints, no_attack):
    certified = []
    for splits in (2, 8):
        report = unet_star.certify(MODEL, DATA, ROTATION, splits=splits, constraints=constraints, rank=4, options=ALONE)
        check(report, [ROTATION])
        certified.append({i for i, verdict in enumerate(report["verdicts"]) if verdict == "certified"})
    assert certified[0] <= certified[1]
    assert certified[1]


def test_the_check_sees_a_grid_that_skips_cells(no_attack, monkeypatch):
    monkeypatch.setattr(image.ParameterGrid, "cells", lambda *_: np.array([[8]]))
    with pytest.raises(AssertionError):
        check(unet_star.certify(MODEL, DATA, ROTATION, splits=17, options=ALONE), [ROTATION])


def scripted(monkeypatch, proves):
    """Stand in for the engine, which proves a box where `proves(constraints, low, high)`."""
    calls = []

    def find_violation(network, images, condition, options, box):
        calls.append((images.constraints, box[0].item(), box[1].item()))
        assert options.method == "star"
        return Answer("unsat" if proves(*calls[-1]) else "unknown")

    monkeypatch.setattr(image, "find_violation", find_violation)
    return calls


def test_rows_are_made_only_where_pixels_fail(no_attack, monkeypatch):
    calls = scripted(
        monkeypatch, lambda constraints, low, high: high - low == 0.25 and (constraints != "pixel" or low > 0)
    )
    report = unet_star.certify(MODEL, DATA, ROTATION, count=2, splits=4, constraints="neighbours", options=ALONE)
    assert report["verdicts"][1] == "certified"
    assert [call for call in calls if call[0] != "pixel"] == [("neighbours", 0, 0.25)]


def test_a_cell_that_fails_inherits_the_proof_of_a_coarser_grid(no_attack, monkeypatch):
    scripted(monkeypatch, lambda constraints, low, high: high - low == 0.5)
    verdicts = [unet_star.certify(MODEL, DATA, ROTATION, count=2, splits=n, options=ALONE)["verdicts"] for n in (6, 5)]
    assert [verdict for _, verdict in verdicts] == ["certified", "unknown"]


@pytest.mark.parametrize("widest", [0.05, 0.2, 0.5, 1])
def test_the_proved_blocks_cover_the_range(no_attack, monkeypatch, widest):
    calls = scripted(monkeypatch, lambda constraints, low, high: high - low <= widest)
    assert unet_star.certify(MODEL, DATA, ROTATION, count=2, splits=23, options=ALONE)["verdicts"][1] == "certified"
    proved = [(low, high) for _, low, high in calls if high - low <= widest]
    assert all(any(low <= point <= high for low, high in proved) for point in np.linspace(0, 1, 200))
    assert len(calls) <= (24 if widest == 0.05 else 10)


def test_ctrl_c_keeps_what_was_decided():
    def interrupt(counts, total):
        raise KeyboardInterrupt

    report = unet_star.certify(MODEL, DATA, ROTATION, options=unet_star.Options(workers=2), on_progress=interrupt)
    assert (report["status"], report["counts"]["unknown"]) == ("timeout", 9)


@pytest.fixture
def command(tmp_path):
    def run(*arguments, model=MODEL, **arrays):
        (tmp_path / "model.onnx").write_bytes(model)
        if not (tmp_path / "data.npz").exists():
            np.savez(tmp_path / "data.npz", **{k: v for k, v in (DATA | arrays).items() if v is not None})
        files = [str(tmp_path / name) for name in ("model.onnx", "data.npz", "out")]
        return main(["certify", *files[:2], "--perturb", ROTATION, "--out", files[2], *arguments])

    return run


def test_the_command_writes_the_report_from_two_processes(command, tmp_path, capsys):
    assert command("--workers", "2", "--rank", "9999", images=(IMAGES[:, 0] / 255).astype(np.float32)) == 0
    report = json.loads((tmp_path / "out" / "report.json").read_text("utf-8"))
    check(report, [ROTATION])
    assert report["counts"] == {
        w: report["verdicts"].count(w) for w in ("certified", "falsified", "misclassified", "unknown")
    }
    assert report["seconds"]["analysis"] > 0
    index, (parameter,) = next(iter(report["counterexamples"].items()))
    assert report["counterexample_values"][index] == [f"rotation degrees={50 * parameter - 25:.6g}"]
    assert f"changes class at {report['counterexample_values'][index][0]}" in capsys.readouterr().out


def test_a_timeout_is_a_result(command, tmp_path):
    assert command("--timeout", "1e-9", "--workers", "1") == 0
    report = json.loads((tmp_path / "out" / "report.json").read_text("utf-8"))
    assert (report["status"], report["counts"]["certified"]) == ("timeout", 0)


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        (["--perturb", "scale percent=100"], {}, "below 100"),
        (["--perturb", "translation pixels=1,1", "--splits", "100"], {}, "1,000,000 cells"),
        (["--perturb", "noise eps=0.1", "--splits", "2"], {}, "about 1e20 cells"),
        (["--constraints", "decomposition", "--rank", "65"], {}, "64 pixels"),
        ([], {"labels": LABELS + 3}, "classes are 0 to 2"),
        ([], {"labels": LABELS + 0.5}, "whole numbers"),
        ([], {"labels": LABELS[:4]}, "10 images"),
        ([], {"labels": None}, "no array named 'labels'"),
        ([], {"labels": LABELS.astype(object)}, "not an .npz file of numbers"),
        ([], {"images": IMAGES.astype(int)}, "give uint8"),
        ([], {"images": IMAGES * np.nan}, "NaN"),
        ([], {"images": IMAGES[:, :, :7]}, "the model takes the shape"),
        ([], {"model": classifier(flatten=False)}, "use analyze"),
    ],
)
def test_bad_input_gets_one_line(command, tmp_path, capsys, arguments, changes, message):
    assert command(*arguments, **changes) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_a_file_that_is_no_archive_is_refused(command, tmp_path, capsys):
    (tmp_path / "data.npz").write_text("images,labels")
    assert command() == 2
    assert "not an .npz file" in capsys.readouterr().err


@pytest.mark.parametrize("size", [1, 1e30])
def test_overflow_neither_falsifies_nor_misclassifies(size):
    """Class 1 always wins in real arithmetic, and both scores overflow: under noise, or on the clean image too."""
    s = Sketch(1, 1, 1, 1)
    s.Gemm(s.Abs(s.Flatten("x")), np.array([[1e10, 2e10]]), np.array([0.0, 1]))
    data = {"images": np.full((1, 1, 1, 1), size, np.float32), "labels": np.array([1])}
    report = unet_star.certify(s.proto(), data, "noise eps=1e30", options=unet_star.Options(workers=1, timeout=0.5))
    assert report["verdicts"] == ["unknown"]
