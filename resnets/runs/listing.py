"""Finds the runs below a directory, and returns them as flat records. It does not import JAX."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from resnets import console
from resnets.config import naming
from resnets.config.schema import SETTINGS, Settings
from resnets.errors import RunError
from resnets.runs import json_io
from resnets.runs.metric_writer import read_rows
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.runs.run_status import read_status
from resnets.runs.traits import get_settings

_RUN_FILES = {"config.json", "config.backup.json", "result.json", "diverged.json", "metrics.jsonl"}


class FoundRuns(NamedTuple):
    records: dict[Path, RunRecord]
    skipped: list[Path]  # A warning has given the cause for each.


def find_runs(directory: str | os.PathLike[str]) -> FoundRuns:
    """Reads every directory, at any depth, that has one of a run's files."""
    if not (root := RunDirectory(directory).path).is_dir():
        raise RunError(f"{root} is not a directory.")
    paths, errors, real_root = [], list[OSError](), root.resolve()
    visited = {_get_inode(ancestor) for ancestor in real_root.parents}  # No link may lead upwards.

    def is_searched(parent: str, name: str) -> bool:
        path = os.path.join(parent, name)
        is_alias = os.path.islink(path) and Path(path).resolve().is_relative_to(real_root)
        return not (is_alias or name.startswith("."))

    for parent, subdirectories, files in os.walk(root, onerror=errors.append, followlinks=True):
        if (inode := _get_inode(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(inode)
        if not _RUN_FILES.isdisjoint(files):
            paths.append(Path(parent))
            subdirectories[:] = set(subdirectories) - {"checkpoints"}
        subdirectories[:] = sorted(name for name in subdirectories if is_searched(parent, name))
    for error in errors:
        console.log_warning(f"{error.filename} cannot be read: {error.strerror}. It is skipped.")
    records, skipped = read_records(paths)
    return FoundRuns(records, [*skipped, *(Path(error.filename) for error in errors)])


def _get_inode(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def read_records(paths: Iterable[Path]) -> FoundRuns:
    found = FoundRuns({}, [])
    for path in paths:
        try:
            record = RunDirectory(path).read_record()
            if not isinstance(record.settings.get("seed"), int):
                raise RunError(f"The config.json of {path} is damaged: it has no seed.")
            found.records[path] = record
        except (RunError, OSError) as error:
            console.log_warning(f"{str(error).removesuffix('.')}. It is skipped.")
            found.skipped.append(path)
    return found


def tabulate_settings(settings: Sequence[Settings]) -> list[Settings]:
    """Returns `settings` with hashable values: a tuple for a list, and a part's label."""
    records = [dict(values) for values in settings]
    for name in SETTINGS:
        column = [values.get(name) for values in settings]
        if any(isinstance(value, dict | list) for value in column):
            labels = naming.format_values(name, column)
            for record, value, label in zip(records, column, labels, strict=True):
                if isinstance(value, dict | list):
                    record[name] = label if isinstance(value, dict) else tuple(value)
    return records


def load_runs(
    directory: str | os.PathLike[str] = "runs", steps: bool = False
) -> list[dict[str, Any]]:
    """Returns a record of each run below `directory`, oldest first, for `pandas.DataFrame`.

    A damaged or foreign directory is named in a warning, and skipped.

    Args:
        directory: A run, a study, or any directory that has runs below it.
        steps: Whether to return a record for each logged step of each run instead.

    Returns:
        Dictionaries with the same keys: "path", "date", "state", "step", "seconds", "parent" and
        "command"; the scores, such as "test_error"; and the settings by dotted name. The scores
        are None until a run is done. With `steps`, they are those logged at "step", and "seconds"
        is absent.

    Example:
        >>> runs = resnets.load_runs("results/reduced")
        >>> errors = [run["test_error"] for run in runs if run["model.shortcut"] == "none"]
    """
    found = find_runs(directory).records
    all_settings = tabulate_settings([get_settings(record) for record in found.values()])
    entries: list[tuple[Settings, Settings, Settings]] = []  # Each has facts, scores and settings.
    for (path, record), settings in zip(found.items(), all_settings, strict=True):
        run, status = RunDirectory(path), read_status(path, {})
        facts = {"path": str(path), "date": _get_date(run, record).isoformat(timespec="seconds")}
        facts["state"] = status.state if record.data_fingerprint else "weights"
        origin = {"parent": record.parent and record.parent["source"], "command": record.command}
        if steps:
            entries += [
                (facts | {"step": r["step"]} | origin, r, settings) for r in read_rows(path)
            ]
            continue
        if status.state == "done":
            step, scores = status.scores.get("steps", 0), status.scores
        else:
            step, scores = _read_last_step(path), {}
        progress = {"step": step, "seconds": run.read_elapsed_seconds(step)}
        entries.append((facts | progress | origin, scores, settings))
    entries.sort(key=lambda entry: entry[0]["date"])
    reserved = {"steps", *SETTINGS, *(entries[0][0] if entries else ())}
    names = {n: None for _, scores, _ in entries for n, v in scores.items() if _is_scalar(v)}
    score_names = [name for name in names if name not in reserved]
    return [
        facts | {name: scores.get(name) for name in score_names} | settings
        for facts, scores, settings in entries
    ]


def _read_last_step(run_path: Path) -> int:
    """Parses only the end of the log, so that listing unfinished runs stays fast."""
    path = run_path / "metrics.jsonl"
    for line in reversed(path.read_bytes().splitlines() if path.is_file() else []):
        with contextlib.suppress(ValueError, KeyError):  # A crash may have truncated the line.
            return json_io.loads(line)["step"]
    return 0


def _is_scalar(value: Any) -> bool:
    """A logged value is None if it was not finite."""
    return isinstance(value, int | float | None)


def _get_date(run: RunDirectory, record: RunRecord) -> datetime:
    """Returns the date in UTC, so that its text sorts. Up to 0.5.0, a run stored no date."""
    try:
        return datetime.fromisoformat(record.date or "").astimezone(UTC)
    except (TypeError, ValueError):
        config_file = run.config if run.config.is_file() else run.backup
        return datetime.fromtimestamp(config_file.stat().st_mtime, UTC)
