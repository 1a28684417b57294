"""Torch's global settings, for the length of one search."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from unet_star.errors import InputError
from unet_star.options import Options


@contextmanager
def torch_settings(options: Options) -> Iterator[Options]:
    """Yields the options with the device chosen. TF32 is off, since the slack assumes all of float32's digits."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: torch finds no CUDA device")
    device = "cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu"
    if options.branches:  # the looser choices would only leave more to branch on
        options = replace(options, relu="triangle", concat="preserve")
    before = torch.get_num_threads(), torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    _set(options.workers, "highest", False)
    try:
        yield replace(options, device=device)  # type: ignore[arg-type]
    finally:
        _set(*before)


def _set(threads: int, precision: str, allow_tf32: bool) -> None:
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision(precision)
    torch.backends.cudnn.allow_tf32 = allow_tf32
