"""The volumes, planes and lists of voxels that the viewer draws."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from specs.geometry.words import MOTIONS
from unet_star.results.analysis import Result
from unet_star.results.assessment import Assessment
from unet_star.results.pages import strengths
from unet_star.results.pages.lists import Rank, Surroundings, in_place, ranked_voxels
from unet_star.results.pages.structures import ALL, ShownStructure, has_bounds, structures_of
from unet_star.results.pages.thinning import BlockGrid, packed
from unet_star.results.pages.witnesses import NOT_RUN, Gallery, Run, Shown
from unet_star.results.pictures import can_flip, slices_by_uncertainty
from unet_star.results.positions import OPPOSITE, positions
from unet_star.study.figures import parts_in
from unet_star.study.measures import DICE
from unet_star.verdict import Verdict

RARE = 10  # a voxel that flips in at most this percentage of the draws flips rarely
CENTRE = -1  # the witness index of the set's centre, which flips every misclassified voxel, as any other input does
NOT_ASKED = {"name": "not asked", "paint": "unasked"}
# Each plane's normal, then what lies at the top and at the left of the screen.
_PLANES = {"Axial": ("S", "A", "R"), "Coronal": ("A", "S", "R"), "Sagittal": ("R", "S", "A")}
Voxel = tuple[int, ...]


class VoxelList(NamedTuple):
    """Voxels that the viewer lets its user step through, and their order."""

    name: str
    chosen: np.ndarray  # bool [z, y, x]
    rank: Rank
    cut: str  # in words, which voxels the list keeps if there are too many


def viewer_data(result: Result, run: Run | None, units: strengths.Units = "model") -> dict[str, Any]:
    """The data that the page's viewer needs for an analysis. `run` runs a witness by its number.

    A voxel's mark is its index in `marks`, which is ordered by severity, and has lost before gained.
    """
    report = result.report
    has_sides = bool(result.report["volume"])
    marks = [{"name": "robust", "paint": None}, NOT_ASKED, {"name": "unknown", "paint": "unknown"}]
    marks += [{"name": name, "paint": paint} for name in ("unstable", "misclassified") for paint in ("flip", "gained")]
    codes = np.array([0, 5, 3, 2], np.uint8)[result.verdicts]
    is_flip = can_flip(result.verdicts)
    codes += is_flip & (result.reference == 0) & has_sides
    if result.subject.asked is not None:
        codes[~result.subject.asked] = 1

    z = slices_by_uncertainty(result)[0]
    uncertain = codes[z] > 1
    organ = result.subject.inside(result.reference)[z] > 0
    cursor = z, *_fullest_place(is_flip[z], uncertain & organ, uncertain, organ)
    witness_of = np.full(codes.shape, CENTRE, np.min_scalar_type(-len(result.witnesses) - 1))
    witness_of[result.verdicts == Verdict.MISCLASSIFIED] = (
        CENTRE if result.main_witness is None else result.main_witness
    )
    witness_of[*result.unstable.T] = result.witness_of
    viewer = _Viewer(result, codes, cursor, witness_of, is_flip, run)
    viewer.lists = [VoxelList("can flip", is_flip, in_place, "a sample"), viewer.by_distance("are unknown")]
    if viewer.gallery:
        first = int(witness_of[cursor])
        viewer.gallery.add(first, viewer.gallery.run(first))

    legend = [("flip", "can be lost"), ("gained", "can be gained")] if has_sides else [("flip", "can flip")]
    if has_sides and len(parts_in(report)) > 1:
        legend[0] = "flip", "can be lost or relabelled"
    has_strengths = bool(report["strength_range"])
    return viewer.data() | {
        "marks": marks,
        "legend": [*legend, ("unknown", "unknown")],
        "strengths": [float(f"{one:.6g}") for one in result.witness_strengths] if has_strengths else None,
        "unit": strengths.unit_of(report["inputs"]["perturbations"], units) if has_strengths else "",
    }


def assessment_data(result: Assessment, run: Run | None) -> dict[str, Any]:
    """The data that the page's viewer needs for an assessment. `run` runs a draw by its number.

    A voxel's mark is 0 outside the envelope, 1 if not asked, and else 2 more than its flip rate in per cent.
    """
    sample = result.sample
    times = result.sample.times
    has_envelope = has_bounds(result.report)
    envelope = result.subject.inside(result.envelope) & has_envelope
    rates = np.ceil(times * np.float32(100) / max(len(sample), 1)).clip(0, 100).astype(np.uint8)
    codes = np.where(envelope | (times > 0), rates + 2, 0)
    if result.subject.asked is not None:
        codes[~result.subject.asked] = 1
    marks: list[dict[str, Any]] = [
        {"name": "outside the envelope" if has_envelope else "never seen to flip", "paint": None},
        NOT_ASKED,
        {"name": "in the envelope, never seen to flip", "paint": "unknown"},
    ]
    for rate in range(1, 101):
        marks.append({"name": f"flipped in up to {rate}% of the draws", "paint": "flip" if rate > RARE else "rare"})

    is_flip = times > 0
    of_worst = is_flip & (sample.flipped_by == result.report["worst_draw"])
    cursor = _fullest_voxel(of_worst, is_flip, result.subject.inside(result.reference) > 0)
    viewer = _Viewer(result, codes, cursor, sample.flipped_by, times, run)
    viewer.lists = [
        VoxelList("were seen to flip", is_flip, lambda voxels: -times[*voxels.T].astype(float), "the most frequent"),
        viewer.by_distance("are the rest of the envelope"),
    ]
    worst = _worst_draws(result, viewer.structures, viewer.gallery) if viewer.gallery else {}

    legend = [("flip", f"flipped in over {RARE}% of the draws"), ("rare", "in fewer")]
    if len(sample) * RARE < 100:  # one draw is already more than that
        legend = [("flip", "flipped")]
    return viewer.data() | {
        "cursor": worst[ALL]["voxel"] if ALL in worst else cursor,
        "worst": worst,
        "draws": len(sample),
        "marks": marks,
        "legend": [*legend, ("unknown", "rest of the envelope")] if has_envelope else legend,
    }


@dataclass(eq=False)
class _Viewer:
    """What the viewers of an analysis and of an assessment share. The first of the `lists` is that of the flips."""

    result: Result | Assessment
    codes: np.ndarray  # each voxel's mark
    cursor: Voxel
    witness_of: np.ndarray
    times: np.ndarray  # how many inputs flipped each voxel
    run: Run | None

    def __post_init__(self) -> None:
        self.grid = BlockGrid(self.result.subject, self.codes.shape)
        self.surroundings = Surroundings(self.grid, self.result.reference)
        self.structures = structures_of(self.result.report)
        self.lists: list[VoxelList] = []

    def by_distance(self, name: str) -> VoxelList:
        """The list of the voxels that are not proved robust, and were not seen to flip."""
        return VoxelList(name, self.codes == 2, self.surroundings.distance, "the nearest to an outline")

    @cached_property
    def gallery(self) -> Gallery | None:
        flips = self._voxels[0]
        used = sum(map(len, self._volumes.values()))
        if not (self.run and len(flips)):
            return None
        return Gallery(self.grid, self.result.reference, self.run, flips, self.witness_of[*flips.T], used)

    def data(self) -> dict[str, Any]:
        report = self.result.report
        subject = self.result.subject
        grid = self.grid
        if self.gallery:
            self.gallery.add_witnesses()
        inputs = self.gallery.inputs if self.gallery else {}
        parts = parts_in(report.get("clean", report))
        placement = subject.placement if grid.is_aligned else None
        return {
            "shape": grid.thinned(self.codes).shape,
            "fullShape": self.codes.shape,
            "stride": grid.stride,
            "spacing": grid.spacing,
            "cursor": self.cursor,
            "planes": _planes(self.result),
            "positions": placement and [one.tolist() for one in positions(placement)],
            "scanSize": placement and placement.file_grid.shape[::-1],
            "regions": "region" in parts[0],
            "relabels": len(parts) > 1,
            "moves": any(text.split()[0] in MOTIONS for text in report["inputs"]["perturbations"]),
            "parts": [{"value": one.value, "name": one.name, "colour": one.colour} for one in self.structures],
            "volumes": self._volumes,
            "lists": [
                {
                    "name": one.name,
                    "cut": one.cut,
                    "total": int(np.count_nonzero(one.chosen)),
                    "rows": self._rows(place),
                }
                for place, one in enumerate(self.lists)
            ],
            "first": next(iter(inputs), None),
            "witnesses": {str(number): one for number, one in inputs.items()},
            "worst": {},
            "draws": None,
            "strengths": None,
        }

    @cached_property
    def _voxels(self) -> list[np.ndarray]:
        return [ranked_voxels(one.chosen, one.rank, self.cursor) for one in self.lists]

    @cached_property
    def _volumes(self) -> dict[str, str]:
        grid = self.grid
        volumes = {
            "grey": grid.grey(self.result.subject.image),
            "labels": grid.thinned(self.result.reference),
            "marks": grid.largest(self.codes),
        }
        if len(self.structures) > 1:
            volumes["owners"] = self.surroundings.owners
        return {name: packed(volume) for name, volume in volumes.items()}

    def _rows(self, place: int) -> str:
        """One list's columns, in the order in which voxels.js reads them."""
        voxels = self._voxels[place]
        becomes = self.gallery.becomes if self.gallery and place == 0 else np.full(len(voxels), NOT_RUN)
        columns = [one[*voxels.T] for one in (self.witness_of, self.result.reference, self.codes, self.times)]
        return packed(np.column_stack([voxels, *columns, becomes]), "<i4")


def _worst_draws(result: Assessment, structures: list[ShownStructure], gallery: Gallery) -> dict[int, dict[str, Any]]:
    """Add the worst draw, overall and of each structure, to the gallery. Returns by structure its number and a flipped
    voxel."""
    sample = result.sample
    first = result.report["worst_draw"] or 0
    harmed = min(structures, key=lambda one: sample.figures[first][one.number, DICE], default=None)
    wanted = defaultdict(list, {first: [ALL]})
    for one in structures if len(structures) > 1 else ():
        wanted[sample.worst_draw(one.number)].append(one.value)
    found: dict[int, dict[str, Any]] = {}
    for number, values in wanted.items():
        if gallery.is_full:
            break
        shown = gallery.run(number)
        spots = {}
        for value in values:
            choices = [harmed.value, ALL] if value == ALL and harmed else [value]
            if (flips := [_flips(result, shown, choice) for choice in choices])[-1].any():
                spots[value] = _fullest_voxel(*flips)
        gallery.add(number, shown, list(spots.values()))
        found |= {value: {"number": number, "voxel": voxel} for value, voxel in spots.items()}
    return found


def _flips(result: Assessment, shown: Shown, value: int) -> np.ndarray:
    """The voxels that an input moves into or out of one structure, or between any."""
    if value == ALL:
        flips = shown.labels != shown.expected
    elif "regions" in result.report["clean"]:
        flips = (shown.labels ^ shown.expected) & value > 0
    else:
        flips = (shown.labels == value) != (shown.expected == value)
    return result.subject.inside(flips)


def _fullest_voxel(*masks: np.ndarray) -> Voxel:
    """The voxel to centre the viewer on: in the first mask that is not empty, a voxel of its fullest slice."""
    marked = next((mask for mask in masks if mask.any()), masks[-1])
    z = int(np.count_nonzero(marked, (1, 2)).argmax()) if marked.any() else len(marked) // 2
    return z, *_fullest_place(marked[z])


def _fullest_place(*masks: np.ndarray) -> tuple[int, int]:
    """The (y, x) of the marked pixel whose row and column hold most marks, in the first mask that is not empty."""
    marked = next((mask for mask in masks if mask.any()), masks[-1])
    score = marked * (marked.sum(0) + marked.sum(1)[:, None])
    y, x = np.unravel_index(score.argmax(), score.shape) if marked.any() else np.array(score.shape) // 2
    return int(y), int(x)


def _planes(result: Result | Assessment) -> list[dict[str, Any]]:
    """The axes and flips of each viewing plane, in radiological convention. An array's planes get no anatomical
    names."""
    placement, axes = result.subject.placement, result.subject.axes
    axis_of = {letter: axis for axis, grows in enumerate(axes) for letter in (grows, OPPOSITE[grows])}
    planes = [
        {
            "name": name if placement else f"Across {'zyx'[axis_of[normal]]}",
            "normal": axis_of[normal],
            "row": axis_of[top],
            "column": axis_of[left],
            "flipRow": top in axes,
            "flipColumn": left in axes,
            "edges": top + left if placement else "",
        }
        for name, (normal, top, left) in _PLANES.items()
    ]
    return planes if len(result.reference) > 1 else [plane for plane in planes if plane["normal"] == 0]
