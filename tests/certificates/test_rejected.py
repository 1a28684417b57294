"""A false claim, or a certificate with a gap, is rejected in one line."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import unet_star
from star_check.crossings import CORNERS
from tests.certificates.cases import (
    WIDE,
    certified,
    certified_case,
    confirmed,
    edit_report,
    rehash,
    rejected,
    set_verdicts,
    store,
    stored,
)
from tests.engine.cases import options
from tests.onnx_ops.sketch import Sketch
from tests.scale import cases as scale


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {parameters: certified_case(tmp_path_factory.mktemp("original"), parameters) for parameters in WIDE}


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda parameters=3: shutil.copytree(originals[parameters], tmp_path / "copy", dirs_exist_ok=True)


@pytest.mark.parametrize("parameters", [1, 3, 20])
def test_every_changed_verdict(copy_of, parameters):
    verdicts = np.load((folder := copy_of(parameters)) / "verdicts.npy")
    changes = [(at, new) for at, old in np.ndenumerate(verdicts) for new in (0, 1) if old not in (new, 3)]
    for at, new in changes[:: 1 if parameters == 1 else 3]:
        (changed := verdicts.copy())[at] = new
        set_verdicts(folder, changed)
        assert f"voxel {at} is not shown" in rejected(folder)


def test_a_changed_count(copy_of):
    edit_report(folder := copy_of(), lambda report: report["counts"].update(unstable=0))
    assert "counts" in rejected(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda report: report.update(dice_at_least=1.0), "Dice"),
        (lambda report: report.update(fragility=[0.0, 0.0]), "fragility"),
        (lambda report: report["classes"][-1].update(dice_at_least=1.0), "Dice"),
        (lambda report: report["classes"][0]["counts"].update(robust=999), "counts"),
        (lambda report: report.update(postprocessing=["largest component"]), "post-processing"),
        (lambda report: report["inputs"].update(postprocessing=["filled holes"]), "post-processing"),
        (lambda report: report.update(format=3), "format"),
        (lambda report: report["inputs"]["perturbations"].pop(), "each stored field"),
    ],
)
def test_a_changed_report(copy_of, change, cause):
    edit_report(folder := copy_of(), change)
    assert cause in rejected(folder)


@pytest.mark.parametrize("number", [1, 2])
def test_each_format_of_report(copy_of, number):
    edit_report(folder := copy_of(), lambda report: report.update(format=number, postprocessing=[]))
    confirmed(folder)


def test_a_changed_reference(copy_of):
    reference = np.load((folder := copy_of()) / "reference.npy")
    lost = (np.load(folder / "verdicts.npy") < 2) & (reference > 0)
    np.save(folder / "reference.npy", np.where(lost, 3 - reference, reference))
    set_verdicts(folder, np.load(folder / "verdicts.npy"))
    assert "another label" in rejected(folder)


def test_a_changed_weight(copy_of):
    proto = onnx.load((folder := copy_of()) / "model.onnx")
    weight = proto.graph.initializer[0]
    weight.CopyFrom(numpy_helper.from_array(1.5 * numpy_helper.to_array(weight), weight.name))
    onnx.save(proto, folder / "model.onnx")
    assert "stored model" in rejected(folder)
    rehash(folder, "model", proto.SerializeToString())
    assert "voxel" in rejected(folder)


def test_a_changed_image(copy_of):
    image = np.load((folder := copy_of()) / "image.npy")
    image *= -1
    np.save(folder / "image.npy", image)
    assert "stored image" in rejected(folder)
    rehash(folder, "image", image)
    assert "voxel" in rejected(folder)


def test_a_wider_set(copy_of):
    def widen(report):
        report["inputs"]["perturbations"] = [
            text.replace("low=-1", "low=-3") for text in report["inputs"]["perturbations"]
        ]

    edit_report(folder := copy_of(), widen)
    assert "is not shown" in rejected(folder)


@pytest.mark.parametrize("name", ["slopes", "shares", "children", "splits"])
@pytest.mark.parametrize("parameters", [3, 20])
def test_hints_that_no_longer_prove(copy_of, parameters, name):
    arrays = stored(folder := copy_of(parameters))
    store(folder, arrays | {name: 1 - arrays[name] if name == "slopes" else 0 * arrays[name]})
    rejected(folder)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e38])
@pytest.mark.parametrize("name", ["lower", "upper", "low", "slopes", "pushes", "shares", "places"])
def test_a_hint_that_is_not_finite(copy_of, name, value):
    arrays = stored(folder := copy_of())
    store(folder, arrays | {name: np.full_like(arrays[name], value)})
    assert name in rejected(folder)


@pytest.mark.parametrize("seed", range(12))
def test_no_hints_confirm_a_false_claim(copy_of, seed):
    """The trees of proved voxels are given to one that is not robust, with random ranges and multipliers."""
    rng, folder = np.random.default_rng(seed), copy_of([3, 20][seed % 2])
    arrays, verdicts, labels = stored(folder), np.load(folder / "verdicts.npy"), np.load(folder / "reference.npy")
    voxel = rng.choice(np.flatnonzero(verdicts == 2))
    verdicts[:] = 3
    verdicts.flat[voxel], own = 0, int(labels.flat[voxel])
    set_verdicts(folder, verdicts)
    arrays["plus"][:] = own * labels.size + voxel
    arrays["minus"][:] = (own + rng.integers(1, 3, len(arrays["minus"]))) % 3 * labels.size + voxel
    for name in rng.choice(["lower", "upper", "slopes", "pushes", "shares", "places"], 3):
        arrays[name] = arrays[name] * rng.choice([0, -1, 1e-3, 1e6]) + rng.normal(0, 1, len(arrays[name])) * (seed % 3)
    arrays["kind"][:] = rng.integers(CORNERS + 1, size=len(arrays["kind"]))
    store(folder, arrays)
    rejected(folder)


def test_a_tree_that_leads_back_to_its_root(copy_of):
    arrays = stored(folder := copy_of())
    store(folder, arrays | {"children": np.ones_like(arrays["children"])})
    rejected(folder)


def test_each_missing_box(tmp_path):
    certified(tmp_path, scale.sketch().proto(), scale.volume((4, 12, 12)), "offset low=-0.5 high=0.5")
    arrays = stored(tmp_path)
    assert len(arrays["high"]) > 2 and confirmed(tmp_path)
    for unit in range(len(arrays["high"])):
        short = np.where(np.arange(len(arrays["high"])) == unit, np.nextafter(arrays["high"], 0), arrays["high"])
        store(tmp_path, arrays | {"high": short})
        assert "on the whole set" in rejected(tmp_path)


@pytest.mark.parametrize("name", ["certificate.npz", "verdicts.npy", "model.onnx", "report.json", "image.npy"])
def test_a_truncated_file(copy_of, run, name):
    path = (folder := copy_of()) / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    done = run("recheck", folder)
    assert (done.code, done.out.count("\n"), done.err) == (1, 1, "") and "not confirmed" in done.out


def test_another_format(copy_of):
    store(folder := copy_of(), stored(folder) | {"format": np.array(2)})
    assert "format 1" in rejected(folder)


@pytest.mark.parametrize(("old", "new"), [("Y_0 1.01", "Y_0 0.99"), ("X_0 1)", "X_0 1.02)"), ("(assert (>= Y", ";")])
def test_a_property_that_can_be_violated(tmp_path, old, new):
    (s := Sketch(1, 1)).Abs("x")
    text = (
        "(declare-const X_0 Real)(declare-const Y_0 Real)(assert (>= X_0 -1))(assert (<= X_0 1))(assert (>= Y_0 1.01))"
    )
    (spec := tmp_path / "p.vnnlib").write_text(text)
    unet_star.verify(s.proto(), spec, options=options(), certificate=(folder := tmp_path / "out"))
    confirmed(folder)
    (folder / "property.vnnlib").write_text(text.replace(old, new))
    rehash(folder, "property", text.replace(old, new).encode())
    assert "clause 1" in rejected(folder)


def test_the_report_and_the_page_say_whether_it_was_rechecked(copy_of, run):
    def says(folder):
        page = " ".join((folder / "report.html").read_text("utf-8").split())
        return bool(
            json.loads((folder / "report.json").read_text("utf-8"))["rechecked"]
        ), "Rechecked</dt><dd>yes" in page

    unet_star.report(folder := copy_of())
    assert says(folder) == (False, False) and "run unet-star recheck" in (folder / "report.html").read_text("utf-8")
    assert run("recheck", folder).code == 0 and says(folder) == (True, True)
    verdicts = np.load(folder / "verdicts.npy")
    verdicts.flat[verdicts.argmin()] = 1
    set_verdicts(folder, verdicts)
    unet_star.report(folder)
    assert says(folder) == (True, False)
    assert run("recheck", folder).code == 1 and says(folder) == (False, False)
