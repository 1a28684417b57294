"""Which of a bundle's transforms are understood, and with which arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from unet_star.errors import InputError
from unet_star.files.pipelines.monai import intensity, spatial
from unet_star.files.pipelines.monai.config import Component

MOST_STEPS = 200
FLOATS = (None, "float32", "float64", "float", "double")
_PADDING = "mode value"
# A transform's function, and the arguments that it takes. None leaves the voxels as they are.
_TRANSFORMS: dict[str, tuple[Callable[..., None] | None, str]] = {
    "LoadImaged": (None, "reader image_only ensure_channel_first simple_keys"),
    "EnsureChannelFirstd": (None, "strict_check channel_dim"),
    "AddChanneld": (None, ""),
    "EnsureTyped": (None, "data_type track_meta wrap_sequence"),
    "CastToTyped": (None, ""),
    "ToTensord": (None, "track_meta wrap_sequence"),
    "ToDeviced": (None, ""),
    "Identityd": (None, ""),
    "Orientationd": (partial(spatial.turn, "Orientation"), "axcodes as_closest_canonical labels"),
    "Flipd": (partial(spatial.turn, "Flip"), "spatial_axis"),
    "Spacingd": (spatial.spacing, "pixdim diagonal mode padding_mode align_corners dtype min_pixdim max_pixdim"),
    "Resized": (spatial.resize, "spatial_size size_mode mode align_corners"),
    "CropForegroundd": (spatial.crop_foreground, f"select_fn margin allow_smaller k_divisible {_PADDING}"),
    **{
        f"{name}d": (partial(spatial.crop_or_pad, name), arguments)
        for name, arguments in {
            "SpatialPad": f"spatial_size method {_PADDING}",
            "BorderPad": f"spatial_border {_PADDING}",
            "DivisiblePad": f"k method {_PADDING}",
            "ResizeWithPadOrCrop": f"spatial_size method {_PADDING}",
            "CenterSpatialCrop": "roi_size",
            "SpatialCrop": "roi_center roi_size roi_start roi_end",
        }.items()
    },
    "ScaleIntensityRanged": (intensity.scale_range, "a_min a_max b_min b_max clip"),
    "ScaleIntensityd": (intensity.scale, "minv maxv factor channel_wise"),
    "ScaleIntensityRangePercentilesd": (
        intensity.scale_percentiles,
        "lower upper b_min b_max clip relative channel_wise",
    ),
    "NormalizeIntensityd": (intensity.normalise, "subtrahend divisor nonzero channel_wise"),
    "ThresholdIntensityd": (intensity.threshold, "threshold above cval"),
    "ShiftIntensityd": (intensity.shift, "offset"),
}
RESAMPLING = {"Spacingd", "Resized"}
SPATIAL = {
    name
    for name, (function, _) in _TRANSFORMS.items()
    if function and getattr(function, "func", function).__module__ == spatial.__name__
}
_WITHOUT_EFFECT = {"keys", "device", "allow_missing_keys", "meta_keys", "meta_key_postfix", "source_key"}
_DEFAULTS = {"lazy": False, "anti_aliasing": False, "scale_extent": False, "recompute_affine": False}
_FOR_EACH_KEY = {"mode", "padding_mode", "align_corners", "dtype", "anti_aliasing"}
_CHANNELS = ("EnsureChannelFirstd", "AddChanneld")
_READERS = (None, "itkreader", "nibabelreader")


@dataclass(frozen=True, eq=False)
class Transform:
    """One of a bundle's preprocessing transforms, with its arguments."""

    name: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.arguments.items())})"

    @property
    def has_effect(self) -> bool:
        return _TRANSFORMS[self.name][0] is not None

    def __call__(self, state: spatial.PreprocessingState) -> None:
        if function := _TRANSFORMS[self.name][0]:
            function(state, **self.arguments)


def transforms_in(entry: Any) -> list[Component]:
    """The transforms of a Compose as one flat list, with nested ones expanded."""

    def flat(entry: Any, depth: int) -> Iterator[Component]:
        if not isinstance(entry, Component) or depth > 10:
            raise InputError(f"{entry!r} is not a transform")
        if entry.name != "Compose":
            yield entry
        elif entry.get("lazy", False) is not False:
            raise InputError("Compose with lazy resampling is not supported")
        else:
            inner = entry.get("transforms", [])
            for one in inner if isinstance(inner, list) else [inner]:
                yield from flat(one, depth + 1) if one is not None else ()

    found = [] if entry is None else list(islice(flat(entry, 0), MOST_STEPS + 1))
    if len(found) > MOST_STEPS:
        raise InputError(f"more than {MOST_STEPS} transforms are not supported")
    return found


def keys_of(transform: Component) -> list[str]:
    return as_list(transform["keys"])


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def own(transform: Component, argument: str, key: str, default: Any = None) -> Any:
    """The value of a transform's argument for the data key `key`. The argument may list a value for each key."""
    values = as_list(transform.get(argument, default))
    return values[keys_of(transform).index(key) if len(values) > 1 else 0]


def check_arguments(transform: Component, *understood: str) -> None:
    for argument in transform:
        if argument not in (*understood, "keys", "allow_missing_keys") and transform[argument] is not None:
            raise InputError(f"{transform.name} with {argument} is not supported")


def keeps_geometry(transform: Component, key: str) -> bool:
    """Whether a transform leaves a MetaTensor. Without one, later steps assume voxels of 1 mm, and Invertd does
    nothing."""
    is_tensor = transform.name != "ToNumpyd" and str(own(transform, "data_type", key, "tensor")).lower() == "tensor"
    return is_tensor and transform.get("track_meta") in (None, True)


def steps_of(transforms: list[Component], key: str) -> list[Transform]:
    """The steps that these transforms apply to the image under `key`. Refuses any that is not supported."""
    if unknown := [transform.name for transform in transforms if transform.name not in _TRANSFORMS]:
        raise InputError(f"the transform {unknown[0]} is not supported")
    steps = [_step(transform, key) for transform in transforms if key in keys_of(transform)]
    if not steps or steps[0].name != "LoadImaged":
        raise InputError(f"the preprocessing does not start with LoadImaged of {key!r}")
    names = [step.name for step in steps if step.has_effect or step.name in _CHANNELS]
    late = [name for name in names if name in _CHANNELS and names[0] not in _CHANNELS]
    if late and not steps[0].arguments.get("ensure_channel_first"):
        raise InputError(f"{late[0]} after {names[0]}, which would take an axis for the channels, is not supported")
    return steps


def _step(transform: Component, key: str) -> Transform:
    name = transform.name
    accepted = _TRANSFORMS[transform.name][1].split()
    arguments = {}
    for argument in (argument for argument in transform if argument not in _WITHOUT_EFFECT):
        value = own(transform, argument, key) if argument in _FOR_EACH_KEY else transform[argument]
        if argument == "dtype":
            is_understood = value in FLOATS and not (value is None and name == "LoadImaged")  # integers would stay
        elif argument in ("track_meta", "data_type"):
            is_understood = argument in accepted and keeps_geometry(transform, key)
        elif argument == "reader":
            is_understood = value is None or (isinstance(value, str) and value.lower() in _READERS)
        elif argument == "channel_dim":
            is_understood = value in (None, "no_channel", -1)
        else:
            is_understood = argument in accepted or (argument in _DEFAULTS and value == _DEFAULTS[argument])
        if not is_understood:
            raise InputError(f"{name} with {argument}={value!r} is not supported")
        if argument in accepted:
            arguments[argument] = value
    if name == "CropForegroundd" and transform["source_key"] != key:
        raise InputError(f"{name} by {transform['source_key']!r}, which is not the image, is not supported")
    return Transform(name, arguments)


def without_idle_scaling(steps: list[Transform]) -> list[Transform]:
    """The steps without any ScaleIntensityd that the z-score after it cancels, so that a proof need not follow that
    scaling."""

    def is_idle(step: Transform, following: Transform) -> bool:
        if (step.name, following.name) != ("ScaleIntensityd", "NormalizeIntensityd"):
            return False
        scale = step.arguments
        score = following.arguments
        is_plain = score.keys() <= {"channel_wise"} and (score.get("channel_wise") or not scale.get("channel_wise"))
        return bool(is_plain and None not in scale.values() and scale.get("minv", 0) < scale.get("maxv", 1))

    return [step for step, following in zip(steps, [*steps[1:], steps[0]], strict=True) if not is_idle(step, following)]
