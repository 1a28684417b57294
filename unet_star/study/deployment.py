"""How a model is run in the clinic, which is what has to be verified."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, get_args

from onnx_ops import Model, load_model
from onnx_ops.inference.sliding import Blending, Windows, sliding_window
from onnx_ops.labelling.outputs import LabelRule
from unet_star.errors import InputError

ABOUT_STRUCTURES = {"names", "mask_map", "region_names"}  # these change no label
FOR_PIPELINES = {"weights", "folds", "step_size", "disable_tta", "trainer", "no_postprocessing"}


@dataclass(frozen=True)
class Deployment:
    output: str | None = None  # the one to segment by, of a model with several
    window: Sequence[int] | None = None  # (z, y, x) of sliding-window inference
    overlap: float | None = None  # by default MONAI's 0.25, or nnU-Net's 0.5 with its blending
    blend: Blending = "constant"
    mirror: str = ""  # those of the axes zyx over whose flips each window is averaged
    labels: LabelRule | None = None  # "largest", or "regions" for a mask in each channel; several Sigmoids need it
    names: Sequence[str] | None = None  # of the labels from 1, or of the regions from 0, for sentences
    weights: str | None = None  # another checkpoint of an nnU-Net's folds, or another file in a bundle's models
    folds: Sequence[int | str] | None = None  # this and the next two are as for nnUNetv2_predict
    step_size: float | None = None
    disable_tta: bool = False
    trainer: str | None = None  # the trainer of nnU-Net's own whose network a custom one uses
    no_postprocessing: bool = False  # ask about the labels before a pipeline's post-processing
    threshold: float | None = None  # where one channel or each region is cut; an output that is no logit needs it
    mask_map: Mapping[str, str] | None = None  # from the names of a mask's structures to the model's names or labels
    region_names: Sequence[str] | None = None  # the structures of a region's file that make the region

    def __post_init__(self) -> None:
        if not self.window and (
            needless := sorted(
                self.stated().keys() - {"output", "labels", "threshold", *ABOUT_STRUCTURES, *FOR_PIPELINES}
            )
        ):
            raise InputError(f"{needless[0]} belongs to sliding-window inference, so it needs a window")
        if not set(self.mirror) <= set("zyx"):
            raise InputError(f"mirror needs some of the letters zyx, not {self.mirror!r}")
        if self.step_size is not None and not 0 < self.step_size <= 1:
            raise InputError(f"step_size must be above 0 and at most 1, not {self.step_size}")
        if self.labels not in (None, *get_args(LabelRule)):
            raise InputError(f"labels must be largest or regions, not {self.labels!r}")

    def completed_by(self, model: Model) -> "Deployment":
        """With the settings that the model was loaded with, where these state none, so that a report records them."""
        return replace(self, output=self.output or model.output, labels=self.labels or model.stated_labels)

    def stated(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Deployment, name)}

    def matching(self, own_names: Sequence[str] = ()) -> dict[str, Any]:
        """The arguments by which `read_subject` matches a mask's structures to a model's."""
        return {"names": self.names or own_names, "mask_map": self.mask_map}

    def of_whole_model(self) -> "Deployment":
        """The settings that are left for a model into which `applied` has built the others."""
        return Deployment(output=None if self.window else self.output, labels=self.labels, names=self.names)

    def windows(self, size: Sequence[int]) -> Windows | None:
        """The sliding windows over a `[z, y, x]` volume, if there are any."""
        return Windows(size, self.window, self.overlap, self.blend, self._mirrored) if self.window else None

    @property
    def _mirrored(self) -> list[int]:
        return ["zyx".index(axis) for axis in self.mirror]

    def applied(self, model: Model, shape: Sequence[int]) -> Model:
        """One model that does all of this to an image of that shape."""
        model = load_model(model, self.output, self.labels, self.threshold)
        if not self.window:
            return model
        return sliding_window(model, shape, self.window, self.overlap, self.blend, self._mirrored)
