"""How a model is run in the clinic, which is what has to be verified."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from onnx_ops import Model, load_model
from onnx_ops.sliding import Blending, sliding_window
from unet_star.errors import InputError


@dataclass(frozen=True)
class Deployment:
    output: str | None = None  # the one to segment by, of a model with several
    window: Sequence[int] | None = None  # (z, y, x) of sliding-window inference
    overlap: float | None = None  # by default MONAI's 0.25, or nnU-Net's 0.5 with its blending
    blend: Blending = "constant"
    mirror: str = ""  # those of the axes zyx over whose flips each window is averaged

    def __post_init__(self) -> None:
        if not self.window and (needless := sorted(self.stated().keys() - {"output"})):
            raise InputError(f"{needless[0]} belongs to sliding-window inference, so it needs a window")
        if not set(self.mirror) <= set("zyx"):
            raise InputError(f"mirror needs some of the letters zyx, not {self.mirror!r}")

    def stated(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Deployment, name)}

    def applied(self, model: Model, shape: Sequence[int]) -> Model:
        """One model that does all of this to an image of that shape."""
        model = load_model(model, self.output)
        if not self.window:
            return model
        mirrored = ["zyx".index(axis) for axis in self.mirror]
        return sliding_window(model, shape, self.window, self.overlap, self.blend, mirrored)
