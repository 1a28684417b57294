"""nnU-Net's `postprocessing.pkl`, read as data: no name in it is imported or run."""

import io
import pickle
import pickletools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unet_star.errors import InputError
from unet_star.files.pipelines.pipeline import WITHOUT_POSTPROCESSING

NAME = "postprocessing.pkl"
LONGEST = 2**17  # bytes; a step for each of 255 labels takes 10 kB
_LARGEST_COMPONENT = "remove_all_but_largest_component_from_segmentation"


def label_steps_in(folder: Path, folds: Sequence[str], last: int) -> tuple[list[Path], list[dict[str, Any]]]:
    """The file that holds the folder's post-processing, if there is one, and its steps for the labels 1 to `last`.

    A copy at the top wins, then that of the cross-validation of these folds. Any other copies must agree.
    """
    preferred = folder / NAME, folder / f"crossval_results_folds_{'_'.join(folds)}" / NAME
    paths = [path for path in preferred if path.is_file()][:1] or sorted(folder.glob(f"**/{NAME}"))
    found = [_steps(path, last) for path in paths]
    if any(steps != found[0] for steps in found):
        raise InputError(f"{folder} has several {NAME} that differ; copy one to its top, or {WITHOUT_POSTPROCESSING}")
    return paths[:1], found[0] if found else []


def _steps(path: Path, last: int) -> list[dict[str, Any]]:
    try:
        groups = _groups(path)
    except InputError as error:
        raise InputError(f"{path}: {error}; {WITHOUT_POSTPROCESSING}") from None
    except (pickle.PickleError, EOFError, ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise InputError(f"{path} is damaged, or is not nnU-Net's; {WITHOUT_POSTPROCESSING}") from None
    runs: list[list[list[int]]] = []  # steps in a row that share no label are one, which a proof carries more tightly
    for group in groups:
        if not runs or any(set(group) & set(earlier) for earlier in runs[-1]):
            runs.append([])
        runs[-1].append(group)
    every = set(range(1, last + 1))
    return [{"step": "largest_component", "groups": run, "exhaustive": every <= set().union(*run)} for run in runs]


def _groups(path: Path) -> list[list[int]]:
    """Read postprocessing.pkl, and return for each of its steps the labels that it treats as one structure."""
    if path.stat().st_size > LONGEST:
        raise InputError(f"it has more than {LONGEST:,} bytes")
    stored = path.read_bytes()
    if any(code.name.endswith("PUT") and place > LONGEST for code, place, _ in pickletools.genops(stored)):  # type: ignore[operator]
        raise ValueError("the unpickler would make room for that many objects")
    groups = []
    for function, arguments in zip(*_Reader(io.BytesIO(stored)).load(), strict=True):
        given = arguments.pop("labels_or_regions")
        if function != _LARGEST_COMPONENT or arguments not in ({}, {"background_label": 0}):
            raise InputError("only keeping the largest component, on a background of 0, is supported")
        regions = given if isinstance(given, list) else [given]
        labels = [label for region in regions for label in (region if isinstance(region, list | tuple) else [region])]
        if not labels or not all(isinstance(label, int) and 0 < label < 256 for label in labels):
            raise InputError("its labels must be from 1 to 255")
        groups.append(sorted(set(labels)))
    return groups


class _IntegerType:
    """A harmless stand-in for a NumPy integer dtype during unpickling."""

    def __init__(self, code: str, *_: Any) -> None:
        if code[0] not in "iu":
            raise ValueError(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.is_big_endian = state[1] == ">"


def _integer(kind: _IntegerType, stored: bytes) -> int:
    return int.from_bytes(stored, "big" if kind.is_big_endian else "little")


class _Reader(pickle.Unpickler):
    """An unpickler that imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "nnunetv2.postprocessing.remove_connected_components" | "__main__", _ if name == _LARGEST_COMPONENT:
                return name
            case "numpy", "dtype":
                return _IntegerType
            case "numpy.core.multiarray" | "numpy._core.multiarray", "scalar":
                return _integer
        raise InputError(f"it refers to {module}.{name}, which is not supported")
