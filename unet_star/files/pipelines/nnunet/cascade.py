"""nnU-Net's cascade: the labels of a first stage are further channels of the second stage's input."""

from collections.abc import Sequence

import numpy as np

from unet_star.errors import InputError
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.nnunet import preprocessing
from unet_star.files.pipelines.nnunet.predictor import Cropped, NnUnet
from unet_star.files.pipelines.nnunet.preprocessing import Resampling
from unet_star.files.pipelines.pipeline import NetworkRunner, RawScan, Segmentation, Settings
from unet_star.files.pipelines.volume import PipelineImage, joined
from unet_star.files.pipelines.weights import StoredWeights

OUTSIDE = -1  # the label that nnU-Net gives to background outside the mask of voxels that are not zero


class Cascade(NnUnet):
    """An nnU-Net cascade as a pipeline."""

    kind = "nnU-Net cascade"
    unprovable = "a cascade feeds the labels of its first stage to its second"

    def __init__(self, settings: Settings, weights: Sequence[StoredWeights]) -> None:
        super().__init__(settings, weights)
        self.previous = NnUnet(settings["previous"], weights[len(settings["folds"]) :])
        self.of_labels = Resampling.of(self.configuration, "resampling_fn_seg", is_seg=True)
        if self.of_labels.in_torch or self.of_labels.order > 1 or self.of_labels.order_z:
            raise InputError("a cascade that resamples its labels in torch, or with a higher order, is not supported")
        if self.previous.settings["image_reader_writer"] != settings["image_reader_writer"]:
            raise InputError("the stages of the cascade have different readers")
        stated = [value for name, value in settings["dataset"]["labels"].items() if name != "ignore"]
        self.foreground = sorted({int(label) for value in stated for label in np.ravel(value)} - {0})
        self.network_channels += len(self.foreground)
        first = [f"first stage: {step}" for step in self.previous.steps]
        self.steps = [*first, *self.steps[:4], "add a mask for each label of the first stage", *self.steps[4:]]

    def segment(self, scan: RawScan, run_networks: NetworkRunner, wanted: np.ndarray | None = None) -> Segmentation:
        earlier = self.previous.segment(scan, run_networks)
        cropped = self._cropped(PipelineImage.of(scan.image), scan)
        image = self._normalised(cropped)
        labels = self._resampled(
            self._turned(PipelineImage.of(earlier.labels()[None]), scan).resampled(cropped.crop), cropped
        )
        masks = np.equal.outer(self.foreground, labels).astype(np.float32)
        if earlier.broken().any():
            masks[:] = np.nan  # the labels mean nothing, and so must what is made from them
        return run_networks(self._inference(cropped, joined([image, image.after(masks, channels=len(masks))])), wanted)

    def _resampled(self, volume: PipelineImage, cropped: Cropped) -> np.ndarray:
        """Resample the first stage's labels as nnU-Net does: each voxel gets the label whose mask interpolates highest.

        Of several such labels, the nearest voxel's wins, or else the least.
        """
        labels = np.where((volume.values == 0) & ~preprocessing.nonzero_mask(cropped.volume), OUTSIDE, volume.values)
        apart = self.of_labels.separate_axis(cropped.spacing, cropped.target)
        within, across = map(volume.by_file, self.of_labels.stages(volume.size, cropped.resampled_size, apart))
        nearest = matrices.applied([matrices.zoomed(*matrix.shape[::-1], 0) for matrix in within], labels)
        winner = nearest.copy()
        best = np.zeros(nearest.shape)
        for label in np.unique(labels):
            share = matrices.applied(within, labels == label, result=np.float64).round(12)
            winner[(share > best) | ((share == best) & (nearest == label))] = label
            np.maximum(best, share, out=best)
        return matrices.applied(across, winner)[0]
