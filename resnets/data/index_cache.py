"""Caches the result of a slow pass over some files until one of them changes."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from resnets import console
from resnets.data import npz
from resnets.data.file_access import open_atomically
from resnets.errors import DataError

type Arrays = dict[str, Any]


def get_data_root() -> Path:
    """Returns TFDS's data directory, or its default one in place of a URL."""
    root = os.environ.get("TFDS_DATA_DIR", "")
    is_local = root and "://" not in root
    return Path(root if is_local else "~/tensorflow_datasets").expanduser().absolute()


def get_index_path(name: str) -> Path:
    return get_data_root() / "resnets_indexes" / name


def compute_cache_key(paths: Sequence[str | Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        # tar and `cp -p` set the mtime, so only the ctime shows that they replaced a file.
        times = status.st_mtime_ns, status.st_ctime_ns
        digest.update(repr((os.path.abspath(path), status.st_size, times)).encode())
    return digest.hexdigest()[:12]


def load_index(
    paths: Sequence[str | Path], compute_index: Callable[[], np.ndarray], prefix: str = ""
) -> np.ndarray:
    """Returns the cached `compute_index()`. `prefix` distinguishes indexes of the same `paths`."""
    file = get_index_path(f"{prefix}{compute_cache_key(paths)}.npz")
    return load_cached(file, lambda: {"index": compute_index()}, lambda a: "index" in a)["index"]


def load_cached(
    file: Path, compute_arrays: Callable[[], Arrays], is_current: Callable[[Arrays], bool]
) -> Arrays:
    """Returns the arrays in `file`. If they are absent or outdated, one process computes them."""

    def read_arrays() -> Arrays | None:
        with contextlib.suppress(ValueError, KeyError):
            return arrays if is_current(arrays := npz.load(file)) else None
        return None

    if arrays := read_arrays():
        return arrays
    with contextlib.ExitStack() as exit_stack:
        with contextlib.suppress(
            OSError, NotImplementedError
        ):  # An unusable cache only costs time.
            file.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(file.with_suffix(".lock"))
            try:
                exit_stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                console.log_info(f"Waiting for another process to write {file}")
                exit_stack.enter_context(lock)
        if arrays := read_arrays():
            return arrays
        arrays = compute_arrays()
        with contextlib.suppress(OSError), open_atomically(file) as output:
            np.savez(output, **arrays)
        return arrays
