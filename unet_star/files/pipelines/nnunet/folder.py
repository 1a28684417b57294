"""The folder's files, and the order of nnU-Net's steps."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnx_ops.sliding import Windows, window_weights
from unet_star.errors import InputError
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.geometry import nnunet_grid
from unet_star.files.pipelines.labels import LARGEST_LABEL, Labelling
from unet_star.files.pipelines.nnunet import plans, preprocessing
from unet_star.files.pipelines.nnunet.postprocessing import label_steps_in
from unet_star.files.pipelines.nnunet.preprocessing import Resampling
from unet_star.files.pipelines.pipeline import Example, Pipeline, Scan, blaming, in_windows, least_window
from unet_star.files.pipelines.volume import Matrices, Volume, flips, joined
from unet_star.files.pipelines.weights import read_checkpoint, read_settings, with_weights

CHECKPOINT, STEP = "checkpoint_final.pth", 0.5  # the predictor's defaults
_READERS = {"SimpleITKIO": "", "NibabelIO": "", "SimpleITKIOWithReorient": "SAR", "NibabelIOWithReorient": "SAR"}
_HALF = (
    "nnU-Net sums its logits in float16, and on a GPU computes them so. The verdicts are about float32, "
    "so a voxel whose two best logits differ by about a thousandth of their size may get another label. "
    "Along the edges of the cropped volume its weights underflow, and logits up to 1 apart may swap."
)


class HalfWindows(Windows):
    """nnU-Net keeps the weights and their sum in float16, which flattens the corners of its bell."""

    @cached_property
    def weights(self) -> np.ndarray:
        weights = (10 * window_weights(self.window, "nnunet")).astype(np.float16)
        return weights.clip(min=weights[weights > 0].min())


class NnUnet(Pipeline):
    kind = "nnU-Net folder"

    def __init__(
        self,
        folder: Path,
        folds: Sequence[str] = (),
        checkpoint: str | None = None,
        step: float | None = None,
        mirrors: bool = True,
        postprocessing: bool = True,
    ) -> None:
        paths = _checkpoints(folder, folds, checkpoint or CHECKPOINT)
        self.folder, self.files = folder, [folder / "plans.json", folder / "dataset.json", *paths]
        self.plans, dataset, self.step = read_settings(self.files[0]), read_settings(self.files[1]), step or STEP
        with blaming(str(self.files[1])):
            self.channels = len(dataset.get("modality") or dataset["channel_names"])
            self.classes, self.labelling, self.names = _labels(dataset)
            if "ignore" in dataset["labels"]:
                self.ignore_label = int(dataset["labels"]["ignore"])
        first = read_checkpoint(paths[0])
        with blaming(str(paths[0])):
            name, trainer = first["init_args"]["configuration"], first["trainer_name"]
            self.mirror = [int(axis) for axis in first.get("inference_allowed_mirroring_axes") or () if mirrors]
        with blaming(str(self.files[0])):
            self.configuration = plans.configuration_of(self.plans, name)
            self._read_configuration()
            architecture = plans.architecture_of(self.configuration, trainer)
            self.networks = [plans.built(*architecture, self.channels, self.classes) for _ in paths]
            self.steps = self._steps(f"{architecture[0]} ({name})", [path.parent.name for path in paths])
        for network, path in zip(self.networks, paths, strict=True):
            with blaming(str(path)):
                weights = (first if path == paths[0] else read_checkpoint(path))["network_weights"]
            with_weights(network, weights, path)
        self.left_out = [_HALF]
        if postprocessing:
            numbers = [path.parent.name.removeprefix("fold_") for path in paths]
            files, steps = label_steps_in(folder, numbers, len(self.names))
            self.files += files
            self.label_steps = tuple(steps)
            self.steps += [f"keep the largest component of the labels {group}" for s in steps for group in s["groups"]]

    def _read_configuration(self) -> None:
        configuration, reader = self.configuration, self.plans["image_reader_writer"]
        if stage := configuration.get("previous_stage"):
            raise InputError(f"a cascade is not supported: its input holds the labels of {stage}")
        stated = configuration["preprocessor_name"], self.plans.get("label_manager", "LabelManager"), reader
        for name in *stated, *configuration["normalization_schemes"]:
            if name not in ("DefaultPreprocessor", "LabelManager", *_READERS, *preprocessing.SCHEMES):
                raise InputError(f"{name} is not supported")
        self.axes, self.window = _READERS[reader], [int(length) for length in configuration["patch_size"]]
        self.forward = Resampling.of(configuration, "resampling_fn_data")
        self.backward = Resampling.of(configuration, "resampling_fn_probabilities")
        if self.backward.order > 1:
            raise InputError(f"resampling the logits with order {self.backward.order} is not supported")
        if sorted(self.plans["transpose_forward"]) != [0, 1, 2]:
            raise InputError("transpose_forward must order the axes 0, 1 and 2")
        if self.plans["transpose_backward"] != np.argsort(self.plans["transpose_forward"]).tolist():
            raise InputError("transpose_backward must undo transpose_forward")

    def example(self, size: Sequence[int]) -> Example:
        return Example(self.networks[0], least_window(self.networks[0], self.channels or 1, self.window))

    def run(self, volume: Volume, scan: Scan) -> tuple[Volume, Matrices, Labelling]:
        with blaming(str(self.folder)):
            now, stored = nnunet_grid(scan, self.plans["image_reader_writer"], volume.build.left_out)
            flipped = flips(volume.size, now, self.axes or now)
            volume = volume.towards(now, self.axes or now).transposed(self.plans["transpose_forward"])
            spacing = [stored[axis] for axis in volume.order]
            target = [*spacing[: 3 - len(self.configuration["spacing"])], *self.configuration["spacing"]]
            crop = preprocessing.crop_to_nonzero(volume)
            cropped = volume.resampled(crop)
            logits = self._predicted(self._prepared(cropped, spacing, target))
            stages = self.backward.stages(logits.size, cropped.size, self.backward.separate_axis(target, spacing))
            back = volume.by_file([cut.T @ across @ within for cut, within, across in zip(crop, *stages, strict=True)])
        return logits, [flip @ matrix for flip, matrix in zip(flipped, back, strict=True)], self.labelling

    def _prepared(self, cropped: Volume, spacing: list[float], target: list[float]) -> Volume:
        size = [
            matrices.checked_length(round(a / b * n)) for a, b, n in zip(spacing, target, cropped.size, strict=True)
        ]
        schemes, masked = self.configuration["normalization_schemes"], self.configuration["use_mask_for_norm"]
        mask, channels = preprocessing.nonzero_mask(cropped) if any(masked) else None, []
        for index in range(cropped.channels):
            intensities = self.plans["foreground_intensity_properties_per_channel"][str(index)]
            own = mask if masked[index] else None
            channel, window = preprocessing.normalised(cropped.channel(index), schemes[index], own, intensities)
            channels.append(self.forward.applied(channel, size, self.forward.separate_axis(spacing, target), window))
        return joined(channels)

    def _predicted(self, volume: Volume) -> Volume:
        flat = 3 - len(self.window)  # a 2D network sees each slice across the first axis
        overlap = [*[0.0] * flat, *[1 - self.step] * len(self.window)]
        window, mirror = [*[1] * flat, *self.window], [axis + flat for axis in self.mirror]
        windows = HalfWindows(volume.size, window, overlap, "nnunet", mirror)
        return in_windows(volume, self.networks, windows, 0 if flat else None)

    def _steps(self, network: str, folds: list[str]) -> list[str]:
        schemes = zip(self.configuration["normalization_schemes"], self.configuration["use_mask_for_norm"], strict=True)
        spacing, window = (
            " x ".join(f"{n:g}" for n in sizes) for sizes in (self.configuration["spacing"], self.window)
        )
        return [
            f"read {'as RAS' if self.axes else 'as stored'}, with the axes {self.plans['transpose_forward']}",
            "crop to the voxels that are not zero",
            "normalise: " + ", ".join(scheme + " within the mask" * masked for scheme, masked in schemes),
            f"resample to {spacing} mm with order {self.forward.order}",
            f"Gaussian windows of {window}, in steps of {self.step:g}",
            f"mirror along the axes {self.mirror}" if self.mirror else "no mirroring",
            f"{network}, the mean of {', '.join(folds)}",
            f"resample the logits back with order {self.backward.order}",
            f"paint the regions as {[label for _, label in self.labelling.painting]}"
            if self.labelling.painting
            else f"take the largest of {self.classes} classes",
        ]


def _checkpoints(folder: Path, folds: Sequence[str], name: str) -> list[Path]:
    """Unless they are named: all numbered folds, as nnU-Net finds them, or else `fold_all`."""
    if folds:
        return [folder / f"fold_{fold}" / name for fold in folds]
    found = sorted(path for fold in folder.glob("fold_*") if (path := fold / name).is_file())
    if not found:
        raise InputError(f"{folder} has no fold_*/{name}; name another file with --weights")
    return [path for path in found if path.parent.name != "fold_all"] or found


def _labels(dataset: dict[str, Any]) -> tuple[int, Labelling, tuple[str, ...]]:
    """The network's channels, how they give labels, and the names of the labels from 1."""
    labels = {name: np.ravel(value).astype(int) for name, value in dataset["labels"].items() if name != "ignore"}
    named = {int(value[0]): name for name, value in labels.items() if len(value) == 1}
    if all(len(value) == 1 for value in labels.values()):
        classes, labelling, last = len(named), Labelling(), len(named) - 1
    else:
        order = [int(label) for label in dataset["regions_class_order"]]
        classes, last = sum(bool(value.any()) for value in labels.values()), max(order)
        labelling = Labelling(cut=0.0, painting=tuple(enumerate(order)))
        if len(order) != classes:
            raise InputError(f"regions_class_order has {len(order)} labels for {classes} regions")
    if last > LARGEST_LABEL:
        raise InputError(f"labels above {LARGEST_LABEL} are not supported")
    return classes, labelling, tuple(named.get(label, f"label {label}") for label in range(1, last + 1))
