"""The compiled kernels. The install builds them if it finds a C++ compiler; each has a twin in torch."""

import ctypes
import importlib.util

import numpy as np
import torch
from torch import Tensor

VECTOR_BYTES = 64  # the widest instruction set to use

Field = int | np.ndarray | Tensor | ctypes.Array | None


def _load() -> ctypes.CDLL | None:
    built = importlib.util.find_spec("unet_star.native._compiled")
    try:
        return ctypes.CDLL(built.origin) if built else None
    except OSError:  # it was built for another machine, or against a library that is gone
        return None


LIBRARY = _load()


def warnings() -> tuple[str, ...]:
    if LIBRARY is not None:
        return ()
    return ("The compiled kernels are missing, which makes proofs slower. Install a C++ compiler, then reinstall.",)


def serves(tensor: Tensor) -> bool:
    return LIBRARY is not None and tensor.is_cpu


def record(*fields: Field) -> ctypes.Array[ctypes.c_int64]:
    """Pack fields into a C struct of 64-bit integers and pointers. The caller keeps the arrays alive."""
    return (ctypes.c_int64 * len(fields))(*map(_word, fields))


def call(name: str, like: Tensor, *arguments: Field) -> None:
    """Call the compiled kernel `name`, in its version for the float type of `like`, with these arguments."""
    words = (ctypes.c_int64(_word(argument)) for argument in arguments)
    getattr(LIBRARY, f"{name}{8 * like.element_size()}")(record(torch.get_num_threads(), VECTOR_BYTES), *words)


def _word(field: Field) -> int:
    if type(field) is int:
        return field
    if isinstance(field, Tensor):
        assert field.is_contiguous()
        return field.data_ptr()
    if isinstance(field, np.ndarray):
        assert field.flags.c_contiguous and field.dtype == np.int64
        return field.__array_interface__["data"][0]
    return ctypes.addressof(field) if isinstance(field, ctypes.Array) else int(field or 0)
