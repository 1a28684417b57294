"""An ONNX model with the preprocessing that the user has stated, as a pipeline."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from onnx_ops import Model
from onnx_ops.inference.sliding import Windows, in_recent_opset, sliding_window
from unet_star.files.pipelines import matrices, statistics
from unet_star.files.pipelines.labels import Labelling
from unet_star.files.pipelines.matrices import Matrices
from unet_star.files.pipelines.pipeline import Inference, Pipeline, RawScan, Settings
from unet_star.files.pipelines.volume import PipelineImage, flips, joined
from unet_star.files.scans.placement import laid_over
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Subject
from unet_star.files.scans.volume import turned


class Recipe(Pipeline):
    kind = "recipe"

    def __init__(
        self,
        model: Model,
        steps: Preprocessing,
        windows: Callable[[Sequence[int]], Windows | None],
        deployed: Callable[[Model, Sequence[int]], Model],
    ) -> None:
        """Wrap a model and its preprocessing. `windows` lays any windows over a volume, and `deployed` builds them into
        the model."""
        self.model = model
        self.stated = steps
        self.files = []
        self.labels = model.labels
        self.steps = [f"{name} = {value}" for name, value in steps.stated().items()]
        self._windows = windows
        self._deployed = deployed
        self.is_module = hasattr(type(model), "exported")
        if not self.is_module:
            self.opsets = list(in_recent_opset(model.proto).opset_import)
            self.precision = model.ports[0].precision
            self.channels = model.ports[0].image_channels if len(model.ports) == 1 else None

    @cached_property
    def sha256(self) -> str | None:
        return None if self.is_module else hashlib.sha256(self.model.proto.SerializeToString()).hexdigest()

    @cached_property
    def networks(self) -> Sequence[Any]:
        return [self.model]

    def geometry(self, subject: Subject) -> Settings:
        """The clean scan's axes, spacing and least value, which may fill the padding, and any centred grid as its mask
        places it."""
        assert subject.placement
        now = subject.placement.axes
        wanted = now if self.stated.axes == "stored" else self.stated.axes
        geometry: Settings = {
            "axes": now,
            "spacing": list(subject.placement.scan_spacing),
            "least": float(subject.image.min()),
        }
        if self.stated.grid != "centred":
            return geometry
        volume = PipelineImage.of(subject.image).towards(now, wanted)
        mask = None if subject.mask is None else turned(subject.mask, now, wanted)
        grid = laid_over(volume.size, np.take(geometry["spacing"], volume.order), self.stated, mask)
        return geometry | {"grid": [part.tolist() for part in grid]}

    def prepare(self, volume: PipelineImage, scan: RawScan) -> Inference:
        steps = self.stated
        now = scan.geometry["axes"]
        wanted = now if steps.axes == "stored" else steps.axes
        flipped = flips(volume.size, now, wanted)
        volume = volume.towards(now, wanted)
        if steps.grid == "centred":
            volume, back = self._centred(volume, scan.geometry)
        else:
            spacing = np.take(scan.geometry["spacing"], volume.order)
            volume, back = (self._monai if steps.grid == "monai" else self._nnunet)(volume, spacing)
            cuts = [matrices.centred_run(*pair) for pair in zip(volume.size, steps.size or volume.size, strict=True)]
            volume = volume.padded(cuts, steps.fill or 0)
            back = [matrix @ cut.T for matrix, cut in zip(back, cuts, strict=True)]
        back = [flip @ matrix for flip, matrix in zip(flipped, volume.by_file(back), strict=True)]
        windows = self._windows(volume.size) or Windows(volume.size, volume.size, 0, "constant", ())
        if steps.back == "probabilities":
            return Inference(
                self,
                volume,
                windows,
                flat=None,
                back=back,
                labelling=Labelling("Softmax"),
                of_masks=Labelling("Sigmoid", 0.5),
            )
        return Inference(
            self, volume, windows, flat=None, back=back, labelling=Labelling(), of_masks=Labelling(cut=0.0)
        )

    def _outputs(self, inference: Inference) -> tuple[PipelineImage, Labelling]:
        volume = inference.volume
        graph = volume.graph
        shape = (volume.channels, *volume.size)
        model = self._deployed(self.model, shape)
        if not self._windows(volume.size):  # one window gives the model the layout and the cut that the steps expect
            model = sliding_window(model, shape, volume.size)
        inner = graph.include(model.proto, "model/")
        channels = inner.output[0].type.tensor_type.shape.dim[1].dim_value
        outputs = volume.through(lambda x: graph.copy(inner, {inner.input[0].name: x}, inner.output[0].name), channels)
        assert inference.of_masks
        return outputs, inference.of_masks if channels == 1 or model.labels == "regions" else inference.labelling

    def _centred(self, volume: PipelineImage, geometry: Settings) -> tuple[PipelineImage, Matrices]:
        steps = self.stated
        lengths = volume.size
        starts, strides, size = geometry["grid"]
        places = [start + stride * np.arange(count) for start, stride, count in zip(starts, strides, size, strict=True)]
        forth = [_within(n, at, self._order) @ self._averaging(n) for n, at in zip(lengths, places, strict=True)]

        def prepared(index: int, channel: PipelineImage) -> PipelineImage:
            own = steps.of_channel(index, volume.channels)
            fill = own.fill if own.fill is not None else own.clip[0] if own.clip else geometry["least"]
            return self._scaled(self._clipped(channel, own).padded(forth, fill), own)

        undone = [(np.arange(n) - start) / stride for n, start, stride in zip(lengths, starts, strides, strict=True)]
        return volume.each_channel(prepared), [
            _within(*pair, self._back_order) for pair in zip(size, undone, strict=True)
        ]

    def _monai(self, volume: PipelineImage, spacing: np.ndarray) -> tuple[PipelineImage, Matrices]:
        """Preprocess onto MONAI's grid, and return the image and the matrices back.

        The first voxels of both grids share their centre, and the intensity window comes after the resampling.
        """
        strides = np.divide(self.stated.spacing or spacing, spacing)
        forth = []
        back = []
        for length, stride in zip(volume.size, strides, strict=True):
            count = matrices.checked_length(round((length - 1) * (1 / stride) + 1))
            forth.append(matrices.sampled(length, stride * np.arange(count), self._order) @ self._averaging(length))
            places = np.arange(length) / stride
            back.append(matrices.sampled(count, places if self._back_order else np.rint(places), self._back_order))

        def prepared(index: int, channel: PipelineImage) -> PipelineImage:
            own = self.stated.of_channel(index, volume.channels)
            return self._scaled(self._clipped(channel, own), own)

        return volume.resampled(forth).each_channel(prepared), back

    def _nnunet(self, volume: PipelineImage, spacing: np.ndarray) -> tuple[PipelineImage, Matrices]:
        """Preprocess onto nnU-Net's grid, and return the image and the matrices back.

        Both grids span the same extent, and a spline is clipped to the range of what it resamples.
        """
        lengths = volume.size
        channels = []
        size = np.rint(spacing / (self.stated.spacing or spacing) * lengths).astype(int).tolist()
        forth = [matrices.zoomed(n, m, self._order) @ self._averaging(n) for n, m in zip(lengths, size, strict=True)]
        for index in range(volume.channels):
            own = self.stated.of_channel(index, volume.channels)
            source = self._scaled(self._clipped(volume.channel(index), own), own)
            result = source.resampled(forth)
            channels.append(statistics.within_range_of(result, source, (0, 1, 2), None) if self._order > 1 else result)
        return joined(channels), [matrices.zoomed(m, n, self._back_order) for n, m in zip(lengths, size, strict=True)]

    @property
    def _order(self) -> int:
        return 3 if self.stated.interpolation == "cubic" else 1

    @property
    def _back_order(self) -> int:
        return 0 if self.stated.back == "nearest" else 1

    def _averaging(self, length: int) -> np.ndarray:
        return scipy.ndimage.uniform_filter1d(np.eye(length), self.stated.average, axis=0).round(15)

    @staticmethod
    def _clipped(channel: PipelineImage, steps: Preprocessing) -> PipelineImage:
        return channel.clipped(*steps.clip) if steps.clip else channel

    @staticmethod
    def _scaled(channel: PipelineImage, steps: Preprocessing) -> PipelineImage:
        if steps.z_score == "nonzero":
            return statistics.z_score_of_nonzero(channel, statistics.EACH_CHANNEL, "z_score")
        gain, offset = steps.gain_and_offset
        return statistics.z_score(channel) if steps.z_score else channel.by("Mul", gain).by("Add", offset)


def _within(length: int, places: Sequence[float] | np.ndarray, order: int) -> np.ndarray:
    """The matrix that samples an axis at `places` with a spline of this order, with a row of zeros for each place
    outside."""
    places = np.asarray(places)
    return matrices.sampled(length, places, order) * ((places >= -0.5) & (places < length - 0.5))[:, None]
