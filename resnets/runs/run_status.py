"""Reads the state and the scores of a run, without writing to its directory."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resnets import console
from resnets.config import identity
from resnets.config.schema import Settings
from resnets.runs import json_io, locks
from resnets.runs.run_directory import RunDirectory

WORKER_LOCK_FILE, CRASH_FILE = ".worker.lock", "crashed.txt"  # A study's worker writes these.
FINAL_STATES = "done", "diverged"


@dataclass(frozen=True)
class Status:
    state: str  # One of done, diverged, running, crashed, damaged, stopped and waiting.
    scores: dict[str, Any] = field(default_factory=dict)
    cause: str = ""


def get_scores_path(run_path: Path, evaluate: Settings) -> Path:
    return run_path / f"evaluation-{identity.compute_short_hash(evaluate)}.json"


def read_status(run_path: Path, evaluate: Settings) -> Status:
    """`evaluate` has the overrides under which a study scores the run again, if any."""
    run = RunDirectory(run_path)
    # The locks are tested first: a worker that exits after this line has written its result.
    is_running = locks.is_locked(run_path / WORKER_LOCK_FILE) or locks.is_locked(run.lock)
    if result := _read_outcome(run.result, "test_error"):
        if not evaluate:
            return Status("done", result)
        if scores := _read_outcome(get_scores_path(run_path, evaluate), "test_error"):
            return Status("done", {n: v for n, v in result.items() if "test_" not in n} | scores)
    elif diverged := _read_outcome(run.diverged, "parameters"):
        return Status("diverged", diverged)
    if is_running:
        return Status("running")
    if (crash_file := run_path / CRASH_FILE).is_file():
        try:
            return Status("crashed", cause=crash_file.read_text("utf-8", "replace"))
        except FileNotFoundError:  # A worker has just finished the run.
            return Status("running")
    if not result and (run.result.exists() or run.diverged.exists()):
        return Status("damaged")
    return Status("stopped" if run.has_record() else "waiting")


def _read_outcome(path: Path, required_number: str) -> dict[str, Any] | None:
    try:
        values = json_io.read(path)
    except OSError as error:
        console.log_warning(f"{path} cannot be read: {error.strerror}.")
        return None
    if values is None or isinstance(values.get(required_number), int | float):
        return values
    console.log_warning(f"{path} is damaged or another program's: it has no {required_number}.")
    return None
