"""What a bundle does to the network's outputs."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unet_star.errors import InputError
from unet_star.files.pipelines.labels import Activation, Labelling, logit
from unet_star.files.pipelines.monai.config import Component
from unet_star.files.pipelines.monai.forms import painting_of
from unet_star.files.pipelines.monai.label_steps import FOLLOWED, Discrete, described
from unet_star.files.pipelines.monai.preprocessing import (
    FLOATS,
    RESAMPLING,
    SPATIAL,
    Transform,
    as_list,
    check_arguments,
    keeps_geometry,
    keys_of,
    own,
    transforms_in,
)
from unet_star.files.pipelines.pipeline import WITHOUT_POSTPROCESSING
from unet_star.files.pipelines.weights import extra

KEY = "pred"
_WITHOUT_EFFECT = ("EnsureTyped", "ToTensord", "ToNumpyd", "ToDeviced", "CastToTyped", "SqueezeDimd", "Identityd")
_ACTIVATIONS: dict[str, Activation] = {"sigmoid": "Sigmoid", "softmax": "Softmax"}


@dataclass(eq=False)
class Postprocessing:
    """What a bundle's post-processing transforms do, gathered as they are read in order."""

    preprocessing: list[Component]
    image_key: str
    channels: int  # of the network's output
    follows_label_steps: bool
    labelling: Labelling = Labelling()
    is_nearest: bool = True  # whether Invertd resamples by the nearest voxel
    is_inverted: bool = False
    is_discrete: bool = False
    is_one_hot: bool = False
    inverts_labels: bool = False  # Invertd follows AsDiscreted
    undoes_normalisation: bool = False
    label_steps: list[dict[str, Any]] = field(default_factory=list)
    late: Activation | None = None  # an activation that follows Invertd
    steps: list[str] = field(default_factory=list)

    def read(self, transforms: list[Component]) -> None:
        readers = {"Activationsd": self._activate, "Invertd": self._invert, "AsDiscreted": self._discretise}
        readers |= {"Lambdad": self._paint, "SaveImaged": self._save}
        for index, transform in enumerate(transforms):
            if "keys" not in transform:
                raise InputError(f"the transform {transform.name} is not supported")
            is_known = transform.name in (*readers, *_WITHOUT_EFFECT, *FOLLOWED)
            if KEY not in keys_of(transform) and is_known:
                continue
            later = {one.name for one in transforms[index:] if KEY in as_list(one.get("keys"))}
            if not keeps_geometry(transform, KEY) and "Invertd" in later:
                raise InputError(f"{transform.name} drops the geometry that Invertd needs, which is not supported")
            if transform.name == "SqueezeDimd" and (changed := later & {*readers, *FOLLOWED} - {"SaveImaged"}):
                raise InputError(f"SqueezeDimd drops the channels' axis before {min(changed)}, which is not supported")
            if transform.name in readers:
                readers[transform.name](transform)
            elif transform.name not in _WITHOUT_EFFECT:
                self._label_step(transform, later)
            elif not self.is_discrete and own(transform, "dtype", KEY) not in FLOATS:
                raise InputError(f"{transform.name} before AsDiscreted is not supported")
            if transform.name == "SaveImaged":
                break
        if not self.is_discrete:
            self._of_scores()
        if not self.is_inverted and (resampling := RESAMPLING & {one.name for one in self.preprocessing}):
            raise InputError(
                f"the bundle writes its labels on the grid of {min(resampling)}, not the scan's; add Invertd"
            )
        self._check_undone_normalisation()

    def _of_scores(self) -> None:
        """Choose the label rule for a bundle that writes scores and no labels, or refuse it if that is ambiguous."""
        is_sigmoid = "Sigmoid" in (self.late, self.labelling.activation)
        if self.channels > 1 and is_sigmoid:
            raise InputError(
                "the bundle writes several Sigmoids and no labels; add AsDiscreted, with argmax or a threshold"
            )
        if self.channels > 1:
            self.steps.append("the largest of the scores that it writes")
        else:
            cut = logit(0.5) if self.late or not is_sigmoid else 0.5
            self.labelling = replace(self.labelling, cut=cut)
            self.steps.append(f"where the score that it writes exceeds {0.5 if is_sigmoid else 0}")

    def _check_undone_normalisation(self) -> None:
        """Refuse a bundle whose labels are spoilt by Invertd undoing NormalizeIntensityd, as some versions of MONAI do.

        That scales and shifts all channels of the prediction. It keeps the largest channel if it is one positive scale
        for all of them, and nothing but an argmax follows.
        """
        found = [one for one in self.preprocessing if one.name == "NormalizeIntensityd"]
        if not (found and self.is_inverted and undoes_normalisation()):
            return
        self.undoes_normalisation = True
        is_even = not any(one.get("channel_wise") or one.get("nonzero") for one in found)
        is_rising = is_even and all(np.all(np.greater_equal(one.get("divisor") or 1, 0)) for one in found)
        if not is_rising or self.inverts_labels or self.labelling.cut is not None or self.late == "Sigmoid":
            raise InputError(
                "in the installed MONAI, Invertd also undoes NormalizeIntensityd on the prediction, which spoils its "
                "labels; install the version of MONAI that the bundle is run with"
            )

    def _label_step(self, transform: Component, later: set[str]) -> None:
        if not self.is_discrete:
            raise InputError(f"the transform {transform.name} is not supported before AsDiscreted")
        if not self.follows_label_steps:
            return
        try:
            if transform.name not in FOLLOWED:
                raise InputError(f"the transform {transform.name} is not supported")
            if not self.is_inverted and any(one.name in SPATIAL for one in self.preprocessing):
                raise InputError(f"{transform.name} on the network's grid, before any Invertd, is not supported")
            if "Lambdad" in later:
                raise InputError(f"{transform.name} before Lambdad is not supported")
            self.label_steps.append(described(transform, self._discrete()))
        except InputError as error:
            raise InputError(f"{error}; {WITHOUT_POSTPROCESSING}") from None
        self.steps.append(
            str(Transform(transform.name, {name: transform[name] for name in transform if name != "keys"}))
        )

    def _discrete(self) -> Discrete:
        if painting := self.labelling.painting:
            return Discrete(range(1, max(label for _, label in painting) + 1), False)
        if self.labelling.cut is not None and self.channels > 1:
            return Discrete(range(self.channels), True)
        return Discrete(range(1, max(self.channels, 2)), self.is_one_hot)

    def _activate(self, transform: Component) -> None:
        check_arguments(transform, *_ACTIVATIONS)
        for kind in (kind for name, kind in _ACTIVATIONS.items() if own(transform, name, KEY)):
            if self.is_discrete or self.late or self.labelling.activation:
                raise InputError("Activationsd after another, or after AsDiscreted, is not supported")
            if self.is_inverted:
                self.late = kind
            else:
                self.labelling = replace(self.labelling, activation=kind)
            self.steps.append(f"Activationsd({kind.lower()})")

    def _invert(self, transform: Component) -> None:
        metadata = "meta_keys", "orig_meta_keys", "meta_key_postfix"
        check_arguments(transform, "transform", "orig_keys", "nearest_interp", "to_tensor", "device", *metadata)
        undone = [one.id for one in transforms_in(transform["transform"])]
        is_whole = undone == [one.id for one in self.preprocessing]
        if self.is_inverted or not is_whole or own(transform, "orig_keys", KEY) != self.image_key:
            raise InputError(f"Invertd is supported once, for the whole preprocessing of {self.image_key!r}")
        self.is_inverted = True
        self.is_nearest = bool(own(transform, "nearest_interp", KEY, True))
        self.inverts_labels = self.is_discrete
        if self.is_discrete and not self.is_nearest and RESAMPLING & {t.name for t in self.preprocessing}:
            raise InputError("Invertd after AsDiscreted needs nearest_interp, or it writes values between the labels")
        self.steps.append(f"Invertd(nearest_interp={self.is_nearest})")

    def _discretise(self, transform: Component) -> None:
        check_arguments(transform, "argmax", "threshold", "to_onehot")
        argmax, threshold = own(transform, "argmax", KEY), own(transform, "threshold", KEY)
        if (
            self.is_discrete
            or bool(argmax) == (threshold is not None)
            or (own(transform, "to_onehot", KEY) and not argmax)
        ):
            raise InputError("AsDiscreted is supported once, with either argmax or a threshold")
        self.is_discrete = True
        self.is_one_hot = bool(own(transform, "to_onehot", KEY))
        self.steps.append("AsDiscreted(argmax)" if argmax else f"AsDiscreted(threshold={threshold})")
        if not argmax:
            self._cut(float(threshold))
        elif self.late == "Sigmoid":
            self.labelling = replace(self.labelling, late_sigmoid=True)

    def _cut(self, threshold: float) -> None:
        if self.late == "Softmax":
            raise InputError("AsDiscreted with a threshold on a Softmax after Invertd is not supported")
        cut = logit(threshold) if self.late else threshold
        self.labelling = replace(
            self.labelling, cut=cut, fills_outside=self.is_inverted and cut <= 0, includes_cut=True
        )
        if cut < 0 and not self.is_inverted:
            raise InputError("AsDiscreted with a threshold below 0 before Invertd is not supported")

    def _paint(self, transform: Component) -> None:
        check_arguments(transform, "func")
        try:
            painting = painting_of(transform["func"])
        except InputError as error:
            raise InputError(f"Lambdad: {error}") from error
        if self.labelling.cut is None or self.labelling.painting:
            raise InputError("Lambdad is supported once, after AsDiscreted with a threshold")
        self.labelling = replace(self.labelling, painting=painting)
        self.steps.append(f"Lambdad(paint the masks and labels {list(painting)})")

    def _save(self, transform: Component) -> None:
        if (
            not self.is_inverted
            and transform.get("resample")
            and any(one.name in SPATIAL for one in self.preprocessing)
        ):
            raise InputError("SaveImaged with resample is not supported; add Invertd")
        if not self.is_discrete and transform.get("output_dtype") not in FLOATS:
            raise InputError(f"SaveImaged casts scores to {transform['output_dtype']}; add AsDiscreted")


def undoes_normalisation() -> bool:
    """Whether the installed MONAI's Invertd also undoes NormalizeIntensityd on the prediction."""
    return hasattr(extra("monai.transforms", "monai").NormalizeIntensityd, "inverse")
