"""Extended specs: their format, `spec`, `export` and `generate`."""

import csv
import importlib
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from onnx_ops import load_model
from onnx_ops.idioms.capped_count import as_count
from specs import SpecError
from specs.vnnlib import read_spec
from specs.vnnlib.parser import parse_property
from specs.vnnlib.scanner import Scanner
from unet_star import InputError, Options, export, generate, spec, verify
from unet_star.cli import main
from unet_star.files.competition.tables import read_instances
from unet_star.tasks.competition.queries import rounds
from unet_star.tasks.competition.queries.judge import Judge
from unet_star.tasks.competition.queries.query import CappedQuery, open_query

OPTIONS = Options(timeout=20, workers=1)
HEADS = {  # the output's type, the last nodes, and the classes
    "logits": ("float[1,3,2,5,5]", "y = Identity(z)", 3),
    "softmax": ("float[1,2,2,5,5]", "y = Softmax<axis=1>(z)", 2),
    "sigmoid": ("float[1,1,2,5,5]", "y = Sigmoid(z)", 1),
    "regions": ("float[1,3,2,5,5]", "y = Sigmoid(z)", 3),
    "argmax": ("int64[1,1,2,5,5]", "y = ArgMax<axis=1>(z)", 3),
}
IMAGE = np.random.default_rng(0).uniform(-1, 1, (2, 5, 5)).astype(np.float32)


@pytest.fixture
def segmenter(model_file):
    def write(head="softmax"):
        (kind, last, classes), random = HEADS[head], np.random.default_rng(3)
        body = f"a = Conv<pads=[0,1,1,0,1,1]>(x, w) r = Relu(a) z = Conv(r, v) {last}"
        text = f"(float[1,1,2,5,5] x) => ({kind} y) {{{body}}}"
        return model_file(text, w=random.normal(size=(6, 1, 1, 3, 3)), v=random.normal(size=(classes, 6, 1, 1, 1)))

    return write


@pytest.fixture
def version1(tmp_path):
    folder = tmp_path / "own"
    folder.mkdir()
    np.save(folder / "anchor.npy", np.ones((1, 1, 3), np.int16))
    np.save(folder / "ramp.npy", [[[0.0, 1, 2]]])
    return Path(shutil.copy(Path(__file__).with_name("fixtures") / "version1.vnnlib", folder))


def test_version_1_is_read(version1):
    extended = read_spec(version1)
    assert extended.input_set.realise(np.array([0.5, 1])).ravel().tolist() == [5, 3, 5]
    assert extended.allowed(np.ones(100)) == 29  # though 0.29 * 100 < 29 in floating point


def test_version_2_is_read(version1):
    path = Path(shutil.copy(Path(__file__).with_name("fixtures") / "version2.vnnlib", version1.parent))
    assert (read_spec(path).labels, read_spec(version1).labels) == ("regions", None)
    text = path.read_text("utf-8")
    for wrong, cause in ("regions) (labels regions)", "given twice"), ("all)", "largest or regions"):
        path.write_text(text.replace("regions)", wrong))
        with pytest.raises(SpecError, match=cause):
            read_spec(path)


def test_a_reader_of_plain_vnnlib_rejects_it(version1):
    with pytest.raises(SpecError, match="line 1: unknown command"):
        parse_property(Scanner(version1.read_text("utf-8")))
    assert "assert" not in version1.read_text("utf-8")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("spec 1", "spec 3", "line 1: .*only versions 1 and 2"),
        ("(spacing", "(labels regions) (spacing", "line 3: .*needs version 2"),
        ('"anchor.npy"', '"../outside.npy"', "line 2: .*outside the spec's folder"),
        ('"anchor.npy"', '"{outside}"', "line 2: .*outside the spec's folder"),
        ('"ramp.npy"', '"link.npy"', "line 6: .*outside the spec's folder"),
        ('"ramp.npy"', '"objects.npy"', "line 6: .*not a readable .npy"),
        ('"ramp.npy"', '"version1.vnnlib"', "line 6: .*not a readable .npy"),
        ('"ramp.npy"', '"absent.npy"', "line 6: .*not a file"),
        ("-1 2", "2 -1", "line 6: .*above"),
        ("size=1", "size=2", "line 5: patch: .*outside the volume"),
        ("0.29", "-1", "line 7: max-changed cannot be -1"),
        ("(max-changed 0.29)", "", "without \\(max-changed"),
        ("(spacing", "(spaceing", "line 3: .*did you mean 'spacing'"),
    ],
)
def test_a_bad_spec_is_refused_with_its_line(version1, tmp_path, old, new, cause):
    outside = shutil.copy(version1.with_name("anchor.npy"), tmp_path / "outside.npy")
    version1.with_name("link.npy").symlink_to(outside)
    np.save(version1.with_name("objects.npy"), np.array([[[None]]]))
    version1.write_text(version1.read_text("utf-8").replace(old, new.format(outside=outside)))
    with pytest.raises(SpecError, match=cause):
        read_spec(version1)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("share", "dense", "planar"),
    [
        (0, True, False),
        (0, False, False),
        (0.1, True, False),
        (0, True, True),
        (0.1, True, True),
        (0.1, False, "slices"),
    ],
)
def test_an_export_is_violated_exactly_where_the_spec_is(segmenter, tmp_path, monkeypatch, head, share, dense, planar):
    if not dense:
        monkeypatch.setattr(importlib.import_module("unet_star.tasks.competition.export"), "MOST_DENSE", 0)
    model, texts = segmenter(head), ["beam-hardening low=0 high=2 slices=1,1", "noise eps=0.001"]
    rule = "regions" if head in ("regions", "sigmoid") else "largest"
    path = spec(model, IMAGE, texts, share, tmp_path / "a.vnnlib", labels=rule)
    assert path.read_text("utf-8").startswith("(unet-star-spec 2)")
    folder = export(model, path, tmp_path / "plain", planar=planar)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    extended, plain = read_spec(path), read_spec(folder / "property.vnnlib")
    network, session = (
        load_model(model, labels=rule).segmenter((1, *IMAGE.shape)),
        onnxruntime.InferenceSession(folder / "model.onnx"),
    )
    labels, random, seen = network.segment(IMAGE[None])[0], np.random.default_rng(0), set()
    for strength in np.linspace(0, 1, 30) ** 2:
        point = np.append(strength, random.random(IMAGE.size))
        changed = (network.segment(extended.input_set.realise(point))[0] != labels).sum()
        (output,) = session.run(None, {"parameters": point[None].astype(np.float32)})
        seen.add(violated := changed > extended.allowed(labels))
        assert plain.holds(point, output.ravel()) == violated
    assert seen == {False, True}
    kinds = {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}
    linear = {"Gemm", "Gather", "Reshape", "Flatten", "Conv", "Mul", "Add", "Sub", "Identity"}
    assert (share and not planar) or kinds <= linear | {"Relu"}


@pytest.mark.parametrize(
    ("high", "share", "expected"), [(0.001, 0, "unsat"), (2, 0, "sat"), (0.2, 0.5, "unsat"), (4, 0.1, "sat")]
)
@pytest.mark.parametrize("planar", [False, True, "slices"])
def test_beam_hardening_gets_one_answer_extended_and_exported(segmenter, tmp_path, high, share, expected, planar):
    model = segmenter()
    path = spec(model, IMAGE, f"beam-hardening low=0 high={high}", share, tmp_path / "a.vnnlib")
    folder, found = export(model, path, tmp_path / "plain", planar=planar), verify(model, path, options=OPTIONS)
    assert found.result == verify(folder / "model.onnx", folder / "property.vnnlib", options=OPTIONS).result == expected
    if expected == "sat":
        assert np.allclose(found.inputs, read_spec(path).input_set.realise(found.parameters).ravel())


@pytest.mark.parametrize("planar", [True, "slices"])
@pytest.mark.parametrize(("spare", "expected"), [(0.5, "unsat"), (-0.5, "sat")])
def test_a_planar_count_is_decided_to_the_voxel(segmenter, tmp_path, planar, spare, expected):
    model, text = segmenter(), "offset low=0 high=0.6"
    network = load_model(model).segmenter((1, *IMAGE.shape))
    labels, *others = (network.segment(IMAGE[None] + t)[0] for t in np.linspace(0, 0.6, 300))
    most = max(np.count_nonzero(other != labels) for other in others)
    path = spec(model, IMAGE, text, (most + spare) / np.count_nonzero(labels), tmp_path / "a.vnnlib")
    folder = export(model, path, tmp_path / "plain", planar=planar)
    files = folder / "model.onnx", folder / "property.vnnlib"
    assert most > 3 and verify(*files, options=OPTIONS).result == expected
    assert isinstance(open_query(Judge(load_model(files[0]), read_spec(files[1]))), CappedQuery)


@pytest.mark.parametrize("planar", [False, True, "slices"])
@pytest.mark.parametrize(("high", "is_proved"), [(0.001, True), (2, False)])
def test_ramps_that_never_rise_prove_an_export(segmenter, tmp_path, monkeypatch, planar, high, is_proved):
    path = spec(segmenter(), IMAGE, f"beam-hardening low=0 high={high}", 0, tmp_path / "a.vnnlib")
    folder = export(segmenter(), path, tmp_path / "plain", planar=planar)
    monkeypatch.setattr(rounds, "_observe", lambda *_: None)
    monkeypatch.setattr(rounds, "open_query", rounds.second_query)
    assert (verify(folder / "model.onnx", folder / "property.vnnlib", options=OPTIONS).result == "unsat") == is_proved


@pytest.mark.parametrize("constant", range(-6, 0))
def test_another_tail_is_no_count(segmenter, tmp_path, constant):
    path = spec(segmenter(), IMAGE, "offset low=0 high=1", 0.5, tmp_path / "a.vnnlib")
    proto = onnx.load(export(segmenter(), path, tmp_path / "plain", planar=True) / "model.onnx")
    assert as_count(proto, lambda _: (1, 4, 5, 5))
    tensor = proto.graph.initializer[constant]
    tensor.raw_data = (onnx.numpy_helper.to_array(tensor) + np.float32(0.5)).tobytes()
    assert not as_count(proto, lambda _: (1, 4, 5, 5))


def test_a_set_that_can_only_be_enclosed_is_verified_but_not_exported(segmenter, tmp_path):
    path = spec(segmenter(), IMAGE, "translation pixels=0,0,0.4", 0, tmp_path / "a.vnnlib")
    assert verify(segmenter(), path, options=OPTIONS).result == "sat"
    with pytest.raises(InputError, match="only be enclosed"):
        export(segmenter(), path, tmp_path / "plain")
    assert not (tmp_path / "plain").exists()


def test_the_commands_keep_what_exists_and_leave_nothing_after_bad_input(segmenter, tmp_path):
    np.save(tmp_path / "image.npy", IMAGE)
    out = tmp_path / "specs/a.vnnlib"
    command = ["spec", str(segmenter()), str(tmp_path / "image.npy"), "--max-changed=0", f"--out={out}", "--perturb"]
    assert main([*command, "nois eps=1"]) == 2 and not out.parent.exists()
    assert [main([*command, "noise eps=1", *extra]) for extra in ([], [], ["--force"])] == [0, 2, 0]
    assert len(out.read_text("utf-8").splitlines()) == 5
    assert main(["export", str(segmenter()), str(out), f"--out={tmp_path / 'plain'}"]) == 0


def test_a_generated_benchmark_depends_on_its_seed_alone(tmp_path):
    def contents(name, seed):
        (instance,) = read_instances(generate(tmp_path / name, seed, count=1))
        return [instance.path(file).read_bytes() for file in (instance.onnx, instance.vnnlib)]

    assert contents("a", 1) == contents("b", 1) != contents("c", 2)


def test_a_generated_benchmark_has_tiers_of_more_and_more_kinks(tmp_path):
    assert main(["generate", "--count=4", "--planar", f"--out={tmp_path}"]) == 0
    rows = list(csv.DictReader((tmp_path / "tiers.csv").read_text("utf-8").splitlines()))
    assert [row["tier"] for row in rows] == ["easy", "medium", "hard", "open"]
    easy, medium, *others = (int(row["kinks"]) for row in rows)
    assert easy < medium < min(others) and [row["nearness"] for row in rows] == ["0.50", "0.70", "0.90", "0.98"]
    instances = read_instances(tmp_path / "instances.csv")
    assert len(instances) == len(read_instances(tmp_path / "extended.csv")) == 4
    for graph in (onnx.load(instance.models).graph for instance in instances):
        assert {node.op_type for node in graph.node} == {
            "Gemm",
            "Reshape",
            "Conv",
            "ConvTranspose",
            "Relu",
            "Concat",
            "Flatten",
        }
        assert max(len(weight.dims) for weight in graph.initializer) == 4
