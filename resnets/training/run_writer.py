"""Writes a run's log, checkpoints and figures. Every process calls it, and the leader writes."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from resnets import console
from resnets.config.schema import Config, Settings
from resnets.data.dataset import Dataset
from resnets.errors import DivergedError
from resnets.models.network import Network
from resnets.models.segments import list_unit_stages
from resnets.models.variables import collect_activation_scalars
from resnets.runs import json_io
from resnets.runs.checkpoints import Checkpoints
from resnets.runs.file_io import translate_write_errors
from resnets.runs.metric_writer import MetricWriter, Row
from resnets.runs.run_directory import RunDirectory
from resnets.training import assembly, distributed, optimizer
from resnets.training.callbacks import run_callbacks
from resnets.training.checkpoint_state import pack_checkpoint
from resnets.training.gradient_log import GradientLog
from resnets.training.jit_cache import jit_for_settings
from resnets.training.metrics import TrainMetrics
from resnets.training.run_start import StartingPoint
from resnets.training.train_step import TrainState
from resnets.training.trained_model import TrainedModel
from resnets.training.trainer import Trainer


class RunWriter:
    def __init__(
        self,
        run: RunDirectory,
        config: Config,
        settings: Settings,
        trainer: Trainer,
        dataset: Dataset,
        start: StartingPoint,
    ) -> None:
        self._run, self._checkpoints, self._trainer = run, Checkpoints(run.checkpoints), trainer
        train, self._network = config.train, trainer.model.description
        self._train_size, self._callbacks = len(dataset.train), train.callbacks
        self._start_time, self._earlier_seconds = time.monotonic(), start.elapsed_seconds
        self._schedule = None
        if optimizer.follows_schedule(train.optimizer):
            schedule = assembly.make_schedule(train).__call__
            self._schedule = jit_for_settings(schedule, settings, ())
        self._gradient_log = None
        if train.record_gradients:
            self._gradient_log = GradientLog(
                trainer.model,
                trainer.plan.augmentation,
                dataset.train,
                seed=config.seed,
                batch_size=train.batch_size,
                steps=train.steps,
                log_every=train.log_every,
            )
        self._make_trained_model = partial(
            TrainedModel,
            config,
            Network(self._network),  # Without our kernels, which have no second derivatives.
            normalizer=start.normalizer,
            class_names=dataset.class_names,
            workdir=run.path,
            model_settings={n: v for n, v in settings.items() if n.startswith("model.")},
        )
        self._log: Any = None  # A MetricWriter, on the leader.
        self._write(lambda: setattr(self, "_log", MetricWriter(run.path, start.step)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._log:
            self._log.close()

    def _write(self, write: Callable[[], None]) -> None:
        distributed.run_on_leader(translate_write_errors(self._run.path)(write))

    def write_json(self, path: Path, values: dict[str, Any]) -> None:
        self._write(lambda: json_io.write(path, values))

    def _make_row(self, step: int, scores: dict[str, Any]) -> Row:
        epoch = round(step * self._trainer.plan.batch_size / self._train_size, 4)
        row: Row = {"step": step, "epoch": epoch}
        if step and self._schedule:
            row["learning_rate"] = float(f"{self._schedule(np.int32(step - 1)):.6g}")
        counts = "train_examples", "validation_examples", "test_examples"
        return row | {name: value for name, value in scores.items() if name not in counts}

    def run_callbacks(self, state: TrainState, scores: dict[str, Any]) -> dict[str, float]:
        """Returns the scalars of `train.callbacks`, which run on the leader alone."""

        def run() -> dict[str, float]:
            # A copy on one local device, as the next step donates the originals.
            variables = jax.device_put(jax.tree.map(np.array, state.variables))
            trained = self._make_trained_model(variables=variables, step=int(state.step))
            return run_callbacks(self._callbacks, trained, self._make_row(trained.step, scores))

        return distributed.run_on_leader(run) if self._callbacks else {}

    def write_row(self, state: TrainState, scores: dict[str, Any]) -> None:
        """Appends this step to metrics.jsonl."""
        row = self._make_row(int(state.step), scores)
        if scalars := collect_activation_scalars(self._network, state.params):
            row["activations"] = {name: [round(x, 5) for x in xs] for name, xs in scalars.items()}
        if self._gradient_log and self._gradient_log.is_due(row["step"]):
            row["gradients"] = self._gradient_log.measure_norms(state, self._trainer.data)
        self._write(lambda: self._log.append(row))

    def save_checkpoint(self, state: TrainState, metrics: TrainMetrics, keep: bool) -> None:
        def save() -> None:
            self._log.flush()
            if self._earlier_seconds is not None:
                seconds = self._earlier_seconds + time.monotonic() - self._start_time
                self._run.write_elapsed_seconds(int(state.step), seconds)
            self._checkpoints.save(int(state.step), pack_checkpoint(state, metrics), keep)

        self._write(save)

    def draw_figures(self) -> None:
        def draw() -> None:
            try:
                self._run.write_figures(
                    self._log.rows, self._network.title, list_unit_stages(self._network)
                )
            except Exception as error:  # Whatever Matplotlib does, the result is kept.
                console.log_warning(f"Cannot draw the figures in {self._run.path}: {error!r:.300}")

        self._write(draw)

    def record_divergence(self, error: DivergedError, parameter_count: int) -> DivergedError:
        """Writes diverged.json and the figures, and returns `error` with advice."""
        self.write_json(self._run.diverged, {"cause": str(error), "parameters": parameter_count})
        self.draw_figures()
        steps = self._checkpoints.list_steps()
        intact = f"The checkpoint at step {steps[-1]:,} is intact. " if steps else ""
        advice = "Try a lower train.learning_rate or more train.warmup_steps."
        return DivergedError(f"{error} {intact}{advice}")
