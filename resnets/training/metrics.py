"""Loss, error and the user's metrics: for each example, and summed over examples."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from clu.metrics import Average
from jax import Array

from resnets.config.settings.train import NamedMetrics


class BatchMetrics(NamedTuple):
    """One value for each example, but in `sown` one for each site in the network."""

    loss: Array  # Cross-entropy, without label smoothing or weight decay.
    mistakes: Array
    top5: Array
    extra: dict[str, Array]
    sown: dict[str, Array]


def to_probabilities(labels: Array, class_count: int) -> Array:
    """`labels` are class indices of shape (N,), or are rows of probabilities already."""
    return jax.nn.one_hot(labels, class_count) if labels.ndim == 1 else labels


def compute_metrics(
    logits: Array, labels: Array, user_metrics: NamedMetrics | None = None
) -> BatchMetrics:
    """With rows of probabilities as `labels`, each score is its expectation under the row."""
    class_count = logits.shape[-1]
    if labels.ndim == 1:
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        true_logits = jnp.take_along_axis(logits, labels[:, None], -1)
        is_earlier = jnp.arange(class_count) < labels[:, None]  # Of equal logits the first wins.
        rank = jnp.where(is_earlier, logits >= true_logits, logits > true_logits).sum(-1)
        errors = rank >= 1, rank >= 5
    else:
        loss = optax.softmax_cross_entropy(logits, labels)
        best = jnp.take_along_axis(labels, jax.lax.top_k(logits, min(5, class_count))[1], -1)
        errors = 1 - best[:, 0], 1 - best.sum(-1)
    # NaN compares with nothing, and must not count as correct.
    mistakes, top5 = (jnp.where(jnp.isfinite(logits).all(-1), error, 1.0) for error in errors)
    extra = user_metrics(logits, to_probabilities(labels, class_count)) if user_metrics else {}
    return BatchMetrics(loss, mistakes, top5, extra, {})


class Metrics(NamedTuple):
    """Running sums of `BatchMetrics`."""

    loss: Average
    mistakes: Average
    top5: Average
    extra: dict[str, Average]
    sown: dict[str, Average]

    @classmethod
    def empty(
        cls, extra_names: Iterable[str] = (), sown: dict[str, Any] | None = None
    ) -> "Metrics":
        """`sown` has the shapes of `BatchMetrics.sown`."""
        zero = Average.empty()
        by_site = {n: Average(jnp.zeros_like(a), zero.count) for n, a in (sown or {}).items()}
        return cls(zero, zero, zero, dict.fromkeys(extra_names, zero), by_site)

    def make_zeros(self) -> "Metrics":
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self)

    def accumulate(self, batch: BatchMetrics, mask: Array | None = None) -> "Metrics":
        def add_examples(sums: Average, values: Array) -> Average:
            return sums.merge(Average.from_model_output(jnp.asarray(values, jnp.float32), mask))

        def add_step(sums: Average, values: Array) -> Average:
            weight = jnp.int32(True if mask is None else mask.any())
            return sums.merge(Average(jnp.where(weight, values, 0), weight))

        return Metrics(
            add_examples(self.loss, batch.loss),
            add_examples(self.mistakes, batch.mistakes),
            add_examples(self.top5, batch.top5),
            {name: add_examples(sums, batch.extra[name]) for name, sums in self.extra.items()},
            {name: add_step(sums, batch.sown[name]) for name, sums in self.sown.items()},
        )

    def add(self, logits: Array, labels: Array, mask: Array | None = None) -> "Metrics":
        return self.accumulate(compute_metrics(logits, labels), mask)

    def report(self, prefix: str, with_top5: bool = False) -> dict[str, Any]:
        """Returns the means, with errors in percent, and the example count."""
        sums = jax.device_get(self)
        count = int(sums.loss.count)
        scores: dict[str, Any] = {
            f"{prefix}_loss": float(sums.loss.total) / count,
            f"{prefix}_error": 100 * float(sums.mistakes.total) / count,
            f"{prefix}_examples": count,
        }
        if with_top5:
            scores[f"{prefix}_top5_error"] = 100 * float(sums.top5.total) / count
        named = {f"{prefix}_{name}": average for name, average in sums.extra.items()} | sums.sown
        return scores | {
            n: float(a.total.mean()) / int(a.count) for n, a in named.items() if a.count
        }

    def report_sites(self) -> dict[str, list[float | None]]:
        """Returns the mean of each sown scalar at each site, if it has several."""
        return {
            f"{name}_by_site": [
                float(f"{mean:.5g}") if math.isfinite(mean) else None for mean in sums.compute()
            ]
            for name, sums in jax.device_get(self.sown).items()
            if sums.total.size > 1
        }


class TrainMetrics(NamedTuple):
    """The sums since the last logged row, and over the run's last epoch of examples."""

    since_log: Metrics
    last_epoch: Metrics
