"""A result's figures, sorted by structure for the judge of limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unet_star.study.figures import Clean, Likely, Names, Observed, Proved, name_of, parts_in
from unet_star.study.limits import IN_SPACE, MEASURES, NEW_LABEL, Figure, Limits, Standing
from unet_star.study.measures import DICE, HAUSDORFF, LEAST_VOXELS, MOST_VOXELS, Structures, dice

Ends = Mapping[str, Any]  # one structure's figures, with the keys of `Extremes`; empty if there are none
_DISTANCES = ("hausdorff", "hausdorff95", "mean_distance")


def of_proof(proved: Proved, observed: Observed | None, names: Names) -> list[Standing]:
    """The standings from a proof, with proved bounds: the foreground's, then each structure's if there are several."""
    standings = []
    for name, own, seen in _by_structure(proved, names, observed):
        volume = own["volume"] or {}
        clean = {"voxels": own["counts"]["of_interest"], "ml": volume.get("clean_ml")}
        bounds = {**volume, **{key: own.get(key) for key in ("dice_at_least", "distance", "contours")}}
        if not volume and own["dice_at_least"] == 1:  # under motion, nothing differs from the moved reference
            bounds["voxels"] = [clean["voxels"]] * 2
        if truth := own.get("dice_with_mask"):
            clean["dice_with_mask"] = truth["clean"]
            bounds["dice_with_mask"] = truth["range"]
        fragility = Figure(*own["fragility"]) if own is proved and own["fragility"] else None
        standings.append(_standing(name, own is proved, clean, seen, bounds, fragility))
    return standings


def of_draws(clean: Clean, observed: Observed | None, likely: Likely | None, names: Names) -> list[Standing]:
    """The standings from random draws, with statistical bounds. The bound on fragility is the envelope's share of the
    foreground."""
    standings = []
    for name, own, seen, bounds in _by_structure(clean, names, observed, likely):
        counts = seen.get("flips"), bounds.get("envelope")
        shares = [None if count is None else count / max(own["voxels"], 1) for count in counts]
        fragility = Figure(*shares) if own is clean and own["voxels"] else None
        standings.append(_standing(name, own is clean, own, seen, bounds, fragility))
    if observed and observed.get("new_labels"):
        standings.append(Standing(NEW_LABEL, False, 0, {}, has_appeared=True))
    return standings


def of_sizes(structures: Structures, sizes: np.ndarray, changes: int, names: Names) -> list[Standing]:
    """The standings of structures of these sizes, with the bounds that follow if at most `changes` voxels change."""
    clean = np.zeros((len(sizes), HAUSDORFF))
    clean[:, LEAST_VOXELS] = clean[:, MOST_VOXELS] = sizes
    table = clean.copy()
    table[:, LEAST_VOXELS] = np.maximum(sizes - changes, 0)
    table[:, MOST_VOXELS] += changes
    table[:, DICE] = dice(table[:, LEAST_VOXELS], changes)
    bounds: Any = {"envelope": changes, **structures.extremes(table, False, "dice_at_least")}
    return of_draws(structures.clean(clean, False), None, bounds, names)


def bounded_by(standings: Sequence[Standing], limits: Limits) -> list[Standing]:
    """The standings with each limit as its figure's bound, for use once enough random inputs have kept the limits.

    A figure that was not measured stays unbounded.
    """

    def bounded(standing: Standing) -> Standing:
        own = {MEASURES[name].key: limit for name, limit in limits.for_structure(standing.name).items()}
        figures = {
            key: Figure(seen, None if seen is None else own.get(key)) for key, (seen, _) in standing.figures.items()
        }
        return replace(standing, figures=figures, may_appear=standing.may_appear and not own)

    return [bounded(standing) for standing in standings]


def _by_structure(whole: Any, names: Names, *others: Any) -> list[tuple[Any, ...]]:
    """Each structure's name, with its figures in `whole` and in each of the others. A lone one is the foreground."""
    parts = parts_in(whole)
    rows = [(name_of(parts[0], names) if len(parts) == 1 else None, whole, *(other or {} for other in others))]
    if len(parts) > 1:
        columns = [parts_in(other or {}) or [{}] * len(parts) for other in others]
        rows += [(name_of(part, names), part, *rest) for part, *rest in zip(parts, *columns, strict=True)]
    return rows


def _standing(
    name: str | None, is_foreground: bool, clean: Ends, seen: Ends, bounds: Ends, fragility: Figure | None
) -> Standing:
    millilitres = clean.get("ml")
    figures = {"volume_change": Figure(_change(seen.get("ml"), millilitres), _change(bounds.get("ml"), millilitres))}
    if fragility:
        figures["fragility"] = fragility
    if clean["voxels"]:
        figures["dice"] = Figure(seen.get("worst_dice"), bounds.get("dice_at_least"))
        has_vanished = "ml" in seen and not seen["voxels"][0]
        for key in (*_DISTANCES, "surface_dice", "added_path_length", "lesions_lost"):
            figures[key] = Figure(_of_shape(seen, key), _of_shape(bounds, key))
        for key in _DISTANCES if "contours" in seen else _DISTANCES[:-1]:
            if has_vanished and figures[key].seen is None:
                figures[key] = figures[key]._replace(seen=math.inf)
    figures["lesions_gained"] = Figure(_of_shape(seen, "lesions_gained"), _of_shape(bounds, "lesions_gained"))
    with_mask = [*seen.get("dice_with_mask", ())[:1], *([clean["dice_with_mask"]] if "dice_with_mask" in clean else [])]
    figures["dice_with_mask"] = Figure(min(with_mask, default=None), bounds.get("dice_with_mask", [None])[0])
    causes = {} if with_mask else {"dice_with_mask": " without a mask that has it"}
    if millilitres is None:
        lengths = (MEASURES[name].key for name in IN_SPACE)
        causes |= dict.fromkeys(lengths, " without a --spacing, or on a grid that is not square")
    is_absent = not clean["voxels"]
    has_appeared = is_absent and seen.get("worst_dice") == 0
    may_appear = is_absent and bounds.get("voxels", [0, 1])[1] > 0
    return Standing(name, is_foreground, clean["voxels"], figures, has_appeared, may_appear, causes)


def _change(ends: Sequence[float] | None, clean: float | None) -> float | None:
    """The largest change from the `clean` volume to either of `ends`, or None if one is missing.

    It is rounded to 13 digits of the volume, which drops the subtraction's noise and no voxel, however small.
    """
    if ends is None or clean is None:
        return None
    return round(max(clean - ends[0], ends[1] - clean), 13 - math.ceil(math.log10(max(clean, ends[1]) or 1)))


def _of_shape(figures: Ends, key: str) -> float | None:
    """Look up a surface distance in mm or a contour measure in a structure's figures; None if it is missing."""
    distance = figures.get("distance")
    in_millimetres = distance if distance and distance["unit"] == "mm" else {}
    return {**in_millimetres, **(figures.get("contours") or {})}.get(key)
