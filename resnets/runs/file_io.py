"""Writes a command's output files, and never overwrites a file that a user wrote or edited."""

import contextlib
import errno
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from resnets import console
from resnets.data.file_access import write_atomically
from resnets.data.image_io import OUTPUT_RECORD
from resnets.errors import ResnetsError, RunError
from resnets.runs.legacy_outputs import is_legacy_output

RUN_FILES = ("preprocessing.npz", "curves.png", "activations.png", "gradients.png")


def check_outputs(directory: Path, names: Iterable[str]) -> None:
    """Creates `directory`, and raises if writing `names` into it would overwrite a user's file."""
    directory = directory.expanduser()
    with translate_write_errors(directory):
        for name in names:
            path = directory / name
            if name in RUN_FILES and (directory / "checkpoints").is_dir():
                raise ResnetsError(f"{directory} is a run directory, where {name} is reserved.")
            # A file that is recorded under another checksum was edited, whatever its format.
            if os.fsencode(f"  {name}\n") not in _read_record(directory) and is_legacy_output(path):
                record_outputs(directory, {name: path.read_bytes()})
            if os.path.lexists(path) and not is_recorded_output(path):
                raise ResnetsError(
                    f"{path} exists, and resnets has no record of writing this version of it. "
                    "Move or delete it, or choose another output path (--out)."
                )
        directory.mkdir(parents=True, exist_ok=True)


def write_outputs(directory: Path, files: dict[str, bytes]) -> None:
    """Writes all of `files`, or none if one would overwrite a user's file."""
    check_outputs(directory := directory.expanduser(), files)
    with translate_write_errors(directory):
        record_outputs(directory, files)
        for name, content in files.items():
            write_atomically(directory / name, content)


def write_result_files(
    directory: Path,
    texts: dict[str, str],
    render_figures: Callable[[], dict[str, bytes]],
    figure_names: Iterable[str],
) -> None:
    """Writes `texts`, deletes stale `figure_names`, and only warns if the new figures fail."""
    write_outputs(directory, {name: text.encode() for name, text in texts.items()})
    for name in figure_names:
        with contextlib.suppress(ResnetsError):  # A user's file of that name stays.
            check_outputs(directory, [name])
            (directory.expanduser() / name).unlink(missing_ok=True)
    try:
        write_outputs(directory, render_figures())
    except Exception as error:
        console.log_warning(f"The figures for {directory} failed: {type(error).__name__}: {error}")


def is_recorded_output(path: Path) -> bool:
    """Returns whether `write_outputs` wrote this file with its current content."""
    record = _read_record(path.parent)
    return bool(record) and path.is_file() and _format_entry(path.name, path.read_bytes()) in record


def record_outputs(directory: Path, files: dict[str, bytes]) -> None:
    """Allows later commands to overwrite `files` while they have these contents."""
    entries = [_format_entry(name, content) for name, content in files.items()]
    # The record is append-only, so concurrent writers need no lock and a crash loses no entry.
    with (directory / OUTPUT_RECORD).open("ab") as record:
        record.writelines(entry for entry in entries if entry not in _read_record(directory))


def _read_record(directory: Path) -> bytes:
    return path.read_bytes() if (path := directory / OUTPUT_RECORD).is_file() else b""


def _format_entry(name: str, content: bytes) -> bytes:
    return os.fsencode(f"{hashlib.sha256(content).hexdigest()}  {name}\n")


@contextlib.contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            advice = "Choose a file system that supports file locking (on Lustre: mount -o flock)"
        elif error.errno in (errno.ENOSPC, errno.EDQUOT, None):
            advice = "Free some space or choose another directory"
        else:
            advice = "Choose a writable directory"
        raise RunError(
            f"Cannot write to {directory}: {error.strerror or error}. {advice}, then run the "
            "command again."
        ) from error


def to_json(values: dict[str, Any] | list[Any], indent: int | None = None) -> str:
    """Serialises `values`. A dict's non-finite values become null, as JSON cannot express them."""
    if isinstance(values, dict):
        values = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in values.items()
        }
    return json.dumps(values, indent=indent) + "\n"
