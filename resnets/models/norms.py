"""Normalisation other than the network's own BN. Each site gets a copy of the module."""

import contextvars
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from resnets.models.context import Context
from resnets.models.signatures import check_output, make_mode_arguments
from resnets.ops import reference
from resnets.ops.moments import EPSILON

_MAX_CHANNEL_GROUPS = 32
is_within_group = contextvars.ContextVar("is_within_group", default=False)


class GroupNorm(nn.Module):
    """Wu and He 2018, Eq. 7, with up to 32 groups of at least two channels."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        candidates = range(1, min(_MAX_CHANNEL_GROUPS, channels // 2) + 1)
        count = max((n for n in candidates if channels % n == 0), default=1)
        grouped = x.reshape(len(x), -1, count, channels // count)
        mean, variance = grouped.mean((1, 3), keepdims=True), grouped.var((1, 3), keepdims=True)
        y = (grouped - mean) * jax.lax.rsqrt(variance + EPSILON)
        scale = self.param("scale", nn.initializers.ones, (channels,), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (channels,), jnp.float32)
        return y.reshape(x.shape) * scale + bias


def make_norm(name: str) -> nn.Module | None:
    """Returns None for BN, which the network applies itself, and for no normalisation."""
    if name == "layer":  # Over the channels of each pixel, as in Liu et al. 2022.
        return nn.LayerNorm(EPSILON, use_fast_variance=False, parent=None)
    return GroupNorm(parent=None) if name == "group" else None


def apply_norm(norm: nn.Module, x: Array, context: Context) -> Array:
    """Applies the bound module `norm`, which may use the statistics of the batch."""
    keywords, x = make_mode_arguments(norm, context.batch_statistics), reference.at_least_float32(x)
    if not context.batch_statistics or norm.is_initializing():
        return check_output("model.norm", norm, norm(x, **keywords), x.shape)
    return apply_per_group(norm, x, context.bn_groups, **keywords)


def apply_per_group(module: nn.Module, x: Array, groups: int, **keywords: Any) -> Array:
    """Applies the bound `module` to each BN group, and averages its statistics and metrics."""
    unbound, variables = module.clone(parent=None), module.variables

    def apply_to_group(group: Array) -> tuple[Array, Any]:
        y, updated = unbound.apply(variables, group, mutable=["batch_stats", "metrics"], **keywords)
        return check_output("model.norm", module, y, group.shape), updated

    token = is_within_group.set(True)
    try:
        y, updated = jax.vmap(apply_to_group)(reference.split_groups(x, groups))
    finally:
        is_within_group.reset(token)
    for collection in filter(module.is_mutable_collection, updated):
        means = jax.tree.map(lambda a: a.mean(0).astype(a.dtype), updated[collection])
        for name, value in means.items():
            module.put_variable(collection, name, value)
    return y.reshape(x.shape)
