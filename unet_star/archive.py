"""Writing a `.npz` file quickly enough to finish near a deadline."""

import zipfile
from pathlib import Path
from typing import IO

import numpy as np

MOST_PACKED = 3e7  # bytes of floats that are still compressed; floats compress slowly, and hardly shrink


def save_arrays(file: Path | IO[bytes], **arrays: np.ndarray) -> None:
    """Write named arrays as a lightly compressed `.npz`. Float arrays stay uncompressed if together they are large."""
    is_large = sum(array.nbytes for array in arrays.values() if array.dtype.kind == "f") > MOST_PACKED
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for name, array in arrays.items():
            is_plain = is_large and array.dtype.kind == "f"
            archive.compression = zipfile.ZIP_STORED if is_plain else zipfile.ZIP_DEFLATED
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
