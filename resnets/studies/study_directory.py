"""A study's directory: its manifest, and the path and status of each run."""

import math
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock

from resnets.config import identity
from resnets.config.schema import Settings
from resnets.errors import RunError
from resnets.runs import json_io, locks
from resnets.runs.file_io import translate_write_errors
from resnets.runs.listing import read_records
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.runs.run_status import FINAL_STATES, Status, read_status

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Job:
    """One seed of the experiment `key`, scored under the overrides `evaluate`."""

    name: str
    key: str
    seed: int
    evaluate: Settings

    @property
    def label(self) -> str:
        return f"{self.name}, seed {self.seed}"


@dataclass(frozen=True)
class Candidate:
    """One combination of searched values, with the keys of its validation trial and its runs."""

    label: str
    trial: str | None
    key: str
    provisional_key: str | None = None  # The value of `key` until the row's data has been read.


@dataclass(frozen=True)
class PlannedRow:
    name: str
    published: float | str | None
    baseline: str
    evaluate: Settings
    candidates: list[Candidate]

    @property
    def trials(self) -> list[Job]:
        return [
            Job(f"{self.name}, trying {candidate.label}", candidate.trial, 0, self.evaluate)
            for candidate in self.candidates
            if candidate.trial
        ]

    @property
    def keys(self) -> list[str]:
        return [key for c in self.candidates for key in (c.trial, c.key) if key]

    def make_job(self, candidate: Candidate, seed: int) -> Job:
        return Job(self.name, candidate.key, seed, self.evaluate)


@dataclass(frozen=True)
class Manifest:
    """The content of study.json, from which a report is made without running the user's code."""

    name: str
    title: str
    seeds: int
    budget: float
    overrides: Settings  # Only those that affect results.
    per_epoch: bool
    rows: list[PlannedRow]

    @property
    def identity(self) -> Settings:
        """The values that all commands on one study directory must share."""
        return {"the study": self.name, "the budget": self.budget, **self.overrides}


def get_validation_error(status: Status) -> float:
    """Returns infinity for a diverged trial, so that it ranks last."""
    return status.scores["validation_error"] if status.state == "done" else math.inf


class StudyDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = RunDirectory(path).path
        self._manifest_path = self.path / "study.json"

    def read_records(self, pattern: str) -> dict[Path, RunRecord]:
        """Returns the records of the trained runs in the subdirectories that match `pattern`."""
        paths = (path for path in self.path.glob(pattern) if RunDirectory(path).has_record())
        records = read_records(sorted(paths)).records
        # Imported weights have no data fingerprint.
        return {path: record for path, record in records.items() if record.data_fingerprint}

    def read_manifest(self) -> Manifest | None:
        """Returns None if study.json is absent, damaged or another program's."""
        remedy = "Running the study's command writes it again."
        content = None if self._has_foreign_file() else json_io.read(self._manifest_path, remedy)
        if content is None:
            return None
        try:
            if content["format_version"] > FORMAT_VERSION:
                raise RunError(f"{self.path} was written by a newer resnets. Upgrade to open it.")
            stored = content["study"]
            for row in stored["rows"]:
                row["candidates"] = [Candidate(**fields) for fields in row["candidates"]]
            return Manifest(**stored | {"rows": [PlannedRow(**row) for row in stored["rows"]]})
        except (KeyError, TypeError):
            raise RunError(
                f"{self._manifest_path} is another program's, or is incomplete."
            ) from None

    def _has_foreign_file(self) -> bool:
        """A damaged manifest is still a prefix of the header, or has one of the manifest's keys."""
        content = self._manifest_path.read_bytes() if self._manifest_path.is_file() else b""
        has_known_key = b'"format_version"' in content or b'"per_epoch"' in content
        return not (has_known_key or b'{\n  "format_version"'.startswith(content))

    def list_conflicts(self, requested: Manifest) -> list[str]:
        stored = (self.read_manifest() or requested).identity
        absent = dict.fromkeys(stored | requested.identity, "not overridden")
        return identity.list_differences(absent | stored, absent | requested.identity)

    def check_compatible(self, requested: Manifest) -> None:
        if RunDirectory(self.path).has_record():
            raise RunError(f"{self.path} contains a config.json. Choose another --workdir.")
        if self._has_foreign_file():
            raise RunError(f"{self._manifest_path} is another program's. Choose another --workdir.")
        if conflicts := self.list_conflicts(requested):
            raise RunError(
                f"{self.path} contains other runs, which are never pooled with these: "
                f"{'; '.join(conflicts)}. Choose another --workdir."
            )

    def make_lock(self) -> filelock.BaseFileLock:
        """Returns the lock under which workers write the manifest and the report."""
        return filelock.FileLock(self.path / ".lock")

    def write_manifest(self, manifest: Manifest) -> None:
        with translate_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        locks.require_locking(self.path)
        with translate_write_errors(self.path), self.make_lock():
            self.check_compatible(manifest)
            # A worker with other `--rows` may have replaced keys that are provisional in this one.
            stored, study = self.read_manifest() or manifest, asdict(manifest)
            resolved = {c.provisional_key: c for row in stored.rows for c in row.candidates}
            for fields in (fields for row in study["rows"] for fields in row["candidates"]):
                known = resolved.get(fields["key"])
                if known and bool(known.trial) == bool(fields["trial"]):
                    fields.update(trial=known.trial, key=known.key)
            json_io.write(self._manifest_path, {"format_version": FORMAT_VERSION, "study": study})

    def find_run_path(self, job: Job) -> Path:
        """Matches an existing directory by its key alone, so that renaming a row repeats no run."""
        slug = "-".join(re.findall(r"[a-z0-9]+(?:\.\d+)?", job.name.lower()))[:60] or "row"
        names = os.listdir(self.path) if self.path.is_dir() else []  # This is faster than a glob.
        suffix = f"-{job.key}"
        name = min((name for name in names if name.endswith(suffix)), default=slug + suffix)
        return self.path / name / f"seed{job.seed}"

    def read_job_status(self, job: Job) -> Status:
        return read_status(self.find_run_path(job), job.evaluate)

    def is_searching(self, row: PlannedRow) -> bool:
        return any(self.read_job_status(job).state not in FINAL_STATES for job in row.trials)

    def select_candidate(self, row: PlannedRow) -> Candidate | None:
        """Returns the first with the lowest validation error, or None if the search has none."""
        if not row.trials:
            return row.candidates[0]
        if self.is_searching(row):
            return None
        errors = [get_validation_error(self.read_job_status(job)) for job in row.trials]
        return row.candidates[errors.index(min(errors))] if min(errors) < math.inf else None
