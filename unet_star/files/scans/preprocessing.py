"""How a scan becomes the model's input, as options or a TOML file state it."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from unet_star.errors import InputError
from unet_star.files.scans.arrays import check_spacing
from unet_star.files.settings import read_settings

FORMAT = 1
CHOICES = {
    "grid": ("centred", "monai", "nnunet"),
    "interpolation": ("linear", "cubic"),
    "z_score": ("all", "nonzero"),
    "back": ("scores", "probabilities", "nearest"),
}
_FOR_EACH_CHANNEL = ("clip", "scale", "normalise")


@dataclass(frozen=True)
class Preprocessing:
    """How a scan becomes the model's input. `Preprocessing.read` takes the same settings from a TOML file.

    Triples are in the model's `(z, y, x)`. `clip`, `scale` and `normalise` may have a pair for each channel. With such
    pairs, or any of the last four settings, the scan itself is perturbed and the verdicts are proved on its grid.

    Attributes:
        axes: Where z, y and x grow towards: one each of Superior/Inferior, Anterior/Posterior and Right/Left.
            `"stored"` keeps the file's order.
        clip: The intensity window, in the scan's units.
        average: Average over a cube with this many of the scan's voxels on a side.
        spacing: Resample to these mm. For an array it only states the size of a voxel.
        size: Crop or pad to this many voxels.
        centre_on_mask: Centre the crop on the mask along these of `zyx`, and on the scan along the others.
        fill: The value outside the scan, in its units. By default the window's or the scan's lowest.
        scale: The values that the window's ends map to.
        normalise: In place of `scale`, a mean to subtract and a deviation to divide by.
        hounsfield: Whether to perturb in the scan's units, before the window, or in the model's.
        channels: The scan's channels that the model takes, in the model's order.
        grid: `"centred"`, or `"monai"` or `"nnunet"` for that framework's grid, order of steps and padding.
        interpolation: `"linear"` or `"cubic"`.
        z_score: Normalise each channel by its own mean and deviation, over `"all"` or the `"nonzero"` voxels.
        back: How the output reaches the scan's grid: by interpolating `"scores"` or `"probabilities"`, or `"nearest"`.

    Examples:
        >>> unet_star.Preprocessing(clip=(-200, 300), scale=(0, 1), hounsfield=True).stated()
        {'clip': (-200.0, 300.0), 'scale': (0.0, 1.0), 'hounsfield': True}
    """

    axes: str = "SAR"
    clip: tuple[float, float] | None = None
    average: int = 1
    spacing: tuple[float, float, float] | None = None
    size: tuple[int, int, int] | None = None
    centre_on_mask: str = ""
    fill: float | None = None
    scale: tuple[float, float] | None = None
    normalise: tuple[float, float] | None = None
    hounsfield: bool | None = None
    channels: tuple[int, ...] | None = None
    # With any of these, the scan itself is perturbed, and the verdicts are proved on its grid.
    grid: str = "centred"
    interpolation: str = "linear"
    z_score: str | None = None
    back: str | None = None

    def __post_init__(self) -> None:
        for name, length in ("clip", 2), ("spacing", 3), ("size", 3), ("scale", 2), ("normalise", 2):
            if (value := getattr(self, name)) is not None:
                count = len(value) if isinstance(value, list | tuple) else 0
                fits = count == length or (name in _FOR_EACH_CHANNEL and count > 0 and count % 2 == 0)
                sound = fits and all(map(_is_number, value))
                self._require(sound, name, f"{length} numbers")
                object.__setattr__(self, name, tuple(map(float, value)))
        if self.size:
            self._require(all(n >= 1 and n == int(n) for n in self.size), "size", "whole numbers above 0")
            object.__setattr__(self, "size", tuple(map(int, self.size)))
        pairs = sorted(str(self.axes).translate(str.maketrans("IPL", "SAR")))
        self._require(self.axes == "stored" or pairs == ["A", "R", "S"], "axes", "letters such as SAR, or stored")
        self._require(all(low < high for low, high in _pairs(self.clip)), "clip", "its low end first")
        self._require(type(self.average) is int and self.average in range(1, 100, 2), "average", "an odd number")
        self._require(not self.spacing or min(self.spacing) > 0, "spacing", "lengths above 0")
        check_spacing(self.spacing or (), "the model's grid")
        centred = isinstance(self.centre_on_mask, str) and set(self.centre_on_mask) <= set("zyx")
        self._require(centred, "centre_on_mask", "some of the letters zyx")
        self._require(self.fill is None or _is_number(self.fill), "fill", "a number")
        self._require(all(low != high for low, high in _pairs(self.scale)), "scale", "two different ends")
        self._require(all(deviation > 0 for _, deviation in _pairs(self.normalise)), "normalise", "a deviation above 0")
        self._require(isinstance(self.hounsfield, bool | None), "hounsfield", "true or false")
        if self.scale and (self.normalise or not self.clip):
            raise InputError("scale maps the ends of the window, so it needs clip and excludes normalise")
        for name, choices in CHOICES.items():
            self._require(getattr(self, name) in (*choices, getattr(Preprocessing, name)), name, " or ".join(choices))
        if self.channels is not None:
            listed = isinstance(self.channels, list | tuple) and len(self.channels) > 0
            self._require(
                listed and all(type(n) is int and n >= 0 for n in self.channels), "channels", "indices from 0"
            )
            object.__setattr__(self, "channels", tuple(self.channels))
        if self.z_score and (self.scale or self.normalise):
            raise InputError("z_score excludes scale and normalise")
        if self.centre_on_mask and self.grid != "centred":
            raise InputError(f"centre_on_mask needs the centred grid, not {self.grid}")
        if self.hounsfield is False and self.is_on_scan:
            raise InputError("these steps perturb the scan itself, in its own units, so they take no --no-hounsfield")

    @property
    def is_on_scan(self) -> bool:
        """Whether the scan itself is perturbed, so that all steps and the resampling back are inside the proof."""
        is_for_each = any(len(getattr(self, name) or ()) > 2 for name in _FOR_EACH_CHANNEL)
        return is_for_each or bool(self.stated().keys() & CHOICES.keys())

    def with_units_settled(self) -> "Preprocessing":
        """These steps for a scan, with `hounsfield` stated wherever it matters. Ambiguous units are refused."""
        if self.hounsfield is not None:
            return self
        if (self.scale or self.normalise) and not self.is_on_scan:
            raise InputError(
                "the preprocessing rescales the scan, so a strength's units are ambiguous; give --hounsfield for the "
                "scan's units, or --no-hounsfield for the model's"
            )
        return replace(self, hounsfield=True) if self.clip else self

    def of_channel(self, index: int, channels: int) -> "Preprocessing":
        """The preprocessing of one channel, with that channel's own pair of `clip`, `scale` and `normalise`."""
        own: dict[str, Any] = {}
        for name in _FOR_EACH_CHANNEL:
            if len(pairs := _pairs(getattr(self, name))) > 1:
                self._require(len(pairs) == channels, name, f"one pair, or one for each of the {channels} channels")
                own[name] = pairs[index]
        return replace(self, **own)

    def _require(self, holds: bool, name: str, need: str) -> None:
        if not holds:
            raise InputError(f"{name} needs {need}, not {getattr(self, name)!r}")

    @classmethod
    def read(cls, path: Path | str) -> "Preprocessing":
        """Read the settings from the TOML file at `path`."""
        settings = read_settings(Path(path), "preprocessing", FORMAT, [field.name for field in fields(cls)])
        try:
            return cls(**settings)
        except InputError as error:
            raise InputError(f"{Path(path).name}: {error}") from error

    def stated(self) -> dict[str, Any]:
        """The settings that differ from the defaults."""
        defaults = asdict(Preprocessing())
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    @property
    def gain_and_offset(self) -> tuple[float, float]:
        """The `(gain, offset)` that take a value in the scan's units to `gain * value + offset` in the model's."""
        if self.scale and self.clip:
            gain = (self.scale[1] - self.scale[0]) / (self.clip[1] - self.clip[0])
            return gain, self.scale[0] - gain * self.clip[0]
        mean, deviation = self.normalise or (0.0, 1.0)
        return 1 / deviation, -mean / deviation


def _pairs(numbers: tuple[float, ...] | None) -> list[tuple[float, float]]:
    return list(zip(numbers[::2], numbers[1::2], strict=True)) if numbers else []


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30
