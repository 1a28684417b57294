"""Torch's global settings, for the length of one search."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from unet_star.errors import InputError
from unet_star.options import Options


@contextmanager
def torch_settings(options: Options) -> Iterator[Options]:
    """Yields the options with the device chosen. TF32 and bfloat16 are off: the slack assumes all float32's digits."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: torch finds no CUDA device")
    device = "cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu"
    if options.branches:  # the looser choices would only leave more to branch on
        options = replace(options, relu="triangle", concat="preserve")
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(options.workers)
        for kind in {"cpu", device}:
            undo.enter_context(torch.autocast(kind, enabled=False))
        _use_all_digits(device, undo)
        yield replace(options, device=device)  # type: ignore[arg-type]


def _use_all_digits(device: str, undo: ExitStack) -> None:
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9. Later, these raise once that one has been set.
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = False
        return
    on_gpu = (backends.cuda.matmul, backends.cudnn.conv) if device == "cuda" else ()
    for operation in backends.mkldnn.matmul, backends.mkldnn.conv, *on_gpu:
        if operation.fp32_precision not in ("none", "ieee"):
            undo.callback(_restore, operation, operation.fp32_precision)
            operation.fp32_precision = "ieee"


def _restore(operation: Any, precision: str) -> None:
    """What it had only inherited, it inherits again."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
