"""Orbax checkpoints with checksums, as Orbax does not detect every flipped bit."""

import contextlib
import hashlib
import itertools
import json
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from resnets import console
from resnets.data.file_access import sync_to_disk
from resnets.errors import RunError

KEEP_LAST = 3
_CHECKSUMS_FILE = "checksums.json"
_KEEP_FILE = "keep"  # A checkpoint that contains this file is never deleted.


def _import_orbax() -> tuple[Any, dict[str, Any]]:
    import orbax.checkpoint as ocp  # Orbax is slow to import.

    # By default Orbax waits for every process, but only this one reads or writes.
    index = jax.process_index()
    return ocp, {"multiprocessing_options": ocp.options.MultiprocessingOptions(index, {index})}


@contextlib.contextmanager
def _suppress_orbax_tracebacks() -> Iterator[None]:
    """Hides the traceback that a failing save prints for each pending write.

    Other threads can print them at any later time, so the filters stay installed after a failure.
    """
    default_hook, logger = sys.unraisablehook, logging.getLogger("absl")

    def filter_unraisable(report: Any) -> None:
        if str(report.exc_value) != "Event loop is closed":
            default_hook(report)

    def is_not_from_orbax(record: logging.LogRecord) -> bool:
        return "orbax" not in record.pathname

    sys.unraisablehook = filter_unraisable
    logger.addFilter(is_not_from_orbax)
    yield
    logger.removeFilter(is_not_from_orbax)
    sys.unraisablehook = default_hook


@contextlib.contextmanager
def _link_entries(entries: dict[str, Path]) -> Iterator[Path]:
    """Yields a temporary directory of symlinks, so that Orbax never sees the user's path.

    Orbax reads a path as a glob pattern, and TensorStore as a URL: `[`, `*` or `%` break them.
    """
    with tempfile.TemporaryDirectory(prefix="resnets-") as directory:
        for name, target in entries.items():
            Path(directory, name).symlink_to(target.absolute())
        yield Path(directory)


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Checkpoints:
    """One directory per step, which gets its name only when it is complete and synced to disk."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def list_steps(self) -> list[int]:
        return sorted(int(entry.name) for entry in self.path.glob("*") if entry.name.isdecimal())

    def save(self, step: int, tree: dict[str, Any], keep: bool = False) -> None:
        staging = self.path / ".unfinished"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        directory = staging / "new"
        ocp, options = _import_orbax()
        try:
            with (
                _suppress_orbax_tracebacks(),
                _link_entries({"staging": staging}) as links,
                ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options), **options) as checkpointer,
            ):
                checkpointer.save(links / "staging" / directory.name, tree)
        except ValueError as error:  # TensorStore's error for a full disk has the cause last.
            shutil.rmtree(staging, ignore_errors=True)
            raise OSError(str(error).partition(" [")[0].rpartition(": ")[2]) from error
        files = sorted(filter(Path.is_file, directory.rglob("*")))
        checksums = {str(file.relative_to(directory)): _compute_checksum(file) for file in files}
        (directory / _CHECKSUMS_FILE).write_text(json.dumps(checksums, indent=1))
        if keep:
            (directory / _KEEP_FILE).touch()
        for entry in *directory.rglob("*"), directory:
            sync_to_disk(entry)
        directory.rename(self.path / str(step))
        sync_to_disk(self.path)
        for old_step in self.list_steps()[:-KEEP_LAST]:
            if not (self.path / str(old_step) / _KEEP_FILE).exists():
                # It is moved first, so that a crash leaves no partly deleted checkpoint.
                (self.path / str(old_step)).rename(staging / str(old_step))
        shutil.rmtree(staging)

    def restore(self, step: int) -> dict[str, Any]:
        """Returns the tree as NumPy arrays, whichever devices wrote it."""
        ocp, options = _import_orbax()
        directory = self.path / str(step)
        entries = {entry.name: entry for entry in directory.iterdir()}
        if "manifest.ocdbt" not in entries:
            # Below a path with glob characters, 0.4.0 left its writer's store unmerged.
            entries |= {entry.name: entry for entry in directory.glob("ocdbt.process_0/*")}
        # A Checkpointer would reject an older Orbax's directory, which has no commit marker.
        with (
            _link_entries(entries) as links,
            contextlib.closing(ocp.PyTreeCheckpointHandler(**options)) as handler,
        ):
            layout = handler.metadata(path := epath.Path(links)).tree
            as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
            return handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))

    def find_corruption(self, step: int) -> str | None:
        directory = self.path / str(step)
        try:
            checksums = dict(json.loads((directory / _CHECKSUMS_FILE).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            checksums = {}
        if not checksums:
            return f"Checkpoint {directory} is damaged: {_CHECKSUMS_FILE} is missing or unreadable."
        for name, checksum in checksums.items():
            if not (directory / name).is_file() or _compute_checksum(directory / name) != checksum:
                return f"Checkpoint {directory} is damaged: {name} is missing or has changed."
        return None

    def find_latest_valid_step(self) -> int | None:
        for step in reversed(self.list_steps()):
            if not (corruption := self.find_corruption(step)):
                return step
            console.log_warning(f"{corruption} Skipping it.")
        return None

    def require_valid_step(self, step: int | None) -> int:
        """Returns `step` if it is valid, or by default the latest valid step."""
        if step is None:
            if (step := self.find_latest_valid_step()) is None:
                raise RunError(f"{self.path} contains no valid checkpoint. Train the run first.")
        elif step not in self.list_steps():
            raise RunError(f"{self.path} has no step {step}. It has {self.list_steps()}.")
        elif corruption := self.find_corruption(step):
            raise RunError(corruption)
        return step

    def quarantine_checkpoints(self, newer_than: int) -> None:
        """Renames the damaged checkpoints that a resumed run will write again."""
        for step in (step for step in self.list_steps() if step > newer_than):
            names = (self.path / f"{step}.damaged{n or ''}" for n in itertools.count())
            (self.path / str(step)).rename(next(name for name in names if not name.exists()))
