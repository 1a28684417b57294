"""Torch's global settings, for the length of one search."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from onnx_ops.precision import all_digits
from unet_star.execution.device import card_memory
from unet_star.options import Resources


@contextmanager
def torch_settings(resources: Resources) -> Iterator[None]:
    """Set torch's threads, precision and GPU memory by the resources, in this block."""
    with ExitStack() as undo:
        undo.enter_context(all_digits(resources.device))
        if resources.device == "cuda":
            undo.enter_context(card_memory(resources))
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(resources.workers)
        yield
