"""A black box as it is deployed: behind the scan's intensity window, and on the whole volume, windows or tiles."""

from dataclasses import dataclass, replace

import numpy as np
from onnxruntime import RunOptions

from onnx_ops.black_box import BlackBox, Output
from onnx_ops.sliding import Windows, check_blendable
from specs.windows import Window
from unet_star.files.scans.preprocessing import Preprocessing


@dataclass(frozen=True)
class Tiles:
    size: tuple[int, ...]  # of the whole output
    places: list[tuple[Window, Window, Window]]  # each input crop, its core in the output, and that core in its own


@dataclass(frozen=True, eq=False)
class Segmenter:
    box: BlackBox
    preprocessing: Preprocessing
    windows: Windows | None = None
    tiles: Tiles | None = None

    def run(self, image: np.ndarray, switch: RunOptions | None = None) -> Output:
        with np.errstate(over="ignore", invalid="ignore"):
            image = self._prepared(image)
            if self.windows:
                return self._blended(self.windows, image, switch)
            return self._tiled(self.tiles, image, switch) if self.tiles else self.box.run(image, switch)

    def _prepared(self, image: np.ndarray) -> np.ndarray:
        steps, image = self.preprocessing, image.astype(self.box.ports[0].precision, copy=False)
        if not steps.hounsfield:
            return image
        gain, offset = steps.gain_and_offset
        return (image.clip(*steps.clip) if steps.clip else image) * gain + offset

    def _blended(self, windows: Windows, image: np.ndarray, switch: RunOptions | None) -> Output:
        latest: list[Output] = []

        def predict(window: np.ndarray) -> np.ndarray:
            latest.clear()
            latest.append(output := self.box.run(window, switch))
            check_blendable(output.threshold is None, output.values.shape[1:], windows.window)
            return output.values

        values = windows.blend(predict, image)
        return replace(latest[0], values=values, scores=values)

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
