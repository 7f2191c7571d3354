"""BN's statistics as they travel from the convolution that produces x to the BN that reads it.

Partial moments have the shape [groups, parts, 2, channels]: the mean and the biased variance of
each equal part of each BN group. Unlike Σx and Σx², they keep their digits under a large mean.

Their cotangent has the same shape, but is not their derivative. Its rows add up to the pair
(c₀, c₁) for which the gradient that reaches x through the moments is c₀ + c₁·x. Only
`compute_partial_moments` and `fused_conv` may produce or differentiate them.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

EPSILON = 1e-5  # Added to BN's variance.


def merge_parts(partial_moments: Array) -> tuple[Array, Array]:
    """Returns each group's mean and biased variance, [groups, channels] each, with no gradient.

    This is the law of total variance, centred on the first part's mean so that one pass suffices.
    """
    means, variances = jnp.unstack(jax.lax.stop_gradient(partial_moments), axis=2)
    offsets = means - means[:, :1]
    mean_offset = offsets.mean(1)
    variance = (variances + jnp.square(offsets)).mean(1) - jnp.square(mean_offset)
    return means[:, 0] + mean_offset, jnp.maximum(variance, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def compute_partial_moments(x: Array, groups: int, parts: int) -> Array:
    """Returns the partial moments of an NHWC array that no kernel produced."""
    values = x.astype(jnp.float32).reshape(groups, parts, -1, x.shape[-1])
    return jnp.stack([values.mean(2), values.var(2)], 2)


def _compute_forward(x: Array, groups: int, parts: int) -> tuple[Array, Array]:
    return compute_partial_moments(x, groups, parts), x


def _compute_backward(groups: int, parts: int, x: Array, cotangent: Array) -> tuple[Array]:
    intercept, slope = jnp.unstack(cotangent.sum(1, keepdims=True), axis=2)
    dx = intercept + slope * x.reshape(groups, -1, x.shape[-1])
    return (dx.reshape(x.shape).astype(x.dtype),)


compute_partial_moments.defvjp(_compute_forward, _compute_backward)
