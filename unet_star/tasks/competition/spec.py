"""Writing an extended spec."""

import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_ops import load_model
from onnx_ops.outputs import LabelRule
from specs import perturbations
from specs.vnnlib.extension import format_extension
from unet_star.errors import InputError
from unet_star.files.atomic import result_file
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, read_subject
from unet_star.tasks.segmentation.deployment import label_warnings


def spec(
    model: Any,
    image: Source,
    perturb: str | Sequence[str],
    max_changed: float,
    out: Path | str,
    *,
    preprocessing: Preprocessing | None = None,
    mask: Source | None = None,
    labels: LabelRule | None = None,
    force: bool = False,
    on_warning: Callable[[str], None] | None = None,
) -> Path:
    """State that no perturbed image changes more than `max_changed` times as many labels as are foreground.

    The image is stored beside `out` and named by its hash, so the specs of one image share one file. The spec
    records `labels="regions"`, so `verify` and `export` read the model the same way.
    """
    out, texts = Path(out), [perturb] if isinstance(perturb, str) else perturb
    if not 0 <= max_changed < math.inf:
        raise InputError(f"the share of changed labels must be 0 or more, not {max_changed}")
    if out.suffix == ".gz":
        raise InputError("a spec is a few lines of plain text; give a name without .gz")
    if preprocessing and preprocessing.hounsfield:
        raise InputError("a spec holds the model's own input, so its perturbations cannot be in Hounsfield units")
    with result_file(out, force) as path:
        loaded = load_model(model, labels=labels)
        subject = read_subject(image, preprocessing, mask, loaded.ports[0])
        anchor, spacing = subject.image, subject.spacing or (1, 1, 1)
        network = loaded.segmenter(anchor.shape)  # these two refuse now what `verify` would refuse later
        perturbations.perturb(anchor, texts, spacing)
        digest = hashlib.sha256(anchor.data)
        digest.update(f"{anchor.dtype} {anchor.shape}".encode())
        name = f"anchor-{digest.hexdigest()[:16]}.npy"
        regions = bool(network.labels and network.labels.regions)
        path.write_text(format_extension(name, spacing, texts, max_changed, regions), encoding="utf-8")
        with result_file(out.parent / name) as stored:
            np.save(stored, anchor)
    if on_warning:
        for warning in (*label_warnings(network), *subject.notes):
            on_warning(warning)
    return out
