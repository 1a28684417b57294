"""The order of nnU-Net's steps, as `nnUNetv2_predict` runs them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from unet_star.errors import InputError
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.geometry import nnunet_grid
from unet_star.files.pipelines.labels import LARGEST_LABEL, Labelling
from unet_star.files.pipelines.matrices import Matrices
from unet_star.files.pipelines.networks import least_window
from unet_star.files.pipelines.nnunet import plans, preprocessing
from unet_star.files.pipelines.nnunet.preprocessing import Resampling
from unet_star.files.pipelines.nnunet.windows import half_windows
from unet_star.files.pipelines.pipeline import ON_A_CPU, Example, Inference, Pipeline, RawScan, Settings, blaming
from unet_star.files.pipelines.volume import PipelineImage, flips
from unet_star.files.pipelines.weights import StoredWeights
from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.subject import Subject

_READERS = {"SimpleITKIO": "", "NibabelIO": "", "SimpleITKIOWithReorient": "SAR", "NibabelIOWithReorient": "SAR"}


@dataclass(frozen=True, eq=False)
class Cropped:
    """A scan in nnU-Net's order of axes, cropped to the bounding box of its nonzero voxels."""

    volume: PipelineImage
    crop: Matrices
    flipped: Matrices  # by the file's axes
    spacing: list[float]
    target: list[float]  # the spacing to resample to

    @property
    def resampled_size(self) -> list[int]:
        lengths = zip(self.spacing, self.target, self.volume.size, strict=True)
        return [matrices.checked_length(round(now / then * length)) for now, then, length in lengths]


class NnUnet(Pipeline):
    """One configuration of an nnU-Net, with its folds, as a pipeline."""

    kind = "nnU-Net folder"
    sums_in_half = True
    warnings = (ON_A_CPU.format("nnU-Net"),)

    def __init__(self, settings: Settings, weights: Sequence[StoredWeights]) -> None:
        self.settings = settings
        self.weights = weights
        self.files = []
        self.channels = self.network_channels = int(settings["channels"])
        self.configuration = settings["configuration"]
        self.label_steps = tuple(settings["label_steps"])
        self.classes, labelling, self.names = labels_of(settings["dataset"])
        if "ignore" in settings["dataset"]["labels"]:
            self.ignore_label = int(settings["dataset"]["labels"]["ignore"])
        self.forward = Resampling.of(self.configuration, "resampling_fn_data")
        self.backward = Resampling.of(self.configuration, "resampling_fn_probabilities")
        self.labelling = replace(labelling, in_half=not self.backward.in_torch)
        self.window = tuple(matrices.checked_length(int(length)) for length in self.configuration["patch_size"])
        self._check()
        self.axes = _READERS[settings["image_reader_writer"]]
        self.steps = self._steps()

    def _check(self) -> None:
        for name in self.settings["image_reader_writer"], *self.configuration["normalization_schemes"]:
            if name not in (*_READERS, *preprocessing.SCHEMES):
                raise InputError(f"{name} is not supported")
        if self.backward.order > 1:
            raise InputError(f"resampling the logits with order {self.backward.order} is not supported")
        if sorted(self.settings["transpose_forward"]) != [0, 1, 2]:
            raise InputError("transpose_forward must order the axes 0, 1 and 2")
        if self.settings["transpose_backward"] != np.argsort(self.settings["transpose_forward"]).tolist():
            raise InputError("transpose_backward must undo transpose_forward")
        if len(self.window) not in (2, 3) or len(self.configuration["spacing"]) != len(self.window):
            raise InputError("patch_size and spacing must both have two axes, or both three")
        check_size(math.prod(self.window), "patch_size")

    @cached_property
    def networks(self) -> Sequence[Any]:
        return [self._network(weights) for weights in self.weights[: len(self.settings["folds"])]]

    def _network(self, weights: StoredWeights) -> Any:
        with blaming("the network of plans.json"):
            name, arguments = self.settings["architecture"]
            network = plans.built(name, arguments, self.network_channels, self.classes, weights.bytes)
        return weights.given_to(network)

    def example(self, size: Sequence[int]) -> Example:
        network = self._network(self.weights[0])
        return Example(network, self.network_channels, least_window(network, self.network_channels, self.window))

    def geometry(self, subject: Subject) -> Settings:
        assert subject.placement
        axes, spacing = nnunet_grid(subject.placement, self.settings["image_reader_writer"])
        return {"axes": axes, "spacing": list(spacing)}

    def prepare(self, volume: PipelineImage, scan: RawScan) -> Inference:
        cropped = self._cropped(volume, scan)
        return self._inference(cropped, self._normalised(cropped))

    def _turned(self, volume: PipelineImage, scan: RawScan) -> PipelineImage:
        now = scan.geometry["axes"]
        return volume.towards(now, self.axes or now).transposed(self.settings["transpose_forward"])

    def _cropped(self, volume: PipelineImage, scan: RawScan) -> Cropped:
        now = scan.geometry["axes"]
        turned = self._turned(volume, scan)
        spacing = [scan.geometry["spacing"][axis] for axis in turned.order]
        target = [*spacing[: 3 - len(self.window)], *self.configuration["spacing"]]
        crop = preprocessing.crop_to_nonzero(turned)
        return Cropped(turned.resampled(crop), crop, flips(volume.size, now, self.axes or now), spacing, target)

    def _normalised(self, cropped: Cropped) -> PipelineImage:
        """The cropped image with each channel normalised, and then resampled to the target spacing."""
        with blaming("plans.json"):
            masked = self.configuration["use_mask_for_norm"]
            mask = preprocessing.nonzero_mask(cropped.volume) if any(masked) else None
            apart = self.forward.separate_axis(cropped.spacing, cropped.target)

            def prepared(index: int, channel: PipelineImage) -> PipelineImage:
                scheme = self.configuration["normalization_schemes"][index]
                intensities = self.settings["intensities"][str(index)]
                channel, window = preprocessing.normalised(
                    channel, scheme, mask if masked[index] else None, intensities
                )
                return self.forward.applied(channel, cropped.resampled_size, apart, window)

            return cropped.volume.each_channel(prepared)

    def _inference(self, cropped: Cropped, volume: PipelineImage) -> Inference:
        windows = half_windows(volume.size, self.window, self.settings["step"], tuple(self.settings["mirror"]))
        apart = self.backward.separate_axis(cropped.target, cropped.spacing)
        stages = zip(cropped.crop, *self.backward.stages(volume.size, cropped.volume.size, apart), strict=True)
        back = volume.by_file([cut.T @ across @ within for cut, within, across in stages])
        back = [flip @ matrix for flip, matrix in zip(cropped.flipped, back, strict=True)]
        return Inference(self, volume, windows, 0 if len(self.window) == 2 else None, back, self.labelling)

    def _steps(self) -> list[str]:
        settings = self.settings
        schemes = zip(self.configuration["normalization_schemes"], self.configuration["use_mask_for_norm"], strict=True)
        spacing = " x ".join(f"{length:g}" for length in self.configuration["spacing"])
        folds = ", ".join(f"fold_{fold}" for fold in settings["folds"])
        painted = [label for _, label in self.labelling.painting]
        return [
            f"read {'as RAS' if self.axes else 'as stored'}, with the axes {settings['transpose_forward']}",
            "crop to the voxels that are not zero",
            "normalise: " + ", ".join(f"{scheme} within the mask" if masked else scheme for scheme, masked in schemes),
            f"resample to {spacing} mm with order {self.forward.order}",
            f"Gaussian windows of {' x '.join(map(str, self.window))}, in steps of {settings['step']}",
            f"mirror along the axes {settings['mirror']}" if settings["mirror"] else "no mirroring",
            f"{settings['architecture'][0]} ({settings['name']}), the mean of {folds}, summed in float16",
            f"resample the logits back with order {self.backward.order}",
            f"paint the regions as {painted}" if painted else f"take the largest of {self.classes} classes",
            *(f"keep the largest component of the labels {one}" for step in self.label_steps for one in step["groups"]),
        ]


def labels_of(dataset: dict[str, Any]) -> tuple[int, Labelling, tuple[str, ...]]:
    """From dataset.json: the number of output channels, how they give labels, and the names of the labels from 1."""
    labels = {name: np.ravel(value).astype(int) for name, value in dataset["labels"].items() if name != "ignore"}
    named = {int(value[0]): name for name, value in labels.items() if len(value) == 1}
    if all(len(value) == 1 for value in labels.values()):
        classes = len(named)
        labelling = Labelling()
        last = len(named) - 1
    else:
        order = [int(label) for label in dataset["regions_class_order"]]
        classes = sum(bool(value.any()) for value in labels.values())
        last = max(order)
        labelling = Labelling(cut=0.0, painting=tuple(enumerate(order)))
        if len(order) != classes:
            raise InputError(f"regions_class_order has {len(order)} labels for {classes} regions")
    if last > LARGEST_LABEL:
        raise InputError(f"labels above {LARGEST_LABEL} are not supported")
    return classes, labelling, tuple(named.get(label, f"label {label}") for label in range(1, last + 1))
