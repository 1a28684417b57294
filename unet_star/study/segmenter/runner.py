"""Running a network as it is deployed: behind the intensity window, and on the whole volume, windows or tiles."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnxruntime import RunOptions

from onnx_ops.errors import SizeError
from onnx_ops.inference.black_box import BlackBox, Output
from onnx_ops.inference.sliding import Windows
from specs.windows import Window
from unet_star.files.pipelines.labels import Labelling
from unet_star.files.pipelines.pipeline import Segmentation
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Subject
from unet_star.study.segmenter.blending import Blender, needed_places
from unet_star.study.segmenter.cores import Cores
from unet_star.study.segmenter.way_back import Labelled
from unet_star.study.segmenter.window_networks import BoxNetwork


@dataclass(frozen=True)
class Tiles:
    """The exact tiles in which a volume is run if it does not fit in memory."""

    size: tuple[int, ...]  # the size of the whole output
    # For each tile: its crop of the input, its core in the whole output, and that core in the tile's output.
    places: list[tuple[Window, Window, Window]]


@dataclass(frozen=True, eq=False)
class Runner:
    """Runs one network on an image: the intensity window, then the whole volume, sliding `windows` or `tiles`."""

    box: Any  # a `BlackBox` or a `Predictor`
    preprocessing: Preprocessing
    windows: Windows | None = None
    tiles: Tiles | None = None
    cores: Cores = field(default_factory=lambda: Cores(1))  # several only if there is memory for a window on each

    def __getstate__(self) -> dict[str, Any]:
        """The state to pickle, without the cached windows, whose temporary files another process cannot read."""
        return {name: value for name, value in vars(self).items() if name != "blender"} | {"cores": Cores(1)}

    def run(
        self,
        image: np.ndarray,
        switch: RunOptions | None = None,
        wanted: np.ndarray | None = None,
        is_reference: bool = False,
    ) -> Segmentation:
        """Segment an image. With `is_reference` its windows are cached, and later runs reuse those that are
        unchanged."""
        with np.errstate(over="ignore", invalid="ignore"):
            image = self.prepared(image)
            if self.windows:
                return self._blended(self.windows, image, switch, wanted, is_reference)
            return self._tiled(self.tiles, image, switch) if self.tiles else self.box.run(image, switch)

    @cached_property
    def blender(self) -> Blender:
        return Blender([BoxNetwork(self.box)])

    def prepared(self, image: np.ndarray) -> np.ndarray:
        """The image in the network's own units and number type."""
        precision = self.box.ports[0].precision if isinstance(self.box, BlackBox) else np.float32
        steps = self.preprocessing
        image = image.astype(precision, copy=False)
        if not steps.hounsfield:
            return image
        gain, offset = steps.gain_and_offset
        return (image.clip(*steps.clip) if steps.clip else image) * gain + offset

    def _blended(
        self,
        windows: Windows,
        image: np.ndarray,
        switch: RunOptions | None,
        wanted: np.ndarray | None,
        is_reference: bool,
    ) -> Labelled:
        needed = needed_places(windows, None, wanted)
        (network,) = self.blender.networks
        with self.cores.mapping() as parallel_map:
            scores = self.blender.blend(image, windows, needed, parallel_map, switch, is_reference, side_by_side=True)
        labelling = Labelling(cut=0.0 if network.is_mask else None)
        return Labelled(scores, windows.inside, None, (0, 1, 2), labelling, self.cores)

    def _tiled(self, tiles: Tiles, image: np.ndarray, switch: RunOptions | None) -> Output:
        whole: dict[str, np.ndarray] = {}
        for crop, core, inner in tiles.places:
            part = self.box.run(image[:, *crop], switch)
            for name in ("values",) if part.scores is None or part.scores is part.values else ("values", "scores"):
                array = getattr(part, name)
                if name not in whole:
                    whole[name] = np.empty((len(array), *tiles.size), array.dtype)
                whole[name][:, *core] = array[:, *inner]
        scores = None if part.scores is None else whole.get("scores", whole["values"])
        return replace(part, values=whole["values"], scores=scores)


@contextmanager
def size_advice(subject: Subject) -> Iterator[None]:
    """A context that adds to a `SizeError` the options that would fit the scan to the model."""
    try:
        yield
    except SizeError as error:
        if subject.placement and not subject.preprocessing.size:
            raise SizeError(f"{error}; fit the scan with --size and --spacing, or --preprocessing") from error
        raise
