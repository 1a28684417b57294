"""Writing an extended spec."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnx_ops import load_model
from onnx_ops.labelling.outputs import LabelRule
from specs import perturbations
from specs.vnnlib.extension import format_extension
from unet_star.errors import InputError
from unet_star.files.atomic import result_file
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, read_subject
from unet_star.study.hashes import digest_array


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
    """Write an extended VNN-LIB spec, which bounds the number of labels that a perturbation changes. Returns its path.

    The image and any field are stored beside `out` and named by their hashes, so specs share those files.

    Args:
        model: An ONNX file, its bytes, an `onnx.ModelProto` or a `torch.nn.Module`.
        image: As for `analyze`.
        perturb: As for `analyze`, but always in the model's units.
        max_changed: The most labels that one image may change, as a share of the foreground's voxels.
        out: The `.vnnlib` file to write.
        preprocessing: How a scan becomes the model's input.
        mask: The mask that `Preprocessing.centre_on_mask` centres the crop on.
        labels: `"largest"` or `"regions"`, as in `Deployment`. The spec records it for `verify` and `export`.
        force: Replace an existing file at `out`.
        on_warning: Called with each warning about the scan.

    Examples:
        >>> cupping = "beam-hardening low=0 high=2 slices=14"
        >>> unet_star.spec("demo/model.onnx", "demo/image.npy", cupping, 0.05, "cupping.vnnlib").name
        'cupping.vnnlib'
    """
    out = Path(out)
    texts = [perturb] if isinstance(perturb, str) else perturb
    if not 0 <= max_changed < math.inf:
        raise InputError(f"the share of changed labels must be 0 or more, not {max_changed}")
    if out.suffix == ".gz":
        raise InputError("a spec is a few lines of plain text; give a name without .gz")
    if preprocessing and preprocessing.with_units_settled().hounsfield:
        raise InputError("a spec perturbs the model's own input, not Hounsfield units; give --no-hounsfield")
    with result_file(out, force) as path:
        loaded = load_model(model, labels=labels)
        subject = read_subject(image, preprocessing, mask, loaded.ports[0])
        loaded.segmenter(subject.image.shape)  # these two refuse now what `verify` would refuse later
        perturbations.perturb(subject.image, texts, subject.spacing, subject.read_field)
        anchor = _store(subject.image, "anchor", out.parent)
        copies = {name: _store(array, "field", out.parent) for name, array in subject.fields.items()}
        texts = perturbations.with_files(texts, copies)
        text = format_extension(anchor, subject.spacing or (1, 1, 1), texts, max_changed, labels)
        path.write_text(text, encoding="utf-8")
    if on_warning:
        for warning in subject.notes:
            on_warning(warning)
    return out


def _store(array: np.ndarray, role: str, folder: Path) -> str:
    name = f"{role}-{digest_array(array)[:16]}.npy"
    with result_file(folder / name) as stored:
        np.save(stored, array)
    return name
