"""Named structures, and which of the model's labels each one is."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unet_star.errors import InputError
from unet_star.printing import listed

MaskMap = Mapping[str, str | int]  # from a mask's structure to the model's, or to its label; 0 leaves it out
MOST_LABELS = 255
_MOST_LISTED = 20
_SIDES = {"l": "left", "lt": "left", "left": "left", "r": "right", "rt": "right", "right": "right"}


@dataclass(frozen=True, eq=False)
class ContouredStructure:
    """One named structure of an RTSTRUCT, a SEG or a Slicer segmentation."""

    name: str
    number: int  # its label in the file
    voxels: Callable[[], np.ndarray]  # boolean, on the turned scan's grid; only those that are needed are computed


@dataclass(frozen=True, eq=False)
class StructureSet:
    """All named structures of one file."""

    structures: list[ContouredStructure]
    is_segmentation: bool  # a planning set is not: it also outlines the body, the couch and margins

    def named(self, wanted: Iterable[str], file: str) -> list[ContouredStructure]:
        """The structures of these names, each of which must be there."""
        found = []
        for name in wanted:
            exact = [one for one in self.structures if one.name == name]
            if not (
                own := exact or [one for one in self.structures if _anatomical_key(one.name) == _anatomical_key(name)]
            ):
                raise InputError(f"{file} has no structure named {name!r}; it has {self.listed()}")
            found += own
        return found

    def listed(self) -> str:
        return quoted(one.name for one in self.structures)

    def labels(self, names: Sequence[str], stated: MaskMap, file: str) -> dict[ContouredStructure, int]:
        """The model's label of each structure that has one. `names` are those of its labels 1, 2 and on."""
        by_name = {_anatomical_key(name): label for label, name in enumerate(names, 1)}
        found = {
            one: by_name[_anatomical_key(one.name)] for one in self.structures if _anatomical_key(one.name) in by_name
        }
        for own, theirs in stated.items():
            found |= dict.fromkeys(self.named([str(own)], file), _label(theirs, by_name, names))
        if stated or (found and (len(found) == len(self.structures) or len(set(found.values())) == len(by_name))):
            return {one: label for one, label in found.items() if label}
        is_lone = len(self.structures) == 1 and (len(names) == 1 or not (names or self.is_segmentation))
        if is_lone and {*_sides(self.structures[0].name), *_sides(" ".join(names))} != {"left", "right"}:
            return {self.structures[0]: 1}
        if self.is_segmentation and not names:
            return {one: one.number for one in self.structures}
        unmatched = [one.name for one in self.structures if one not in found]
        missing = [name for name in names if by_name[_anatomical_key(name)] not in found.values()]
        raise InputError(
            f"{file} has {quoted(unmatched)}, and the model {f'has {quoted(missing)}' if names else 'no names'}; "
            f"say which is which, as in --mask-map {unmatched[0]}={missing[0] if names else 1}"
        )


def parse_mask_map(text: str) -> dict[str, str]:
    """Parse `--mask-map` text such as `Kidney_L=kidney,Kidney_R=kidney` into a dict."""
    stated: dict[str, str] = {}
    for item in text.split(","):
        own, _, theirs = (part.strip() for part in item.rpartition("="))
        if not (own and theirs) or own in stated:
            raise InputError(f"--mask-map takes each structure once, as in Kidney_L=kidney,GTV=2; found {item!r}")
        stated[own] = theirs
    return stated


def quoted(names: Iterable[str]) -> str:
    return listed([repr(name) for name in names], _MOST_LISTED)


def _label(stated: str | int, by_name: dict[str, int], names: Sequence[str]) -> int:
    if _anatomical_key(str(stated)) in by_name:
        return by_name[_anatomical_key(str(stated))]
    if re.fullmatch(r"[0-9]{1,3}", str(stated)) and int(stated) <= (len(names) or MOST_LABELS):
        return int(stated)
    known = f"it has {quoted(names)}" if names else "give its label, or the model's --names"
    raise InputError(f"--mask-map names {stated!r}, which is no structure of the model; {known}")


def _anatomical_key(name: str) -> str:
    """A name without its case and separators, and with its side first, so that `Kidney_L` is `left kidney`."""
    return "".join([*_sides(name), *(word for word in _words(name) if word not in _SIDES)]) or name


def _sides(name: str) -> list[str]:
    return [_SIDES[word] for word in _words(name) if word in _SIDES]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
