"""Torch's global settings, for the length of one search."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from onnx_ops.precision import all_digits
from unet_star.errors import InputError
from unet_star.options import Options


@contextmanager
def torch_settings(options: Options) -> Iterator[Options]:
    """Yields the options with the device chosen."""
    if options.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: torch finds no CUDA device")
    device = "cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu"
    if options.branches:  # the looser choices would only leave more to branch on
        options = replace(options, relu="triangle", concat="preserve")
    with ExitStack() as undo, all_digits(device):
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(options.workers)
        yield replace(options, device=device)  # type: ignore[arg-type]
