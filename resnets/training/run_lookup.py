"""Finds the run directory that belongs to an experiment."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path

import jax

from resnets import console
from resnets.config import identity, parts
from resnets.config.resumption import split_checkpoint_reference
from resnets.config.schema import Config, Settings
from resnets.config.shipped import is_shipped_run
from resnets.errors import RunError
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.metric_writer import read_rows
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.training.evaluate_run import evaluate

Workdir = str | os.PathLike[str] | None
_RUNS_DIRECTORY = Path("runs")
_MAX_NAME_BYTES = 246  # With the hash, the 255 that file systems allow.
_LOSS_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


def find_run_directory(config: Config, requested: RunRecord, workdir: Workdir) -> RunDirectory:
    """Returns `workdir`, else the default directory that holds the experiment, else a new one."""
    if workdir:
        run = RunDirectory(workdir)
        if _is_match(run, requested) and (mismatch := _find_loss_mismatch(run, config)):
            raise RunError(
                f"{run.path} holds a different experiment: {mismatch}. Choose another --workdir."
            )
        return run
    name = f"{_sanitize_name(config.name)}-{identity.compute_short_hash(requested.identity)}"
    default = RunDirectory(_RUNS_DIRECTORY / name)
    has_parts = any(isinstance(value, dict) for value in requested.settings.values())
    if default.has_record() or not (has_parts or "-" in (requested.data_fingerprint or "")):
        return default
    # Another release of this package or of JAX may have given the parts or data another digest.
    matches = [
        run
        for run in _list_default_directories(config.name)
        if _is_match(run, requested) and not _find_loss_mismatch(run, config)
    ]
    if len(matches) > 1:
        paths = " and ".join(str(run.path) for run in matches)
        raise RunError(f"{paths} may each hold this experiment. Choose one with --workdir.")
    return matches[0] if matches else default


def update_part_records(run: RunDirectory, settings: Settings) -> None:
    """Replaces records that matched only approximately, so that any later edit is detected."""
    stored = run.read_record().settings
    if warning := parts.format_unverified(stored, run.path):
        console.log_warning(warning)
    run.update_settings(
        {
            name: record
            for name, record in settings.items()
            if isinstance(record, dict) and record.get("libraries") != stored[name].get("libraries")
        }
    )


def find_orphaned_lineage(requested: RunRecord, workdir: Workdir) -> Settings | None:
    """A run that can resume outlives its parent, which a user may delete or a release replace."""
    source, step = requested.settings["train.init_from"], None
    if reference := requested.settings["train.resume_from"]:
        source, step = split_checkpoint_reference(reference)
    if not source:
        return None
    steps = Checkpoints(RunDirectory(source).checkpoints).list_steps()
    if not is_shipped_run(source) and (steps if step is None else step in steps):
        return None
    for run in list_candidate_runs(requested.settings["name"], workdir):
        if run.preprocessing.exists() and Checkpoints(run.checkpoints).find_latest_valid_step():
            lineage = run.read_record().parent
            is_same_run = workdir or _is_match(run, replace(requested, parent=lineage))
            if (
                is_same_run
                and lineage
                and lineage["source"] == source
                and step in (None, lineage.get("step"))
            ):
                return lineage
    return None


def list_candidate_runs(name: str, workdir: Workdir) -> list[RunDirectory]:
    """Returns the directories in which a config called `name` may have a run."""
    return [RunDirectory(workdir)] if workdir else _list_default_directories(name)


def _sanitize_name(name: str) -> str:
    """Makes `name` one path component."""
    name = re.sub(r"[/\\\x00-\x1f]", "_", name)
    return os.fsdecode(os.fsencode(name)[:_MAX_NAME_BYTES])


def _list_default_directories(name: str) -> list[RunDirectory]:
    pattern = re.compile(re.escape(_sanitize_name(name)) + "-[0-9a-f]{8}")
    paths = sorted(_RUNS_DIRECTORY.glob("*"))
    return [RunDirectory(path) for path in paths if pattern.fullmatch(path.name)]


def _is_match(run: RunDirectory, requested: RunRecord) -> bool:
    try:
        return not identity.list_differences(run.read_record().identity, requested.identity)
    except RunError:  # It holds no readable run.
        return False


def _find_loss_mismatch(run: RunDirectory, config: Config) -> str | None:
    """Tests parts whose stored digest is of source code, by reproducing a logged test loss."""
    record = run.read_record()
    names = [
        n
        for n in ("model.shortcut", "model.activation")
        if parts.has_source_digest(record.settings.get(n))
    ]
    # Only the leader is here, and evaluation on several hosts needs them all.
    if not names or jax.process_count() > 1:
        return None
    step = Checkpoints(run.checkpoints).find_latest_valid_step()
    losses = {row["step"]: row.get("test_loss") for row in read_rows(run.path)}
    if (logged := losses.get(step)) is None:
        return None
    overrides = {name: config[name] for name in ("data.dir", "speed.micro_batches") if config[name]}
    try:
        loss = evaluate(run.path, overrides, config, step)["test_loss"]
    except RunError as error:
        return str(error).rstrip(".")
    if math.isclose(loss, logged, rel_tol=_LOSS_TOLERANCES[record.precision]):
        return None
    return (
        f"its test loss at step {step:,} was {logged:.5g}, and is {loss:.5g} with the requested "
        f"{' and '.join(names)}"
    )
