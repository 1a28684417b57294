"""Writing a `.npz` in a time that a deadline can allow for."""

import zipfile
from pathlib import Path
from typing import IO

import numpy as np

MOST_PACKED = 3e7  # bytes of floats; real digits pack slowly, and hardly shrink


def save_arrays(file: Path | IO[bytes], **arrays: np.ndarray) -> None:
    is_large = sum(array.nbytes for array in arrays.values() if array.dtype.kind == "f") > MOST_PACKED
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for name, array in arrays.items():
            is_plain = is_large and array.dtype.kind == "f"
            archive.compression = zipfile.ZIP_STORED if is_plain else zipfile.ZIP_DEFLATED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
