"""The `certify` task: its checks, and its report."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, get_args

import numpy as np

from onnx_ops import load_model
from specs.families import CleanImage
from specs.geometry import DEFAULT_RANK, Constraints, describe
from specs.perturbations import parse_steps, phrases_of
from unet_star import native
from unet_star.errors import InputError
from unet_star.execution.budget import task_memory
from unet_star.execution.interrupts import until_interrupted
from unet_star.files.atomic import result_folder
from unet_star.files.scans.dataset import Dataset, read_dataset
from unet_star.files.scans.fields import read_field
from unet_star.options import Options
from unet_star.results.folder import write_report
from unet_star.results.provenance import provenance
from unet_star.study.hashes import identify
from unet_star.tasks.classification.grid import ParameterGrid
from unet_star.tasks.classification.image import Certifier, ImageOutcome, Word
from unet_star.tasks.classification.pool import outcomes
from unet_star.tasks.classification.report import CertificationReport

TIMEOUT = 60.0  # seconds for each image


def certify(
    model: Any,
    data: Dataset,
    perturb: str | Sequence[str],
    out: Path | str | None = None,
    *,
    count: int | None = None,
    splits: int | None = None,
    constraints: Constraints = "joint",
    rank: int = DEFAULT_RANK,
    options: Options | None = None,
    force: bool = False,
    on_progress: Callable[[dict[str, int], int], None] | None = None,
) -> CertificationReport:
    """Prove for each image of a data set that no perturbation changes its class, or find one that does.

    After Ctrl-C it returns what has been decided.

    Args:
        model: A classifier: an ONNX file, its bytes, an `onnx.ModelProto` or a `torch.nn.Module`.
        data: An `.npz` file or a mapping, with the arrays `images` and `labels`.
        perturb: A perturbation such as `"rotation degrees=30"`, or several, which apply in order.
        out: The folder to write `report.json` to. Without it nothing is written.
        count: Take only the first so many images.
        splits: Cut every parameter into this many parts, and branch no further. Without it, splitting is adaptive.
        constraints: How the moved images are enclosed.
        rank: The rank of the enclosure `"decomposition"`.
        options: As for `analyze`. The timeout is for each image, and is 60 s if no options are given.
        force: Replace an earlier result in `out`.
        on_progress: Called with the counts of the verdicts so far, and the number of images.

    Examples:
        >>> import onnx.parser
        >>> brightest_row = onnx.parser.parse_model('''
        ...     <ir_version: 8, opset_import: ["": 17]> rows (float[1, 1, 3, 3] image) => (float[1, 3] scores) {
        ...         means = AveragePool<kernel_shape=[1, 3]>(image)
        ...         scores = Flatten(means)
        ...     }''')
        >>> data = {"images": np.array([[[0.0, 0, 0], [1, 1, 1], [0, 0, 0]]]), "labels": np.array([1])}
        >>> unet_star.certify(brightest_row, data, "rotation degrees=10", "rotated")["verdicts"]
        ['certified']
    """
    begun = time.perf_counter()
    options = (options or Options(timeout=TIMEOUT)).seeded()
    for name, value in ("count", count), ("splits", splits):
        if value is not None and value < 1:
            raise InputError(f"--{name} must be at least 1, found {value}")
    with task_memory(options.resources), nullcontext() if out is None else result_folder(out, force) as folder:
        images, labels = read_dataset(data, count)
        loaded = load_model(model)
        started = time.perf_counter()
        texts = [perturb] if isinstance(perturb, str) else list(perturb)
        certifier = Certifier(loaded.segmenter(images[0].shape), texts, constraints, rank, splits, options)
        _check(certifier, images, labels)
        found = [ImageOutcome("unknown", timed_out=True)] * len(images)
        counts = dict.fromkeys(get_args(Word), 0)
        with until_interrupted() as interrupted, closing(outcomes(certifier, images, labels)) as decided:
            for index, outcome in decided:
                found[index] = outcome
                counts[outcome.verdict] += 1
                if on_progress:
                    on_progress(dict(counts), len(images))
                if interrupted.is_set():
                    break
        report: Any = {
            "task": "certify",
            **_findings(found, images, certifier.texts),
            "seconds": {
                "analysis": time.perf_counter() - started,
                "total": time.perf_counter() - begun,
                "images": [round(outcome.seconds, 4) for outcome in found],
            },
            "warnings": list(native.warnings()),
            "constraints": constraints,
            "rank": rank if constraints == "decomposition" else None,
            "splits": splits,
            "inputs": {"model": identify(model), "data": identify(data), "perturbations": certifier.texts},
            **provenance(options),
        }
        if folder:
            write_report(report, folder)
    return report


def _check(certifier: Certifier, images: Sequence[np.ndarray], labels: Sequence[int]) -> None:
    """Refuse bad input before any image is worked on."""
    graph = certifier.network.graph
    classes, *extent = graph.shape(graph.output)
    if extent != [1, 1, 1]:
        raise InputError("certify takes a classifier, and this model labels each voxel; use analyze")
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        if not 0 <= label < classes:
            raise InputError(f"image {index} has the label {label}, but the model's classes are 0 to {classes - 1}")
        input_set = certifier.input_set(image)
        if certifier.splits:
            ParameterGrid.of(input_set, certifier.splits)


def _findings(found: Sequence[ImageOutcome], images: Sequence[np.ndarray], texts: Sequence[str]) -> dict[str, Any]:
    points = {i: outcome.counterexample for i, outcome in enumerate(found) if outcome.counterexample is not None}
    verdicts = [outcome.verdict for outcome in found]
    return {
        "status": "timeout" if any(outcome.timed_out for outcome in found) else "complete",
        "counts": {word: verdicts.count(word) for word in get_args(Word)},
        "verdicts": verdicts,
        "error_probability": sum(outcome.error_probability for outcome in found),
        "counterexamples": {str(i): point.tolist() for i, point in points.items()},
        "counterexample_values": {
            str(i): describe(phrases_of(texts), parse_steps(CleanImage(images[i], None, read_field), texts), point)
            for i, point in points.items()
        },
    }
