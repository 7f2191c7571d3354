"""Scores a model on every example of a split, once each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnets.config.schema import Settings
from resnets.config.settings.train import NamedMetrics
from resnets.data.augmentation import Augmentation
from resnets.data.dataset import Split
from resnets.data.preprocessing import Normalizer
from resnets.data.streamed import StreamedExamples
from resnets.models.network import Network
from resnets.models.variables import Tree
from resnets.training import distributed, memory
from resnets.training.devices import BATCH_AXIS
from resnets.training.jit_cache import jit_for_settings
from resnets.training.metrics import Metrics, compute_metrics
from resnets.training.train_step import use_matmul_precision

SMALLER_TEST_BATCH = "Try a smaller train.batch_size, eval.batch_size or eval.size."
_BATCH_COPIES = 4  # Two batches are read ahead, one is being stacked, and one is on the device.


@dataclass(frozen=True)
class EvaluationOptions:
    """If `statistics_batch_size` is set, BN normalises batches of that size by their statistics."""

    image_shape: tuple[int, ...]
    images_per_pass: int
    statistics_batch_size: int | None
    crops: int
    average: str | None
    with_top5: bool
    metrics: NamedMetrics | None


class Evaluator:
    """Evaluators with equal serialized `settings` share their compiled program."""

    def __init__(
        self,
        model: Network,
        augmentation: Augmentation,
        normalizer: Normalizer,
        options: EvaluationOptions,
        mesh: Mesh,
        settings: Settings,
    ) -> None:
        self._options, self._mesh = options, mesh
        self._shapes_that_fit: set[tuple[int, ...]] = set()
        self._normalizer = distributed.replicate(normalizer, mesh)
        uses_batch_statistics = bool(options.statistics_batch_size)

        def add_batch(
            metrics: Metrics, variables: Tree, normalizer: Normalizer, batch: tuple[Array, ...]
        ) -> tuple[Metrics, Array]:
            images, labels, mask = batch
            with use_matmul_precision(model):
                inputs = augmentation.transform_for_testing(
                    normalizer(images.reshape(-1, *images.shape[-3:]))
                )
                logits: Any = model.apply(variables, inputs, batch_statistics=uses_batch_statistics)
                logits = average_crops(logits, len(labels), options.average)
                batch_metrics = compute_metrics(logits, labels, options.metrics)
            return metrics.accumulate(batch_metrics, mask), logits

        cache_key = model.execution, mesh, bool(options.metrics)
        shardings = NamedSharding(mesh, PartitionSpec()), None
        self._add_batch = jit_for_settings(add_batch, settings, cache_key, out_shardings=shardings)

    def __call__(
        self,
        variables: Tree,
        splits: dict[str, Split],
        ema: Tree | None = None,
        on_logits: Callable[[str, np.ndarray, np.ndarray], None] | None = None,
    ) -> dict[str, Any]:
        """Returns each split's scores, and those of the variables `ema` with the prefix "ema_".

        `on_logits(split, logits, labels)` gets each batch of `variables`, in a single process only.
        """
        weights = {"": variables} | ({"ema_": ema} if ema else {})
        weights = {prefix: distributed.replicate(w, self._mesh) for prefix, w in weights.items()}
        scores: dict[str, Any] = {}
        for name, examples in splits.items():
            sums = self._score_split(weights, examples, on_logits and partial(on_logits, name))
            for prefix, metrics in sums.items():
                scores |= metrics.report(prefix + name, self._options.with_top5)
            scores.pop(f"ema_{name}_examples", None)
        return scores

    def _score_split(
        self, weights: dict[str, Tree], examples: Split, on_logits: Callable | None
    ) -> dict[str, Metrics]:
        """Reads each batch once, for every set of variables in `weights`."""
        empty = Metrics.empty(self._options.metrics.functions if self._options.metrics else ())
        sums = dict.fromkeys(weights, distributed.replicate(empty, self._mesh))
        for batch in iterate_masked_batches(self._options, examples, self._mesh):
            for prefix, variables in weights.items():
                arguments = sums[prefix], variables, self._normalizer, batch
                if batch[0].shape not in self._shapes_that_fit:
                    program = self._add_batch.lower(*arguments).compile()  # JAX keeps it.
                    memory.require_memory(
                        memory.get_scratch_bytes(program), "A test batch", SMALLER_TEST_BATCH
                    )
                    self._shapes_that_fit.add(batch[0].shape)
                sums[prefix], logits = self._add_batch(*arguments)
                if jax.default_backend() == "cpu":
                    # Queued calls each hold scratch memory, and on several devices can deadlock.
                    jax.block_until_ready(sums)
                if on_logits and not prefix:
                    labels, mask = jax.device_get(batch[1:])
                    on_logits(np.asarray(logits)[mask], labels[mask])
        return sums


def average_crops(logits: Array, images: int, average: str | None) -> Array:
    """Returns each image's mean logits over its crops, or the logarithm of their mean softmax."""
    logits = logits.reshape(images, -1, logits.shape[-1])
    if average != "softmax":
        return logits.mean(1)
    return jax.nn.logsumexp(jax.nn.log_softmax(logits), 1) - math.log(logits.shape[1])


def iterate_masked_batches(
    options: EvaluationOptions, examples: Split, mesh: Mesh
) -> Iterator[tuple[Array, Array, Array]]:
    """Yields images, labels, and a mask that is false for the padding in the last batch."""
    crops, count = options.crops, len(examples)
    if options.statistics_batch_size:
        # Padding would enter the statistics, so the last batch is short.
        size, end = min(options.statistics_batch_size, count), count
    else:
        size = math.ceil(min(options.images_per_pass / crops, count) / mesh.size) * mesh.size
        end = count + -count % size
    batch_bytes = size * crops * math.prod(options.image_shape)
    memory.require_memory(
        _BATCH_COPIES * batch_bytes // mesh.size, "A test batch", SMALLER_TEST_BATCH
    )
    full_batches_end = end - end % size
    for start, stop, rows in (
        (0, full_batches_end, size),
        (full_batches_end, end, end - full_batches_end),
    ):
        if start == stop:
            continue
        sharding = NamedSharding(mesh, PartitionSpec(None if rows % mesh.size else BATCH_AXIS))
        local_rows = np.arange(start, stop, rows)[:, None] + distributed.get_local_rows(
            sharding, rows
        )
        if isinstance(examples, StreamedExamples):
            batches = examples.iterate_test_batches(list(local_rows % count), crops)
        else:
            batches = (examples[positions % count] for positions in local_rows)
        for positions, batch in zip(local_rows, batches, strict=True):
            local = batch.images, batch.labels, positions < count
            yield jax.make_array_from_process_local_data(sharding, local)
