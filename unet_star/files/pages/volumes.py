"""The volumes and planes that viewer.js draws."""

import base64
import gzip
import math
from collections.abc import Callable

import numpy as np

from unet_star.files.results.assessment import Assessment
from unet_star.files.results.pictures import can_flip, grey_range, slices_by_doubt
from unet_star.files.results.result import Result
from unet_star.files.results.wording import Report
from unet_star.search.outcomes import Verdict

MOST_VOXELS = 3_000_000  # three incompressible volumes of this size still make a page under 15 MB
RARE = 10  # per cent of the draws
_BY_GRAVITY = np.array([Verdict.ROBUST, Verdict.UNKNOWN, Verdict.UNSTABLE, Verdict.MISCLASSIFIED], np.uint8)
# Each plane's normal, then what lies at the top and at the left of the screen.
_PLANES = {"Axial": ("S", "A", "R"), "Coronal": ("A", "S", "R"), "Sagittal": ("R", "S", "A")}
_OPPOSITE = dict(zip("SIAPRL", "ISPALR", strict=True))


def opening_voxel(result: Result) -> tuple[int, int, int]:
    """In the worst slice, the voxel whose row and column show most."""
    z = slices_by_doubt(result)[0]
    doubt, organ = result.verdicts[z] > 0, result.reference[z] > 0
    return z, *_fullest_place(can_flip(result.verdicts[z]), doubt & organ, doubt, organ)


def _fullest_place(*masks: np.ndarray) -> tuple[int, int]:
    marked = next((mask for mask in masks if mask.any()), masks[-1])
    score = marked * (marked.sum(0) + marked.sum(1)[:, None])
    y, x = np.unravel_index(score.argmax(), score.shape) if marked.any() else np.array(score.shape) // 2
    return int(y), int(x)


def viewer_data(result: Result, witness: tuple[np.ndarray, np.ndarray] | None) -> Report:
    """`witness` is an input of the set with its labels."""
    paints = None, "flip", "flip", "unknown"
    verdicts = _gravest(result.verdicts, _stride(result.verdicts.shape))
    return _viewer(result, verdicts, opening_voxel(result), len(result.report.get("regions", ())), witness) | {
        "marks": [
            {"name": verdict.name.lower(), "paint": paint} for verdict, paint in zip(Verdict, paints, strict=True)
        ],
        "legend": [("flip", "can flip"), ("unknown", "unknown")],
    }


def assessment_data(result: Assessment, worst: tuple[np.ndarray, np.ndarray] | None) -> Report:
    """A voxel's mark is 0 outside the envelope, and inside it 1 more than its flip rate in whole per cent."""
    times, envelope = result.sample.times, result.envelope & bool(result.report["likely"])
    rates = np.ceil(times * np.float32(100) / max(len(result.sample), 1)).clip(0, 100).astype(np.uint8)
    marks = _largest(np.where(envelope | (times > 0), rates + 1, 0), _stride(times.shape))
    z = max(range(len(times)), key=lambda z: tuple(map(np.count_nonzero, (times[z], result.reference[z]))))
    cursor = z, *_fullest_place(times[z] > 0, result.reference[z] > 0)
    names = [
        "outside the envelope" if result.report["likely"] else "never seen to flip",
        "in the envelope, never seen to flip",
    ]
    names += [f"flipped in up to {rate}% of the draws" for rate in range(1, 101)]
    paints = [None, "unknown", *["rare"] * RARE, *["flip"] * (100 - RARE)]
    return _viewer(result, marks, cursor, len(result.report["clean"].get("regions", ())), worst) | {
        "marks": [{"name": name, "paint": paint} for name, paint in zip(names, paints, strict=True)],
        "legend": [
            ("flip", f"flipped in over {RARE}% of the draws"),
            ("rare", "in fewer"),
            ("unknown", "rest of the envelope"),
        ],
    }


def _viewer(
    result: Result | Assessment,
    marks: np.ndarray,
    cursor: tuple[int, int, int],
    regions: int,
    witness: tuple[np.ndarray, np.ndarray] | None,
) -> Report:
    shape = result.reference.shape
    stride = _stride(shape)
    thinned = tuple(slice(None, None, step) for step in stride)
    black, white = grey_range(result.subject)

    def voxels(image: np.ndarray) -> np.ndarray:
        volume = image[0] if result.aligned else np.broadcast_to(black, shape)
        return volume[thinned].astype(np.float32)

    def grey(values: np.ndarray) -> np.ndarray:
        return ((values - black) * (255 / (white - black))).clip(0, 255).round()

    clean, largest = voxels(result.subject.image), 0.0
    volumes = {"clean": grey(clean), "labels": result.reference[thinned], "verdicts": marks}
    if witness:
        moved = voxels(witness[0])
        change = moved - clean
        strongest = np.take_along_axis(change, np.abs(change).argmax(0)[None], 0)  # its cause may lie in another slice
        largest = float(np.abs(strongest).max())
        change = np.broadcast_to(128 + np.round(strongest * (127 / (largest or 1))), clean.shape)
        volumes |= {"witness": grey(moved), "witnessLabels": witness[1][thinned], "change": change}
    return {
        "shape": clean.shape,
        "stride": stride,
        "spacing": np.multiply(result.subject.spacing or (1, 1, 1), stride).tolist(),
        "cursor": [at // step for at, step in zip(cursor, stride, strict=True)],
        "planes": _planes(result),
        "largestChange": largest,
        "regions": regions,
        "volumes": {name: _packed(volume) for name, volume in volumes.items()},
    }


def _stride(shape: tuple[int, ...]) -> list[int]:
    stride = [1, 1, 1]
    while math.prod(lengths := [-(-n // step) for n, step in zip(shape, stride, strict=True)]) > MOST_VOXELS:
        stride[lengths.index(max(lengths))] += 1
    return stride


def _gravest(verdicts: np.ndarray, stride: list[int]) -> np.ndarray:
    """The gravest verdict of each block, so that thinning hides no flip."""
    return _BY_GRAVITY[_largest(verdicts, stride, np.argsort(_BY_GRAVITY).astype(np.uint8).__getitem__)]


def _largest(volume: np.ndarray, stride: list[int], key: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
    blocks = np.stack([key(volume[z : z + stride[0]]).max(0) for z in range(0, len(volume), stride[0])])
    for axis in 1, 2:
        blocks = np.maximum.reduceat(blocks, np.arange(0, blocks.shape[axis], stride[axis]), axis)
    return blocks


def _planes(result: Result | Assessment) -> list[Report]:
    """A scan is shown as radiologists do. An array has no orientation, so it gets no anatomical names."""
    placement, axes = result.subject.placement, result.subject.axes
    axis_of = {letter: axis for axis, grows in enumerate(axes) for letter in (grows, _OPPOSITE[grows])}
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


def _packed(volume: np.ndarray) -> str:
    return base64.b64encode(gzip.compress(volume.astype(np.uint8).tobytes(), 6, mtime=0)).decode()
