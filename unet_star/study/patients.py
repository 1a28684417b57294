"""The scans in a cohort's folder, each with its mask and its region."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unet_star.errors import InputError
from unet_star.files.atomic import MANIFEST
from unet_star.files.scans.folders import scans_in, stem_of
from unet_star.files.scans.region import RegionError, is_box
from unet_star.files.scans.subject import is_array
from unet_star.options import Options
from unet_star.study.segmenter import DeployedModel
from unet_star.study.study import Study

# Names in a cohort's result folder that no scan's folder may take.
_RESERVED = {"cohort.csv", "structures.csv", "report.json", "report.html", "shared-model", "shared-model-versus"}


@dataclass(frozen=True)
class Patient:
    """One scan of a cohort, with the files that may be its mask and its region."""

    name: str  # the name of its result folder
    scan: Path
    masks: Sequence[Path]  # the masks that could be its own
    region: Path | str | None  # one region for all scans
    regions: Sequence[Path] | None  # or region masks that are named like the scans

    def study(self, model: DeployedModel, options: Options, proves: bool) -> Study:
        region = self.region
        if self.regions is not None and not (region := mask_for(self.scan, self.regions)):
            raise RegionError(f"no mask of the --region folder is named like {self.scan.name}")
        return Study.open(model, self.scan, options, mask_for(self.scan, self.masks), region, proves)

    @property
    def paths(self) -> list[Path | str | None]:
        """All of the patient's paths that an error message may name."""
        return [self.scan, *self.masks, self.region, *(self.regions or ())]


def patients_in(
    folder: Path, model: DeployedModel, masks: Path | str | None, region: Path | str | None
) -> list[Patient]:
    """List the scans in `folder`, each with its candidate masks and its region.

    `masks` is a folder, and `region` a box, a mask for all scans or a folder of masks.
    """
    scans = find_scans(folder.absolute(), model.channels)
    paths = list(scans.values())
    if not all(map(is_array, paths)):
        model.preprocessing.with_units_settled()  # raises now what would otherwise refuse each scan in turn
    truths = masks_open_to(paths, list(find_scans(Path(masks).absolute(), masks=True).values()) if masks else [])
    regions: dict[Path, list[Path]] = {}
    if region and not is_box(region) and (region := Path(region).resolve(strict=True)).is_dir():
        regions = masks_open_to(paths, list(find_scans(Path(region), masks=True).values()))
    return [Patient(name, scan, truths[scan], region, regions.get(scan)) for name, scan in scans.items()]


def find_scans(folder: Path, channels: int | None = None, masks: bool = False) -> dict[str, Path]:
    """Each scan file, and each folder that may be a DICOM series, under a name that can be its result folder's."""
    scans = [scan for scan in scans_in(folder, channels, masks) if not (scan / MANIFEST).exists()]
    if not scans:
        raise InputError(f"{folder} holds no scans: .npy, NIfTI, NRRD, MetaImage, or a folder for each DICOM series")
    taken = Counter([*_RESERVED, *(stem_of(scan).casefold() for scan in scans)])
    names = {scan: stem_of(scan) if taken[stem_of(scan).casefold()] == 1 else scan.name for scan in scans}
    return {f"{name}.scan" if name.casefold() in _RESERVED else name: scan for scan, name in names.items()}


def masks_open_to(scans: list[Path], masks: list[Path]) -> dict[Path, list[Path]]:
    """The masks that could belong to each scan. A mask with exactly one scan's name is offered to no other scan.

    Otherwise `p_smith` would match `p_jones`, since they differ only in a last word.
    """
    stems = {path: stem_of(path) for path in (*scans, *masks)}
    taken = {stems[scan] for scan in scans}
    return {scan: [one for one in masks if stems[one] == stems[scan] or stems[one] not in taken] for scan in scans}


def mask_for(scan: Path, masks: Sequence[Path]) -> Path | None:
    """The mask with the scan's name, or else the only one whose name differs in a last `_word`."""
    stem = stem_of(scan)
    same = [mask for mask in masks if stem_of(mask) == stem]
    base, _, word = stem.rpartition("_")
    bases = {stem, base} if base and (word.isalpha() or word == "0000") else {stem}  # nnU-Net's images end in _0000
    alike = same or [mask for mask in masks if stem_of(mask) in bases or _without_word(stem_of(mask)) in bases]
    if len(alike) > 1:
        raise InputError(f"both {alike[0].name} and {alike[1].name} could be the mask of {scan.name}")
    return alike[0] if alike else None


def _without_word(stem: str) -> str | None:
    base, _, word = stem.rpartition("_")
    return base if word.isalpha() else None
