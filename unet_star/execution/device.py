"""The device on which stars and bounds are computed. The CUDA path has never run on a GPU, so it must be asked for."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from unet_star.errors import InputError
from unet_star.options import LEAST_MEMORY, Resources


def device_name(resources: Resources) -> str:
    """The device as a report names it: `cpu`, or `cuda` with the card's name."""
    return f"cuda ({started_card()})" if resources.device == "cuda" else "cpu"


@cache
def started_card() -> str:
    """Start the GPU with a test convolution, and return its name. One that is missing, too old or busy is refused."""
    with warnings.catch_warnings(action="ignore"):  # torch explains an old card or driver in a paragraph
        if not torch.cuda.is_available():
            raise InputError("--device cuda: torch finds no CUDA device")
        try:
            name = torch.cuda.get_device_name()
            free = torch.cuda.mem_get_info()[0]
            ones = torch.ones((1, 1, 2, 2, 2), device="cuda")
            float(torch.conv3d(ones, ones) + (ones @ ones).sum())  # waits for the kernels, whose errors come late
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"--device cuda: the card is busy, or too old for this torch ({cause})") from None
    if free < LEAST_MEMORY * 1e9:
        raise InputError(f"--device cuda: the {name} is busy, with only {free / 1e9:.1f} GB free; use --device cpu")
    return name


@contextmanager
def card_memory(resources: Resources) -> Iterator[None]:
    """Hold torch's tensors on the GPU to `resources.memory` in this block.

    Past that an allocation fails, and the search retries the unit of work.
    """
    started_card()
    before = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(min(before, resources.memory * 1e9 / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)
