"""Learning-rate schedules and the optimiser."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from resnets.models import variables
from resnets.models.variables import Tree

_DECAY_PROBE_STEPS = 4  # More than one, as a warm-up may start at a rate of 0.


class CustomOptimizerState(NamedTuple):
    inner: Any
    added_decay: Array  # `train.weight_decay`, or 0 if the optimiser decays weights itself.


@dataclass(frozen=True)
class Schedule:
    """The learning rate of the update that follows `step` finished ones. Fields are settings."""

    schedule: str | optax.Schedule
    steps: int
    learning_rate: float
    milestones: tuple[float, ...]
    rate_drop: float
    warmup_steps: int
    warmup_shape: str
    warmup_factor: float

    @property
    def milestone_steps(self) -> list[int]:
        return [round(fraction * self.steps) for fraction in self.milestones]

    def __call__(self, step: Any) -> Any:
        if callable(self.schedule):
            return jnp.asarray(self.schedule(step), jnp.float32)
        # Deep original nets need the whole warm-up, so it does not shrink in step with the run.
        warmup_steps = min(self.warmup_steps, self.steps // 4)
        if self.schedule == "cosine":  # Loshchilov and Hutter 2017, Eq. 5
            cosine = optax.cosine_decay_schedule(self.learning_rate, self.steps - warmup_steps)
            rate = optax.join_schedules([lambda _: self.learning_rate, cosine], [warmup_steps])
        else:
            drops = collections.Counter(self.milestone_steps)
            factors = {milestone: self.rate_drop**count for milestone, count in drops.items()}
            rate = optax.piecewise_constant_schedule(self.learning_rate, factors)
        if not warmup_steps:
            return rate(step)
        final_factor = 1 if self.warmup_shape == "linear" else self.warmup_factor
        warmup = optax.linear_schedule(self.warmup_factor, final_factor, warmup_steps)
        return rate(step) * jnp.where(step < warmup_steps, warmup(step), 1)


def create_optimizer(
    optimizer: str | Callable[[optax.Schedule], optax.GradientTransformation],
    schedule: optax.Schedule,
    *,
    weight_decay: float,
    decay_on: str | None,
    momentum: float,
    nesterov: bool | None,
    bias_rate: float,
) -> optax.GradientTransformation:
    """Except in AdamW, weight decay joins the gradient first, as in Torch and Caffe."""
    decay_mask = _DECAY_MASKS[decay_on or "all"]
    if callable(optimizer):
        return _decay_once(_unstack_units(optimizer(schedule)), weight_decay, decay_mask)
    if optimizer == "adamw":  # Loshchilov and Hutter 2019, Algorithm 2
        return optax.adamw(schedule, weight_decay=weight_decay, mask=decay_mask)

    decay = optax.add_decayed_weights(weight_decay, decay_mask)
    scale_biases = optax.masked(optax.scale(bias_rate), _make_mask(_is_layer_bias))
    velocity = optax.trace(momentum, bool(nesterov))
    rate = optax.scale_by_learning_rate(schedule)
    if optimizer == "caffe_sgd":
        # v ← μv + lr·g: the rate is inside the velocity, so a drop takes effect gradually.
        return optax.chain(decay, scale_biases, rate, velocity)
    return optax.chain(decay, scale_biases, velocity, rate)


def follows_schedule(optimizer: str | Callable) -> bool:
    """Returns whether the schedule is known to give the rate that `optimizer` uses.

    It does for a function of Optax's, such as `optax.adam`. A user's may scale or ignore it.
    """
    module = getattr(optimizer, "__module__", None) or ""
    return isinstance(optimizer, str) or module.startswith("optax.")


def migrate_optimizer_state(saved: Tree, state: Any, weight_decay: float) -> Tree:
    """Appends `added_decay` to a checkpoint of 0.4.0, which added the decay to every optimiser."""
    if isinstance(state, CustomOptimizerState) and len(saved) == len(jax.tree.leaves(state.inner)):
        return saved | {f"{len(saved):06}": jax.device_get(jnp.float32(weight_decay))}
    return saved


def _decay_once(
    inner: optax.GradientTransformation, weight_decay: float, mask: Any
) -> optax.GradientTransformation:
    """Adds `weight_decay` to the gradient, unless `inner` has a decay, as AdamW does."""

    def init(params: Any) -> CustomOptimizerState:
        added_decay = jnp.float32(weight_decay)
        if weight_decay:
            added_decay = jnp.where(_detect_decay(inner, params), 0, added_decay)
        return CustomOptimizerState(inner.init(params), added_decay)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        decay = optax.add_decayed_weights(state.added_decay, mask)
        updates, _ = decay.update(updates, decay.init(params), params)
        updates, inner_state = inner.update(updates, state.inner, params)
        return updates, state._replace(inner=inner_state)

    return optax.GradientTransformation(init, update)


def _detect_decay(optimizer: optax.GradientTransformation, params: Tree) -> Array:
    """Returns whether, with zero gradients, some weight moves towards 0 both from 1 and from −1."""

    def find_shrinking(value: Array) -> Any:
        weights, zeros = optax.tree.full_like(params, value), optax.tree.zeros_like(params)

        def add_update(_: Any, carry: Any) -> Any:
            updates, state = optimizer.update(zeros, carry[1], weights)
            return optax.tree.add(carry[0], updates), state

        start = zeros, optimizer.init(weights)
        total, _ = jax.lax.fori_loop(0, _DECAY_PROBE_STEPS, add_update, start)
        return jax.tree.map(lambda update: update * value < 0, total)

    shrinking = jax.tree.leaves(jax.lax.map(find_shrinking, jnp.array([1, -1], jnp.float32)))
    return jnp.stack([leaf.all(0).any() for leaf in shrinking]).any()


def _unstack_units(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Shows `inner` separate units. A `vmap` would suit LARS but break a global norm."""

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = inner.update(variables.unstack(updates), state, variables.unstack(params))
        return variables.restack(updates), state  # type: ignore[arg-type]

    def init(params: Any) -> Any:
        return inner.init(variables.unstack(params))

    return optax.GradientTransformation(init, update)


def _is_layer_bias(path: tuple[str, ...], params: Tree) -> bool:
    """Returns whether `path` is a convolution's or dense layer's bias, as opposed to BN's."""
    return path[-1] == "bias" and "kernel" in variables.get_subtree(params, path[:-1])


def _make_mask(predicate: Callable[[tuple[str, ...], Tree], bool]) -> Callable[[Any], Any]:
    return lambda params: variables.map_with_path(lambda p, _: predicate(p, params), params)


# By name, never by rank: a stack of BN scales has two axes.
_DECAY_MASKS = {
    "all": None,
    "kernels": _make_mask(lambda path, _: path[-1] == "kernel"),
    "all_but_biases": _make_mask(lambda path, params: not _is_layer_bias(path, params)),
}
