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
    trainer: str | None = None,
) -> "Pipeline":
    """An nnU-Net results folder, a MONAI bundle or one of its configs, or a folder of TotalSegmentator's weights."""
    from unet_star.files.pipelines.monai.bundle import read_bundle
    from unet_star.files.pipelines.nnunet.folder import read_folder
    from unet_star.files.pipelines.totalsegmentator import read_task, task_in

    if (path / "plans.json").is_file():
        return read_folder(
            path, folds, weights, step=step, mirrors=mirrors, postprocessing=postprocessing, trainer=trainer
        )
    configs = [path / f"configs/inference{suffix}" for suffix in _CONFIG_SUFFIXES] if path.is_dir() else [path]
    config = next(filter(Path.is_file, configs), None)
    path.stat()
    task = None if config else task_in(path)
    if not (config or task):
        raise InputError(f"{path} has neither nnU-Net v2's plans.json nor a MONAI bundle's configs/inference.json")
    if folds or step or trainer or not mirrors:
        raise InputError("--folds, --step-size, --trainer and --disable-tta are for an nnU-Net folder")
    if task and weights:
        raise InputError("TotalSegmentator names its own weights, so it takes no --weights")
    if task:
        return read_task(*task)
    assert config
    return read_bundle(path if path.is_dir() else path.absolute().parents[1], config, weights, postprocessing)
