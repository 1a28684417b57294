"""MONAI's transforms of labels, described as `study.label_steps` takes them."""

from dataclasses import dataclass
from typing import Any

from unet_star.errors import InputError
from unet_star.files.pipelines.monai.config import Component
from unet_star.files.pipelines.monai.preprocessing import as_list, check_arguments

FOLLOWED = ("KeepLargestConnectedComponentd", "FillHolesd")
_ORDERED_SET = 8  # a Python set of numbers below this gives them in rising order


@dataclass(frozen=True)
class Discrete:
    """The form of the discrete prediction that a label transform receives."""

    numbers: range  # the labels from 1, or the channels of masks that may overlap
    has_channels: bool  # whether it has a channel for each number


def described(transform: Component, held: Discrete) -> dict[str, Any]:
    connectivity = transform.get("connectivity") or 3
    if connectivity not in (1, 2, 3):
        raise InputError(f"{transform.name} with connectivity={connectivity!r} is not supported")
    describe = _filled_holes if transform.name == "FillHolesd" else _largest_component
    return describe(transform, held, connectivity) | {"connectivity": int(connectivity)}


def _largest_component(transform: Component, held: Discrete, _: int) -> dict[str, Any]:
    check_arguments(transform, "applied_labels", "is_onehot", "independent", "connectivity", "num_components")
    if transform.get("is_onehot") not in (None, held.has_channels):
        raise InputError(f"{transform.name} with is_onehot={transform['is_onehot']} does not fit the prediction")
    count, given = transform.get("num_components", 1), transform.get("applied_labels")
    if not isinstance(count, int) or count < 1:
        raise InputError(f"{transform.name} with num_components={count!r} is not supported")
    numbers = (
        [number for number in held.numbers if number] if given is None else _known(transform, as_list(given), held)
    )
    if not numbers or len(set(numbers)) < len(numbers):
        raise InputError(f"{transform.name} with applied_labels={given!r} is not supported")
    groups = [[number] for number in numbers] if transform.get("independent", True) else [numbers]
    exhaustive = set(numbers) == set(held.numbers)
    return {"step": "largest_component", "groups": groups, "ties": "monai", "count": count, "exhaustive": exhaustive}


def _filled_holes(transform: Component, held: Discrete, connectivity: int) -> dict[str, Any]:
    """Describe FillHolesd as a label step.

    MONAI fills in the order of a Python set. That matters only if walls can cross, at a connectivity below 3.
    """
    check_arguments(transform, "applied_labels", "connectivity")
    if held.has_channels and held.numbers.start == 1 and len(held.numbers) > 1:
        raise InputError(f"{transform.name} after to_onehot, where it gives a voxel several labels, is not supported")
    if given := transform.get("applied_labels"):
        numbers = _known(transform, [number for number in set(as_list(given)) if number != 0], held)
    elif connectivity < 3 and not held.has_channels and held.numbers.stop > _ORDERED_SET:
        raise InputError(f"{transform.name} with connectivity={connectivity} needs applied_labels, for so many labels")
    else:
        numbers = [number for number in held.numbers if number]
    return {"step": "filled_holes", "labels": numbers}


def _known(transform: Component, numbers: list[Any], held: Discrete) -> list[int]:
    """The `applied_labels` that the prediction can hold. An absent label is dropped; an absent channel is refused, as
    in MONAI."""
    for number in numbers:
        is_absent_label = isinstance(number, int) and number > 0 and not held.has_channels
        if number not in held.numbers and not is_absent_label:
            raise InputError(f"{transform.name} with {number!r} among its applied_labels is not supported")
    return [int(number) for number in numbers if number in held.numbers]
