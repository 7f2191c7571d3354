"""One update of the weights, as a pure function."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import NamedSharding

from resnets.config.settings.train import NamedMetrics
from resnets.models import variables
from resnets.models.context import MicroBatch
from resnets.models.network import Network
from resnets.models.variables import Tree
from resnets.training import freezing
from resnets.training.metrics import BatchMetrics, compute_metrics, to_probabilities
from resnets.training.sown_metrics import collect_sown_metrics


@dataclass(frozen=True)
class StepOptions:
    """What a step does besides differentiating the cross-entropy."""

    loss: Callable[[Array, Array], Array] | None = None
    metrics: NamedMetrics | None = None
    label_smoothing: float = 0.0
    frozen: tuple[str, ...] = ()
    ema_decay: float = 0.0
    micro_batch_count: int = 1

    @property
    def extra_names(self) -> list[str]:
        """The keys of a step's `BatchMetrics.extra`."""
        return [
            *(self.metrics.functions if self.metrics else ()),
            *(["objective"] if self.loss else ()),
        ]


class TrainState(NamedTuple):
    step: Array  # The number of finished updates.
    params: Tree
    batch_stats: Tree
    opt_state: Any
    ema: Tree | None = None  # The average of `variables`, if there is one.

    @property
    def variables(self) -> Tree:
        return {"params": self.params, "batch_stats": self.batch_stats}


def create_train_state(
    model: Network, optimizer: optax.GradientTransformation, key: Array, with_ema: bool = False
) -> TrainState:
    initial = model.initial_variables(key)
    params, batch_stats = initial["params"], initial.get("batch_stats", {})
    state = TrainState(jnp.zeros((), jnp.int32), params, batch_stats, optimizer.init(params))
    return state._replace(ema=state.variables) if with_ema else state


def use_matmul_precision(model: Network) -> Any:
    """Returns a context without which GPUs and TPUs would round float32 products to fewer bits."""
    is_reduced = model.execution.dtype == jnp.bfloat16
    return jax.default_matmul_precision("default" if is_reduced else "highest")


def train_step(
    state: TrainState,
    batch: tuple[Array, Array],
    dropout_key: Array,
    *,
    model: Network,
    optimizer: optax.GradientTransformation,
    options: StepOptions,
    batch_sharding: NamedSharding,
) -> tuple[TrainState, BatchMetrics]:
    """Takes one step on augmented NHWC images, and their class indices or probabilities."""
    network, pass_count = model.description, options.micro_batch_count
    frozen_stats = freezing.select_frozen_statistics(options.frozen, state.batch_stats)
    moving_stats = {n: block for n, block in state.batch_stats.items() if n not in frozen_stats}
    group_stats = variables.spread_over_groups(
        moving_stats, max(1, network.bn_groups // pass_count), network
    )

    def loss_fn(params: Tree, batch: Any, micro_batch: MicroBatch | None = None) -> Any:
        images, labels = jax.lax.with_sharding_constraint(batch, batch_sharding)
        params = freezing.replace_frozen(options.frozen, params, state.params)  # No gradient.
        logits, updated = model.apply(
            {"params": params, "batch_stats": group_stats | frozen_stats},
            images,
            train=True,
            micro_batch=micro_batch,
            frozen_blocks=tuple(frozen_stats),
            rngs={"dropout": dropout_key},
            mutable=["batch_stats", "metrics"],
        )
        targets = to_probabilities(labels, logits.shape[-1])
        targets = optax.smooth_labels(targets, options.label_smoothing)
        losses = (options.loss or optax.softmax_cross_entropy)(logits, targets)
        stats = {name: updated["batch_stats"][name] for name in moving_stats}
        sown = collect_sown_metrics(network, updated.get("metrics", {}))
        return losses.mean(), (
            variables.average_over_groups(stats, network),
            sown,
            (logits, losses),
        )

    grad_fn = jax.grad(loss_fn, has_aux=True)
    if pass_count > 1:
        grad_fn = _accumulate_gradients(grad_fn, moving_stats, pass_count, network.bn_groups)
    with use_matmul_precision(model):
        grads, (moving_stats, sown, (logits, losses)) = grad_fn(state.params, batch)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        metrics = compute_metrics(logits, batch[1], options.metrics)
    params: Any = optax.apply_updates(state.params, updates)
    params = variables.apply_constraints(network, params)
    params = freezing.replace_frozen(options.frozen, params, state.params)

    new_state = TrainState(state.step + 1, params, moving_stats | frozen_stats, opt_state)
    if state.ema:
        ema = _update_average(state.ema, new_state.variables, new_state.step, options.ema_decay)
        new_state = new_state._replace(ema=ema)
    objective = {"objective": losses} if options.loss else {}
    return new_state, metrics._replace(extra=metrics.extra | objective, sown=sown)


def _update_average(average: Tree, latest: Tree, step: Array, decay: float) -> Tree:
    """Returns the mean of the variables after steps 1 to `step`, weighted by `decay` ** age.

    This is Adam's debiased average (Kingma and Ba 2015, §3), so the initial weights have no share.
    """
    rate = (1 - decay) / -jnp.expm1(step * math.log(decay))

    def update(old: Array, new: Array) -> Array:
        return jnp.where(step == 1, new, old + rate * (new - old)).astype(old.dtype)

    return jax.tree.map(update, average, latest)


def _accumulate_gradients(
    grad_fn: Callable, batch_stats: Tree, count: int, bn_groups: int
) -> Callable:
    """Returns `grad_fn` computed in `count` passes, each over every `count`-th BN group."""

    def accumulate(params: Tree, batch: tuple[Array, Array]) -> Any:
        # Without BN, each example is a group.
        group_count = (bn_groups if bn_groups > 1 else len(batch[1])) // count

        def add_pass(means: Any, index: Array) -> tuple[Any, Any]:
            micro_batch = MicroBatch(index, count, group_count)
            examples = jax.tree.map(micro_batch.select, batch)
            grads, (updated_stats, *outputs) = grad_fn(params, examples, micro_batch)
            return optax.tree.add_scale(means, 1 / count, (grads, updated_stats)), outputs

        def restore_order(by_pass: Array) -> Array:
            by_group = by_pass.reshape(count, group_count, -1).swapaxes(0, 1)
            return by_group.reshape(-1, *by_pass.shape[2:])

        zeros = optax.tree.zeros_like((params, batch_stats))
        (grads, mean_stats), (sown, by_example) = jax.lax.scan(add_pass, zeros, jnp.arange(count))
        sown = jax.tree.map(lambda by_pass: by_pass.mean(0), sown)
        return grads, (mean_stats, sown, jax.tree.map(restore_order, by_example))

    return accumulate
