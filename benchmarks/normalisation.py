"""The rounding of InstanceNorm on one window of an nnU-Net: in torch, and in onnxruntime by two exports.

Errors are against a float64 pass in torch. A safety factor is a logit's slack over its error.
"""

import copy
import io
import json
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from measuring import Table, brief, new_parser, print_table
from rounding import any_output, least_factor, slack_of

from onnx_ops import Network, load_model
from specs import perturb
from unet_star import Deployment, Preprocessing
from unet_star.study.segmenter.pipeline import pipeline_in

import torch  # isort: skip  (after unet_star, whose settings come first)

MEMORY = 8  # GB


def normalised_window(folder: Path, scan: Path) -> np.ndarray:
    """The scan as nnU-Net's CT normalisation leaves it, `[channel, z, y, x]`."""
    plans = json.loads((folder / "plans.json").read_text("utf-8"))
    levels = plans["foreground_intensity_properties_per_channel"]["0"]
    clipped = sitk.GetArrayFromImage(sitk.ReadImage(scan)).clip(levels["percentile_00_5"], levels["percentile_99_5"])
    return ((clipped - levels["mean"]) / levels["std"])[None].astype(np.float32)


def in_torch(module: torch.nn.Module, image: np.ndarray) -> np.ndarray:
    return module(torch.tensor(image)[None])[0].numpy()


def with_kernels(module: torch.nn.Module, image: np.ndarray) -> bytes:
    """Torch's own export, which leaves InstanceNorm to onnxruntime's kernel."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.tensor(image)[None],), file, opset_version=17, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()


def slack_at(network: Network, image: np.ndarray) -> np.ndarray:
    return slack_of(any_output(network, perturb(image, ["offset low=0 high=1e-9"]), MEMORY), np.inf)[2]


def least_seconds(run: Callable[[], object]) -> str:
    times = []
    for _ in range(3):
        started = time.process_time()
        run()
        times.append(time.process_time() - started)
    return f"{min(times):.2f}"


def table(data: Path) -> Table:
    factors = "Least factor", "On a constant image"
    yield "InstanceNorm", "Largest error of a margin", "Median slack of a logit", *factors, "CPU seconds, best of 3"
    folder = data / "pipelines/nnunet-full"
    module = pipeline_in(folder, Preprocessing(), Deployment()).networks[0]
    window = normalised_window(folder, data / "pipelines/one_window.nii.gz")
    images = window, np.ones_like(window)
    exact = [in_torch(copy.deepcopy(module).double(), image.astype(np.float64)) for image in images]
    error = np.ptp(in_torch(module, window) - exact[0], axis=0).max()
    yield "In torch", f"{error:.1g}", "", "", "", least_seconds(partial(in_torch, module, window))
    for title, model in ("In onnxruntime's kernel", with_kernels(module, window)), ("Axis by axis", module):
        network = load_model(model).segmenter(window.shape)
        errors = [network.run(image) - right for image, right in zip(images, exact, strict=True)]
        slacks = [slack_at(network, image) for image in images]
        least = (brief(least_factor(slack, abs(wrong))) for slack, wrong in zip(slacks, errors, strict=True))
        sizes = f"{np.ptp(errors[0], axis=0).max():.1g}", f"{np.median(slacks[0]):.1g}"
        yield title, *sizes, *least, least_seconds(partial(network.run, window))


if __name__ == "__main__":
    data = new_parser(__doc__).parse_args().data
    torch.set_num_threads(1)
    with torch.no_grad():
        print_table(table(data))
