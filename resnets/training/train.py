"""Trains an experiment in its run directory, from wherever it last stopped."""

import contextlib
import math
import signal
import time
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from resnets import build, console
from resnets.config import identity
from resnets.config.loader import ConfigOrName, as_config
from resnets.config.schema import Config, Settings
from resnets.data.dataset import Dataset
from resnets.errors import DataError, DivergedError
from resnets.models.variables import count_values
from resnets.runs.run_directory import RunDirectory
from resnets.training import assembly, devices, distributed, memory, run_checks
from resnets.training.legacy_pipeline import resolve_for_stored_runs
from resnets.training.progress import Progress
from resnets.training.run_lookup import Workdir, list_candidate_runs
from resnets.training.run_start import StartingPoint, claim_run, restore_state
from resnets.training.run_writer import RunWriter
from resnets.training.signals import defer_signals
from resnets.training.training_images import record_training_images

SECONDS_BETWEEN_CHECKPOINTS = 120
MAX_EVALUATIONS = 50


def train(
    config: ConfigOrName, workdir: Workdir = None, *, dataset: Dataset | None = None
) -> dict[str, Any]:
    """Trains an experiment, or resumes it. Under `jax.distributed`, every process makes this call.

    Args:
        config: A config, the path of a config file, or a shipped config's name.
        workdir: The run directory. By default it is runs/<config name>-<hash of the experiment>.
        dataset: `load_data(config)`, if the caller has loaded it already.

    Returns:
        The contents of result.json, such as "test_error" in percent, and "workdir".

    Example:
        >>> resnets.train("quickstart", "runs/digits")["test_error"]
    """
    config = as_config(config)
    candidate_runs = list_candidate_runs(config.get("name") or "run", workdir)
    config = resolve_for_stored_runs(config, candidate_runs)
    devices.use_compilation_cache()
    mesh = devices.make_mesh(config.train.batch_size)
    devices.check_batch_size(config.train.batch_size, config.speed.micro_batches, mesh)
    title = build.make_network_spec(config).title
    console.log_info(f"{title} on {config.data.name}, {devices.describe_devices(mesh)}")
    if reason := devices.explain_unused_gpu():
        console.log_warning(f"This machine's NVIDIA GPU is not used: {reason}.")

    settings = identity.serialize_settings(config)
    run_checks.check_parts(config, settings)
    run_checks.check_frozen(config)
    dataset = dataset or build.open_dataset(config)
    if not len(dataset.train):
        raise DataError(f"{dataset.directory} has test images only, and training needs the others.")
    console.log_info(dataset.describe())
    local = identity.build_identity(settings, dataset.fingerprint, None)
    if differences := identity.list_differences(distributed.run_on_leader(lambda: local), local):
        raise DataError(f"This process differs from the first: {'; '.join(differences)}.")
    with (
        jax.enable_x64(False),  # So that the caller's JAX_ENABLE_X64 changes no result.
        distributed.translate_collective_errors(),
        memory.translate_oom_errors(),
        contextlib.ExitStack() as exit_stack,
    ):
        claim = partial(claim_run, config, settings, dataset, workdir, exit_stack, mesh)
        run, start = distributed.run_on_leader(claim)
        dataset = record_training_images(run.path, dataset)
        if isinstance(start, StartingPoint):
            result = train_and_evaluate(config, settings, dataset, run, start, mesh)
        else:
            console.log_info(f"{run.path} is already finished.")
            result = start
    return {**result, "workdir": str(run.path)}


def train_and_evaluate(
    config: Config,
    settings: Settings,
    dataset: Dataset,
    run: RunDirectory,
    start: StartingPoint,
    mesh: Mesh,
) -> dict[str, Any]:
    """Runs the training loop from `start` to the last step, and returns the result."""
    train, step = config.train, start.step
    trainer = assembly.make_trainer(
        config, dataset.train, start.normalizer, start.precision, mesh, settings
    )
    evaluator = assembly.make_evaluator(config, trainer.model, start.normalizer, mesh, settings)
    state, metrics = restore_state(trainer, start, train.weight_decay, mesh)
    parameter_count = count_values(state.params)
    console.log_info(
        f"{f'Resuming at step {step:,} of' if step else 'Training'} {train.steps:,} steps in "
        f"{run.path}: {parameter_count:,} parameters, {start.precision}"
    )
    eval_every = train.eval_every or _choose_evaluation_period(train, len(dataset.train))
    test_image_count = sum(map(len, dataset.scored_splits.values())) * (config.eval.crops or 1)
    test_scores: dict[str, Any] = {}

    def is_due(period: int | None) -> bool:
        return step == train.steps or (period is not None and step % period == 0)

    def evaluate(train_scores: dict[str, Any]) -> dict[str, Any]:
        ema = state.ema if step or not state.ema else state.variables  # Step 1 starts the average.
        scores = evaluator(state.variables, dataset.scored_splits, ema)
        return scores | writer.run_callbacks(state, train_scores | scores)

    with (
        contextlib.closing(trainer.loader),
        RunWriter(run, config, settings, trainer, dataset, start) as writer,
    ):
        if step == 0 and (train.callbacks or train.record_gradients):
            writer.write_row(state, evaluate({}) if train.callbacks else {})
        if step < train.steps:
            trainer.compile((state, metrics))
            distributed.all_reduce_max(0)  # A barrier: a slow host's compilation is no stall.
        save_time = time.monotonic()
        with Progress(step, train.steps, train.batch_size) as progress, defer_signals() as signals:
            while step < train.steps:
                limit = _find_next_event(step, train, eval_every)
                with distributed.exit_on_stall(
                    f"The step after step {step:,}", trainer.seconds_per_step
                ):
                    try:
                        state, metrics = trainer.advance(state, metrics, limit)
                    except DivergedError as error:
                        raise writer.record_divergence(error, parameter_count) from None
                step = int(state.step)

                evaluation_seconds = trainer.seconds_per_step * test_image_count / train.batch_size
                activity = f"Evaluating or saving step {step:,}"
                with distributed.exit_on_stall(activity, evaluation_seconds, may_compile=True):
                    scores = metrics.since_log.report("train")
                    if is_due(eval_every):
                        test_scores = evaluate(scores)
                        scores |= test_scores
                    if is_due(eval_every) or is_due(train.log_every):
                        writer.write_row(state, scores | metrics.since_log.report_sites())
                        zeros = distributed.replicate(metrics.since_log.make_zeros(), mesh)
                        metrics = metrics._replace(since_log=zeros)
                    progress.update(step, trainer.seconds_per_step, scores)

                    must_stop, unsaved_seconds = distributed.all_reduce_max(
                        bool(signals) or (console.output_closed and step < train.steps),
                        time.monotonic() - save_time,
                    )
                    is_overdue = (
                        not train.checkpoint_every and unsaved_seconds > SECONDS_BETWEEN_CHECKPOINTS
                    )
                    is_kept = step in train.keep_steps
                    if must_stop or is_overdue or is_kept or is_due(train.checkpoint_every):
                        writer.save_checkpoint(state, metrics, is_kept)
                        save_time = time.monotonic()
                if must_stop:
                    console.log_info(
                        f"Stopped and saved at step {step:,}. The same command resumes."
                    )
                    writer.draw_figures()
                    signals.append(signal.SIGTERM)  # For a process that was sent none itself.
                    break

        writer.draw_figures()
        train_scores = metrics.last_epoch.report("train")
        result = (test_scores or evaluate(train_scores)) | train_scores
        result |= {"parameters": parameter_count, "steps": train.steps}
        if not dataset.is_official:
            result["official_data"] = False
        writer.write_json(run.result, result)
    return result


def _choose_evaluation_period(train: Any, train_size: int) -> int:
    """Returns a multiple of `train.log_every` that is at least an epoch."""
    steps = max(train_size / train.batch_size, train.steps / MAX_EVALUATIONS)
    return math.ceil(steps / train.log_every) * train.log_every


def _find_next_event(step: int, train: Any, eval_every: int) -> int:
    """Returns the next step at which something is logged, evaluated or saved."""
    periods = (train.log_every, eval_every, train.checkpoint_every)
    multiples = [step - step % period + period for period in periods if period]
    return min(train.steps, *multiples, *(kept for kept in train.keep_steps if kept > step))
