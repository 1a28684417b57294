"""What real inputs attain for each class. The engine keeps only their foreground, so some are run again."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from specs.input_set import VARIES, InputSet
from unet_star.clock import Clock
from unet_star.errors import is_out_of_memory
from unet_star.execution.alarm import alarm
from unet_star.files.scans.subject import Subject
from unet_star.results.units import in_units
from unet_star.results.wording import Report
from unet_star.search.outcomes import VoxelVerdicts
from unet_star.tasks.segmentation.figures import BADNESS, DICE, LEAST_VOXELS, MOST_VOXELS, Groups
from unet_star.tiling.inference import segment_at
from unet_star.tiling.scan import Scan

SHARE, LEAST_SECONDS, MOST_SECONDS = 0.02, 0.5, 30.0  # of the timeout, for those inputs
SLAB = 2**22  # voxels of a member that are made at once


def seconds_for(timeout: float) -> float:
    return min(SHARE * timeout, MOST_SECONDS)


def observed(scan: Scan, subject: Subject, groups: Groups, found: VoxelVerdicts, may_run: bool) -> Report | None:
    """The report's `observed`. It has the classes and the distances only if there was time to run an input."""
    if not (seen := found.observed):
        return None
    report: Report = {"inputs": int(seen.inputs), "flips": int(seen.flips)}
    runs = list[tuple[np.ndarray, float]]()
    if may_run:
        seconds = max(seconds_for(scan.options.timeout), LEAST_SECONDS)
        try:
            with suppress(KeyboardInterrupt), alarm(seconds):
                for run in _runs(scan, subject, groups, found, Clock(seconds)):
                    runs.append(run)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    if not runs:
        return report | {"worst_dice": float(seen.worst_dice), "voxels": [int(end) for end in seen.voxels]}
    badness = np.max([figures * BADNESS for figures, _ in runs], 0)
    rows = slice(1 if groups.parts > 1 else 2)  # a lone class is the foreground
    for column, value in (DICE, seen.worst_dice), (LEAST_VOXELS, seen.voxels[0]), (MOST_VOXELS, seen.voxels[1]):
        badness[rows, column] = np.maximum(badness[rows, column], value * BADNESS[column])
    if largest := max(change for _, change in runs):
        report["largest_change"] = in_units(largest, subject)
    return report | groups.stated(badness * BADNESS, False, "worst_dice")


def _runs(
    scan: Scan, subject: Subject, groups: Groups, found: VoxelVerdicts, clock: Clock
) -> Iterator[tuple[np.ndarray, float]]:
    """The figures and the largest change of the set's ends, and then of the witnesses, while there is time."""
    members, reference = scan.input_set, found.labels
    assert members and found.observed
    ends = [np.full(members.parameters, end) for end in (1.0, 0.0)]
    points = [*ends, *(point for point in found.witnesses if not any(np.array_equal(point, end) for end in ends))]
    # A run that timed out has no time to spare, so it begins nothing that looks too long.
    cost = found.stages.get("observed", {}).get("seconds", 0) / found.observed.inputs * (found.status != "complete")
    for point in points:
        if (started := clock.elapsed) + cost > clock.seconds:
            return
        labels = segment_at(scan, point, reference) if found.observed.flips or not members.affine else reference
        expected = members.expected_labels(reference, point, point)
        expected = np.where(expected == VARIES, labels, expected).astype(labels.dtype)
        figures = groups.figures(subject.inside(labels), subject.inside(expected), np.zeros(labels.shape, bool), None)
        yield figures, _largest_change(members, subject.image, point) if subject.placement and members.is_local else 0
        cost = clock.elapsed - started


def _largest_change(members: InputSet, image: np.ndarray, point: np.ndarray) -> float:
    if not (support := members.support()):
        return 0.0
    depth, (z, *plane) = max(SLAB // image[:, 0].size, 1), support
    slabs = [(slice(at, min(at + depth, z.stop)), plane[0], plane[1]) for at in range(z.start, z.stop, depth)]
    return max(float(np.abs(members.crop(slab).realise(point) - image[:, *slab]).max()) for slab in slabs)
