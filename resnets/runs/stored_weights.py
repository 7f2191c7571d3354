"""Stores weights that no training step wrote: a run's initial ones, and imported or edited ones."""

from typing import Any

import jax
from flax import traverse_util

from resnets import console
from resnets.data import npz
from resnets.data.file_access import write_atomically
from resnets.data.preprocessing import Normalizer
from resnets.errors import RunError
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.file_io import translate_write_errors
from resnets.runs.run_directory import RunDirectory, RunRecord


def write_initial_variables(run: RunDirectory, variables: dict[str, Any]) -> None:
    arrays = traverse_util.flatten_dict(jax.device_get(variables), sep="/")
    with translate_write_errors(run.path):
        write_atomically(run.initial_weights, npz.dumps(arrays))


def read_initial_variables(run: RunDirectory) -> dict[str, Any] | None:
    """Returns None if the file is absent, as in a run of release 0.5.0, or damaged."""
    try:
        return traverse_util.unflatten_dict(npz.loads(run.initial_weights.read_bytes()), sep="/")
    except FileNotFoundError:
        return None
    except ValueError as error:
        console.log_warning(f"{run.initial_weights} is damaged ({error}), so it is not used.")
        return None


def create_weights_run(
    run: RunDirectory,
    record: RunRecord,
    normalizer: Normalizer,
    variables: dict[str, Any],
    origin: str,
) -> None:
    """Writes a run that has `variables` as its step 0. `origin` is stored as its device."""
    checkpoints = Checkpoints(run.checkpoints)
    with translate_write_errors(run.path), run.claim(record, origin):
        if run.read_record().class_names != record.class_names:
            raise RunError(f"{run.path} has other class names. Choose another --workdir.")
        run.write_normalizer(normalizer)
        if checkpoints.find_latest_valid_step() is None:
            checkpoints.quarantine_checkpoints(newer_than=-1)
            checkpoints.save(0, {"batch_stats": {}, **variables}, keep=True)
