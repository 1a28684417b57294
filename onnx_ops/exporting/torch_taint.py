"""Finding the steps of a torch module that an export would freeze.

An export records the torch operations of one run. Wherever the image's values leave torch, for NumPy, a Python number
or an `if`, the record keeps that run's result for every image. So a run follows all that is computed from the image,
and is refused where any of it leaves. If none does, every image takes the same path, which no sample could show.
"""

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_EXITS = {
    **dict.fromkeys(("numpy", "__array__", "__dlpack__", "data_ptr"), "NumPy"),
    **dict.fromkeys(("item", "tolist", "__int__", "__float__", "__complex__", "__index__"), "a Python number"),
    **dict.fromkeys(("__bool__", "is_nonzero", "equal", "allclose", "__contains__"), "a Python condition"),
    **dict.fromkeys(("data", "tensor", "new_tensor", "apply_"), "a copy that is not traced"),
}
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
# Methods that take only a type or a shape from their further arguments.
_FIRST_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class Taint(TorchFunctionMode):
    """A torch mode that follows all values computed from `image`, and lists in `exits` where they leave torch."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.exits: list[str] = []
        self._storages = WeakSet([image.untyped_storage()])  # so that writing into a view taints what it views

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), named: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        sources = arguments[:1] if name in _FIRST_ONLY else (arguments[name in {*_SHAPE_ONLY, "new_tensor"} :], named)
        is_tainted = any(tensor.untyped_storage() in self._storages for tensor in tensors_in(sources))
        if is_tainted and name in _EXITS:
            self.exits.append(f"{_EXITS[name]} at {_caller()}")
        result = function(*arguments, **(named or {}))
        if is_tainted:
            written = arguments[0] if name in ("__setitem__", "__set__") else result
            self._storages.update(tensor.untyped_storage() for tensor in tensors_in(written))
        return result


def tensors_in(value: Any) -> list[Tensor]:
    """The dense tensors in any nest of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _caller() -> str:
    """The file and line of the innermost caller outside torch and this file."""
    ours = str(Path(torch.__file__).parent), __file__
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(ours))
    return f"{Path(frame.filename).name}:{frame.lineno}"
