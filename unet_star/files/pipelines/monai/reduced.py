"""A bundle's config cut down to what decides its labels: plain values, with no reference and no path."""

from pathlib import Path
from typing import Any

import numpy as np

from unet_star.files.pipelines.monai.config import Component, Config
from unet_star.files.pipelines.monai.expressions import Lambda

_ARRAY = "_array_"


def reduced_config(network: Component, inferer: Any, before: list[Component], after: list[Component]) -> dict[str, Any]:
    """A bundle's parts as a config of plain values, which reads as the original did. An argument that was never read
    keeps only its name."""
    return {
        "network": _plain(network, whole=True),
        "inferer": _plain(inferer),
        "preprocessing": {"_target_": "Compose", "transforms": _plain(before)},
        "postprocessing": {"_target_": "Compose", "transforms": _plain(after)},
    }


def restored_config(reduced: dict[str, Any], folder: Path) -> Config:
    return Config(folder, _with_arrays(reduced))


def _plain(value: Any, whole: bool = False) -> Any:
    if isinstance(value, Component):
        plain: dict[str, Any] = {"_target_": value.name}
        for name in value:
            is_needed = name != "device" and (whole or value.config.has_resolved((*value.id, name)))
            plain[name] = _plain(value[name], whole) if is_needed else None
        return plain | {"transform": "@preprocessing"} if value.name == "Invertd" else plain
    if isinstance(value, dict):
        return {name: _plain(item, whole) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, whole) for item in value]
    if isinstance(value, Lambda):
        return f"${value!r}"
    if hasattr(value, "dtype"):  # from a checkpoint, as the architecture of DiNTS is
        array = np.asarray(value)
        return {_ARRAY: array.tolist(), "dtype": array.dtype.name, "is_tensor": hasattr(value, "numpy")}
    return value


def _with_arrays(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_arrays(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _ARRAY not in value:
        return {name: _with_arrays(item) for name, item in value.items()}
    import torch

    array = np.array(value[_ARRAY], value["dtype"])
    return torch.from_numpy(array) if value["is_tensor"] else array
