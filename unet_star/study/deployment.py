"""How a model is run in the clinic, which is what has to be verified."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

from onnx_ops import Model, load_model
from onnx_ops.inference.sliding import Blending, Windows, sliding_window
from onnx_ops.labelling.outputs import LabelRule
from unet_star.errors import InputError

ABOUT_STRUCTURES = {"names", "mask_map", "region_names"}  # the settings that change no label
FOR_PIPELINES = {"weights", "folds", "step_size", "disable_tta", "trainer", "no_postprocessing"}


@dataclass(frozen=True)
class Deployment:
    """How a model is run in the clinic, which is the function to verify, and what its structures are called.

    Attributes:
        output: The name of the output to segment by, if the model has several.
        window: The `(z, y, x)` size of the windows of sliding-window inference.
        overlap: The share by which neighbouring windows overlap. By default 0.25, or 0.5 with nnU-Net's blending.
        blend: How windows are blended: MONAI's `"constant"` or `"gaussian"`, or `"nnunet"`.
        mirror: Average each window over its flips along these of the axes `zyx`.
        labels: `"largest"` labels a voxel by its largest channel, and `"regions"` reads each channel as a mask of its
            own. A Sigmoid over several channels needs one of the two.
        names: The names of the labels from 1, or of the regions from 0.
        weights: Another checkpoint of an nnU-Net's folds, or another file in a bundle's `models`.
        folds: The folds of an nnU-Net, as for `nnUNetv2_predict`.
        step_size: The step between an nnU-Net's windows, as a share of their size.
        disable_tta: Run an nnU-Net without its mirroring.
        trainer: For a custom nnU-Net trainer, the one of nnU-Net's own whose network it uses.
        no_postprocessing: Ask about the labels before a pipeline's post-processing.
        threshold: Where a single channel, or each region, is cut. An output that is no logit needs it.
        mask_map: From the names of a mask's structures to the model's names or labels.
        region_names: The structures in the file `region` that make up the region.

    Examples:
        >>> unet_star.Deployment(window=(96, 96, 96), blend="gaussian", names=["kidney"]).stated()
        {'window': (96, 96, 96), 'blend': 'gaussian', 'names': ['kidney']}
    """

    output: str | None = None
    window: Sequence[int] | None = None
    overlap: float | None = None
    blend: Blending = "constant"
    mirror: str = ""
    labels: LabelRule | None = None
    names: Sequence[str] | None = None
    weights: str | None = None
    folds: Sequence[int | str] | None = None
    step_size: float | None = None
    disable_tta: bool = False
    trainer: str | None = None
    no_postprocessing: bool = False
    threshold: float | None = None
    mask_map: Mapping[str, str] | None = None
    region_names: Sequence[str] | None = None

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
        """A copy that takes `output` and `labels` from the loaded model where they are unset, so that a report records
        them."""
        return replace(self, output=self.output or model.output, labels=self.labels or model.stated_labels)

    def stated(self) -> dict[str, Any]:
        """The settings that differ from the defaults. Results record them, so a file is named without its folder."""
        stated = {name: value for name, value in asdict(self).items() if value != getattr(Deployment, name)}
        return stated | ({"weights": Path(self.weights).name} if self.weights else {})

    def matching(self, own_names: Sequence[str] = ()) -> dict[str, Any]:
        """The arguments by which `read_subject` matches a mask's structures to a model's."""
        return {"names": self.names or own_names, "mask_map": self.mask_map}

    def of_whole_model(self) -> "Deployment":
        """The settings that still apply after `applied` has built the sliding windows and the threshold into a
        model."""
        return Deployment(output=None if self.window else self.output, labels=self.labels, names=self.names)

    def windows(self, size: Sequence[int]) -> Windows | None:
        """The sliding windows over a `[z, y, x]` volume, if there are any."""
        return Windows(size, self.window, self.overlap, self.blend, self._mirrored) if self.window else None

    @property
    def _mirrored(self) -> list[int]:
        return ["zyx".index(axis) for axis in self.mirror]

    def applied(self, model: Model, shape: Sequence[int]) -> Model:
        """The model with these settings built in, sliding windows included, for an image of the given shape."""
        model = load_model(model, self.output, self.labels, self.threshold)
        if not self.window:
            return model
        return sliding_window(model, shape, self.window, self.overlap, self.blend, self._mirrored)
