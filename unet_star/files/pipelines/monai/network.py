"""The networks that a bundle may name."""

import inspect
import warnings
from typing import Any

from unet_star.errors import InputError
from unet_star.files.pipelines.monai.config import Component
from unet_star.files.pipelines.networks import built_within_limits
from unet_star.files.pipelines.weights import extra

# None of these reads a file or the network by itself. TopologyInstance is a part of DiNTS.
NETWORKS = (
    *("UNet", "Unet", "BasicUNet", "DynUNet", "SegResNet", "SegResNetDS", "AttentionUnet", "VNet", "HighResNet"),
    *("UNETR", "SwinUNETR", "DiNTS", "TopologyInstance"),
)
MOST_DEPTHS = 5  # of DiNTS, which lists all sets of paths between them
_FORMER_NAMES = {"dimensions": "spatial_dims", "pos_embed": "proj_type"}


def check_known(network: Any) -> Component:
    if not (isinstance(network, Component) and network.name in NETWORKS):
        raise InputError(f"the network {network!r} is not supported; these are: {', '.join(NETWORKS[2:-1])} and UNet")
    return network


def output_channels(network: Any) -> int:
    name = "num_classes" if check_known(network).name == "DiNTS" else "out_channels"
    if name in network:
        return int(network[name])
    return int(inspect.signature(getattr(extra("monai.networks.nets", "monai"), network.name)).parameters[name].default)


def built(network: Any, stored_bytes: int) -> Any:
    kind = getattr(extra("monai.networks.nets", "monai"), check_known(network).name)
    accepted = inspect.signature(kind).parameters
    arguments = {}
    for name in network:
        if name == "device" or (name == "img_size" and name not in accepted):  # SwinUNETR now takes any size
            continue
        value = network[name]
        name = name if name in accepted else _FORMER_NAMES.get(name, name)
        arguments[name] = built(value, stored_bytes) if isinstance(value, Component) else value
    if arguments.get("num_depths", 0) > MOST_DEPTHS:
        raise InputError(f"num_depths is too large; at most {MOST_DEPTHS} are supported")
    with warnings.catch_warnings(action="ignore"):
        module = built_within_limits(kind, arguments, stored_bytes)
    return _with_stated_channels(module) if network.name.endswith("UNETR") else module


def _with_stated_channels(network: Any) -> Any:
    """Give each InstanceNorm without weights a unit scale and zero bias, since after attention the exporter cannot
    infer its channels."""
    import torch

    for layer in network.modules():
        if isinstance(layer, torch.nn.InstanceNorm2d | torch.nn.InstanceNorm3d) and not layer.affine:
            del layer.weight, layer.bias
            layer.register_buffer("weight", torch.ones(layer.num_features), persistent=False)
            layer.register_buffer("bias", torch.zeros(layer.num_features), persistent=False)
    return network
