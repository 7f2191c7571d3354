"""Claims an experiment's run directory, and finds the state from which training starts."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import Mesh

from resnets import build, console
from resnets.config import identity
from resnets.config.parts import MissingPart
from resnets.config.resolver import format_missing_part
from resnets.config.schema import Config, Settings, flatten
from resnets.data.dataset import Dataset
from resnets.data.preprocessing import Normalizer
from resnets.errors import ConfigError
from resnets.models import variables
from resnets.models.variables import Tree
from resnets.runs import json_io
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.file_io import translate_write_errors
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.runs.stored_weights import write_initial_variables
from resnets.training import devices, distributed, run_checks, run_lookup
from resnets.training.checkpoint_state import unpack_checkpoint
from resnets.training.optimizer import CustomOptimizerState, migrate_optimizer_state
from resnets.training.resume_point import ResumePoint, copy_resume_point, read_resume_point
from resnets.training.trainer import Carry, Trainer
from resnets.training.warm_start import Parent, read_parent


@dataclass(frozen=True)
class StartingPoint:
    """Training starts from `checkpoint`, else from `parent_weights`, else from the seed."""

    normalizer: Normalizer
    precision: str
    step: int = 0
    checkpoint: Tree | None = None
    parent_weights: Tree | None = None
    elapsed_seconds: float | None = 0.0  # Spent in reaching `step`, if that is known.
    run: RunDirectory | None = None  # It receives the initial weights.


def compute_identity(config: Config, dataset: Dataset) -> Settings:
    """Returns the identity of a resolved config: its settings, parts, data and starting weights."""
    record = _make_record(config, identity.serialize_settings(config), dataset)
    parent = _read_parent(config, record)
    return replace(record, parent=parent.record if parent else None).identity


def _make_record(config: Config, settings: Settings, dataset: Dataset) -> RunRecord:
    return RunRecord(settings, dataset.fingerprint, config.train.precision, dataset.class_names)


def _read_parent(config: Config, record: RunRecord) -> Parent | ResumePoint | None:
    if config.train.resume_from:
        return read_resume_point(config, record)
    return read_parent(config, record.class_names) if config.train.init_from else None


def claim_run(
    config: Config,
    settings: Settings,
    dataset: Dataset,
    workdir: run_lookup.Workdir,
    exit_stack: contextlib.ExitStack,
    mesh: Mesh,
) -> tuple[RunDirectory, StartingPoint | dict[str, Any]]:
    """Locks the run until `exit_stack` closes. Returns where to start, or the finished result."""
    record = _make_record(config, settings, dataset)
    lineage = run_lookup.find_orphaned_lineage(record, workdir)
    parent = None if lineage else _read_parent(config, record)
    inherited = parent.precision if isinstance(parent, ResumePoint) else None
    precision = config.train.precision or inherited or devices.get_native_precision()
    record = replace(record, precision=precision, parent=parent.record if parent else lineage)
    run = run_lookup.find_run_directory(config, record, workdir)
    for name, value in flatten(config).items():
        if isinstance(value, MissingPart) and not (run.result.exists() and run.has_record()):
            raise ConfigError(format_missing_part(name, value))
    if not run.has_record():  # A stored run resumes, even if this release would not start it.
        run_checks.check_new_run(config)
    checkpoints = Checkpoints(run.checkpoints)
    with translate_write_errors(run.path):
        exit_stack.enter_context(run.claim(record, devices.describe_devices(mesh)))
        run_lookup.update_part_records(run, settings)
        if not run.preprocessing.exists():
            # A parent's weights expect its normalisation.
            run.write_normalizer(
                parent.normalizer if parent else build.compute_normalizer(config, dataset)
            )
        step, result = checkpoints.find_latest_valid_step(), json_io.read(run.result)
        # A run whose checkpoints were all deleted, say to save space, is not trained again.
        if result and (step == config.train.steps or not checkpoints.list_steps()):
            run_checks.warn_of_missing_outputs(config, run, config.train.steps)
            return run, result
        if step:
            run_checks.warn_of_missing_outputs(config, run, step)
        run.reopen(settings)
        checkpoints.quarantine_checkpoints(newer_than=step or 0)
        if isinstance(parent, ResumePoint) and not step:
            copy_resume_point(parent, run, config)
            step = parent.record["step"]
    start = StartingPoint(run.read_normalizer(), run.read_record().precision, run=run)
    if step:
        checkpoint, seconds = checkpoints.restore(step), run.read_elapsed_seconds(step)
        return run, replace(start, step=step, checkpoint=checkpoint, elapsed_seconds=seconds)
    if isinstance(parent, Parent):
        console.log_info(parent.message)
        return run, replace(start, parent_weights=parent.make_initial_weights(config, dataset))
    return run, start


def restore_state(trainer: Trainer, start: StartingPoint, weight_decay: float, mesh: Mesh) -> Carry:
    if saved := start.checkpoint:
        shapes = trainer.get_shapes()
        opt_state = migrate_optimizer_state(saved["optimizer"], shapes[0].opt_state, weight_decay)
        state, metrics = unpack_checkpoint(saved | {"optimizer": opt_state}, shapes)
    else:
        state, metrics = trainer.initialize()
    if start.parent_weights:
        state = state._replace(**variables.overlay(state.variables, start.parent_weights))
    if (run := start.run) and not start.checkpoint:
        distributed.run_on_leader(lambda: write_initial_variables(run, state.variables))
    is_custom = isinstance(state.opt_state, CustomOptimizerState)
    if is_custom and weight_decay and not state.opt_state.added_decay:
        console.log_info(
            "train.optimizer decays the weights itself, so "
            f"train.weight_decay={weight_decay:g} is not added."
        )
    return distributed.replicate((state, metrics), mesh)
