"""Small models saved as nnU-Net and MONAI save them, and those frameworks' own predictors."""

import json
import os
import warnings

import nibabel
import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage

from tests.files.scan_files import SQUARE
from unet_star import Options
from unet_star.study.label_steps import LabelSteps
from unet_star.study.segmenter import open_model

ONE = Options(workers=1, timeout=120)
TIE = 5e-4  # between two probabilities


def write_scan(path, shape=(11, 17, 14), spacing=(1.3, 1.1, 1.6), direction=SQUARE, seed=0, border=0, level=40):
    """Smooth blobs in HU, with a frame of zeros that is `border` voxels wide."""
    voxels = level + 900 * ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    scan = sitk.GetImageFromArray(np.pad(voxels.astype(np.float32), border))
    scan.SetSpacing(spacing)
    scan.SetOrigin((-20.0, 7.0, 31.0))
    scan.SetDirection(np.ravel(direction).tolist())
    sitk.WriteImage(scan, path)
    return path


def voxels_of(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def segmenter_of(model, scan, options=ONE, **settings):
    opened = open_model(model, **settings)
    segmenter = opened.on(opened.read(scan, None, options.memory), options)
    segmenter.prepare(moves=False)
    return segmenter


def our_labels(model, scan, **settings):
    segmenter = segmenter_of(model, scan, **settings)
    found = segmenter.run(segmenter.subject.image)
    return LabelSteps.of(segmenter.label_steps, found.regions).apply(found.labels())


def assert_same(ours, theirs, ties=False):
    assert ours.shape == theirs.shape and (theirs != np.bincount(theirs.ravel()).argmax()).mean() > 0.02
    assert np.mean(ties) < 0.05 and ((ours == theirs) | ties).all()


def _resampling(order, separate):
    return {"is_seg": False, "order": order, "order_z": 0, "force_separate_z": separate}


def save_nnunet(
    folder,
    patch=(8, 8, 8),
    spacing=(2.0, 1.7, 1.7),
    schemes=("CTNormalization",),
    masked=False,
    residual=False,
    older=False,
    folds=(0,),
    mirror=(),
    regions=False,
    transpose=(0, 1, 2),
    reader="SimpleITKIO",
    order=3,
    in_torch=False,
    previous=None,
):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    axes, name = len(patch), "ResidualEncoderUNet" if residual else "PlainConvUNet"
    kernels, strides = [[3] * axes] * 2, [[1] * axes, [2] * axes]
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": list(patch),
        "spacing": list(spacing),
        "normalization_schemes": list(schemes),
        "use_mask_for_norm": [masked] * len(schemes),
        **{f"resampling_fn_{what}": "resample_data_or_seg_to_shape" for what in ("data", "seg", "probabilities")},
        "resampling_fn_data_kwargs": _resampling(order, None),
        "resampling_fn_seg_kwargs": _resampling(1, None) | {"is_seg": True},
        "resampling_fn_probabilities_kwargs": _resampling(1, None),
    }
    for what in ("data", "seg", "probabilities") if in_torch else ():
        configuration[f"resampling_fn_{what}"] = "resample_torch_fornnunet"
        configuration[f"resampling_fn_{what}_kwargs"] = {"is_seg": what == "seg", "memefficient_seg_resampling": False}
    if previous:
        configuration["previous_stage"] = previous
    if older:
        configuration |= {"UNet_class_name": name, "UNet_base_num_features": 3, "unet_max_num_features": 5}
        configuration |= {"n_conv_per_stage_encoder": [1, 1], "n_conv_per_stage_decoder": [1]}
        configuration |= {
            "num_pool_per_axis": [1] * axes,
            "conv_kernel_sizes": kernels,
            "pool_op_kernel_sizes": strides,
        }
    else:
        arguments = {"n_stages": 2, "features_per_stage": [3, 5], "kernel_sizes": kernels, "strides": strides}
        arguments |= {"n_blocks_per_stage" if residual else "n_conv_per_stage": [1, 1], "n_conv_per_stage_decoder": [1]}
        arguments |= {"conv_op": f"torch.nn.modules.conv.Conv{axes}d", "conv_bias": True, "dropout_op": None}
        arguments |= {"norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{axes}d", "nonlin": "torch.nn.LeakyReLU"}
        arguments |= {"norm_op_kwargs": {"eps": 1e-5, "affine": True}, "nonlin_kwargs": {"inplace": True}}
        configuration["architecture"] = {
            "network_class_name": f"dynamic_network_architectures.architectures.unet.{name}",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        }
    intensities = {"mean": 35.0, "std": 60.0, "percentile_00_5": -70.0, "percentile_99_5": 150.0}
    plans = {
        "dataset_name": "Dataset001_Blobs",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "configurations": {"base": configuration, "own": {"inherits_from": "base"}},
        "foreground_intensity_properties_per_channel": {str(c): intensities for c in range(len(schemes))},
    }
    dataset = {"channel_names": {str(c): "CT" for c in range(len(schemes))}, "file_ending": ".nii.gz"}
    dataset["labels"] = {"background": 0, "organ": [1, 2] if regions else 1, "lesion": 2}
    dataset |= {"regions_class_order": [1, 2]} if regions else {}
    folder.mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    for fold in folds:
        torch.manual_seed(fold)
        with warnings.catch_warnings(action="ignore"):
            manager = PlansManager(plans)
            sizes = len(schemes) + (2 if previous else 0), manager.get_label_manager(dataset).num_segmentation_heads
            network = nnUNetTrainer.build_network_architecture(manager, manager.get_configuration("own"), *sizes, False)
        network.decoder.seg_layers[-1].bias.data.zero_()
        checkpoint = {"network_weights": network.state_dict(), "trainer_name": "nnUNetTrainer"}
        checkpoint |= {"init_args": {"configuration": "own"}, "inference_allowed_mirroring_axes": mirror or None}
        (folder / f"fold_{fold}").mkdir()
        torch.save(checkpoint | {"_best_ema": np.float64(0.5)}, folder / f"fold_{fold}/checkpoint_final.pth")
    return folder


def nnunet_labels(folder, *channels, step=0.5, earlier=None):
    """What `nnUNetv2_predict` writes, and which voxels are near a tie."""
    os.environ["nnUNet_compile"] = "false"  # noqa: SIM112
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor, out = nnUNetPredictor(step, device=torch.device("cpu"), allow_tqdm=False), folder.parent / "predicted"
    threads = torch.get_num_threads()
    with warnings.catch_warnings(action="ignore"):
        predictor.initialize_from_trained_model_folder(str(folder), None)
        predictor.predict_from_files_sequential([list(map(str, channels))], [str(out)], True, True, earlier)
    torch.set_num_threads(threads)
    labels, shares = np.asarray(nibabel.load(f"{out}.nii.gz").dataobj).T, np.load(f"{out}.npz")["probabilities"]
    gaps = (
        abs(2 * shares - 1).min(0) if predictor.label_manager.has_regions else np.diff(np.sort(shares, 0), axis=0)[-1]
    )
    return labels, gaps < TIE if gaps.shape == labels.shape else False  # a reader that reorients leaves them turned


def step(name, keys="image", **arguments):
    return {"_target_": name, "keys": keys, **arguments}


WINDOW = step("ScaleIntensityRanged", a_min=-70, a_max=150, b_min=0, b_max=1, clip=True)
RAS, SPACING = step("Orientationd", axcodes="RAS"), step("Spacingd", pixdim=[1.7, 1.7, 2.0], mode="bilinear")
SOFTMAX, ARGMAX = step("Activationsd", "pred", softmax=True), step("AsDiscreted", "pred", argmax=True)
INVERT = step("Invertd", "pred", transform="@preprocessing", orig_keys="image", nearest_interp=False)
NEAREST = INVERT | {"nearest_interp": True}
SLIDING = {"_target_": "SlidingWindowInferer", "roi_size": [8, 8, 8], "overlap": 0.25}


def save_bundle(folder, before=(RAS, SPACING, WINDOW), after=(SOFTMAX, INVERT, ARGMAX), inferer=SLIDING, **network):
    from monai.networks.nets import UNet

    network = {"spatial_dims": 3, "in_channels": 1, "out_channels": 2, "channels": [3, 4], "strides": [2]} | network
    config = {
        "network_def": {"_target_": "UNet", "norm": "batch", **network},
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "network": "$@network_def.to(@device)",
        "preprocessing": {
            "_target_": "Compose",
            "transforms": [step("LoadImaged"), step("EnsureChannelFirstd"), *before],
        },
        "inferer": inferer,
        "postprocessing": {"_target_": "Compose", "transforms": list(after)},
    }
    torch.manual_seed(0)
    module = UNet(norm="batch", **network)
    for name, weight in module.named_parameters():
        weight.data *= 0.05 if name.endswith("bias") else 2
    for part in "configs", "models":
        (folder / part).mkdir(parents=True)
    (folder / "configs/inference.json").write_text(json.dumps(config))
    torch.save(module.state_dict(), folder / "models/model.pt")
    return folder


def bundle_labels(folder, scan):
    """`[channel, z, y, x]`, by MONAI's own reading of the config."""
    from monai.bundle import ConfigParser

    parser = ConfigParser()
    parser.read_config(folder / "configs/inference.json")
    parser["device"] = "cpu"
    parts = map(parser.get_parsed_content, ("network", "preprocessing", "inferer", "postprocessing"))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        network, before, inferer, after = parts
        network.load_state_dict(torch.load(folder / "models/model.pt"))
        data = before({"image": str(scan)})
        data["pred"] = inferer(data["image"][None], network.eval())[0]
        return after(data)["pred"].numpy().transpose(0, 3, 2, 1).astype(np.uint8)
