"""Configs and headers that a framework reads in another way than it first seems."""

import json

import nibabel
import numpy as np
import pytest
import torch

import unet_star
from onnx_ops import Model
from specs.perturbations import perturb
from tests.onnx_ops.sketch import Sketch
from tests.pipelines.frameworks import (
    ARGMAX,
    INVERT,
    NEAREST,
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
    segmenter_of,
    step,
    write_scan,
)
from unet_star.errors import InputError
from unet_star.files.pipelines.monai import postprocessing
from unet_star.files.pipelines.pipeline import RawScan
from unet_star.files.pipelines.reading import read_pipeline
from unet_star.files.pipelines.volume import PipelineImage

pytest.importorskip("monai")
DATASET = {"_target_": "Dataset", "transform": "@preprocessing"}
EVALUATOR = {"_target_": "SupervisedEvaluator", "network": "@network", "inferer": "@inferer"}
EVALUATOR |= {"postprocessing": "@postprocessing", "val_data_loader": {"_target_": "DataLoader", "dataset": DATASET}}
SIGMOID = step("Activationsd", "pred", sigmoid=True)
LOADER = {"_target_": "CheckpointLoader", "load_path": "models/other.pt", "load_dict": {"a": 0, "ema": "@network"}}
LOAD = "$@network.load_state_dict(torch.load(@bundle_root + '/models/other.pt')['ema'])"


def edited(folder, entries):
    path = folder / "configs/inference.json"
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | entries))
    return folder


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
        header.set_sform(affine := affine + np.outer([0, 0.5, 0, 0], [0, 0, 1, 0]), 1)
        header.set_zooms(np.linalg.norm(affine[:3, :3], axis=0))
    nibabel.save(nibabel.Nifti1Image(image.get_fdata(dtype=np.float32), None, header), path)
    return path


@pytest.mark.parametrize(
    ("reader", "fault"),
    [
        ("SimpleITKIO", "microns"),
        ("SimpleITKIOWithReorient", "a mirrored sform"),
        ("NibabelIOWithReorient", "no orientation"),
        ("NibabelIO", "a tilt"),
        ("NibabelIOWithReorient", "a wider sform"),
    ],
)
def test_a_header_is_read_as_nnunets_reader_reads_it(reader, fault, tmp_path):
    pytest.importorskip("nnunetv2")
    folder, scan = save_nnunet(tmp_path / "model", reader=reader), with_header(tmp_path / "scan.nii.gz", fault)
    ours, (theirs, _) = our_labels(folder, scan), nnunet_labels(folder, scan)
    assert (theirs > 0).mean() > 0.02 and (ours != theirs).sum() <= 3


def test_itkreader_takes_itks_orientation(tmp_path):
    folder, plain = save_bundle(tmp_path / "model"), write_scan(tmp_path / "plain.nii.gz")
    scan = with_header(tmp_path / "scan.nii.gz", "no orientation")
    assert_same(our_labels(folder, scan), bundle_labels(folder, scan)[0])
    theirs = bundle_labels(folder, plain)[0]  # ITK takes such a file to run to L, P and S, as this one does
    steps = [step("LoadImaged", reader="ITKReader"), step("EnsureChannelFirstd"), RAS, SPACING, WINDOW]
    edited(folder, {"preprocessing": {"_target_": "Compose", "transforms": steps}})
    assert_same(our_labels(folder, scan), theirs)


def test_a_tilted_scan_is_run_on_its_stored_voxels_unless_monai_would_shear_it(tmp_path):
    scan = with_header(tmp_path / "scan.nii.gz", "a tilt")
    folder = save_bundle(tmp_path / "model", (RAS, WINDOW))
    assert_same(our_labels(folder, scan), bundle_labels(folder, scan)[0])
    with pytest.raises(InputError, match="shear"):
        our_labels(save_bundle(tmp_path / "resampling"), scan)


def test_a_pipeline_and_its_tiles_keep_room_for_the_ties_of_the_frameworks_softmax(tmp_path):
    folder = save_bundle(tmp_path / "model")
    network = segmenter_of(folder, write_scan(tmp_path / "scan.nii.gz")).network
    assert network.labels.has_head
    model = Sketch(1, 1, 12, 14, 16)
    model.conv("x", 1, 2)
    proto = model.model().proto
    proto.metadata_props.extend(network.model.proto.metadata_props)
    whole = Model(proto).segmenter((1, 12, 14, 16))
    assert whole.model.on_crop(whole, (1, 6, 7, 8)).labels.has_head


@pytest.mark.parametrize(
    "jump", [step("CropForegroundd", source_key="image"), step("NormalizeIntensityd", nonzero=True)]
)
def test_monais_rounding_next_to_zeros_is_followed_in_a_run_and_refused_by_a_proof(jump, tmp_path, monkeypatch):
    from monai.bundle import ConfigParser

    monkeypatch.setattr(postprocessing, "undoes_normalisation", lambda: False)
    spacing = SPACING | {"pixdim": [2.6, 1.1, 1.6]}
    steps = [step("LoadImaged"), step("EnsureChannelFirstd"), spacing, jump]
    pipeline = read_pipeline(folder := save_bundle(tmp_path / "model", steps[2:]))
    segmenter = segmenter_of(folder, scan := write_scan(tmp_path / "scan.nii.gz", border=2))
    image = segmenter.subject.image
    ours = pipeline.prepare(
        PipelineImage.of(image), RawScan(image, segmenter.pipeline["geometry"])
    ).volume.turned_values
    theirs = ConfigParser({"all": {"_target_": "Compose", "transforms": steps}}).all({"image": scan})["image"].numpy()
    padding = np.subtract(ours.shape, theirs.shape)
    assert (padding >= 0).all() and np.allclose(
        ours[*map(slice, padding // 2, padding // 2 + theirs.shape)], theirs, atol=1e-4
    )
    with pytest.raises(InputError, match=jump["_target_"]):
        segmenter.check_provable(perturb(image, ["gain low=0 high=0.001"]))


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
    assert all(weight.equal(other[name]) for name, weight in bundle.networks[0].state_dict().items())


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
        ({}, {"run": ["$scripts.patch() or @evaluator.run()"]}, "scripts.patch"),
        ({}, {"evaluator": EVALUATOR}, "loads no weights"),
        ({"before": (SPACING | {"pixdim": "$[1] * 3 if torch.cuda.is_available() else [3] * 3"},)}, {}, "GPU"),
        ({"after": (SIGMOID, INVERT)}, {}, "several Sigmoids"),
        ({"after": (INVERT, ARGMAX, step("SqueezeDimd", "pred"), step("FillHolesd", "pred"))}, {}, "SqueezeDimd"),
        ({"after": (ARGMAX,)}, {}, "add Invertd"),
        (
            {"before": (SPACING | {"pixdim": "@l12"},)},
            {"l0": 1} | {f"l{n + 1}": [f"@l{n}"] * 9 for n in range(12)},
            "values",
        ),
    ],
)
def test_what_would_change_the_labels_is_refused(model, entries, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read_pipeline(edited(save_bundle(tmp_path / "model", **model), entries))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"subtrahend": 40, "divisor": 60}, (SIGMOID, INVERT, step("AsDiscreted", "pred", threshold=0.5))),
        ({"subtrahend": 40, "divisor": -60}, (INVERT, ARGMAX)),
        ({}, (ARGMAX, NEAREST)),
    ],
)
def test_an_undone_normalisation_that_changes_the_labels_is_refused(before, after, tmp_path, monkeypatch):
    folder = save_bundle(tmp_path / "model", (step("NormalizeIntensityd", **before),), after)
    monkeypatch.setattr(postprocessing, "undoes_normalisation", lambda: True)
    with pytest.raises(InputError, match="NormalizeIntensityd"):
        read_pipeline(folder)


@pytest.mark.parametrize("sizes", [{"num_res_units": 10**7}, {"num_res_units": 8000}, {"channels": [8000, 8000]}])
def test_a_network_beyond_reason_is_refused(sizes, tmp_path):
    folder = save_bundle(tmp_path / "model")
    network = json.loads((folder / "configs/inference.json").read_text("utf-8"))["network_def"]
    with pytest.raises(InputError, match=r"too large|more than"):
        unet_star.inspect(edited(folder, {"network_def": network | sizes}))


def test_a_config_in_the_manner_of_monais_template(tmp_path):
    """Keys come from MONAI's constants, the loader is off if its file is missing, and nothing is inverted."""
    before, after = [step("ScaleIntensityd", "@image")], [SOFTMAX | {"keys": "@pred"}, ARGMAX | {"keys": "@pred"}]
    folder = save_bundle(tmp_path / "model", before, after, {"_target_": "SimpleInferer"}, out_channels=4)
    edited(folder, {"image": "$monai.utils.CommonKeys.IMAGE", "pred": "$monai.utils.CommonKeys.PRED"})
    theirs = bundle_labels(folder, scan := write_scan(tmp_path / "scan.nii.gz", (12, 16, 14)))[0]
    loader = {"_target_": "CheckpointLoader", "_disabled_": "$not os.path.exists(@path)", "load_path": "@path"}
    saving = step("SaveImaged", "@pred", output_dir="/home/someone", output_dtype="$None", resample=False)
    entries = {"path": "$@bundle_root + '/models/model.pt'", "run": ["$@evaluator.run()"]}
    entries["evaluator"] = EVALUATOR | {"val_handlers": [loader | {"load_dict": {"model": "@network"}}]}
    edited(folder, entries | {"postprocessing": {"_target_": "Compose", "transforms": [*after, saving]}})
    assert_same(our_labels(folder, scan), theirs)
    assert "someone" not in json.dumps(read_pipeline(folder).settings)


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
