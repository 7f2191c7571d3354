"""Whole networks on the fused convolution, against the same networks in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax.flatten_util import ravel_pytree

import resnets
from resnets.models.context import Execution
from resnets.models.fusion import FusedConv, fuse_layers
from resnets.ops.cpu.backend import CpuBackend
from resnets.ops.cpu.compiler import find_host_target
from tests.support import make_random_variables

HOST = find_host_target()
pytestmark = pytest.mark.skipif(HOST is None, reason="the kernels do not cover this platform")
BACKEND = CpuBackend(HOST, min_multiply_adds=0)


class Grouped(resnets.Branch):
    @nn.compact
    def __call__(self, x, unit):
        x = unit.act(unit.norm(unit.conv(x, unit.features, 3, stride=unit.stride)))
        return unit.conv(x, unit.features, 1, groups=4)


NETWORKS = {
    "pre-activation": ({"model.stages": (3, 1)}, "activations", 2),
    "rolled bottleneck": ({"model.stages": (3, 1), "model.unit": "bottleneck"}, "units", 1),
    "original": ({"model.stages": (1, 2), "model.ordering": "original"}, "none", 1),
    "gates and biases": (
        {"model.stages": (2, 1), "model.shortcut": "shortcut_gate", "model.conv_bias": True},
        "activations",
        1,
    ),
    "partly covered": ({"model.stages": (1, 2), "model.width": 0.5}, "activations", 1),
    "frozen stage": ({"model.stages": (2, 1)}, "none", 1),
    "user's branch": ({"model.stages": (2, 1), "model.branch": Grouped()}, "activations", 1),
}


def build_model(settings):
    config = resnets.default_config()
    config.update_from_flattened_dict({"model.bn_groups": 2} | settings)
    return resnets.build_model(config)


def measure_error(actual, expected):
    actual, expected = (np.asarray(ravel_pytree(tree)[0]) for tree in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_statistics_and_test_logits(name):
    settings, remat, unroll = NETWORKS[name]
    plain, generator = build_model(settings), np.random.default_rng(0)
    fused = plain.clone(execution=Execution(True, jnp.float32, remat, unroll, BACKEND))
    variables = make_random_variables(plain)  # Equal BN parameters would hide a wrong index.
    options = {"train": True, "frozen_blocks": ("stage1",) if name == "frozen stage" else ()}
    images = generator.standard_normal((6, 8, 8, 1), np.float32)

    def evaluate(model):
        def loss_fn(params):
            logits, updated = model.apply(
                variables | {"params": params}, images, mutable="batch_stats", **options
            )
            return jnp.sin(logits).sum(), updated

        def run(params):
            return *jax.grad(loss_fn, has_aux=True)(params), model.apply(variables, images)

        return jax.jit(run)(variables["params"])

    errors = [*map(measure_error, evaluate(fused), evaluate(plain))]
    assert errors[0] < 1e-3
    assert max(errors[1:]) < 1e-5


@pytest.mark.parametrize(("is_relu", "step_count"), [(True, 2), (False, 6)])
def test_bn_and_the_activation_are_fused_only_with_relu(is_relu, step_count):
    branch = build_model({"model.depth": 14}).description.stages[0].rest.branch
    steps = fuse_layers(branch, (8, 8, 16), 6, 2, BACKEND, is_relu)
    assert len(steps) == step_count
    assert [s.conv.name for s in steps if isinstance(s, FusedConv)] == ["conv1", "conv2"]
