"""A run directory: the experiment that it stores, its lock and its small files."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import resnets
from resnets import console
from resnets.config import identity
from resnets.config.schema import SETTINGS, Settings, unflatten
from resnets.config.stored_config import (
    BACKUP_FILE,
    CONFIG_FILE,
    FORMAT_VERSION,
    read_stored_config,
)
from resnets.data.catalog import CATALOG
from resnets.data.file_access import write_atomically
from resnets.errors import RunError
from resnets.runs import json_io, locks
from resnets.runs.file_io import RUN_FILES

if TYPE_CHECKING:
    from resnets.data.preprocessing import Normalizer

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_RESERVED_NAMES = ("checkpoints", "metrics.jsonl", "result.json", "diverged.json", "times.json")


@dataclass(frozen=True)
class RunRecord:
    """The experiment that config.json describes. Imported weights have no `data_fingerprint`.

    `parent` has the "source", "step" and "digest" of the checkpoint from which the run started.
    Under train.resume_from it also has "experiment", a hash of the parent's `seedless_identity`.
    """

    settings: Settings
    data_fingerprint: str | None
    precision: str
    class_names: tuple[str, ...]
    parent: Settings | None = None
    date: str | None = field(default=None, compare=False)  # Of creation, in ISO 8601.
    command: str | None = field(default=None, compare=False)  # Quoted for a POSIX shell.

    @property
    def identity(self) -> Settings:
        return identity.build_identity(self.settings, self.data_fingerprint, self.parent)

    @property
    def trained_on(self) -> str | None:
        """The fingerprint of the training data, which exported or saved weights also record."""
        return self.data_fingerprint or (self.parent or {}).get("data_fingerprint")

    @property
    def resumed_step(self) -> int:
        """The number of steps that the run took over from train.resume_from."""
        return self.parent["step"] if self.parent and "experiment" in self.parent else 0

    @property
    def seedless_identity(self) -> Settings:
        """The identity that the seeds of one experiment share, also if each resumed its own run."""
        settings, parent = self.settings | {"seed": None}, self.parent
        if parent and self.resumed_step:
            parent = {"digest": f"{parent['experiment']}@{self.resumed_step}"}
        experiment = identity.build_identity(settings, self.data_fingerprint, parent)
        return experiment | {"train.precision": self.precision}


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise RunError(f"A run directory must be a local or mounted path, not {path}.")
        self.path = Path(path).expanduser()
        self.config = self.path / CONFIG_FILE
        self.backup = self.path / BACKUP_FILE
        self.result = self.path / "result.json"
        self.diverged = self.path / "diverged.json"
        self.times = self.path / "times.json"
        self.preprocessing = self.path / "preprocessing.npz"
        self.initial_weights = self.path / "initial_weights.npz"
        self.checkpoints = self.path / "checkpoints"
        self.lock = self.path / ".lock"

    def has_record(self) -> bool:
        return self.config.is_file() or self.backup.is_file()

    @contextlib.contextmanager
    def claim(self, record: RunRecord, device: str) -> Iterator[None]:
        """Locks the directory for the experiment `record`, and stores or repairs config.json."""
        self._check_experiment(record)  # A refused directory must not get a lock file.
        with locks.try_lock(self.lock) as acquired:
            if not acquired:
                raise RunError(
                    f"{self.path} is in use by another process. Wait, or choose another --workdir."
                )
            self._check_experiment(record)
            if not self.has_record():
                self._write_config(_serialize_record(record, device))
            elif self.backup.exists():
                self._write_config(read_stored_config(self.path))
            yield

    def read_record(self) -> RunRecord:
        content = read_stored_config(self.path)
        settings, fingerprint = content["settings"], content["data_fingerprint"]
        if (names := content.get("class_names")) is None:  # They are empty without a classifier.
            names = CATALOG[settings["data.name"]].class_names
        optional = {key: content.get(key) for key in ("parent", "date", "command")}
        return RunRecord(settings, fingerprint, content["precision"], tuple(names), **optional)

    def reopen(self, settings: Settings) -> None:
        """Deletes any outcome before more training, and stores settings such as `data.dir`."""
        for outcome in self.result, self.diverged:
            outcome.unlink(missing_ok=True)
        self.update_settings({n: v for n, v in settings.items() if not SETTINGS[n].affects_result})

    def update_settings(self, changes: Settings) -> None:
        stored = self.read_record().settings
        if (updated := stored | changes) != stored:
            self._write_config(read_stored_config(self.path) | {"settings": updated})

    def read_elapsed_seconds(self, step: int) -> float | None:
        """Returns the training time up to a saved step, summed over restarts."""
        return (json_io.read(self.times, "The run's time is unknown.") or {}).get(str(step))

    def write_elapsed_seconds(self, step: int, seconds: float) -> None:
        json_io.write(self.times, (json_io.read(self.times) or {}) | {str(step): round(seconds, 1)})

    def write_normalizer(self, normalizer: Normalizer) -> None:
        write_atomically(self.preprocessing, normalizer.to_npz())

    def read_normalizer(self) -> Normalizer:
        from resnets.data.preprocessing import Normalizer  # Listing runs must not import JAX.

        try:
            return Normalizer.from_npz(self.preprocessing.read_bytes())
        except (OSError, ValueError) as error:
            raise RunError(
                f"{self.preprocessing} is missing or damaged ({error}). Delete it and repeat the "
                "training command, which fits it again."
            ) from None

    def write_figures(self, rows: list[dict[str, Any]], title: str, stages: list[int]) -> None:
        from resnets.runs import figures  # Matplotlib is slow to import.

        for name, png in figures.render_run_figures(rows, title, stages).items():
            write_atomically(self.path / name, png)

    def _check_experiment(self, requested: RunRecord) -> None:
        if not self.has_record():
            for pattern in *_RESERVED_NAMES, *RUN_FILES, self.initial_weights.name, "events.out.*":
                if path := next(self.path.glob(pattern), None):
                    raise RunError(
                        f"{self.path} contains {path.name} but no config.json, so it is not this "
                        "experiment's run directory. Choose another --workdir."
                    )
            return
        stored = self.read_record()
        if stored.data_fingerprint is None and requested.data_fingerprint:
            raise RunError(
                f"{self.path} holds imported weights or saved ones. To train them, pass it as "
                "--config.train.init_from, with another --workdir."
            )
        identities = stored.identity, requested.identity
        if requested.settings["train.precision"] in (None, stored.precision):
            for experiment in identities:  # The stored precision applies in both cases.
                experiment.pop("train.precision", None)
        if differences := identity.list_differences(*identities):
            raise RunError(
                f"{self.path} holds a different experiment: {'; '.join(differences)}. Choose "
                "another --workdir. A new run continues this one if train.resume_from names it."
            )

    def _write_config(self, content: dict[str, Any]) -> None:
        """Writes two copies, as the checkpoints cannot be interpreted without one."""
        content = content | {"settings": unflatten(content["settings"]).to_dict()}
        text = json_io.dumps(content, indent=2).encode()
        for path in self.config, self.backup:
            if not path.exists() or path.read_bytes() != text:
                write_atomically(path, text)


def _serialize_record(record: RunRecord, device: str) -> dict[str, Any]:
    versions = {"resnets": resnets.__version__, "python": platform.python_version()}
    return {
        "format_version": FORMAT_VERSION,
        **vars(record),
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "command": shlex.join(console.command_line or sys.orig_argv),
        "device": device,
        "versions": versions | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "git_commit": _get_git_commit(),
    }


def _get_git_commit() -> str | None:
    """Returns the commit of this package, if it runs from a checkout."""
    checkout = Path(resnets.__file__).parents[1]
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
