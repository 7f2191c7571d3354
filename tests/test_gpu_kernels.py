"""The GPU kernels against float64. They need a Hopper GPU and Triton."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import resnets
from resnets.models.context import Execution
from resnets.ops.fused_conv import ConvShape
from resnets.ops.gpu.tilings import TILINGS
from resnets.training import devices
from tests.fused_conv_reference import apply_fused, draw_arguments, measure_errors
from tests.support import make_random_variables


@pytest.fixture(scope="module")
def backend():
    if jax.default_backend() != "gpu" or not (
        backend := devices.find_backend("bfloat16", devices.make_mesh())
    ):
        pytest.skip("needs one Hopper GPU, and Triton")
    return backend


def make_shape(layer, batch, groups):
    side, *channels, size, stride = layer
    return ConvShape(batch, side, side, *channels, size, stride, size // 2, groups)


@pytest.mark.parametrize("layer", TILINGS, ids=str)
@pytest.mark.parametrize(
    ("batch", "groups", "has_norm", "has_skip"),
    [(128, 2, True, True), (6, 2, True, False), (200, 1, False, False)],
)
def test_values_and_gradients(backend, layer, batch, groups, has_norm, has_skip):
    shape = make_shape(layer, batch, groups)
    errors = measure_errors(backend, shape, draw_arguments(shape, has_norm, has_skip))
    assert all(error < 1e-2 for error in errors.values()), errors


def test_a_mean_of_a_thousand_deviations(backend):
    shape = make_shape((16, 32, 32, 3, 1), 128, 2)
    errors = measure_errors(backend, shape, draw_arguments(shape, True, True, mean=1000))
    assert all(error < 1e-2 for error in errors.values()), errors


def test_nan_stays_visible_and_results_repeat_bit_for_bit(backend):
    shape = make_shape((32, 16, 16, 3, 1), 128, 2)
    arguments = draw_arguments(shape, True, True)
    differentiate = jax.jit(jax.grad(lambda a: jnp.sin(apply_fused(backend, shape, a)["y"]).sum()))
    first = differentiate(arguments)
    for _ in range(20):
        jax.tree.map(np.testing.assert_array_equal, differentiate(arguments), first)
    arguments["x"][0, 0, 0, 0] = np.nan
    assert np.isnan(differentiate(arguments)["kernel"]).any()


NETWORKS = {
    "pre-activation": ("cifar_preact", {}, "none", 2),
    "rolled bottleneck": ("cifar_preact", {"model.unit": "bottleneck"}, "units", 1),
    "original": ("cifar_resnet", {}, "none", 2),
    "ReLU before addition": ("cifar_preact", {"model.ordering": "relu_before_add"}, "none", 1),
    "gates": ("cifar_resnet", {"model.shortcut": "shortcut_gate"}, "activations", 2),
    "PELU": ("cifar_pelu", {}, "activations", 2),
    "Caffe": ("cifar_caffe", {}, "none", 2),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_as_close_to_float32_as_it_is_with_xla(backend, name):
    config_name, settings, remat, unroll = NETWORKS[name]
    plain = resnets.build_model(resnets.load_config(config_name, settings | {"model.depth": 20}))
    assert devices.covers_repeated_units(backend, plain.description, 128)
    variables = make_random_variables(plain)
    shape = 128, *plain.description.input_shape
    images = np.random.default_rng(0).standard_normal(shape, np.float32)

    def evaluate(model):
        def loss_fn(params, images):
            logits, updated = model.apply(
                variables | {"params": params}, images, train=True, mutable="batch_stats"
            )
            return jnp.sin(logits).sum(), (updated, logits, model.apply(variables, images))

        gradients, others = jax.jit(jax.grad(loss_fn, has_aux=True))(variables["params"], images)
        return [np.asarray(ravel_pytree(tree)[0]) for tree in (gradients, *others)]

    with jax.default_matmul_precision("highest"):
        expected = evaluate(plain)

    def measure_bfloat16_errors(backend):
        execution = Execution(True, jnp.dtype("bfloat16"), remat, unroll, backend)
        pairs = zip(evaluate(plain.clone(execution=execution)), expected, strict=True)
        return np.array([np.linalg.norm(a - e) / (np.linalg.norm(e) or 1) for a, e in pairs])

    np.testing.assert_array_less(
        measure_bfloat16_errors(backend), 1.5 * measure_bfloat16_errors(None) + 1e-4
    )
