import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import resnets
from resnets.models.shortcuts import DropoutShortcut, UnitInfo
from tests.support import make_random_images


def darknet(branch, skip, alpha, beta):
    (_, h1, w1, c1), (_, h2, w2, c2), out = branch.shape, skip.shape, branch.copy()
    stride, sample = max(1, w2 // w1), max(1, w1 // w2)
    for i, j, k in np.ndindex(min(h1, h2), min(w1, w2), min(c1, c2)):
        index = np.s_[:, i * sample, j * sample, k]
        out[index] = alpha * branch[index] + beta * skip[:, i * stride, j * stride, k]
    return out


def test_the_weighted_sum_follows_darknets_rule_for_any_pair_of_shapes():
    rng = np.random.default_rng(0)
    for _ in range(12):
        shapes = [(*[rng.integers(1, 8)] * 2, rng.integers(1, 4)) for _ in range(2)]
        branch, skip = (make_random_images(2, shape, seed) for seed, shape in enumerate(shapes))
        actual = jax.jit(resnets.weighted_sum)(branch, skip, 0.3, -2.0)
        np.testing.assert_allclose(actual, darknet(branch, skip, 0.3, -2.0), atol=1e-6)


def test_a_small_map_lands_on_even_pixels():
    total = resnets.weighted_sum(np.ones((1, 4, 4, 1)), np.ones((1, 2, 2, 1)))
    np.testing.assert_array_equal(total[0, :, :, 0], 2 * [[2, 1, 2, 1], [1, 1, 1, 1]])


def test_the_unweighted_sum_across_a_widening_is_option_a():
    branch, skip = make_random_images(2, (4, 4, 6)), make_random_images(2, (8, 8, 3))
    padded = np.concatenate([skip[:, ::2, ::2], np.zeros((2, 4, 4, 3), np.float32)], -1)
    np.testing.assert_array_equal(resnets.weighted_sum(branch, skip), branch + padded)


@pytest.mark.parametrize(("inverted", "kept_value"), [(False, 1), (True, 1 / 0.7)])
def test_dropout_acts_on_the_shortcut_alone_and_matches_its_test_time_mean(inverted, kept_value):
    skip, branch = np.ones((16, 8, 8, 64), np.float32), np.full((16, 8, 8, 64), 5, np.float32)

    def joined(training):
        unit = UnitInfo(skip, 0, 1, training, 64, 1, lambda: jax.random.key(0), None)
        return np.array(DropoutShortcut(0.3, inverted).apply({}, skip, branch, unit)) - 5

    np.testing.assert_allclose(np.unique(joined(True)), [0, kept_value], atol=1e-6)
    assert joined(True).mean() == pytest.approx(0.7 * kept_value, rel=0.01)
    np.testing.assert_allclose(joined(False), 0.7 * kept_value, rtol=1e-6)


class AddsLayer(resnets.Shortcut):
    kind: str

    @nn.compact
    def __call__(self, skip, branch, unit):
        channels = branch.shape[-1]
        pooled = branch.mean((1, 2), keepdims=True)
        matrix = self.param("matrix", nn.initializers.ones, (channels, channels))
        extra = {
            "pooled_dense": lambda: nn.Dense(channels)(pooled),
            "rematerialized": lambda: nn.remat(nn.Dense)(channels)(pooled),
            "scanned": lambda: jax.lax.scan(lambda x, _: (x @ matrix, None), pooled, length=3)[0],
            "einsum": lambda: jnp.einsum("nhwc,cd->nhwd", branch, matrix),
            "depthwise": lambda: nn.Conv(channels, (3, 3), feature_group_count=channels)(branch),
            "transposed": lambda: nn.ConvTranspose(channels, (2, 2), (2, 2))(branch[:, ::2, ::2]),
        }[self.kind]()
        return skip + branch + extra


@pytest.mark.parametrize(
    ("kind", "count_per_unit"),
    [
        ("pooled_dense", lambda channels, pixels: channels**2),
        ("rematerialized", lambda channels, pixels: channels**2),
        ("scanned", lambda channels, pixels: 3 * channels**2),
        ("einsum", lambda channels, pixels: pixels * channels**2),
        ("depthwise", lambda channels, pixels: pixels * 9 * channels),
        ("transposed", lambda channels, pixels: pixels * channels**2),
    ],
)
def test_summary_counts_the_traced_multiply_adds_of_a_custom_shortcut(kind, count_per_unit):
    def count_multiply_adds(shortcut):
        overrides = {"model.depth": 8, "model.unit": "single", "model.shortcut": shortcut}
        return resnets.summary(resnets.load_config("quickstart", overrides))["multiply_adds"]

    expected = 2 * sum(map(count_per_unit, (16, 32, 64), (64, 16, 4)))
    assert count_multiply_adds(AddsLayer(kind)) - count_multiply_adds("identity") == expected
