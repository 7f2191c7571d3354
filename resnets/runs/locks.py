"""File locks, which the operating system releases when their process exits."""

import contextlib
import fcntl
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from resnets.runs.file_io import translate_write_errors

_LOCK_TIMEOUT_SECONDS = 0.2  # This outlasts the shared lock of `is_locked`.


def require_locking(directory: Path) -> None:
    """Raises if `directory` does not support locks, without which no checkpoint can be saved."""
    for lock in fcntl.flock, fcntl.lockf:  # filelock uses the first, TensorStore the second.
        with translate_write_errors(directory), tempfile.TemporaryFile(dir=directory) as file:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yields whether this process acquired the lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    require_locking(path.parent)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, timeout=_LOCK_TIMEOUT_SECONDS))
            acquired = True
        except filelock.Timeout:
            acquired = False
        yield acquired


def is_locked(path: Path) -> bool:
    """Tests the lock without writing, so it also works in a read-only directory."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
