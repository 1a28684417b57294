"""Torch's global settings, for the length of one search."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from onnx_ops.precision import all_digits
from unet_star.errors import InputError
from unet_star.execution.device import card_memory
from unet_star.options import Options


@contextmanager
def torch_settings(options: Options) -> Iterator[Options]:
    """Set torch's threads, precision and GPU memory by the options, in this block.

    Yields the options with the device chosen: `auto` is the CPU.
    """
    _check_variants(options)
    options = replace(options, device="cpu") if options.device == "auto" else options
    with ExitStack() as undo:
        undo.enter_context(all_digits(options.device))
        if options.device == "cuda":
            undo.enter_context(card_memory(options))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(options.workers)
        yield options


def _check_variants(options: Options) -> None:
    """Refuse the looser variants of the star under branching, which works on the constraints that they leave out."""
    for name in ("relu", "concat"):
        if options.branches and (variant := getattr(options, name)) != getattr(Options, name):
            raise InputError(f"--{name} {variant} cannot be branched on; leave it out, or add --method star or paper")
