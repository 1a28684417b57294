"""Configs and headers that a framework reads in another way than it first seems."""

import json

import nibabel
import numpy as np
import pytest
import torch
from unet_star.tasks.segmentation.case import Case

import unet_star
from onnx_ops import Model
from tests.onnx_ops.sketch import Sketch
from tests.pipelines.frameworks import (
    ARGMAX,
    INVERT,
    NEAREST,
    ONE,
    RAS,
    SOFTMAX,
    SPACING,
    WINDOW,
    assert_same,
    bundle_labels,
    nnunet_labels,
    our_labels,
    save_bundle,
    save_nnunet,
    step,
    write_scan,
)
from unet_star.errors import InputError
from unet_star.files.pipelines.reading import read_pipeline
from unet_star.tasks.segmentation.assessment.experiment import Experiment

pytest.importorskip("monai")
DATASET = {"_target_": "Dataset", "transform": "@preprocessing"}
EVALUATOR = {"_target_": "SupervisedEvaluator", "network": "@network", "inferer": "@inferer"}
EVALUATOR |= {"postprocessing": "@postprocessing", "val_data_loader": {"_target_": "DataLoader", "dataset": DATASET}}
LOADER = {"_target_": "CheckpointLoader", "load_path": "models/other.pt", "load_dict": {"a": 0, "ema": "@network"}}
LOAD = "$@network.load_state_dict(torch.load(@bundle_root + '/models/other.pt')['ema'])"


def edited(folder, entries):
    path = folder / "configs/inference.json"
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | entries))
    return folder


def warnings_of(folder, scan):
    return " ".join(Experiment.open(folder, scan, ["offset low=0 high=1"], 0, ONE).warnings)


def with_header(path, fault):
    image = nibabel.load(write_scan(path))
    header, affine = image.header.copy(), image.affine.copy()
    if fault == "no orientation":
        header["sform_code"] = header["qform_code"] = 0
    elif fault == "microns":
        header.set_sform(affine := np.diag([1000, 1000, 1000, 1]) @ affine, 1)
        header.set_qform(affine, 1)
        header.set_xyzt_units("micron")
    elif fault == "a mirrored sform":
        header.set_sform(np.diag([-1, 1, 1, 1]) @ affine, 2)
    elif fault == "a wider sform":
        header.set_sform(affine * [1.5, 1, 1, 1], 1)
    else:
        header.set_sform(affine + np.outer([0, 0.5, 0, 0], [0, 0, 1, 0]), 1)
    nibabel.save(nibabel.Nifti1Image(image.get_fdata(dtype=np.float32), None, header), path)
    return path


@pytest.mark.parametrize(
    ("reader", "fault"),
    [
        ("SimpleITKIO", "microns"),
        ("SimpleITKIOWithReorient", "a mirrored sform"),
        ("NibabelIOWithReorient", "no orientation"),
        ("NibabelIOWithReorient", "a wider sform"),
    ],
)
def test_a_header_is_read_as_nnunets_reader_reads_it(reader, fault, tmp_path):
    pytest.importorskip("nnunetv2")
    folder, scan = save_nnunet(tmp_path / "model", reader=reader), with_header(tmp_path / "scan.nii.gz", fault)
    ours, (theirs, _) = our_labels(folder, scan), nnunet_labels(folder, scan)
    assert (theirs > 0).mean() > 0.02 and (ours != theirs).sum() <= 3


def test_itkreader_takes_itks_orientation_and_a_witness_may_state_another(tmp_path):
    folder, plain = save_bundle(tmp_path / "model"), write_scan(tmp_path / "plain.nii.gz")
    scan = with_header(tmp_path / "scan.nii.gz", "no orientation")
    assert_same(our_labels(folder, scan), bundle_labels(folder, scan)[0])
    assert "witness" in warnings_of(folder, scan) and not warnings_of(folder, plain)
    theirs = bundle_labels(folder, plain)[0]  # ITK takes such a file to run to L, P and S, as this one does
    steps = [step("LoadImaged", reader="ITKReader"), step("EnsureChannelFirstd"), RAS, SPACING, WINDOW]
    edited(folder, {"preprocessing": {"_target_": "Compose", "transforms": steps}})
    assert_same(our_labels(folder, scan), theirs)


def test_a_scan_that_was_resampled_is_not_what_the_pipeline_reads(tmp_path):
    scan = with_header(tmp_path / "scan.nii.gz", "a tilt")
    assert "as it is stored" in warnings_of(save_bundle(tmp_path / "model"), scan)


def test_a_pipeline_and_its_tiles_keep_room_for_the_ties_of_the_frameworks_softmax(tmp_path):
    folder = save_bundle(tmp_path / "model")
    network = Case.open(folder, write_scan(tmp_path / "scan.nii.gz"), ONE, None, None, None).network
    assert network.labels.has_head
    model = Sketch(1, 1, 12, 14, 16)
    model.conv("x", 1, 2)
    proto = model.model().proto
    proto.metadata_props.extend(network.model.proto.metadata_props)
    whole = Model(proto).segmenter((1, 12, 14, 16))
    assert whole.model.on_crop(whole, (1, 6, 7, 8)).labels.has_head


def test_a_cohort_names_the_scans_that_a_warning_is_about(tmp_path):
    (scans := tmp_path / "scans").mkdir()
    write_scan(scans / "a.nii.gz")
    with_header(scans / "b.nii.gz", "a tilt")
    report = unet_star.cohort(
        save_bundle(tmp_path / "model"), scans, "offset low=0 high=0.01", tmp_path / "out", options=ONE
    )
    assert [text[:9] for text in report["warnings"] if "as it is stored" in text] == ["b.nii.gz:"]


@pytest.mark.parametrize(
    "jump", [step("CropForegroundd", source_key="image"), step("NormalizeIntensityd", nonzero=True)]
)
def test_monais_rounding_next_to_zeros_is_named(jump, tmp_path):
    folder = save_bundle(tmp_path / "model", (SPACING | {"pixdim": [2.6, 1.1, 1.6]}, jump), (ARGMAX, NEAREST))
    scan = write_scan(tmp_path / "scan.nii.gz", border=2)
    assert "MONAI's rounding" in warnings_of(folder, scan)
    assert "rounding" not in warnings_of(folder, write_scan(tmp_path / "full.nii.gz", level=2000))
    with pytest.raises(InputError, match="MONAI's rounding"):
        unet_star.analyze(folder, scan, "gain low=0 high=0.001", options=ONE)


def test_a_macro_from_another_file_takes_this_files_references(tmp_path, monkeypatch):
    folder = save_bundle(tmp_path / "model", (RAS, "%configs/train.json#spacing", WINDOW))
    (folder / "configs/train.json").write_text(json.dumps({"mm": [3] * 3, "spacing": SPACING | {"pixdim": "@mm"}}))
    monkeypatch.chdir(edited(folder, {"mm": [1.7, 1.7, 2]}))
    scan = write_scan(tmp_path / "scan.nii.gz")
    assert_same(our_labels(folder, scan), bundle_labels(folder, scan)[0])


@pytest.mark.parametrize(
    "entries",
    [
        {"initialize": [LOAD], "checkpointloader": LOADER | {"load_path": "models/model.pt"}},
        {"initialize": ["@load"], "load": LOAD},
        {"evaluator": EVALUATOR | {"_requires_": LOAD}},
        {"evaluator": EVALUATOR | {"val_handlers": [LOADER]}},
        {"initialize": ["$@checkpointloader(@evaluator) if @on else None"], "on": True, "checkpointloader": LOADER},
    ],
)
def test_the_weights_are_those_that_the_bundle_loads(entries, tmp_path):
    folder = edited(save_bundle(tmp_path / "model"), entries)
    usual = torch.load(folder / "models/model.pt")
    other = {name: weight + 1 for name, weight in usual.items()}
    torch.save({"model": usual, "a": usual, "ema": other}, folder / "models/other.pt")
    bundle = read_pipeline(folder)
    assert all(weight.equal(other[name]) for name, weight in bundle.network.state_dict().items())
    assert not bundle.left_out


@pytest.mark.parametrize(
    ("model", "entries", "cause"),
    [
        ({}, {"preprocessing#transforms#3#pixdim": [3, 3, 3]}, "preprocessing#transforms#3#pixdim"),
        ({}, {"evaluator": EVALUATOR | {"mode": "train"}}, "mode"),
        ({}, {"evaluator": EVALUATOR | {"decollate": False}}, "decollate"),
        (
            {},
            {"evaluator": EVALUATOR | {"val_data_loader": {"_target_": "my.Loader", "dataset": DATASET}}},
            "my.Loader",
        ),
        ({}, {"evaluator": EVALUATOR | {"val_handlers": [LOADER]}, "run": LOAD.replace("ema", "a")}, "more than once"),
        ({}, {"initialize": ["$@network.load_state_dict(scripts.pruned())"]}, "scripts.pruned"),
        ({"before": (step("EnsureTyped", track_meta=False), SPACING)}, {}, "track_meta"),
        ({"before": (step("EnsureTyped", data_type="numpy"), SPACING)}, {}, "data_type"),
        ({"after": (SOFTMAX, step("ToNumpyd", "pred"), INVERT, ARGMAX)}, {}, "ToNumpyd"),
        ({"after": (step("CastToTyped", "pred", dtype="$torch.float16"), INVERT, ARGMAX)}, {}, "CastToTyped"),
    ],
)
def test_what_would_change_the_labels_is_refused(model, entries, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_pipeline(edited(save_bundle(tmp_path / "model", **model), entries))


@pytest.mark.parametrize(
    ("model", "entries", "cause"),
    [
        ({}, {"run": ["$scripts.patch() or @evaluator.run()"]}, "scripts.patch"),
        ({}, {"evaluator": EVALUATOR}, "loads no weights"),
        ({"before": (SPACING | {"pixdim": "$[1] * 3 if torch.cuda.is_available() else [3] * 3"},)}, {}, "no GPU"),
        ({"after": (step("Activationsd", "pred", sigmoid=True), INVERT, ARGMAX)}, {}, "round to 1"),
    ],
)
def test_what_may_change_the_labels_is_named(model, entries, cause, tmp_path):
    assert cause in " ".join(read_pipeline(edited(save_bundle(tmp_path / "model", **model), entries)).left_out)


def test_inspect_needs_no_whole_window(tmp_path):
    folder = save_bundle(tmp_path / "model", inferer={"_target_": "SlidingWindowInferer", "roi_size": [240, 240, 160]})
    assert max(read_pipeline(folder).example((16, 16, 16)).window) <= 64


def test_a_swin_unetr_is_monais(run, tmp_path):
    pytest.importorskip("einops")
    from monai.networks.nets import SwinUNETR

    sizes = {"in_channels": 1, "out_channels": 2, "feature_size": 12, "depths": [1] * 4}
    folder = save_bundle(tmp_path / "model", inferer={"_target_": "SlidingWindowInferer", "roi_size": [64, 32, 32]})
    torch.manual_seed(0)
    torch.save(SwinUNETR(**sizes).state_dict(), folder / "models/model.pt")
    edited(folder, {"network_def": {"_target_": "SwinUNETR", **sizes}})
    scan = write_scan(tmp_path / "scan.nii.gz")
    assert_same(our_labels(folder, scan), bundle_labels(folder, scan)[0])
    assert "SwinUNETR" in run("inspect", folder).out
