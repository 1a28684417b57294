"""Reading an nnU-Net results folder into the settings and the weights that define its prediction."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unet_star.errors import InputError
from unet_star.files.pipelines.nnunet import plans
from unet_star.files.pipelines.nnunet.cascade import Cascade
from unet_star.files.pipelines.nnunet.postprocessing import label_steps_in
from unet_star.files.pipelines.nnunet.predictor import NnUnet, labels_of
from unet_star.files.pipelines.pipeline import Settings, blaming
from unet_star.files.pipelines.weights import StoredWeights, read_checkpoint, read_settings

# The defaults of nnU-Net's predictor.
CHECKPOINT = "checkpoint_final.pth"
STEP = 0.5
_WEIGHTS = "network_weights"


def read_folder(
    folder: Path,
    folds: Sequence[str] = (),
    checkpoint: str | None = None,
    step: float | None = None,
    mirrors: bool = True,
    postprocessing: bool = True,
    trainer: str | None = None,
    is_first_stage: bool = False,
) -> NnUnet:
    """Read an nnU-Net results folder as a pipeline.

    `trainer` replaces the checkpoint's own. A cascade's first stage lies beside it, and takes the same options.
    """
    paths = _checkpoints(folder, folds, checkpoint or CHECKPOINT)
    files = [folder / "plans.json", folder / "dataset.json", *paths]
    stated, dataset = read_settings(files[0]), read_settings(files[1])
    settings: Settings = {"folds": [path.parent.name.removeprefix("fold_") for path in paths], "step": step or STEP}
    with blaming(str(files[1])):
        settings["channels"] = len(dataset.get("modality") or dataset["channel_names"])
        settings["dataset"] = {name: dataset[name] for name in ("labels", "regions_class_order") if name in dataset}
        last = len(labels_of(dataset)[2])
    first = read_checkpoint(paths[0])
    with blaming(str(paths[0])):
        settings["name"] = str(first["init_args"]["configuration"])
        settings["mirror"] = [int(axis) for axis in first.get("inference_allowed_mirroring_axes") or () if mirrors]
        network_of = trainer or first["trainer_name"]
    own_files, settings["label_steps"] = label_steps_in(folder, settings["folds"], last) if postprocessing else ([], [])
    weights = [StoredWeights(path, _WEIGHTS) for path in paths]
    with blaming(str(files[0])):
        settings |= _of_plans(stated, settings["name"], network_of)
        if not (stage := settings["configuration"].get("previous_stage")):
            pipeline = NnUnet(settings, weights)
            pipeline.files = files + own_files
            return pipeline
    earlier = folder.absolute().parent / f"{folder.absolute().name.removesuffix(settings['name'])}{stage}"
    if is_first_stage:
        raise InputError("a cascade of more than two stages is not supported")
    if not (earlier / "plans.json").is_file():
        raise InputError(f"this cascade needs its first stage in the folder {earlier.name} beside it")
    previous = read_folder(
        earlier,
        folds,
        checkpoint,
        step=step,
        mirrors=mirrors,
        postprocessing=False,
        trainer=trainer,
        is_first_stage=True,
    )
    with blaming(str(files[0])):
        cascade = Cascade(settings | {"previous": previous.settings}, [*weights, *previous.weights])
    cascade.files = files + own_files + previous.files
    return cascade


def _of_plans(stated: dict[str, Any], name: str, trainer: str) -> Settings:
    configuration = plans.configuration_of(stated, name)
    older = "foreground_intensity_properties_by_modality"
    newer = "foreground_intensity_properties_per_channel"
    used = ("patch_size", "spacing", "normalization_schemes", "use_mask_for_norm", "previous_stage", "resampling_fn_")
    for kind, usual in (
        (configuration["preprocessor_name"], "DefaultPreprocessor"),
        (stated.get("label_manager", "LabelManager"), "LabelManager"),
    ):
        if kind != usual:
            raise InputError(f"{kind} is not supported")
    return {
        "configuration": {key: value for key, value in configuration.items() if key.startswith(used)},
        "architecture": list(plans.architecture_of(configuration, trainer)),
        "intensities": stated[older if older in stated and newer not in stated else newer],
        **{key: stated[key] for key in ("image_reader_writer", "transpose_forward", "transpose_backward")},
    }


def _checkpoints(folder: Path, folds: Sequence[str], name: str) -> list[Path]:
    """The checkpoint files of the named folds; by default of all numbered folds, as nnU-Net finds them, or else
    `fold_all`."""
    if folds:
        return [folder / f"fold_{fold}" / name for fold in folds]
    found = sorted(path for fold in folder.glob("fold_*") if (path := fold / name).is_file())
    if not found:
        raise InputError(f"{folder} has no fold_*/{name}; name another file with --weights")
    return [path for path in found if path.parent.name != "fold_all"] or found
