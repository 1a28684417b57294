"""TotalSegmentator's tasks, as its version 2.18 runs them on a CPU with `--ml` and otherwise default options."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import scipy

from unet_star.errors import InputError
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.geometry import axes_in_nibabel, in_nibabel
from unet_star.files.pipelines.nnunet.folder import read_folder
from unet_star.files.pipelines.nnunet.predictor import NnUnet
from unet_star.files.pipelines.pipeline import Example, NetworkRunner, Pipeline, RawScan, Segmentation, Settings
from unet_star.files.pipelines.weights import StoredWeights
from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.subject import Subject
from unet_star.files.scans.volume import turned

CANONICAL = "RAS"  # the order of nibabel's array, in which TotalSegmentator resamples
SPLIT_ABOVE = 512 * 512 * 900  # voxels


@dataclass(frozen=True)
class Task:
    """One TotalSegmentator task: its nnU-Net data sets, and the settings with which it runs them."""

    name: str
    datasets: tuple[int, ...]  # in the order in which their labels are numbered and painted
    spacing: float
    trainer: str
    step: float = 0.8


# The tasks that neither crop by another model nor post-process their labels.
TASKS = (
    Task("total", (291, 292, 293, 294, 295), 1.5, "nnUNetTrainerNoMirroring"),
    Task("total --fast", (297,), 3.0, "nnUNetTrainer_4000epochs_NoMirroring"),
    Task("total --fastest", (298,), 6.0, "nnUNetTrainer_4000epochs_NoMirroring"),
    Task("total_v3", (831, 832, 833, 834, 835), 1.5, "nnUNetTrainerNoMirroring"),
    Task("total_v3 --fast", (836,), 3.0, "nnUNetTrainer_4000epochs_NoMirroring"),
    Task("total_v3 --fastest", (837,), 6.0, "nnUNetTrainer_4000epochs_NoMirroring"),
    Task("total_mr", (850, 851), 1.5, "nnUNetTrainer_2000epochs_NoMirroring"),
    Task("total_mr --fast", (852,), 3.0, "nnUNetTrainer_2000epochs_NoMirroring"),
    Task("total_mr --fastest", (853,), 6.0, "nnUNetTrainer_2000epochs_NoMirroring"),
)


def task_in(path: Path) -> tuple[Task, Path] | None:
    """The TotalSegmentator task that a path stands for, with the folder of all weights; None if it is none.

    A dataset's folder stands for its own task, and the folder of all weights for `total`.
    """
    path = path.absolute()
    if named := re.match(r"Dataset(\d{3})_TotalSeg", path.name):
        if task := next((task for task in TASKS if int(named[1]) in task.datasets), None):
            return task, path.parent
        raise InputError(f"{path.name} is not of a supported task of TotalSegmentator: total, total_v3, total_mr")
    if any(path.glob(f"Dataset{TASKS[0].datasets[0]}_TotalSeg*")):
        return TASKS[0], path
    return None


def read_task(task: Task, root: Path) -> "TotalSegmentator":
    parts = []
    for dataset in task.datasets:
        pattern = f"Dataset{dataset}_*/{task.trainer}__nnUNetPlans__3d_fullres"
        if len(found := list(root.glob(pattern))) != 1:
            raise InputError(f"TotalSegmentator's task {task.name} needs one folder {pattern} in {root}")
        parts.append(read_folder(found[0], ["0"], step=task.step, mirrors=False, postprocessing=False))
    settings = {"task": task.name, "spacing": task.spacing, "parts": [part.settings for part in parts]}
    pipeline = TotalSegmentator(settings, [part.weights[0] for part in parts])
    pipeline.files = [file for part in parts for file in part.files]
    return pipeline


class TotalSegmentator(Pipeline):
    kind = "TotalSegmentator task"
    channels = 1
    warnings = NnUnet.warnings
    unprovable = "TotalSegmentator cuts the resampled scan to whole numbers"

    def __init__(self, settings: Settings, weights: Sequence[StoredWeights]) -> None:
        self.settings = settings
        self.weights = weights
        self.files = []
        self.parts = [NnUnet(part, [own]) for part, own in zip(settings["parts"], weights, strict=True)]
        self.names = tuple(name for part in self.parts for name in part.names)
        if len(self.names) > np.iinfo(np.uint8).max:
            raise InputError(f"the task has {len(self.names)} labels, and at most 255 are supported")
        self.steps = [
            f"the task {settings['task']}, as TotalSegmentator 2.18 runs it",
            f"turn to RAS, resample linearly to {settings['spacing']:g} mm, and cut to whole numbers",
            *(f"network {number}: {step}" for number, part in enumerate(self.parts, 1) for step in part.steps),
            "paint each network's labels over those before, and take the nearest voxel back",
        ]

    def example(self, size: Sequence[int]) -> Example:
        return self.parts[0].example(size)

    def geometry(self, subject: Subject) -> Settings:
        """The scan's axes, zoom and resampled spacing as TotalSegmentator finds them: from the affine alone, in
        float32."""
        assert subject.placement
        stored = in_nibabel(subject.placement)
        image = nibabel.as_closest_canonical(nibabel.Nifti1Image(stored.dataobj, stored.affine))
        zoom = np.array(image.header.get_zooms()) / np.full(3, self.settings["spacing"])
        resampled = nibabel.Nifti1Image(stored.dataobj, image.affine / [*zoom, 1])
        spacing = [float(length) for length in resampled.header.get_zooms()[::-1]]
        return {"axes": axes_in_nibabel(stored), "zoom": zoom.tolist(), "spacing": spacing}

    def segment(self, scan: RawScan, run_networks: NetworkRunner, wanted: np.ndarray | None = None) -> Segmentation:
        geometry = scan.geometry
        image = turned(scan.image[0], geometry["axes"], CANONICAL)
        size = np.rint(np.multiply(image.shape, geometry["zoom"])).astype(int).tolist()
        check_size(math.prod(size), "the resampled scan")
        if len(self.parts) > 1 and math.prod(size) > SPLIT_ABOVE:
            raise InputError("TotalSegmentator would split a scan this large in three, which is not supported")
        resampled = image
        if geometry["zoom"] != [1, 1, 1]:  # SciPy's own rounding decides on which side of a whole number a voxel lies
            resampled = np.trunc(scipy.ndimage.zoom(image, geometry["zoom"], np.float64, order=1, mode="nearest"))
        inner = RawScan(resampled.T[None].astype(np.float32, order="C"), geometry | {"axes": CANONICAL[::-1]})
        parts = [part.segment(inner, run_networks) for part in self.parts]
        return _Painted(parts, [_nearest(*pair) for pair in zip(size, image.shape, strict=True)], geometry["axes"])


def _nearest(length: int, count: int) -> np.ndarray:
    """The source index of each of `count` voxels, when SciPy's `zoom` of order 0 resizes an axis of this length."""
    return scipy.ndimage.zoom(np.arange(length), matrices.checked_length(count) / length, order=0, mode="nearest")


@dataclass(frozen=True, eq=False)
class _Painted:
    """A `Segmentation` on the scan's grid, of several networks' labels, numbered consecutively and painted over each
    other."""

    parts: Sequence[Segmentation]
    nearest: Sequence[np.ndarray]  # for each canonical axis of the scan, the networks' index
    axes: str  # of the scan's file
    regions = False

    @property
    def channels(self) -> int:
        return 1 + sum(part.channels - 1 for part in self.parts)

    def labels(self) -> np.ndarray:
        labels = np.zeros_like(self.parts[0].labels())
        before = 0
        for part in self.parts:
            np.copyto(labels, part.labels() + before, where=part.labels() > 0)
            before += part.channels - 1
        return self._on_scan(labels)

    def broken(self) -> np.ndarray:
        return self._on_scan(np.logical_or.reduce([part.broken() for part in self.parts]))

    def margins(self, expected: np.ndarray) -> np.ndarray:
        """The least margin of any network at each voxel, negated where the label is not the `expected` one."""
        margins = self._on_scan(np.minimum.reduce([part.margins(part.labels()) for part in self.parts]))
        return np.negative(margins, out=margins, where=self.labels() != expected)

    def _on_scan(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(turned(values.T[np.ix_(*self.nearest)], CANONICAL, self.axes))
