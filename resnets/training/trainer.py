"""Compiles `train_step` with its input pipeline, and calls it for a few seconds at a time."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnets.config.schema import Settings
from resnets.config.settings.model import MODEL_PARTS
from resnets.data.augmentation import Augmentation
from resnets.data.dataset import Split
from resnets.data.preprocessing import Normalizer
from resnets.data.streamed import StreamedExamples
from resnets.errors import DivergedError
from resnets.models.network import Network
from resnets.ops.reference import get_run_once_options
from resnets.training import devices, distributed, memory
from resnets.training.input_pipeline import InMemoryLoader, StreamingLoader
from resnets.training.jit_cache import jit_for_settings
from resnets.training.metrics import Metrics, TrainMetrics
from resnets.training.sown_metrics import trace_sown_metrics
from resnets.training.train_step import (
    StepOptions,
    TrainState,
    create_train_state,
    train_step,
    use_matmul_precision,
)

# Long enough to hide a call's overhead, short enough to answer Ctrl-C.
SECONDS_PER_CALL = 3.0
# A CPU faults its scratch memory in again at each call, which takes some 0.4 s a gigabyte.
SECONDS_PER_GIGABYTE, MAX_SECONDS_PER_CALL = 4.0, 8.0

type Carry = tuple[TrainState, TrainMetrics]


@dataclass(frozen=True)
class TrainingPlan:
    """What a run computes, apart from its seed and its data."""

    model: Network
    optimizer: optax.GradientTransformation
    augmentation: Augmentation
    options: StepOptions
    class_count: int
    batch_size: int
    steps: int


class TrainData(NamedTuple):
    """Arguments and not constants, so that every seed shares one compiled program."""

    in_memory: Any  # All the images and labels, unless they are streamed.
    normalizer: Normalizer
    key_data: Array


def make_seed_keys(seed: int) -> Array:
    """Returns one key for the initial weights, and one for everything random in training."""
    return jax.random.split(jax.random.key(seed))


def make_step(plan: TrainingPlan, sharding: NamedSharding, train_size: int) -> Callable:
    model, augmentation = plan.model, plan.augmentation
    step_fn = partial(
        train_step,
        model=model,
        optimizer=plan.optimizer,
        options=plan.options,
        batch_sharding=sharding,
    )

    def run_step(carry: Carry, data: TrainData, batches: Any, start: Array) -> Carry:
        """Augments this step's row of `batches`, trains on it, and adds up its metrics."""
        state, metrics = carry
        if data.in_memory:
            indices = jax.lax.with_sharding_constraint(batches[state.step - start], sharding)
            pixels, labels = (array[indices] for array in data.in_memory)
        else:
            pixels, labels = (rows[0] for rows in batches)
        step_key = jax.random.fold_in(jax.random.wrap_key_data(data.key_data), state.step)
        augmentation_key, dropout_key = jax.random.split(step_key)
        with use_matmul_precision(model):
            pixels = augmentation.jitter_colours(jax.random.fold_in(step_key, 2), pixels)
            images = augmentation.transform_for_training(augmentation_key, data.normalizer(pixels))
            if augmentation.augment:
                targets = jax.nn.one_hot(labels, plan.class_count)
                batch = augmentation.augment(jax.random.fold_in(step_key, 3), images, targets)
                images, labels = (jnp.asarray(array, jnp.float32) for array in batch)
        new_state, batch_metrics = step_fn(state, (images, labels), dropout_key)

        # The minimum guards against overflow.
        steps_left = jnp.minimum(plan.steps - state.step, train_size // len(images) + 2)
        in_last_epoch = steps_left * len(images) - jnp.arange(len(images)) <= train_size
        since_log = metrics.since_log.accumulate(batch_metrics)
        last_epoch = metrics.last_epoch.accumulate(batch_metrics, in_last_epoch)
        return new_state, TrainMetrics(since_log, last_epoch)

    return run_step


def _make_loop(run_step: Callable) -> Callable:
    def run_steps(carry: Carry, data: TrainData, batches: Any, start: Array, stop: Array) -> Carry:
        def should_continue(carry: Carry) -> Array:
            return (carry[0].step < stop) & jnp.isfinite(carry[1].since_log.loss.total)

        return jax.lax.while_loop(
            should_continue, lambda c: run_step(c, data, batches, start), carry
        )

    return run_steps


@jax.jit
def _is_finite(tree: Any) -> Array:
    return jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(tree)]).all()


class Trainer:
    """The compiled programs of one plan. How steps fall into calls changes no result.

    A CPU loops over steps inside one program, which reuses its scratch memory. An accelerator is
    sent one program for each step, as a loop's condition would make the host wait at every step.
    Trainers whose serialized `settings` differ only in the seed share their programs.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        examples: Split,
        normalizer: Normalizer,
        seed: int,
        mesh: Mesh,
        settings: Settings,
    ) -> None:
        self.plan, self.model, self._mesh = plan, plan.model, mesh
        self.batch_sharding = sharding = NamedSharding(mesh, PartitionSpec(devices.BATCH_AXIS))
        self.loader: InMemoryLoader | StreamingLoader
        if isinstance(examples, StreamedExamples):
            in_memory = None
            self.loader = StreamingLoader(examples, seed, plan.batch_size, plan.steps, sharding)
        else:
            in_memory = examples.images, examples.labels
            self.loader = InMemoryLoader(len(examples), seed, plan.batch_size)
        self._init_key, key = make_seed_keys(seed)
        self.data = distributed.replicate(
            TrainData(in_memory, normalizer, jax.random.key_data(key)), mesh
        )

        self.loops_on_device = mesh.local_devices[0].platform == "cpu"
        jit = partial(
            jit_for_settings,
            settings=settings,
            cache_key=(plan.model.execution, mesh, len(examples)),
            out_shardings=NamedSharding(mesh, PartitionSpec()),
        )
        run_step = make_step(plan, sharding, len(examples))
        self.run_step, self._run_steps = (
            jit(f, donate_argnums=0) for f in (run_step, _make_loop(run_step))
        )
        may_sow = any(isinstance(settings[name], dict) for name in MODEL_PARTS)

        def initialize(key: Array) -> Carry:
            state = create_train_state(plan.model, plan.optimizer, key, plan.options.ema_decay > 0)
            sown = (
                trace_sown_metrics(plan.model.description, state.variables, plan.batch_size)
                if may_sow
                else {}
            )
            metrics = Metrics.empty(plan.options.extra_names, sown)
            return state, TrainMetrics(metrics, metrics)

        self._initialize = jit(initialize, compiler_options=get_run_once_options())
        self._compiled: jax.stages.Compiled | None = None
        self._seconds_per_call = SECONDS_PER_CALL
        self.seconds_per_step = 0.0  # Of the last call.

    def get_shapes(self) -> Carry:
        return self._initialize.eval_shape(self._init_key)

    def initialize(self) -> Carry:
        memory.require_memory_for_state(self.get_shapes())
        return self._initialize(self._init_key)

    def compile(self, carry: Carry) -> jax.stages.Compiled:
        if self._compiled is None:
            arguments = carry, self.data, self.loader.get_shapes(), np.int32(0)
            if self.loops_on_device:
                self._compiled = self._run_steps.lower(*arguments, np.int32(1)).compile()
                scratch_bytes = memory.get_scratch_bytes(self._compiled)
                memory.require_memory(scratch_bytes, "A training step", memory.SMALLER_BATCH)
                seconds = SECONDS_PER_CALL + SECONDS_PER_GIGABYTE * scratch_bytes / 1e9
                (self._seconds_per_call,) = distributed.all_reduce_max(
                    min(seconds, MAX_SECONDS_PER_CALL)
                )
            else:
                self._compiled = self.run_step.lower(*arguments).compile()
        return self._compiled

    def advance(self, state: TrainState, metrics: TrainMetrics, limit: int) -> Carry:
        """Trains for a few seconds, and to step `limit` at most. The arguments are donated."""
        carry, start = (state, metrics), int(state.step)
        run = self.compile(carry)
        step_count = round(self._seconds_per_call / (self.seconds_per_step or math.inf))
        step_count = min(max(step_count, 1), InMemoryLoader.max_steps, limit - start)
        start_time = time.perf_counter()
        is_streamed = isinstance(self.loader, StreamingLoader)
        run_steps = self._run_streamed_steps if is_streamed else self._run_in_memory_steps
        carry = run_steps(run, carry, range(start, start + step_count))
        if not _is_finite((carry[0].variables, carry[1].since_log.loss)):
            raise DivergedError(
                f"Training diverged: the loss or the weights were not finite by step "
                f"{int(carry[0].step):,}."
            )
        seconds = time.perf_counter() - start_time
        (self.seconds_per_step,) = distributed.all_reduce_max(seconds / step_count)
        return carry

    def _run_in_memory_steps(self, run: Callable, carry: Carry, steps: range) -> Carry:
        inputs = self.loader.load_batches(steps.start, len(steps)), np.int32(steps.start)
        if self.loops_on_device:
            return run(carry, self.data, *inputs, np.int32(steps.stop))
        inputs = distributed.replicate(inputs, self._mesh)  # Once, and not at every step.
        for _ in steps:
            carry = run(carry, self.data, *inputs)
        return carry

    def _run_streamed_steps(self, run: Callable, carry: Carry, steps: range) -> Carry:
        """Queues each step while the previous one runs, so that an accelerator never waits."""
        start, previous_step = distributed.replicate(np.int32(steps.start), self._mesh), None
        for step in steps:
            inputs = self.data, self.loader.load_batches(step, 1), start
            if self.loops_on_device:  # Queued calls would each hold scratch memory.
                carry = jax.block_until_ready(run(carry, *inputs, np.int32(step + 1)))
            else:
                carry = run(carry, *inputs)
                jax.block_until_ready(previous_step)  # Bounds the batches on the device.
                previous_step = jnp.copy(carry[0].step)  # The next call donates the original.
        return carry
