"""The networks that a bundle may name, and its weights."""

import ast
import inspect
import warnings
from pathlib import Path
from typing import Any

from unet_star.errors import InputError
from unet_star.files.pipelines.monai.config import Component, Config
from unet_star.files.pipelines.monai.expressions import evaluate, parsed
from unet_star.files.pipelines.monai.preprocessing import listed
from unet_star.files.pipelines.weights import extra, read_checkpoint, with_weights

# None of these reads a file or the network by itself. TopologyInstance is a part of DiNTS.
NETWORKS = (
    *("UNet", "Unet", "BasicUNet", "DynUNet", "SegResNet", "SegResNetDS", "AttentionUnet", "VNet", "HighResNet"),
    *("UNETR", "SwinUNETR", "DiNTS", "TopologyInstance"),
)
STATEMENTS = ("initialize", "run", "evaluating", "inference", "finalize")
_FORMER_NAMES = {"dimensions": "spatial_dims", "pos_embed": "proj_type"}


def check_known(network: Any) -> Component:
    if not (isinstance(network, Component) and network.name in NETWORKS):
        raise InputError(f"the network {network!r} is not supported; these are: {', '.join(NETWORKS[2:-1])} and UNet")
    return network


def built(network: Any) -> Any:
    kind = getattr(extra("monai.networks.nets", "monai"), check_known(network).name)
    accepted, arguments = inspect.signature(kind).parameters, {}
    for name in network:
        if name == "device" or (name == "img_size" and name not in accepted):  # SwinUNETR now takes any size
            continue
        value, name = network[name], name if name in accepted else _FORMER_NAMES.get(name, name)
        arguments[name] = built(value) if isinstance(value, Component) else value
    with warnings.catch_warnings(action="ignore"):
        return kind(**arguments)


def weights_of(config: Config, handlers: list[Component]) -> tuple[Path, str]:
    """The file that the bundle loads, and the network's key in it."""
    loaders = [one for one in (*handlers, config.get("checkpointloader")) if one and one.name == "CheckpointLoader"]
    if len({loader.id for loader in loaders}) > 1:
        raise InputError("more than one CheckpointLoader is not supported")
    if loaders:
        return config.file(loaders[0]["load_path"]), next(iter(loaders[0]["load_dict"]))
    for text in statements(config):
        tree, references = parsed(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "torch.load" and node.args:
                path = ast.unparse(node.args[0])
                for number, reference in reversed(list(enumerate(references))):
                    path = path.replace(f"_{number}", f"@{reference}")
                return config.file(evaluate(path, lambda name: config.reference(name, ()), config.checkpoint)), "model"
    return config.file("models/model.pt"), "model"


def statements(config: Config) -> list[str]:
    """What the bundle does when it is run."""
    entries = (entry for name in STATEMENTS for entry in listed(config.raw.get(name, [])))
    return [entry[1:] for entry in entries if isinstance(entry, str) and entry.startswith("$")]


def loaded(network: Any, path: Path, key: str) -> Any:
    checkpoint = read_checkpoint(path)
    return with_weights(network, checkpoint.get(key, checkpoint) if isinstance(checkpoint, dict) else checkpoint, path)
