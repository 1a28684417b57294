"""The figures of a segmentation, as reports state them."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

Names = Sequence[str] | None  # of the labels from 1, or of the regions from 0


class Distance(TypedDict):
    """How far a structure's surface lies from its clean one. A figure is None if it is infinite or not bounded."""

    unit: Literal["mm", "voxels"]
    hausdorff: float | None
    hausdorff95: float | None


class Contours(TypedDict):
    """Further measures against the clean segmentation, in mm. None if one is infinite, not bounded or has no unit."""

    tolerance: float  # the tolerance in mm of the surface Dice and of the added path length
    surface_dice: float | None
    mean_distance: float | None
    added_path_length: float | None
    lesions_lost: int | None
    lesions_gained: int | None


class Counts(TypedDict):
    """How many voxels have each verdict."""

    of_interest: int  # voxels that have the structure's label in the reference
    robust: int
    misclassified: int
    unstable: int
    unknown: int
    not_asked: NotRequired[int]


class VolumeRange(TypedDict):
    """A structure's clean volume, and the least and the most that any input gives it."""

    clean_voxels: int
    voxels: list[int]
    clean_ml: NotRequired[float]
    ml: NotRequired[list[float]]


class MaskDice(TypedDict):
    """The Dice with the ground truth: on the clean image, and its range over the set."""

    clean: float
    range: list[float]


class Part(TypedDict, total=False):
    """Which class or region some figures are about. The foreground has neither key."""

    label: int
    region: int


class ProvedFigures(Part):
    """What the verdicts prove about one structure, for every input."""

    counts: Counts
    fragility: list[float] | None  # voxels known to flip, and that may, over `of_interest`; None if that is 0
    dice_at_least: float  # a lower bound on the Dice with the clean segmentation
    volume: VolumeRange | None  # None under motion
    distance: NotRequired[Distance]
    contours: NotRequired[Contours]
    dice_with_mask: NotRequired[MaskDice]


class Proved(ProvedFigures):
    """The foreground's figures, and those of each class or region."""

    lost: NotRequired[list[int]]  # foreground voxels that are known to flip, and those that may
    gained: NotRequired[list[int]]  # the same two counts for the background
    classes: list[ProvedFigures]
    regions: NotRequired[list[ProvedFigures]]


class CleanFigures(Part):
    voxels: int
    ml: NotRequired[float]
    dice_with_mask: NotRequired[float]


class Clean(CleanFigures):
    """The figures of the clean image's segmentation: the foreground's, and those of each class or region."""

    classes: list[CleanFigures]
    regions: NotRequired[list[CleanFigures]]


class Extremes(Part):
    """The extremes of one structure's figures over some inputs."""

    voxels: list[int]
    ml: NotRequired[list[float]]
    dice_with_mask: NotRequired[list[float]]
    distance: NotRequired[Distance]
    contours: NotRequired[Contours]
    worst_dice: NotRequired[float]  # the least Dice with the clean segmentation, over the inputs that were run
    dice_at_least: NotRequired[float]  # a statistical lower bound on that Dice


class AllExtremes(Extremes):
    """The foreground's extremes, and those of each class or region."""

    classes: NotRequired[list[Extremes]]
    regions: NotRequired[list[Extremes]]


class Change(TypedDict):
    value: float
    unit: str | None


class Observed(AllExtremes):
    """What real inputs did. It is no bound on any other input."""

    inputs: int
    flips: int  # voxels that some input flipped
    largest_change: NotRequired[Change]  # the largest change of a voxel's value, in the scan's units
    new_labels: NotRequired[int]  # inputs that gave a label above all that the model was known to have
    strength: NotRequired[float]  # the strength of those inputs, in a search for the tolerance


class Likely(AllExtremes):
    """Bounds that a random input meets together, with the report's risk and confidence."""

    envelope: int  # the number of voxels in the envelope, outside which a flip is unlikely


def parts_in(figures: Any) -> list[Any]:
    """The figures of each class or region, from those of the whole."""
    return figures.get("regions") or figures.get("classes") or []


def name_of(part: Part, names: Names) -> str:
    """A class's or region's name, or else its number."""
    if "region" in part:
        return names[part["region"]] if names and part["region"] < len(names) else f"region {part['region']}"
    return names[part["label"] - 1] if names and part["label"] <= len(names) else f"class {part['label']}"
