"""Records each unit's gradient norms during a run, in a program apart from the train step."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from resnets.data.augmentation import Augmentation
from resnets.data.dataset import Split
from resnets.data.order import get_example_indices
from resnets.models.flow import measure_gradient_flow
from resnets.models.network import Network
from resnets.training.train_step import TrainState, use_matmul_precision
from resnets.training.trainer import TrainData

# A record costs a few steps at most, and these keep the records a small share of a run.
IMAGE_COUNT, MIN_PERIOD, MAX_RECORDS = 16, 50, 100
_RECORDED_NORMS = ("gradient_norm", "weight_gradient_norm")


class GradientLog:
    """Measures on the first images of the run's first batch."""

    def __init__(
        self,
        model: Network,
        augmentation: Augmentation,
        examples: Split,
        *,
        seed: int,
        batch_size: int,
        steps: int,
        log_every: int,
    ) -> None:
        period = max(MIN_PERIOD, steps / MAX_RECORDS)
        self._period, self._last_step = math.ceil(period / log_every) * log_every, steps
        batch = examples[get_example_indices(seed, len(examples), 0, min(IMAGE_COUNT, batch_size))]
        self._batch = batch.images, batch.labels

        def compute_norms(
            state: TrainState, data: TrainData, pixels: Any, labels: Any
        ) -> dict[str, Array]:
            key = jax.random.wrap_key_data(data.key_data)
            with use_matmul_precision(model):
                images = augmentation.transform_for_testing(data.normalizer(pixels))
                _, readings = measure_gradient_flow(
                    model, True, state.variables, images, labels, key
                )
            return {name: jnp.concatenate([r[name] for r in readings]) for name in _RECORDED_NORMS}

        self._compute_norms = jax.jit(compute_norms)

    def is_due(self, step: int) -> bool:
        return step == self._last_step or step % self._period == 0

    def measure_norms(self, state: TrainState, data: TrainData) -> dict[str, Any]:
        norms = jax.device_get(self._compute_norms(state, data, *self._batch))
        return {
            name: [float(f"{x:.4g}") if math.isfinite(x) else None for x in values]
            for name, values in norms.items()
        }
