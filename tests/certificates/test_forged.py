"""Folders that no verifier wrote, whose claims are false, and which a careless reading would confirm."""

import hashlib
import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from specs import perturb
from star_check.certificate import FORMAT, TREE, UNIT
from star_check.perturbations import Members
from tests.certificates.cases import confirmed, rejected, store
from tests.onnx_ops.sketch import Sketch, run
from unet_star.study.hashes import digest_array


def forge(folder, report, boxes, **contents):
    """With a unit for each box, and no hints."""
    arrays = {"format": np.array(FORMAT)}
    for name, kind in (UNIT | TREE).items():
        parts = [box[int(name == "high")] if name in ("low", "high") else [] for box in boxes if name in UNIT]
        arrays[name] = np.concatenate([np.zeros(0), *parts]).astype(f"{kind}8")
        arrays[f"{name}_ends"] = np.cumsum([len(part) for part in parts], dtype=int)
    store(folder, arrays)
    hashes = {role: {"verified_sha256": hashlib.sha256(content).hexdigest()} for role, content in contents.items()}
    (folder / "model.onnx").write_bytes(contents["model"])
    (folder / "report.json").write_text(json.dumps(report | {"inputs": report.get("inputs", {}) | hashes}))
    return folder


def unsat(folder, proto, violation, inputs=1):
    """That no input in `[1, 3]` violates."""
    text = "".join(f"(assert (>= X_{i} 1))(assert (<= X_{i} 3))" for i in range(inputs)) + f"(assert {violation})"
    (folder / "property.vnnlib").write_bytes(text.encode())
    contents = {"model": proto.SerializeToString(), "property": text.encode()}
    return forge(folder, {"task": "verify", "result": "unsat"}, [np.tile([[0.99], [3.01]], inputs)], **contents)


def robust(folder, proto, image, texts, reference, verdicts, boxes=(), **inputs):
    names = "robust", "misclassified", "unstable", "unknown"
    counts = dict(zip(names, np.bincount(verdicts, minlength=4).tolist(), strict=True))
    for name, array in ("image", image), ("reference", reference), ("verdicts", verdicts):
        np.save(folder / f"{name}.npy", array)
    inputs |= {"perturbations": texts, "spacing": None, "deployment": {}}
    report = {"task": "analyze", "counts": counts | {"of_interest": sum(reference)}, "inputs": inputs}
    return forge(folder, report, boxes, model=proto.SerializeToString(), image=image)


def at(proto, *point, shape=(1, -1), dtype=np.float32):
    return run(proto, np.array(point, dtype).reshape(shape))[0].ravel()[0]


def test_a_true_claim_can_be_written_by_hand(tmp_path):
    (s := Sketch(1, 1)).Relu("x")
    confirmed(unsat(tmp_path, s.proto(), "(>= Y_0 4)"))


def test_a_gemm_that_adds_a_computed_tensor(tmp_path):
    (s := Sketch(1, 1)).Gemm("x", [[1.0]], "x")
    assert at(s.proto(), 3) > 5
    assert "Gemm" in rejected(unsat(tmp_path, s.proto(), "(>= Y_0 5)"))


def test_a_prelu_with_a_computed_slope(tmp_path):
    (s := Sketch(1, 1)).PRelu(s.Mul("x", -1.0), "x")
    assert at(s.proto(), 3) < -5
    assert "PRelu" in rejected(unsat(tmp_path, s.proto(), "(<= Y_0 -5)"))


def test_a_batch_norm_that_trains(tmp_path):
    made = (s := Sketch(1, 1, 2, opset=9)).BatchNormalization("x", [1.0], [0.0], [0.0], [1.0], outputs=5)
    assert at(s.proto(made[0]), 1, 3, shape=(1, 1, 2)) < 0
    assert "BatchNormalization" in rejected(unsat(tmp_path, s.proto(made[0]), "(<= Y_0 0)", 2))


def test_a_division_of_integers(tmp_path):
    (s := Sketch(1, 1, dtype=np.int64)).Div("x", 2)
    assert at(s.proto(), 1, dtype=np.int64) == 0
    assert "out of scope" in rejected(unsat(tmp_path, s.proto(), "(<= Y_0 0.1)"))


def test_a_random_constant(tmp_path):
    (s := Sketch(1, 1)).Add("x", s.RandomNormal(shape=[1, 1]))
    assert "RandomNormal" in rejected(unsat(tmp_path, s.proto(), "(>= Y_0 10)"))


@pytest.mark.parametrize("is_apart", [False, True])
def test_a_constant_with_a_second_value(is_apart, tmp_path):
    (s := Sketch(1, 1)).Add("x", s.Constant(value_float=-20.0))
    attributes, decoy = s.nodes[0].attribute, helper.make_tensor("", TensorProto.FLOAT, [], [20])
    attributes.append(helper.make_attribute("value", decoy)) if is_apart else attributes[0].t.CopyFrom(decoy)
    assert at(s.proto(), 1) < 0
    rejected(unsat(tmp_path, s.proto(), "(<= Y_0 0)"))


def test_a_constant_whose_operator_changed_with_the_opset(tmp_path):
    (s := Sketch(1, 4, opset=11)).Add("x", s.Reshape(s.Softmax(np.zeros((1, 4, 1))), [1, -1]))
    assert at(s.proto(), 1, 1, 1, 1) < 1.5
    rejected(unsat(tmp_path, s.proto(), "(<= Y_0 1.5)", 4))


def test_weights_in_another_file(tmp_path, monkeypatch):
    """A runtime looks for them beside the model, not in the working directory."""
    (s := Sketch(1, 1)).Mul("x", [0.0])
    (weight,) = (proto := s.proto()).graph.initializer
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="weights")
    (folder := tmp_path / "out").mkdir()
    for home, value in (tmp_path, 0), (folder, 9):
        np.float32([value]).tofile(home / "weights")
    monkeypatch.chdir(tmp_path)
    assert "out of scope" in rejected(unsat(folder, proto, "(>= Y_0 5)"))


def test_a_resize_that_samples_next_to_a_tie(tmp_path):
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    (s := Sketch(1, 1, 1, 7)).Resize("x", "", "", [1, 1, 1, 16], **settings)
    assert "next to a tie" in rejected(unsat(tmp_path, s.proto(), "(>= Y_8 4)", 7))


def test_a_comment_that_ends_in_a_carriage_return(tmp_path):
    (s := Sketch(1, 1)).Relu("x")
    assert "clause 1" in rejected(unsat(tmp_path, s.proto(), "(or ; first\r (>= Y_0 2)\n (>= Y_0 4))"))


def test_a_sigmoid_of_another_domain(tmp_path):
    (s := Sketch(1, 1, 1, 1)).Sigmoid(s.Relu("x"), domain="own")
    body = [helper.make_node("Neg", ["a"], ["b"])]
    proto, image = s.proto(), np.ones((1, 1, 1, 1), np.float32)
    proto.functions.append(helper.make_function("own", "Sigmoid", ["a"], ["b"], body, proto.opset_import))
    assert at(proto, 1, shape=image.shape) < 0
    assert "out of scope" in rejected(robust(tmp_path, proto, image, ["noise eps=0"], [1], [0]))


def test_an_image_that_the_model_does_not_take(tmp_path):
    (s := Sketch(1, 1, 2, 3)).Reshape("x", [1, 1, 2, 3])
    image = np.ones((3, 1, 1, 2), np.float32)  # for a model with its channels last
    assert "out of scope" in rejected(robust(tmp_path, s.proto(), image, ["noise eps=0"], [1] * 6, [0] * 6))


@pytest.mark.parametrize("last", ["blur sigma=1 low=1 high=1", "ghosting axis=x low=0 high=1"])
def test_a_filter_spreads_earlier_parameters_beyond_their_cone(tmp_path, last):
    (s := Sketch(1, 1, 1, 2)).Sub("x", 0.1)
    image, texts = np.zeros((1, 1, 1, 2), np.float32), ["patch corner=0,0 size=1 low=0 high=1", last]
    assert perturb(image, texts).realise(np.ones(2)).flat[1] > 0.2
    assert "voxel (0, 0, 1)" in rejected(robust(tmp_path, s.proto(), image, texts, [0, 0], [3, 0]))


def test_a_wrong_reference_beside_a_large_score(tmp_path):
    (s := Sketch(1, 1, 1, 2)).Sub("x", 0.5)
    image, texts, boxes = np.float32([[[[40, 1e6]]]]), ["offset low=-1 high=1"], [np.array([[0.0], [1.0]])]
    confirmed(robust(tmp_path, s.proto(), image, texts, [1, 1], [0, 0], boxes))
    assert "another label" in rejected(robust(tmp_path, s.proto(), image, texts, [0, 1], [1, 0], boxes))


@pytest.mark.parametrize("names", [["verdicts"], ["reference"], ["asked"], ["verdicts", "reference", "asked"]])
def test_voxels_in_another_shape(tmp_path, names):
    (s := Sketch(1, 1, 2, 3)).Sub("x", 0.5)
    image, labels = np.float32([[[[1, 1, 1], [0, 0, 0]]]]), [1, 1, 1, 0, 0, 0]
    robust(tmp_path, s.proto(), image, ["noise eps=0"], labels, [0] * 6, region="all")
    for name, values in ("verdicts", [0] * 6), ("reference", labels), ("asked", [1] * 6):
        np.save(tmp_path / f"{name}.npy", np.reshape(values, (2, 3)))
    confirmed(tmp_path)
    for path in (tmp_path / f"{name}.npy" for name in names):
        np.save(path, np.load(path).reshape(3, 2))
    rejected(tmp_path)


def test_a_changed_field(tmp_path):
    (s := Sketch(1, 1, 1, 1)).Sub("x", 0.5)
    image, texts = np.zeros((1, 1, 1, 1), np.float32), ["field file=f.npy low=0 high=1"]
    np.save(tmp_path / "field-1.npy", np.zeros(1))
    fields = [{"file": "f.npy", "verified_sha256": digest_array(np.ones(1))}]
    assert "stored field" in rejected(robust(tmp_path, s.proto(), image, texts, [0], [0], fields=fields))


@pytest.mark.parametrize(
    "texts",
    [
        ["blur sigma=0mm,1,1 low=0 high=1"],
        ["blur sigma=0,1mm,1mm low=0 high=1"],
        ['field file="a channel=1 b=.npy" low=0 high=1'],
        ["field file='a  b' low=0 high=1", "field file=a b low=0 high=1"],
        ["field file=a' low=0 high=1", "field file=a low=0 high=1"],
    ],
)
def test_an_odd_text_means_what_it_does_to_the_verifier(texts):
    (image, *fields), names = np.random.default_rng(0).random((3, 2, 3, 4, 5)), {}
    theirs = perturb(image, texts, (2.0, 2.0, 2.0), lambda name: fields[names.setdefault(name, len(names))])
    point = np.ones(theirs.parameters)
    centre, _, _ = Members(image, texts, [2.0] * 3, fields).enclose(point, point)
    np.testing.assert_allclose(centre, theirs.realise(point))
