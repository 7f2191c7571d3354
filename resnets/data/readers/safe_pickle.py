"""Reads a pickle of lists and integer arrays without calling any function that it references."""

import io
import pickle
from typing import Any

import numpy as np


class _DType:
    def __init__(self, code: Any, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "iu":
            raise pickle.UnpicklingError(f"it contains an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Replaces NumPy's unpickling, which can build arrays of objects."""

    def __init__(self, *_: Any) -> None:
        self.value = np.empty(0, np.uint8)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        self.value = _from_buffer(content, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(content: bytes, dtype: _DType, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


_SUBSTITUTES = {
    ("numpy", "dtype"): _DType,
    ("numpy", "ndarray"): _Array,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
}


class _Unpickler(pickle._Unpickler):
    """Extends the Python unpickler, as the C one allocates gigabytes for a damaged memo index."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return _SUBSTITUTES[module.partition(".")[0], name]
        except KeyError:
            raise pickle.UnpicklingError(f"it references {module}.{name}") from None


def load_dict(content: bytes) -> dict[str, Any]:
    loaded = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    return {
        key.decode() if isinstance(key, bytes) else key: v.value if isinstance(v, _Array) else v
        for key, v in loaded.items()
    }
