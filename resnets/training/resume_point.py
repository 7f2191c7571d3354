"""Reads the checkpoint that train.resume_from names, and copies it into a new run."""

import contextlib
from dataclasses import dataclass
from fnmatch import fnmatchcase

import jax
import numpy as np
from flax import traverse_util

from resnets import console
from resnets.config import identity
from resnets.config.resumption import split_checkpoint_reference
from resnets.config.schema import Config, Settings
from resnets.data.file_access import write_atomically
from resnets.data.preprocessing import Normalizer
from resnets.errors import ConfigError, RunError
from resnets.models.variables import Tree, compute_digest
from resnets.runs import json_io
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.metric_writer import read_rows
from resnets.runs.run_directory import RunDirectory, RunRecord
from resnets.runs.stored_weights import write_initial_variables
from resnets.training import assembly, optimizer
from resnets.training.trained_model import load

# The checkpoint, the normaliser or the position in the data order depends on these.
_FIXED = (
    *("model.*", "train.optimizer", "train.batch_size", identity.DATA_FINGERPRINT),
    *("data.name", "data.validation", "data.normalize", "data.size", "data.shape"),
)
_REGULARIZERS = ("model.bn_groups", "model.bn_average", "model.*dropout")
_USE_INIT_FROM = "To start from its weights alone, use train.init_from."


@dataclass(frozen=True)
class ResumePoint:
    """A checkpoint of the parent `run`. `record` goes into the new run's config.json."""

    run: RunDirectory
    checkpoint: Tree
    normalizer: Normalizer
    precision: str
    record: Settings


def read_resume_point(config: Config, requested: RunRecord) -> ResumePoint:
    """Raises if the experiment `requested` cannot continue from its train.resume_from."""
    path, step = split_checkpoint_reference(config.train.resume_from)
    run, label = RunDirectory(path), f"train.resume_from={config.train.resume_from}"
    stored, checkpoints = run.read_record(), Checkpoints(run.checkpoints)
    if step == 0 and 0 not in checkpoints.list_steps():
        raise ConfigError(f"{label} is the start of that run. Use --config={path} to repeat it.")
    checkpoint = checkpoints.restore(step := checkpoints.require_valid_step(step))
    if not jax.tree.leaves(checkpoint.get("optimizer")):
        raise ConfigError(f"{label} has no optimiser state at step {step:,}. {_USE_INIT_FROM}")
    if differences := identity.list_differences(*map(_select_fixed, (stored, requested))):
        raise ConfigError(
            f"{label} cannot continue with {'; '.join(differences)}. {_USE_INIT_FROM}"
        )
    if config.train.steps <= step:
        raise ConfigError(
            f"{label} is at step {step:,}, and train.steps={config.train.steps} counts from step "
            f"0. Set train.steps above {step}."
        )
    record = {
        "source": path,
        "step": step,
        "digest": compute_digest(traverse_util.flatten_dict(checkpoint, sep="/")),
        "experiment": identity.compute_hash(stored.seedless_identity)[:16],
        # As the user wrote them for the first ancestor, so that a later extension recognises them.
        "milestones": (stored.parent or {}).get("milestones", stored.settings["train.milestones"]),
    }
    return ResumePoint(run, checkpoint, run.read_normalizer(), stored.precision, record)


def copy_resume_point(point: ResumePoint, run: RunDirectory, config: Config) -> None:
    """Gives `run` its parent's state and history, after which it resumes like any other run."""
    parent, checkpoint, step = point.run, point.checkpoint, point.record["step"]
    rows = [row for row in read_rows(parent.path) if row["step"] <= step]
    write_atomically(run.path / "metrics.jsonl", "".join(map(json_io.dumps, rows)).encode())
    if (seconds := parent.read_elapsed_seconds(step)) is not None:
        run.write_elapsed_seconds(step, seconds)
    with contextlib.suppress(RunError):  # An older parent may be unable to give its step 0.
        write_initial_variables(run, load(parent.path, config, step=0).variables)
    stored, requested = parent.read_record(), run.read_record()
    if stored.settings["train.steps"] != config.train.steps:  # The last epoch is another one.
        zeros = jax.tree.map(np.zeros_like, checkpoint["last_epoch"])
        checkpoint = checkpoint | {"last_epoch": zeros}
    Checkpoints(run.checkpoints).save(step, checkpoint, keep=True)

    settings = (identity.build_identity(r.settings, None, None) for r in (stored, requested))
    changes = "; ".join(identity.list_differences(*settings)) or "no setting changes"
    console.log_info(f"Continuing {parent.path} from step {step:,} ({changes})")
    if rows and "learning_rate" in rows[-1] and optimizer.follows_schedule(config.train.optimizer):
        schedule, previous = assembly.make_schedule(config.train), rows[-1]["learning_rate"]
        if (rate := float(schedule(np.int32(rows[-1]["step"] - 1)))) > 1.01 * previous:
            console.log_warning(
                f"The learning rate rises from {previous:.3g} to {rate:.3g} under the new "
                "schedule, so the error may rise at first. To limit that, lower the schedule's "
                "rate, or branch from an earlier step."
            )


def _select_fixed(record: RunRecord) -> Settings:
    def is_match(name: str, patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in patterns)

    items = record.identity.items()
    return {
        n: value for n, value in items if is_match(n, _FIXED) and not is_match(n, _REGULARIZERS)
    }
