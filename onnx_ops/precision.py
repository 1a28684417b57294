"""Torch at the precision of its tensors, whatever the caller has set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def all_digits(device: str = "cpu") -> Iterator[None]:
    """Make torch compute without TF32, bfloat16 or autocast in this block: the slack assumes all of float32's digits.

    It also assumes that a convolution is a sum of products. cuDNN may choose an FFT or Winograd's algorithm, which err
    by far neighbours' sizes, and torch cannot tell it not to. So on a GPU it is switched off.
    """
    with ExitStack() as undo:
        for kind in {"cpu", device}:
            undo.enter_context(torch.autocast(kind, enabled=False))
        _use_all_digits(device, undo)
        if device == "cuda":
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


def _use_all_digits(device: str, undo: ExitStack) -> None:
    """Set torch's products and convolutions to IEEE float32, and push what reverts that onto `undo`."""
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
    """Put back an operation's `fp32_precision`. If it had only inherited that value, it inherits it again."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
