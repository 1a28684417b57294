"""The volumes, planes and lists of voxels that the viewer draws."""

from typing import Any

import numpy as np

from specs.geometry.words import MOTIONS
from unet_star.results.analysis import Result
from unet_star.results.assessment import Assessment
from unet_star.results.pages.thinning import Grid, packed
from unet_star.results.pages.witnesses import Run, witnesses
from unet_star.results.pictures import can_flip, slices_by_doubt
from unet_star.results.positions import OPPOSITE, positions
from unet_star.results.wording import name_of
from unet_star.study.figures import parts_in
from unet_star.verdict import Verdict

MOST_LISTED = 50_000  # voxels of one kind
RARE = 10  # per cent of the draws
CENTRE = -1  # of the set, which flips every misclassified voxel as any other input does
NOT_ASKED = {"name": "not asked", "paint": "unasked"}
# Each plane's normal, then what lies at the top and at the left of the screen.
_PLANES = {"Axial": ("S", "A", "R"), "Coronal": ("A", "S", "R"), "Sagittal": ("R", "S", "A")}


def viewer_data(result: Result, run: Run | None) -> dict[str, Any]:
    """`run` gives a witness by its number. A voxel's mark is its verdict's place by gravity, then its side."""
    grid, inside, has_sides = (
        Grid(result.subject, result.verdicts.shape),
        result.subject.inside,
        result.report["volume"],
    )
    marks = [{"name": "robust", "paint": None}, NOT_ASKED, {"name": "unknown", "paint": "unknown"}]
    marks += [{"name": name, "paint": paint} for name in ("unstable", "misclassified") for paint in ("flip", "gained")]
    codes = np.array([0, 5, 3, 2], np.uint8)[result.verdicts]
    is_flip = can_flip(result.verdicts)
    codes += is_flip & (result.reference == 0) & bool(has_sides)
    if result.subject.asked is not None:
        codes[~result.subject.asked] = 1

    z = slices_by_doubt(result)[0]
    doubt, organ = codes[z] > 1, inside(result.reference)[z] > 0
    cursor = z, *_fullest_place(is_flip[z], doubt & organ, doubt, organ)
    witness_of = np.full(codes.shape, CENTRE, np.min_scalar_type(-len(result.witnesses) - 1))
    witness_of[result.verdicts == Verdict.MISCLASSIFIED] = (
        CENTRE if result.main_witness is None else result.main_witness
    )
    witness_of[*result.unstable.T] = result.witness_of
    lists = {"can flip": is_flip, "are unknown": codes == 2}
    legend = [("flip", "can be lost"), ("gained", "can be gained")] if has_sides else [("flip", "can flip")]
    if has_sides and len(parts_in(result.report)) > 1:
        legend[0] = "flip", "can be lost or relabelled"
    strengths = [f"{one:.6g}" for one in result.witness_strengths] if result.report["strength_range"] else None
    return _viewer(result, grid, codes, cursor, lists, witness_of, run) | {
        "marks": marks,
        "legend": [*legend, ("unknown", "unknown")],
        "strengths": strengths,
    }


def assessment_data(result: Assessment, run: Run | None) -> dict[str, Any]:
    """A voxel's mark is 0 outside the envelope, 1 if not asked, and else 2 more than its flip rate in per cent."""
    grid, inside, times = Grid(result.subject, result.reference.shape), result.subject.inside, result.sample.times
    envelope = inside(result.envelope) & bool(result.report["likely"])
    rates = np.ceil(times * np.float32(100) / max(len(result.sample), 1)).clip(0, 100).astype(np.uint8)
    codes = np.where(envelope | (times > 0), rates + 2, 0)
    if result.subject.asked is not None:
        codes[~result.subject.asked] = 1
    marks: list[dict[str, Any]] = [
        {"name": "outside the envelope" if result.report["likely"] else "never seen to flip", "paint": None},
        NOT_ASKED,
        {"name": "in the envelope, never seen to flip", "paint": "unknown"},
    ]
    for rate in range(1, 101):
        marks.append({"name": f"flipped in up to {rate}% of the draws", "paint": "flip" if rate > RARE else "rare"})

    organ = inside(result.reference)
    z = max(range(len(times)), key=lambda z: tuple(map(np.count_nonzero, (times[z], organ[z]))))
    cursor = z, *_fullest_place(times[z] > 0, organ[z] > 0)
    lists = {"were seen to flip": times > 0, "are the rest of the envelope": codes == 2}
    legend = [("flip", f"flipped in over {RARE}% of the draws"), ("rare", "in fewer")]
    return _viewer(result, grid, codes, cursor, lists, result.sample.flipped_by, run) | {
        "marks": marks,
        "legend": [*legend, ("unknown", "rest of the envelope")],
        "strengths": None,
    }


def _fullest_place(*masks: np.ndarray) -> tuple[int, int]:
    """In the first mask that has any, the voxel whose row and column show most."""
    marked = next((mask for mask in masks if mask.any()), masks[-1])
    score = marked * (marked.sum(0) + marked.sum(1)[:, None])
    y, x = np.unravel_index(score.argmax(), score.shape) if marked.any() else np.array(score.shape) // 2
    return int(y), int(x)


def _viewer(
    result: Result | Assessment,
    grid: Grid,
    codes: np.ndarray,
    cursor: tuple[int, int, int],
    lists: dict[str, np.ndarray],
    witness_of: np.ndarray,
    run: Run | None,
) -> dict[str, Any]:
    """The first of the `lists` is that of the flips."""
    subject, reference = result.subject, result.reference
    volumes = {"grey": grid.grey(subject.image), "labels": grid.thinned(reference), "marks": grid.largest(codes)}
    texts = {name: packed(volume) for name, volume in volumes.items()}
    voxels = [_listed(chosen, cursor) for chosen in lists.values()]
    rows = [np.column_stack([at, *(one[*at.T] for one in (witness_of, reference, codes))]) for at in voxels]
    first = (result.report["worst_draw"] or 0) if isinstance(result, Assessment) else int(witness_of[cursor])
    parts, placed = parts_in(result.report.get("clean", result.report)), subject.placement and grid.is_aligned
    return {
        "shape": volumes["grey"].shape,
        "fullShape": reference.shape,
        "stride": grid.stride,
        "spacing": np.multiply(subject.spacing or (1, 1, 1), grid.stride).tolist(),
        "cursor": cursor,
        "planes": _planes(result),
        "positions": [one.tolist() for one in positions(subject.placement)] if subject.placement and placed else None,
        "regions": "region" in parts[0],
        "relabels": len(parts) > 1,
        "moves": any(text.split()[0] in MOTIONS for text in result.report["inputs"]["perturbations"]),
        "parts": [
            {"value": 2 ** one["region"] if "region" in one else one["label"], "name": name_of(one, result.report)}
            for one in parts
            if "region" in one or one.get("voxels") or one.get("counts", {}).get("of_interest")
        ],
        "volumes": texts,
        "lists": [
            {"name": name, "total": int(np.count_nonzero(chosen)), "rows": packed(own, "<i4")}
            for (name, chosen), own in zip(lists.items(), rows, strict=True)
        ],
        "first": first,
        "witnesses": witnesses(grid, run, first, rows[0], sum(map(len, texts.values())))
        if run and len(rows[0])
        else {},
    }


def _listed(chosen: np.ndarray, cursor: tuple[int, int, int]) -> np.ndarray:
    """`[voxels, 3]` in C order: all, or else evenly spaced ones and the cursor's."""
    step = -(-int(np.count_nonzero(chosen)) // MOST_LISTED) or 1
    voxels = [np.argwhere(plane[None])[::step] + (z, 0, 0) for z, plane in enumerate(chosen)]
    return np.unique(np.concatenate([*voxels, np.array([cursor])[: int(chosen[cursor])]]), axis=0)


def _planes(result: Result | Assessment) -> list[dict[str, Any]]:
    """A scan is shown as radiologists do. An array has no orientation, so it gets no anatomical names."""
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
