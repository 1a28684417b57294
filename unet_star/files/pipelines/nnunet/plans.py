"""`plans.json` in its older and its newer form, and the network that it describes."""

import re
from typing import Any

from unet_star.errors import InputError
from unet_star.files.pipelines.networks import built_within_limits
from unet_star.files.pipelines.weights import extra

ARCHITECTURES = {"PlainConvUNet": "unet", "ResidualEncoderUNet": "unet", "ResidualUNet": "residual_unet"}
MOST_STAGES = 16
_LAYERS = re.compile(
    r"torch\.nn\.(?:modules\.\w+\.)?((?:Conv|InstanceNorm|BatchNorm|Dropout)[23]d|Dropout|(?:Leaky|P)?ReLU|G?ELU|SiLU)"
)
# nnU-Net's own trainers. They differ in training alone, but for BN, and for the mirroring that a checkpoint states.
_TRAINERS = re.compile(
    r"nnUNetTrainer(_?(\d+ep(ochs?)?|DA5|ord0|(DA)?Seg[oO]rd0|NoDA|NoMirroring|onlyMirror01|noDummy2DDA|warmup|CosAnneal"
    r"|(Vanilla)?Ada[mn](\den\d)?|(Dice|CE|DiceCE|Topk10|DiceTopK10)Loss|noSmooth|LS01|NoDeepSupervision|BN"
    r"|probabilisticOversampling(_0\d\d)?)){0,4}"
)


def configuration_of(plans: dict[str, Any], name: str) -> dict[str, Any]:
    known = plans["configurations"]
    merged = dict[str, Any]()
    seen = set[str]()
    while name is not None:
        if name not in known or name in seen:
            raise InputError(f"the configuration {name!r} is missing, or inherits from itself")
        seen.add(name)
        merged = known[name] | merged
        name = known[name].get("inherits_from")
    return merged


def architecture_of(configuration: dict[str, Any], trainer: str) -> tuple[str, dict[str, Any]]:
    """The network's class and its arguments, with the kinds of layer still as names."""
    if not _TRAINERS.fullmatch(trainer):
        raise InputError(
            f"the trainer {trainer} is not one of nnU-Net's, so it may build another network; if it changes only the "
            "training, add --trainer nnUNetTrainer"
        )
    axes = len(configuration["patch_size"])
    if newer := configuration.get("architecture"):
        name = newer["network_class_name"]
        arguments = dict(newer["arch_kwargs"])
    else:
        name = configuration["UNet_class_name"]
        arguments = _older_arguments(configuration, axes)
    package, _, name = (whole := name).rpartition(".")
    if name not in ARCHITECTURES or package.partition(".")[0] not in ("", "dynamic_network_architectures"):
        raise InputError(f"the network {whole} is not supported; these are: {', '.join(ARCHITECTURES)}")
    if "BN" in trainer:
        arguments |= {"norm_op": f"torch.nn.BatchNorm{axes}d", "norm_op_kwargs": {"eps": 1e-5, "affine": True}}
    return name, arguments


def built(name: str, arguments: dict[str, Any], channels: int, classes: int, stored_bytes: int) -> Any:
    import torch

    layers = {}
    for key in "conv_op", "norm_op", "dropout_op", "nonlin":
        if (layer := arguments.get(key)) is not None:
            if not (known := _LAYERS.fullmatch(layer)):
                raise InputError(f"the layer {layer} is not supported")
            layers[key] = getattr(torch.nn, known[1])
    module = extra(f"dynamic_network_architectures.architectures.{ARCHITECTURES[name]}", "nnunet")
    fixed = {"input_channels": channels, "num_classes": classes, "deep_supervision": False}
    return built_within_limits(getattr(module, name), arguments | layers | fixed, stored_bytes)


def _older_arguments(configuration: dict[str, Any], axes: int) -> dict[str, Any]:
    depths, most = configuration["n_conv_per_stage_encoder"], configuration["unet_max_num_features"]
    if len(depths) > MOST_STAGES:
        raise InputError(f"more than {MOST_STAGES} stages are not supported")
    return {
        "n_stages": len(depths),
        "features_per_stage": [min(configuration["UNet_base_num_features"] * 2**i, most) for i in range(len(depths))],
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        "n_conv_per_stage" if configuration["UNet_class_name"] == "PlainConvUNet" else "n_blocks_per_stage": depths,
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        "conv_op": f"torch.nn.Conv{axes}d",
        "conv_bias": True,
        "norm_op": f"torch.nn.InstanceNorm{axes}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "nonlin": "torch.nn.LeakyReLU",
    }
