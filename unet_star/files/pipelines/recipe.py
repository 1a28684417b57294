"""An ONNX model with the preprocessing that the user has stated, as a pipeline."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

from onnx_ops import Model
from onnx_ops.sliding import in_recent_opset
from onnx_ops.torch_model import TorchModel
from unet_star.files.pipelines import matrices, statistics
from unet_star.files.pipelines.labels import Labelling
from unet_star.files.pipelines.pipeline import Pipeline, Scan
from unet_star.files.pipelines.volume import Matrices, Volume, flips, joined
from unet_star.files.scans.placement import laid_over
from unet_star.files.scans.preprocessing import Preprocessing

Deployed = Callable[[tuple[int, ...]], Model]  # for an image's shape: from `image` to scores that are cut at 0


class Recipe(Pipeline):
    kind = "recipe"

    def __init__(self, model: Model, steps: Preprocessing, deployed: Deployed) -> None:
        self.settings, self.deployed, self.left_out, self.files = steps, deployed, [], []
        self.steps = [f"{name} = {value}" for name, value in steps.stated().items()]
        if not isinstance(model, TorchModel):
            self.opsets, self.precision = list(in_recent_opset(model.proto).opset_import), model.ports[0].precision
            self.channels = model.ports[0].image_channels if len(model.ports) == 1 else None

    def run(self, volume: Volume, scan: Scan) -> tuple[Volume, Matrices, Labelling]:
        steps, now = self.settings, scan.placement.axes
        wanted = now if steps.axes == "stored" else steps.axes
        flipped, volume = flips(volume.size, now, wanted), volume.towards(now, wanted)
        spacing = np.take(scan.placement.scan_spacing, volume.order)
        if steps.grid == "centred":
            mask = None if scan.mask is None else np.flip(scan.mask, tuple(a for a in range(3) if now[a] not in wanted))
            volume, back = self._centred(volume, spacing, None if mask is None else mask.transpose(volume.order))
        else:
            volume, back = (self._monai if steps.grid == "monai" else self._nnunet)(volume, spacing)
            cuts = [matrices.centred_run(*pair) for pair in zip(volume.size, steps.size or volume.size, strict=True)]
            volume = volume.padded(cuts, steps.fill or 0)
            back = [matrix @ cut.T for matrix, cut in zip(back, cuts, strict=True)]
        outputs, is_mask = self._outputs(volume)
        activation = ("Sigmoid" if is_mask else "Softmax") if steps.back == "probabilities" else None
        labelling = Labelling(activation, (0.5 if activation else 0.0) if is_mask else None)  # type: ignore[arg-type]
        return outputs, [flip @ matrix for flip, matrix in zip(flipped, volume.by_file(back), strict=True)], labelling

    def _outputs(self, volume: Volume) -> tuple[Volume, bool]:
        """With whether each channel is a mask."""
        graph, model = volume.build.graph, self.deployed((volume.channels, *volume.size))
        inner = graph.include(model.proto, "model/")
        channels = inner.output[0].type.tensor_type.shape.dim[1].dim_value
        outputs = volume.through(lambda x: graph.copy(inner, {inner.input[0].name: x}, inner.output[0].name), channels)
        return outputs, channels == 1 or model.labels == "regions"

    def _centred(self, volume: Volume, spacing: np.ndarray, mask: np.ndarray | None) -> tuple[Volume, Matrices]:
        steps, lengths = self.settings, volume.size
        starts, strides, size = laid_over(lengths, spacing, steps, mask)
        places = [start + stride * np.arange(count) for start, stride, count in zip(starts, strides, size, strict=True)]
        forth = [_within(n, at, self._order) @ self._averaging(n) for n, at in zip(lengths, places, strict=True)]

        def prepared(index: int, channel: Volume) -> Volume:
            own = steps.of_channel(index, volume.channels)
            fill = own.fill if own.fill is not None else own.clip[0] if own.clip else float(volume.build.scan.min())
            return self._scaled(self._clipped(channel, own).padded(forth, fill), own)

        undone = [(np.arange(n) - start) / stride for n, start, stride in zip(lengths, starts, strides, strict=True)]
        return volume.each_channel(prepared), [
            _within(*pair, self._back_order) for pair in zip(size, undone, strict=True)
        ]

    def _monai(self, volume: Volume, spacing: np.ndarray) -> tuple[Volume, Matrices]:
        """The first voxels of both grids share their centre, and the window comes after the resampling."""
        strides, forth, back = np.divide(self.settings.spacing or spacing, spacing), [], []
        for length, stride in zip(volume.size, strides, strict=True):
            count = matrices.checked_length(round((length - 1) * (1 / stride) + 1))
            forth.append(matrices.sampled(length, stride * np.arange(count), self._order) @ self._averaging(length))
            places = np.arange(length) / stride
            back.append(matrices.sampled(count, places if self._back_order else np.rint(places), self._back_order))

        def prepared(index: int, channel: Volume) -> Volume:
            own = self.settings.of_channel(index, volume.channels)
            return self._scaled(self._clipped(channel, own), own)

        return volume.resampled(forth).each_channel(prepared), back

    def _nnunet(self, volume: Volume, spacing: np.ndarray) -> tuple[Volume, Matrices]:
        """Both grids span the same extent, and a spline is clipped to the range of what it resamples."""
        lengths, channels = volume.size, []
        size = np.rint(spacing / (self.settings.spacing or spacing) * lengths).astype(int).tolist()
        forth = [matrices.zoomed(n, m, self._order) @ self._averaging(n) for n, m in zip(lengths, size, strict=True)]
        for index in range(volume.channels):
            own = self.settings.of_channel(index, volume.channels)
            source = self._scaled(self._clipped(volume.channel(index), own), own)
            result = source.resampled(forth)
            channels.append(statistics.within_range_of(result, source, (0, 1, 2), None) if self._order > 1 else result)
        return joined(channels), [matrices.zoomed(m, n, self._back_order) for n, m in zip(lengths, size, strict=True)]

    @property
    def _order(self) -> int:
        return 3 if self.settings.interpolation == "cubic" else 1

    @property
    def _back_order(self) -> int:
        return 0 if self.settings.back == "nearest" else 1

    def _averaging(self, length: int) -> np.ndarray:
        return scipy.ndimage.uniform_filter1d(np.eye(length), self.settings.average, axis=0).round(15)

    @staticmethod
    def _clipped(channel: Volume, steps: Preprocessing) -> Volume:
        return channel.clipped(*steps.clip) if steps.clip else channel

    @staticmethod
    def _scaled(channel: Volume, steps: Preprocessing) -> Volume:
        if steps.z_score == "nonzero":
            return statistics.z_score_of_nonzero(channel, statistics.EACH_CHANNEL, "z_score")
        gain, offset = steps.gain_and_offset
        return statistics.z_score(channel) if steps.z_score else channel.by("Mul", gain).by("Add", offset)


def _within(length: int, places: Sequence[float] | np.ndarray, order: int) -> np.ndarray:
    """With a row of zeros for each place outside the voxels."""
    places = np.asarray(places)
    return matrices.sampled(length, places, order) * ((places >= -0.5) & (places < length - 0.5))[:, None]
