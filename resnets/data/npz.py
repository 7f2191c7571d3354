"""Serialises arrays in NumPy's .npz format, and verifies the checksums when it reads them."""

import io
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np


def dumps(arrays: dict[str, Any]) -> bytes:
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def loads(content: bytes) -> dict[str, np.ndarray]:
    return load(io.BytesIO(content))


def load(file: Path | IO[bytes]) -> dict[str, np.ndarray]:
    """Raises ValueError if `file` is damaged or unreadable."""
    arrays = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member)
                    # The checksum is verified only at a member's end. `np.load` stops at the length
                    # in the header, so it would accept a shape that a flipped bit has made smaller.
                    if member.read(1):
                        raise ValueError(f"{name} is longer than its header says")
    except Exception as error:  # A damaged zip file can raise almost any exception.
        raise ValueError(str(error)) from None
    return arrays
