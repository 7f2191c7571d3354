"""Each hand-written gradient against autodiff's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from resnets.ops import custom_gradients, reference
from tests.support import assert_trees_close


def compute_vjp(function, *arguments):
    def both(*arguments):
        output, pullback = jax.vjp(function, *arguments)
        return output, pullback(jnp.cos(jnp.arange(output.size)).reshape(output.shape))

    return jax.jit(both)(*arguments)


def assert_convolutions_match(expected, x, kernel, stride, padding):
    for conv in custom_gradients.conv, reference.conv:
        actual = compute_vjp(lambda x, k, conv=conv: conv(x, k, stride, padding), x, kernel)
        assert_trees_close(actual, expected, 1e-5)


def draw_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("batch", "size", "stride", "padding", "height", "width"),
    [
        (64, 3, 1, 1, 6, 6),
        (40, 3, 2, 1, 8, 7),
        (3, 3, 1, 0, 5, 6),
        (32, 1, 1, 0, 8, 8),
        (5, 1, 2, 0, 8, 7),
        (2, 5, 2, 2, 8, 9),
        (2, 2, 2, 0, 7, 6),
        (4, 3, 2, 1, 1, 2),
        (2, 7, 2, 3, 10, 9),
        (2, 11, 4, 1, 20, 23),
    ],
)
def test_convolution(batch, size, stride, padding, height, width):
    x, kernel = draw_normal(batch, height, width, 3), draw_normal(size, size, 3, 4)
    expected = compute_vjp(lambda x, k: reference.xla_conv(x, k, stride, padding), x, kernel)
    assert_convolutions_match(expected, x, kernel, stride, padding)


@pytest.mark.parametrize(("groups", "features", "stride"), [(2, 6, 2), (4, 4, 1), (4, 8, 1)])
def test_grouped_convolution(groups, features, stride):
    def convolve_each_group(x, kernel):
        pairs = zip(jnp.split(x, groups, -1), jnp.split(kernel, groups, -1), strict=True)
        return jnp.concatenate([reference.xla_conv(*pair, stride, 1) for pair in pairs], -1)

    x, kernel = draw_normal(2, 6, 5, 4), draw_normal(3, 3, 4 // groups, features)
    assert_convolutions_match(compute_vjp(convolve_each_group, x, kernel), x, kernel, stride, 1)


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("relu", [False, True])
def test_batch_norm(groups, relu):
    def plain(x, scale, bias):
        y = reference.batch_norm(x, scale, bias, groups)[0]
        return jax.nn.relu(y) if relu else y

    arguments = 3 + 2 * draw_normal(6, 4, 5, 3), draw_normal(3), draw_normal(1, 3)[0]
    actual = compute_vjp(lambda *a: custom_gradients.batch_norm(*a, groups, relu)[0], *arguments)
    assert_trees_close(actual, compute_vjp(plain, *arguments), 1e-5)


def test_max_pool_with_ties():
    x, padding = draw_normal(2, 9, 8, 3).round(), [(1, 1), (0, 1)]
    expected = compute_vjp(lambda x: nn.max_pool(x, (3, 3), (2, 2), padding), x)
    actual = compute_vjp(lambda x: custom_gradients.max_pool(x, 3, 2, padding), x)
    assert_trees_close(actual, expected, 1e-6)


def test_batch_norm_gradient_survives_a_mean_of_a_hundred_deviations():
    x, scale, bias = draw_normal(16, 8, 8, 3), draw_normal(3), draw_normal(1, 3)[0]
    expected = compute_vjp(lambda *a: reference.batch_norm(*a, 1)[0], x, scale, bias)
    actual = compute_vjp(
        lambda *a: custom_gradients.batch_norm(*a, 1, False)[0], x + 100, scale, bias
    )
    assert_trees_close(actual, expected, 1e-4)
