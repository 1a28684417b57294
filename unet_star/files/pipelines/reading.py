"""Which kind of pipeline a path holds."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unet_star.errors import InputError

if TYPE_CHECKING:
    from unet_star.files.pipelines.pipeline import Pipeline

_CONFIG_SUFFIXES = (".json", ".yaml", ".yml")


def is_saved_pipeline(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and (Path(model).is_dir() or Path(model).suffix in _CONFIG_SUFFIXES)


def read_pipeline(
    path: Path,
    weights: str | None = None,
    folds: Sequence[str] = (),
    step: float | None = None,
    mirrors: bool = True,
    postprocessing: bool = True,
) -> "Pipeline":
    """An nnU-Net results folder, a MONAI bundle, or one config in a bundle's `configs`."""
    from unet_star.files.pipelines.monai.bundle import Bundle
    from unet_star.files.pipelines.nnunet.folder import NnUnet

    if (path / "plans.json").is_file():
        return NnUnet(path, folds, weights, step, mirrors, postprocessing)
    configs = [path / f"configs/inference{suffix}" for suffix in _CONFIG_SUFFIXES] if path.is_dir() else [path]
    if not (config := next(filter(Path.is_file, configs), None)):
        path.stat()
        raise InputError(f"{path} has neither nnU-Net v2's plans.json nor a MONAI bundle's configs/inference.json")
    if folds or step or not mirrors:
        raise InputError("--folds, --step-size and --disable-tta are for an nnU-Net folder")
    return Bundle(path if path.is_dir() else path.absolute().parents[1], config, weights, postprocessing)
