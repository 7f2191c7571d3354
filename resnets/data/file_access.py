"""Atomic writes, and the errors that name a file which a reader cannot load."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

from resnets.errors import DataError


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Opens `path` for writing, so that a crash leaves either its old content or the new one."""
    # The name is random because several processes may write one file concurrently.
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
        sync_to_disk(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_range(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def find_files(path: Path, pattern: str, max_depth: int = 3) -> list[Path]:
    """Returns the shallowest files at or below `path` that match `pattern` and are not hidden."""
    if path.is_file():
        return [path] if path.match(pattern) else []
    for depth in range(max_depth + 1):
        files = [
            file
            for file in sorted(path.glob("*/" * depth + pattern))
            if not file.is_dir() and not any(p[0] == "." for p in file.relative_to(path).parts)
        ]
        if files:
            return files
    return []


def check_fits_in_memory(byte_count: int, origin: object) -> None:
    """Loading copies the arrays once, and Linux kills a process that overcommits silently."""
    if 2 * byte_count > (available := psutil.virtual_memory().available):
        raise DataError(
            f"Loading {origin} needs {2 * byte_count / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is available."
        )


@contextlib.contextmanager
def translate_read_errors(path: Path | str) -> Iterator[None]:
    """Converts any error into a DataError, as the parsers have no common exception type."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise DataError(
            f"{path} is truncated, damaged or in another format ({cause}). Fetch it again."
        ) from None
